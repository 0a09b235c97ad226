"""The public data that the `validation` schedule looks at. It gets no protection, so it must not be the records."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace

from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.files import resolve
from privateset.system.labelling import TEXT, folded
from privateset.system.processes import Team

_FIX = "Its accuracy steers the run without noise, so give other data that is truly public."


def check_other_path(validation: Data, data: Data) -> None:
    paths = [resolve(path) for path in (validation, data) if isinstance(path, str | os.PathLike)]
    same = len(paths) == 2 and (
        paths[0].samefile(paths[1]) if all(map(os.path.exists, paths)) else len(set(paths)) == 1
    )
    if same or validation is data:
        raise InputError(f"--public-validation is the training data. {_FIX}")


def _contents(records: Records) -> Sequence[int]:
    """A hash of each record, which is the same in every process."""
    rows = map(str.encode, records.texts) if records.kind == TEXT else (row.tobytes() for row in records.x.numpy())
    return [int.from_bytes(hashlib.blake2b(row, digest_size=8).digest()) for row in rows]


def read_validation(validation: Data, held: Records, options: ReadOptions) -> Records:
    """Read as the records were, with their classes. Data that is mostly theirs, or holds most of them, is refused."""
    team, options = options.team, replace(options, unit=None, unit_ids=None, test=True, scoring=True, team=Team())
    if held.kind == TEXT:
        values = {folded(name): tuple(names) for name, names in held.labelling.columns.items()}
        public = read_text(validation, replace(options, label_columns=tuple(held.labelling.columns), values=values))
    else:
        public = read_like(held.shape, validation, replace(options, classes=held.classes), "--public-validation")
    theirs, private = _contents(public), set(_contents(held))
    shards = team.gather((private.intersection(theirs), len(private)))
    copies = set[int]().union(*(found for found, _ in shards))
    shared, distinct = sum(content in copies for content in theirs), sum(size for _, size in shards)
    # Some short texts and blank images are in any two sets.
    if shared > len(theirs) / 2 or len(copies) > distinct / 2:
        raise InputError(
            f"{shared:,} of the {len(theirs):,} records of --public-validation are training records. {_FIX}"
        )
    if shared:
        holder_log.warning(
            f"{shared:,} records of --public-validation are training records too, and get no protection."
        )
    return public
