"""Which records a process keeps, when several share one dataset."""

import hashlib

from privateset.datasets.findings import Findings
from privateset.datasets.labels import unit_key


class Shard:
    """A record's process follows from its unit's id or from the record itself, and never from its place in a list."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._team, self._met = findings, findings.team, 0

    def takes(self, unit: str | None, record: str | bytes) -> bool:
        """Ask once for each record. `record` is its content, so copies go to one process."""
        if self._team.size == 1:
            return True
        key = unit_key(unit) if unit else record
        content = key if isinstance(key, bytes) else key.encode(errors="surrogatepass")
        number = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        self._met += number
        return number % self._team.size == self._team.rank

    def check(self) -> None:
        """Shards of copies that differ could hold one record twice. The order of the records does not matter."""
        if len(set(self._team.gather(self._met))) > 1:
            self._findings.refuse("The processes do not hold the same records. Give each the same copy of the data.")
