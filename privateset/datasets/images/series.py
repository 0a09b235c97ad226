"""Which DICOM files make one volume: those in one folder that agree on their series and on whose they are.

A file can so join, or spoil, only a volume of its own unit.
"""

import os
from collections.abc import Hashable

from privateset.datasets.convert import dicom
from privateset.datasets.convert.image_files import is_dicom
from privateset.datasets.findings import BadRecordError


def series_key(path: str, source: str, unit_tag: str | None) -> Hashable | None:
    """What the files of one series have in common, or None for a file that is no slice of a series."""
    if not is_dicom(path):
        return None
    try:
        with dicom.decoding_dicom(source):
            header = dicom.open_dataset(path, header_only=True)
            if dicom.frame_count(header) > 1:
                return None
            return os.path.dirname(path), dicom.ids_of(header, unit_tag), str(header.get("SeriesInstanceUID") or "")
    except BadRecordError:  # Decoding it alone will say what is wrong.
        return None


def dicom_files_in(folder: str) -> tuple[str, ...]:
    paths = (os.path.join(folder, name) for name in sorted(os.listdir(folder)) if not name.startswith("."))
    return tuple(path for path in paths if is_dicom(path))
