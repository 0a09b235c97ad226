"""Which records a process keeps, when several share one dataset."""

import hashlib

from privateset.datasets.records.identity import contents
from privateset.datasets.result import ReadRecords
from privateset.system.errors import InputError
from privateset.system.processes import Team


def _hash(key: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(key, digest_size=8).digest())


def own_shard(records: ReadRecords, team: Team) -> ReadRecords:
    """A record's process follows from its unit's id or from its content, and never from its place in a list."""
    if team.size == 1:
        return records
    if records.owner is None:
        hashes = [_hash(content) for content in contents(records)]
    else:
        of_unit = [_hash(unit.encode(errors="surrogatepass")) for unit in records.unit_ids]
        hashes = [of_unit[unit] for unit in records.owner.tolist()]
    # Shards of copies that differ could hold one record twice. The sum ignores the records' order.
    if len(set(team.gather(sum(hashes)))) > 1:
        raise InputError("The processes do not hold the same records. Give each the same copy of the data.")
    return records.select([row for row, value in enumerate(hashes) if value % team.size == team.rank])
