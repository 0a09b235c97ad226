"""The public data that the `validation` schedule looks at. It gets no protection, so it must not be the records."""

import os

from privateset.datasets.copies import hashes
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_beside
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


def read_validation(validation: Data, held: Records, options: ReadOptions) -> Records:
    """Read as the records were, with their classes. Data that is mostly theirs, or holds most of them, is refused."""
    team, public = options.team, read_beside(held, validation, options.without_units(), "--public-validation")
    theirs, private = hashes(public), set(hashes(held))
    shards = team.gather((private.intersection(theirs), len(private)))
    copies = set[bytes]().union(*(found for found, _ in shards))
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
