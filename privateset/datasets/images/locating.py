"""Finding the file that a table's cell names: by its path, by the end of its path, or by an id with no extension."""

import os
import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from privateset.datasets.convert.image_files import EXTENSIONS
from privateset.datasets.files import walk
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.series import dicom_files_in

_MAX_DEPTH = 10
# A path on another machine, such as /data/upload/…, C:\… or a URL. Only its end can be the same here.
_ABSOLUTE = re.compile(r"/|[A-Za-z][A-Za-z0-9+]*:/")


class Locator:
    """Finds files under `base`. Its folders are searched only once a cell turns out not to be a plain path."""

    def __init__(self, base: Path) -> None:
        self.base = base.resolve()
        self._prefix = self.base.as_posix().rstrip("/") + "/"
        self._indexes: dict[int, dict[str, list[str]]] = {}

    @cached_property
    def _files(self) -> list[str]:
        return [self._prefix + name for name in walk(self.base, Findings())]

    def _ending_in(self, parts: list[str]) -> list[str]:
        """The files whose paths end in these names. The last may lack an image's extension."""
        depth = len(parts)
        if depth not in self._indexes:
            index = defaultdict(list)
            for file in self._files:
                end = unicodedata.normalize("NFC", "/".join(file.split("/")[-depth:]))
                index[end].append(file)
                if end.lower().endswith(EXTENSIONS):
                    index[end.removesuffix(".gz").rpartition(".")[0]].append(file)
            self._indexes[depth] = index
        return self._indexes[depth].get("/".join(parts), [])

    def _with_longest_end_of(self, path: str) -> list[str]:
        # Label Studio names a local file as /data/local-files/?d=PATH, and escapes what a URL cannot hold.
        for spelling in (path, unquote(path).replace("\\", "/").rpartition("?d=")[2]):
            parts = spelling.split("/")
            for depth in range(min(len(parts), _MAX_DEPTH), 0, -1):
                files = self._ending_in(parts[-depth:])
                if files:
                    return files
        return []

    def plain(self, cell: str) -> str | None:
        """The file as typed or, failing that, without outer spaces and with Windows separators turned."""
        for name in (cell, cell.strip().replace("\\", "/")):
            file = os.path.join(self.base, name)
            if os.path.isfile(file):
                return file
        return None

    def series(self, cell: str) -> tuple[str, ...]:
        """The DICOM files in the folder that a cell names, if it names one."""
        folder = os.path.join(self.base, cell.strip().replace("\\", "/"))
        return dicom_files_in(folder) if cell.strip() and os.path.isdir(folder) else ()

    def candidates(self, cell: str) -> list[str]:
        file = self.plain(cell)
        if file is not None:
            return [file]
        path = unicodedata.normalize("NFC", cell.strip().replace("\\", "/")).removeprefix("./")
        if _ABSOLUTE.match(path):
            files = self._with_longest_end_of(path)
        elif path.count("/") < _MAX_DEPTH:
            files = self._ending_in(path.split("/"))
        else:
            files = []
        if len(files) > 1:  # Links to one file are one candidate.
            return list({os.path.realpath(file): file for file in files}.values())
        return files

    def find(self, cell: str) -> str:
        if not cell.strip() or "\0" in cell:
            raise BadRecordError("The path is empty or is not text. Give each row its image.")
        files = self.candidates(cell)
        if not files:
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
        return os.path.abspath(file).replace(os.sep, "/").removeprefix(self._prefix)
