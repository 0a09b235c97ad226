"""Signs that data names its people: in the name of a column or an array, or in its files' paths.

A sign never changes how a record is read. It makes a run ask for `--unit`, and groups the records that are scored.
"""

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from privateset.datasets.labels import unit_key
from privateset.datasets.paths import PART_FOLDER, SPLITS
from privateset.system.labelling import folded
from privateset.system.people import NameKind, kind_of_name

# Ids are shared if there are at least this many records for each.
SHARED_RATIO = 1.1
# A few shared values are likelier to be categories than people.
MIN_GROUPS = 10
# A word such as "patient" with a number counts if it is in this share of the paths.
KEYWORD_SHARE = 0.1

_NUMBER = r"[-_ ]?(?:id|no)?[-_ ]?\d+"
_PERSON_IN_PATH = rf"(?i)(?<![a-z])((?:patient|person|subject|participant|customer|client|donor|mrn){_NUMBER})"
_PERHAPS_PERSON_IN_PATH = rf"(?i)(?<![a-z])((?:subj?|pat|pt|pid|p|case|user){_NUMBER})"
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
        evidence: What was seen, as the start of a sentence.
        flag: The flag that makes it the unit.
        ids: Each record's id, which is empty where it is unknown. There are none if the ids cannot be read.
        certain: Whether these are surely people, and not only groups of records.
    """

    name: str
    evidence: str
    flag: str
    ids: Sequence[str]
    certain: bool

    @property
    def question(self) -> str:
        return (
            f"{self.evidence} A person with several records is protected far less than ε says, unless they are the "
            f"unit. Add {self.flag} to protect people, or --unit record if single records are meant."
        )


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
    return Sign(chosen, evidence, f"--unit {shlex.quote(chosen)}", ids[chosen], certain)


def _first_groups(pattern: str, paths: Sequence[str]) -> list[str]:
    search = re.compile(pattern).search
    return [unit_key(match[1]) if (match := search(path)) else "" for path in paths]


def _pattern_sign(pattern: str, paths: Sequence[str], ids: Sequence[str], certain: bool) -> Sign:
    example = next(path for path, found in zip(paths, ids, strict=True) if found)
    evidence = f"The paths seem to hold people's ids, as in {example[:80]}."
    return Sign("person", evidence, f"--unit-pattern {shlex.quote(pattern)}", ids, certain)


def _keyword_sign(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    for pattern, certain in ((_PERSON_IN_PATH, True), (_PERHAPS_PERSON_IN_PATH, False)):
        ids = _first_groups(pattern, paths)
        # In a class named "person", person_12.png is only its twelfth file.
        known = [
            (found, label)
            for found, label in zip(ids, labels, strict=True)
            if found and re.sub(_NUMBER, "", found) not in re.split(r"[\W_]", label)
        ]
        if len(known) < KEYWORD_SHARE * len(paths) or len({found for found, _ in known}) < 2:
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
            return Sign("folder", evidence, "--unit folder", names, False)
        pattern = "^" + "[^/]*/" * depth + "([^/]+)/"
        return Sign("person", evidence, f"--unit-pattern {shlex.quote(pattern)}", names, False)
    return None


def _counts_each_class(known: Sequence[tuple[str, str]]) -> bool:
    """Whether these (id, label) pairs only number each class's files, from 0 or 1 and without a gap."""
    numbers = defaultdict(list)
    for found, label in known:
        digits = re.search(r"\d{1,9}$", found)
        if digits is None:
            return False
        numbers[label].append(int(digits[0]))
    return all(min(own) <= 1 and len(own) == len(set(own)) == max(own) - min(own) + 1 for own in numbers.values())


def _prefix_sign(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    """Starts of names that several files share. A counter that starts again in each class is no id."""
    for pattern in _NAME_PREFIXES:
        ids = _first_groups(pattern, paths)
        known = [(found, label) for found, label in zip(ids, labels, strict=True) if found]
        groups = len({found for found, _ in known})
        if 2 * len(known) < len(paths) or groups < max(MIN_GROUPS, 2 * len(set(labels)) + 1):
            continue
        if _is_shared([found for found, _ in known]) and not _counts_each_class(known):
            return _pattern_sign(pattern, paths, ids, False)
    return None


def sign_in_paths(paths: Sequence[str], labels: Sequence[str]) -> Sign | None:
    """`paths` have / between their names, and `labels` are their records' folded labels."""
    if not any(paths):
        return None
    return _keyword_sign(paths, labels) or _folder_sign(paths, labels) or _prefix_sign(paths, labels)


def is_id_of_person(name: str) -> bool:
    return bool(re.fullmatch(_PERSON_IN_PATH, name.strip()))
