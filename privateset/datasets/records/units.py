"""Whose each record is."""

import re
import secrets
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from privateset.datasets.convert.labels import MISSING
from privateset.system.labelling import folded

_WHOLE_NUMBER = re.compile(r"(-?)0*([0-9]+)(?:\.0+)?")


@dataclass(frozen=True)
class Origin:
    """What a reader knows of a record beside its content, its label and its `--unit`.

    Attributes:
        cells: Its row's other cells by column: those that may name a person or, for `split`, all.
        path: Its file's path within the dataset.
        patient: Its PatientID if it is a DICOM file, and otherwise None.
    """

    cells: Mapping[str, str] = field(default_factory=dict)
    path: str = ""
    patient: str | None = None


@dataclass(frozen=True)
class Ownership:
    """`owner` has each record's place in `ids`, and `unit` names those. All three are empty for single records."""

    unit: str | None = None
    owner: Tensor | None = None
    ids: Sequence[str] = ()


def unit_key(unit: str) -> str:
    """Ids that look alike are one person. Merging two people is safe, and splitting one is not.

    The key of a missing id is empty.
    """
    if not unit.isascii():
        letters = unicodedata.normalize("NFKC", unit)
        unit = "".join(letter for letter in letters if unicodedata.category(letter) != "Cf")
    key = " ".join(folded(unit).split())
    if key in MISSING or key == "n/a":
        return ""
    number = _WHOLE_NUMBER.fullmatch(key) if len(key) < 100 else None
    if number:
        return number[1] + number[2]
    return key


def grouped(unit: str, keys: Sequence[str]) -> Ownership:
    """Records with one key are one unit. A record with no key, which only a test set may have, is a unit of its own."""
    codes: dict[str, int] = {}
    owner = [codes.setdefault(key or secrets.token_hex(8), len(codes)) for key in keys]
    return Ownership(unit, torch.tensor(owner, dtype=torch.int64), list(codes))
