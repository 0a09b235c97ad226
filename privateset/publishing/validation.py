"""The public data that the `validation` schedule looks at. It gets no protection, so it must not be the records."""

import os
from collections.abc import Sequence
from dataclasses import replace

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.errors import InputError
from privateset.files import resolve
from privateset.labelling import folded
from privateset.privacy.records import Records, Texts
from privateset.processes import Team

_FIX = "Its accuracy steers the run without noise, so give other data that is truly public."


def check_other_path(validation: Data, data: Data) -> None:
    paths = [resolve(path) for path in (validation, data) if isinstance(path, str | os.PathLike)]
    same = len(paths) == 2 and (
        paths[0].samefile(paths[1]) if all(map(os.path.exists, paths)) else len(set(paths)) == 1
    )
    if same or validation is data:
        raise InputError(f"--public-validation is the training data. {_FIX}")


def _contents(records: Records | Texts) -> Sequence[int]:
    return (
        [hash(r) for r in records.texts]
        if isinstance(records, Texts)
        else [hash(r.tobytes()) for r in records.x.numpy()]
    )


def read_validation(validation: Data, held: Records | Texts, options: ReadOptions) -> Records | Texts:
    """Read as the records were, with their classes. A copy of them, or of some, is refused."""
    team, options = options.team, replace(options, unit=None, unit_ids=None, test=True, scoring=True, team=Team())
    public: Records | Texts
    if isinstance(held, Texts):
        values = {folded(name): tuple(names) for name, names in held.labelling.columns.items()}
        public = read_text(validation, replace(options, label_columns=tuple(held.labelling.columns), values=values))
    else:
        public = read_like(held.shape, validation, replace(options, classes=held.classes), "--public-validation")
    private = set(_contents(held))
    copies = team.gather({row for row, content in enumerate(_contents(public)) if content in private})
    # Some short texts and blank images are in any two sets.
    if (shared := len(set[int]().union(*copies))) > len(public.y) / 2:
        raise InputError(
            f"{shared:,} of the {len(public.y):,} records of --public-validation are training records. {_FIX}"
        )
    return public
