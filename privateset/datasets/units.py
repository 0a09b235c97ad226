"""Settling whose each record is: by `--unit`, by DICOM's PatientID, or not until the user has said."""

import secrets
from array import array
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.labels import Label, unit_key
from privateset.datasets.options import ReadOptions
from privateset.datasets.people import Sign, sign_in_columns, sign_in_paths
from privateset.system.labelling import folded
from privateset.system.people import PATIENT_ID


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
    sign: Sign | None = None


def _grouped(unit: str, ids: Sequence[str], sign: Sign) -> Ownership:
    """A record with no id is a unit of its own."""
    codes: dict[str, int] = {}
    owner = [codes.setdefault(key or secrets.token_hex(8), len(codes)) for key in ids]
    return Ownership(unit, torch.tensor(owner, dtype=torch.int64), list(codes), sign)


class Units:
    """Gathers the records' ids and origins, in the order in which the records are kept."""

    def __init__(self, options: ReadOptions, findings: Findings) -> None:
        self._options = options
        self._findings = findings
        self._codes: dict[str, int] = {}
        self._owners = array("i")
        self._labels: list[str] = []
        self._columns: list[str] = []
        self._noun = "column"
        self.origins: list[Origin] = []

    def watch_columns(self, names: Collection[str], noun: str = "column") -> None:
        """Say which columns or arrays may name people. The origins hold their cells."""
        self._columns = list(dict.fromkeys([*self._columns, *names]))
        self._noun = noun

    def add(self, units: Sequence[str] | None, records: int) -> None:
        """Add all the ids of `--unit`, or none and a `BadRecordError`."""
        ids = [unit_key(unit) for unit in units or ()]
        if "" in ids:
            raise BadRecordError(f"The {self._options.unit} is empty. Say whose record each one is.")
        if self._options.unit and len(ids) != records:
            raise AssertionError("a reader ignored --unit")
        self._owners.extend(self._codes.setdefault(unit, len(self._codes)) for unit in ids)

    def add_origin(self, origin: Origin, label: Label) -> None:
        """A reader gives one for every record, or for none."""
        self.origins.append(origin)
        self._labels.append(folded(label) if isinstance(label, str) and not self._options.multi_label else "")

    def _of_everyone(self) -> tuple[list[Origin], list[str], slice]:
        """Every process's origins and labels, so that all see the same signs, and where this one's stand."""
        team = self._findings.team
        origins, labels = zip(*team.gather((self.origins, self._labels)), strict=True)
        start = sum(map(len, origins[: team.rank]))
        return list(chain(*origins)), list(chain(*labels)), slice(start, start + len(self.origins))

    def _dicom_sign(self, origins: Sequence[Origin], in_paths: Sign | None) -> tuple[Sign, str | None]:
        """The PatientIDs, and why they cannot be the unit unasked, if they cannot."""
        ids = [unit_key(origin.patient or "") for origin in origins]
        sign = Sign(PATIENT_ID, "The files are DICOM.", f"--unit {PATIENT_ID}", ids, certain=True)
        fix = "Say whose each file is with --unit or --unit-pattern, or add --unit record if single images are meant."
        if missing := [origin.path for origin, key in zip(origins, ids, strict=True) if not key]:
            cause = f"{len(missing):,} of the {len(ids):,} images have no {PATIENT_ID}, such as {missing[0][:80]}."
            return replace(sign, certain=len(missing) < len(ids)), f"{cause} {fix}"
        if len(set(ids)) == 1:
            return replace(sign, certain=False), f"All the images have the same {PATIENT_ID}. {fix}"
        if in_paths and in_paths.certain:
            patients = defaultdict(set)
            for person, patient in zip(in_paths.ids, ids, strict=True):
                patients[person].add(patient)
            if any(len(found) > 1 for person, found in patients.items() if person):
                return in_paths, f"One person's files seem to have different values of {PATIENT_ID}. {fix}"
        return sign, None

    def _sign(self, origins: Sequence[Origin], labels: Sequence[str]) -> tuple[Sign | None, str | None]:
        """How the data names its people, and what a run must ask before it goes by that."""
        columns = {name: [origin.cells.get(name, "") for origin in origins] for name in self._columns}
        in_columns = sign_in_columns(columns, self._noun, self._options.expected_unit)
        if in_columns and in_columns.certain:
            return in_columns, in_columns.question
        in_paths = sign_in_paths([origin.path for origin in origins], labels)
        if in_paths and in_paths.name == self._options.expected_unit:
            in_paths = replace(in_paths, certain=True)
        if any(origin.patient is not None for origin in origins):
            return self._dicom_sign(origins, in_paths)
        sign = in_columns or in_paths
        return sign, sign.question if sign else None

    def finish(self) -> Ownership:
        options = self._options
        origins, labels, own = self._of_everyone()
        sign, question = self._sign(origins, labels)
        if sign:
            sign = replace(sign, ids=sign.ids[own])
        if options.unit:
            owner = torch.from_numpy(np.array(self._owners, np.int64))
            return Ownership(options.unit, owner, list(self._codes), sign)
        if sign is None or options.by_record:
            return Ownership(sign=sign)
        if options.scoring:
            return _grouped(sign.name, sign.ids, sign) if sign.certain and sign.ids else Ownership(sign=sign)
        if question:
            self._findings.ask(question)
            return Ownership(sign=sign)
        return _grouped(sign.name, sign.ids, sign)
