"""Where records come from: what only the checks for people need to know of their files."""

import os
from pathlib import Path
from typing import Any

from privateset.datasets.checks.names import SPLITS
from privateset.datasets.checks.people import suggested_unit_pattern
from privateset.datasets.convert.labels import Label
from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded


def file_of_item(part: Any, index: int) -> str:
    """An item's path below its root, if it comes from torchvision's ImageFolder or its like."""
    from torchvision.datasets import DatasetFolder

    if not isinstance(part, DatasetFolder) or len(part.samples) != len(part):
        return ""
    return Path(os.path.relpath(part.samples[index][0], part.root)).as_posix()


class PersonFolders:
    """For `--unit folder` in a table: refuses paths whose last folder may not be the person."""

    def __init__(self, options: ReadOptions) -> None:
        self._multi_label = options.multi_label
        self._paths: list[str] = []
        # The folders above each class's first person, with that row.
        self._folders_above: dict[str | None, tuple[list[str], str]] = {}

    def check(self, file: str | None, typed: str, label: Label, place: str) -> None:
        """Above the folder that holds a file may be a class and a split, and nothing else that varies."""
        if file is None:
            raise InputError("The table holds its images, so they have no folder. Give --unit a column of ids.")
        self._paths.append(typed)
        above = [name for name in Path(os.path.abspath(file)).parts[:-2] if folded(name) not in SPLITS]
        class_name = folded(label) if isinstance(label, str) and not self._multi_label else None
        first_above, first_place = self._folders_above.setdefault(class_name, (above, place))
        if above != first_above:
            raise InputError(
                f"--unit folder cannot tell which folder is the person: compare {first_place} with {place}. In paths "
                f"such as patient/study/image, it is not the last one. Use a pattern such as "
                f"{suggested_unit_pattern(self._paths)}, or a column of ids."
            )
