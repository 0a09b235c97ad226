"""Signs that data names its people: in the name of a column or an array, or in its files' paths.

A sign never changes how a record is read. It makes a run ask for `--unit`, and groups the records that are scored.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from privateset.datasets.checks.names import PART_FOLDER, SPLITS
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.units import Origin, unit_key
from privateset.datasets.spec import ColumnRoles
from privateset.system.labelling import folded
from privateset.system.people import PATIENT_ID, PERSON, NameKind, kind_of_name

# Ids are shared if there are at least this many records for each.
SHARED_RATIO = 1.1
# A few shared values are likelier to be categories than people.
MIN_GROUPS = 10
# A word such as "patient" with a number counts if it is in this share of the paths.
KEYWORD_SHARE = 0.1

_NUMBER = r"[-_ ]?(?:id|no)?[-_ ]?\d+"
_PERSON_IN_PATH = rf"(?i)(?<![a-z])((?:patient|person|subject|participant|customer|client|donor|mrn){_NUMBER})"
_PERHAPS_PERSON_IN_PATH = rf"(?i)(?<![a-z])((?:subj?|pat|pt|pid|p|case|user){_NUMBER})"
# Roboflow exports altered copies of each image, as NAME.rf.HASH.jpg.
_ROBOFLOW_ORIGINAL = r"([^/]+)\.rf\.[0-9a-f]+\."
_NAME_PREFIXES = (
    r"(?:^|/)([^/\d]*\d+)[-_ ][^/]*$",
    r"(?:^|/)([^/_]+)_[^/]*$",
    r"(?:^|/)([^/]+?)[-_ (]+\d+\)?\.\w+$",
)


@dataclass(frozen=True)
class Sign:
    """One way in which the data says whose each record is.

    Attributes:
        name: The column, array or DICOM keyword; or "folder", or "person" for a pattern.
        flag: The flag that makes it the unit.
        ids: Each record's id, which is empty where it is unknown. There are none if the ids cannot be read.
        certain: Whether these are surely people, and not only groups of records.
        question: What a run must ask if it was given no unit. Only DICOM's PatientID is the unit unasked.
    """

    name: str
    flag: str
    ids: Sequence[str]
    certain: bool
    question: str | None


def _sign(name: str, evidence: str, flag: str, ids: Sequence[str], certain: bool) -> Sign:
    question = (
        f"{evidence} A person with several records is protected far less than ε says, unless they are the "
        f"unit. Add {flag} to protect people, or --unit record if single records are meant."
    )
    return Sign(name, flag, ids, certain, question)


def _is_shared(ids: Sequence[object]) -> bool:
    return bool(ids) and len(ids) >= SHARED_RATIO * len(set(ids))


def _column_is_a_sign(name: str, ids: Sequence[str]) -> bool:
    kind = kind_of_name(name)
    known = [value for value in ids if value]
    if kind is NameKind.VAGUE:
        if folded(name) == "subject":  # Beside a text, it is usually that text's title.
            numbered = [value for value in known if re.fullmatch(r"\S*\d\S*", value)]
            return 2 * len(numbered) > len(known)
        return _is_shared(known) and len(set(known)) >= MIN_GROUPS
    if kind is NameKind.PART_OF_PERSON:
        return _is_shared(known)
    return kind is not None


def columns_that_may_name_people(names: Sequence[str], roles: ColumnRoles, options: ReadOptions) -> list[str]:
    """Those of a table's columns whose names suggest people, and that hold neither a record's content nor a label."""
    expected = folded(options.expected_unit or "")
    others = [name for name in names if name and folded(name) not in (*roles.text, roles.image, *roles.labels)]
    return [name for name in others if kind_of_name(name) or folded(name) == expected]


def sign_in_columns(columns: Mapping[str, Sequence[str]], noun: str, expected: str | None = None) -> Sign | None:
    """The column that best names people. The one named `expected` is known to, and comes first."""
    ids = {name: [unit_key(cell) for cell in cells] for name, cells in columns.items()}
    chosen = next((name for name in ids if expected and folded(name) == folded(expected)), None)
    certain = chosen is not None
    if chosen is None:
        candidates = [name for name in ids if _column_is_a_sign(name, ids[name])]
        if not candidates:
            return None
        chosen = min(candidates, key=lambda name: kind_of_name(name) or 0)
        certain = kind_of_name(chosen) is not NameKind.VAGUE
    evidence = f"The {noun} {chosen} seems to say whose each record is."
    return _sign(chosen, evidence, f"--unit {shlex.quote(chosen)}", ids[chosen], certain)


def _first_groups(pattern: str, paths: Sequence[str]) -> list[str]:
    search = re.compile(pattern).search
    matches = (search(path) for path in paths)
    return [unit_key(match[1]) if match else "" for match in matches]


def _pattern_sign(pattern: str, paths: Sequence[str], ids: Sequence[str], certain: bool) -> Sign:
    example = next(path for path, key in zip(paths, ids, strict=True) if key)
    evidence = f"The paths seem to hold people's ids, as in {example[:80]}."
    return _sign(PERSON, evidence, f"--unit-pattern {shlex.quote(pattern)}", ids, certain)


def _roboflow_sign(paths: Sequence[str]) -> Sign | None:
    originals = _first_groups(_ROBOFLOW_ORIGINAL, paths)
    if not _is_shared([name for name in originals if name]):
        return None
    evidence = "The files' names show that Roboflow made several altered copies of each image."
    return _sign(PERSON, evidence, f"--unit-pattern {shlex.quote(_ROBOFLOW_ORIGINAL)}", originals, certain=False)


def _keyword_sign(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    for pattern, certain in ((_PERSON_IN_PATH, True), (_PERHAPS_PERSON_IN_PATH, False)):
        ids = _first_groups(pattern, paths)
        # In a class named "person", person_12.png is only its twelfth file.
        known = [
            (key, label)
            for key, label in zip(ids, labels, strict=True)
            if key and re.sub(_NUMBER, "", key) not in re.split(r"[\W_]", label)
        ]
        if len(known) < KEYWORD_SHARE * len(paths) or len({key for key, _ in known}) < 2:
            continue
        if certain or _is_shared(known):
            return _pattern_sign(pattern, paths, ids, certain)
    return None


def _folder_sign(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    """The first level of folders that divides the files by more than their class, split or part of a download."""
    folders = [path.split("/")[:-1] for path in paths]
    classes = set(labels)
    below_classes = all(parts and folded(parts[0]) in classes for parts in folders)
    for depth in range(max(map(len, folders))):
        names = [folded(parts[depth]) if depth < len(parts) else "" for parts in folders]
        names = ["" if name in SPLITS or PART_FOLDER.fullmatch(name) else name for name in names]
        pairs = {(name, label) for name, label in zip(names, labels, strict=True) if name and name not in classes}
        if max(Counter(label for _, label in pairs).values(), default=0) < 2:
            continue
        if not below_classes and len({name for name, _ in pairs}) < MIN_GROUPS:
            continue
        example = next(path for path, name in zip(paths, names, strict=True) if name)
        evidence = f"The files are in folders that may be people's, as in {example[:80]}."
        if depth == 1 and all(len(parts) == 2 for parts in folders):
            return _sign("folder", evidence, "--unit folder", names, False)
        pattern = "^" + "[^/]*/" * depth + "([^/]+)/"
        return _sign(PERSON, evidence, f"--unit-pattern {shlex.quote(pattern)}", names, False)
    return None


def _counts_each_class(known: Sequence[tuple[str, str]]) -> bool:
    """Whether these (id, label) pairs only number each class's files, from 0 or 1 and without a gap."""
    numbers = defaultdict(list)
    for key, label in known:
        digits = re.search(r"\d{1,9}$", key)
        if digits is None:
            return False
        numbers[label].append(int(digits[0]))
    return all(min(own) <= 1 and len(own) == len(set(own)) == max(own) - min(own) + 1 for own in numbers.values())


