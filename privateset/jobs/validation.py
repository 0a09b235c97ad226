"""The public data that the `validation` schedule looks at. It gets no protection, so it must not be the records."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from privateset.datasets.reading import Data, read_beside
from privateset.datasets.records.identity import hashes
from privateset.datasets.result import ReadRecords
from privateset.methods.dpsgd.publication import ValidationSet
from privateset.system.errors import InputError
from privateset.system.files import resolve
from privateset.system.processes import Team

FLAG = "--public-validation"
_FIX = "Its accuracy steers the run without noise, so give other data that is truly public."
_Item = TypeVar("_Item")


def _is_same_source(first: Data, second: Data) -> bool:
    if not (isinstance(first, str | os.PathLike) and isinstance(second, str | os.PathLike)):
        return first is second
    first_path = resolve(first)
    second_path = resolve(second)
    if os.path.exists(first_path) and os.path.exists(second_path):  # noqa: PTH110 (this never raises)
        return first_path.samefile(second_path)
    return first_path == second_path


def check_other_source(validation: Data, data: Data) -> None:
    """Refuse the training data itself, under any path, before either is read."""
    if _is_same_source(validation, data):
        raise InputError(f"{FLAG} is the training data. {_FIX}")


def _read_with_units(validation: Data, records: ReadRecords) -> ReadRecords:
    """The public records, with the same kind of unit as the training records if they have that too."""
    options = records.options
    if options.unit and options.unit_ids is None:
        with suppress(InputError):  # Public data need not name its people. Any other fault is met again below.
            return read_beside(records, validation, replace(options, skip_bad=False), FLAG)
    return read_beside(records, validation, replace(options.without_units(), expected_unit=options.unit), FLAG)


def _in_common(of_shard: Iterable[_Item], of_public: Iterable[_Item], team: Team) -> set[_Item]:
    """What the public data shares with the shard of any process."""
    common: set[_Item] = set()
    for with_one_shard in team.gather(set(of_shard).intersection(of_public)):
        common |= with_one_shard
    return common


def read_validation(validation: Data, records: ReadRecords) -> ValidationSet:
    """Read the public data as the `records` were read. Data that holds any training record or unit is refused."""
    public = _read_with_units(validation, records)
    team = records.options.team
    public_hashes = list(hashes(public))
    copied_hashes = _in_common(hashes(records), public_hashes, team)
    if copied_hashes:
        copies = sum(content_hash in copied_hashes for content_hash in public_hashes)
        raise InputError(f"{copies:,} of the {len(public.y):,} records of {FLAG} are training records. {_FIX}")
    shared_ids = _in_common(records.unit_ids, public.unit_ids, team)
    if shared_ids:
        raise InputError(
            f"{len(shared_ids):,} units of {FLAG} have a training unit's id, such as {min(shared_ids)}. {_FIX}"
        )
    return ValidationSet(public.raw, public.y)
