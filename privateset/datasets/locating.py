"""Finding the file that a table's cell names: by its path, by the end of its path, or by an id with no extension."""

import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images import EXTENSIONS
from privateset.datasets.paths import walk


class Locator:
    """The folders under `base` are searched only once a cell turns out not to be a plain path."""

    def __init__(self, base: Path) -> None:
        self.base, self._by_depth = base.resolve(), dict[int, dict[str, list[str]]]()

    @cached_property
    def _files(self) -> list[str]:
        return [self._start + name for name in walk(self.base, Findings.silent())]

    def _index(self, depth: int) -> dict[str, list[str]]:
        if depth not in self._by_depth:
            index = self._by_depth[depth] = defaultdict(list)
            for file in self._files:
                end = unicodedata.normalize("NFC", "/".join(file.split("/")[-depth:]))
                index[end].append(file)
                if end.lower().endswith(EXTENSIONS):
                    index[end.rpartition(".")[0]].append(file)
        return self._by_depth[depth]

    def plain(self, cell: str) -> str | None:
        """The file as typed or, failing that, without outer spaces and with Windows separators turned."""
        files = (os.path.join(self.base, name) for name in (cell, cell.strip().replace("\\", "/")))
        return next(filter(os.path.isfile, files), None)

    def candidates(self, cell: str) -> list[str]:
        if file := self.plain(cell):
            return [file]
        end = unicodedata.normalize("NFC", cell.strip().replace("\\", "/")).removeprefix("./")
        files = self._index(end.count("/") + 1).get(end, []) if end.count("/") < 10 else []
        return list({os.path.realpath(file): file for file in files}.values()) if len(files) > 1 else files

    def __call__(self, cell: str) -> str:
        if not cell.strip() or "\0" in cell:
            raise BadRecordError("The path is empty or is not text. Give each row its image.")
        if not (files := self.candidates(cell)):
            raise BadRecordError(
                "The file does not exist. Correct its name or, if the files are not under the table's folder, say "
                "where they are with --images DIR."
            )
        if len(files) > 1:  # Leaving the row out would let one person's file displace another's.
            raise BadRecordError(
                "Several files have that name. Remove the others, or choose their folder with --images DIR.", False
            )
        return files[0]

    def relative(self, file: str) -> str:
        return os.path.abspath(file).replace(os.sep, "/").removeprefix(self._start)

    @cached_property
    def _start(self) -> str:
        return self.base.as_posix().rstrip("/") + "/"