def _prefix_sign(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    """Starts of names that several files share. A counter that starts again in each class is no id."""
    for pattern in _NAME_PREFIXES:
        ids = _first_groups(pattern, paths)
        known = [(key, label) for key, label in zip(ids, labels, strict=True) if key]
        groups = len({key for key, _ in known})
        if 2 * len(known) < len(paths) or groups < max(MIN_GROUPS, 2 * len(set(labels)) + 1):
            continue
        if _is_shared([key for key, _ in known]) and not _counts_each_class(known):
            return _pattern_sign(pattern, paths, ids, False)
    return None


def sign_in_paths(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    """`paths` have / between their names, and `labels` are their records' folded labels."""
    if not any(paths):
        return None
    return (
        _keyword_sign(paths, labels)
        or _folder_sign(paths, labels)
        or _roboflow_sign(paths)
        or _prefix_sign(paths, labels)
    )


def suggested_unit_pattern(paths: Sequence[str]) -> str:
    """A flag for paths that `--unit folder` does not fit."""
    some = paths[:5000]
    sign = sign_in_paths(some, [""] * len(some))
    if sign and sign.name == PERSON:
        return sign.flag
    return r"--unit-pattern '(patient\d+)'"


def _dicom_sign(origins: Sequence[Origin], in_paths: Sign | None) -> Sign:
    """The PatientIDs, with a question if they cannot be trusted to tell the people apart."""
    ids = [unit_key(origin.patient or "") for origin in origins]
    sign = Sign(PATIENT_ID, f"--unit {PATIENT_ID}", ids, certain=True, question=None)
    fix = "Say whose each file is with --unit or --unit-pattern, or add --unit record if single images are meant."
    missing = [origin.path for origin, key in zip(origins, ids, strict=True) if not key]
    if missing:
        cause = f"{len(missing):,} of the {len(ids):,} images have no {PATIENT_ID}, such as {missing[0][:80]}."
        return replace(sign, certain=len(missing) < len(ids), question=f"{cause} {fix}")
    if len(set(ids)) == 1:
        return replace(sign, certain=False, question=f"All the images have the same {PATIENT_ID}. {fix}")
    if in_paths and in_paths.certain:
        patients = defaultdict(set)
        for person, patient in zip(in_paths.ids, ids, strict=True):
            patients[person].add(patient)
        if any(len(own_ids) > 1 for person, own_ids in patients.items() if person):
            cause = f"One person's files seem to have different values of {PATIENT_ID}."
            return replace(in_paths, question=f"{cause} {fix}")
    return sign


def find_people(
    origins: Sequence[Origin], labels: Sequence[str], watched: Mapping[str, str], expected_unit: str | None
) -> Sign | None:
    """How the records name their people, if they do. `watched` says what each candidate is: a column, say."""
    columns = {name: [origin.cells.get(name, "") for origin in origins] for name in watched}
    in_columns = sign_in_columns(columns, next(iter(watched.values()), "column"), expected_unit)
    if in_columns and in_columns.certain:
        return in_columns
    in_paths = sign_in_paths([origin.path for origin in origins], labels)
    if in_paths and in_paths.name == expected_unit:
        in_paths = replace(in_paths, certain=True)
    if any(origin.patient is not None for origin in origins):
        return _dicom_sign(origins, in_paths)
    return in_columns or in_paths


def is_id_of_person(name: str) -> bool:
    return bool(re.fullmatch(_PERSON_IN_PATH, name.strip()))
