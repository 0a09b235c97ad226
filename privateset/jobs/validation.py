"""The public data that the `validation` schedule looks at. It gets no protection, so it must not be the records."""

import os
from contextlib import suppress
from dataclasses import replace

from privateset.datasets.copies import hashes
from privateset.datasets.reading import Data, read_beside
from privateset.datasets.result import ReadRecords
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.files import resolve

_FIX = "Its accuracy steers the run without noise, so give other data that is truly public."


def check_other_path(validation: Data, data: Data) -> None:
    paths = [resolve(path) for path in (validation, data) if isinstance(path, str | os.PathLike)]
    same = len(paths) == 2 and (
        paths[0].samefile(paths[1]) if all(map(os.path.exists, paths)) else len(set(paths)) == 1
    )
    if same or validation is data:
        raise InputError(f"--public-validation is the training data. {_FIX}")


def _read_with_units(validation: Data, held: ReadRecords) -> ReadRecords:
    """With the records' unit, if the public data has that too."""
    options = held.options
    if options.unit and options.unit_ids is None:
        with suppress(InputError):
            return read_beside(held, validation, replace(options, skip_bad=False), "--public-validation")
    options = replace(options.without_units(), expected_unit=options.unit)
    return read_beside(held, validation, options, "--public-validation")


def read_validation(validation: Data, held: ReadRecords) -> Records:
    """Read as the records were, with their classes. Data that holds any training record or unit is refused."""
    public = _read_with_units(validation, held)
    team = held.options.team
    copies = set[bytes]().union(*team.gather(set(hashes(held)).intersection(hashes(public))))
    if copies:
        count = sum(content in copies for content in hashes(public))
        raise InputError(
            f"{count:,} of the {len(public.y):,} records of --public-validation are training records. {_FIX}"
        )
    if shared := set[str]().union(*team.gather(set(held.unit_ids).intersection(public.unit_ids))):
        raise InputError(
            f"{len(shared):,} units of --public-validation have a training unit's id, such as {min(shared)}. {_FIX}"
        )
    return public
