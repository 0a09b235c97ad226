"""Whether the classes that were found in the data can be published, and are classes at all."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from privateset.datasets.convert.labels import HOW_TO_BIN, listed_labels
from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.labels import MIN_UNITS, Classified
from privateset.datasets.records.units import Origin
from privateset.system.errors import listed
from privateset.system.grades import as_number, in_numeric_order
from privateset.system.labelling import Labelling, class_count, folded
from privateset.system.options import MAX_CLASSES

# A name with one of these is suspect if any of its parts is a class.
_SURE_SEPARATORS = "|;"
# These also occur inside names, so all the parts must be classes.
_POSSIBLE_SEPARATORS = ",+#"
# A label with more numeric values than this may be a measurement, if they are at least this share of its values.
MAX_GRADES = 12
NUMERIC_SHARE = 0.9


def rare_class_cause(noun: str, column: str = "") -> str:
    where = f" in {column}" if column else ""
    flag = f"--classes {column}=a,b,c" if column else "--classes a,b,c"
    return (
        f"A class{where} has fewer than {MIN_UNITS} {noun}. Class names are published, and a rare one may be a typo "
        f"or a person's name. Correct it, or declare all the classes with {flag}."
    )


def _separator_in(name: str, classes: set[str]) -> str | None:
    """The value for `--label-separator`, if this class's name looks like several labels in one cell."""
    if listed_labels(name) is not None and re.search(r"""['",]|^\[[\d\s]*\]$""", name):
        return ","
    for separator in _SURE_SEPARATORS + _POSSIBLE_SEPARATORS:
        are_classes = [folded(part) in classes for part in name.split(separator) if part.strip()]
        if len(are_classes) > 1 and (all(are_classes) or (separator in _SURE_SEPARATORS and any(are_classes))):
            return separator
    return None


def _units_by_class(classified: Classified, owner: Tensor | None) -> list[int]:
    classes = len(classified.classes)
    entry_units = classified.rows if owner is None else owner[classified.rows]
    distinct_pairs = (entry_units * classes + classified.labels).unique()
    return (distinct_pairs % classes).bincount(minlength=classes).tolist()


def _are_measurements(classified: Classified, owner: Tensor | None) -> bool:
    """Whether the labels are many numbers. Classes that are only numbered are whole, few enough, and none is rare."""
    numbers = [as_number(name.replace(",", ".")) for name in classified.classes]
    known = [number for number in numbers if number is not None]
    if len(known) <= MAX_GRADES or len(known) < NUMERIC_SHARE * len(numbers):
        return False
    are_whole = all(number.is_integer() for number in known)
    return not are_whole or len(known) > MAX_CLASSES or min(_units_by_class(classified, owner)) < MIN_UNITS


def _check_rare_classes(
    classified: Classified, column: str, owner: Tensor | None, options: ReadOptions, findings: Findings
) -> None:
    classes = classified.classes
    units = _units_by_class(classified, owner)
    examples = dict(zip(classified.spellings.values(), classified.first_places, strict=True))
    rare = [
        f"{name!r} has {count}, such as {examples[name]}"
        for name, count in zip(classes, units, strict=True)
        if count < MIN_UNITS and folded(name) not in options.vetted_classes
    ]
    if not rare:
        return
    if owner is None:
        findings.refuse(rare_class_cause("records", column), *rare)
    elif options.unit:
        findings.refuse(rare_class_cause("people", column), *rare)
    else:  # The unit is DICOM's PatientID or the volume, of which the user has yet to hear.
        noun = "patients or volumes" if options.slices else "patients"
        findings.ask(f"{rare_class_cause(noun, column)} {rare[0]}.")


def check_classes(
    classified: Classified, column: str, owner: Tensor | None, options: ReadOptions, findings: Findings
) -> None:
    """Check classes that were not declared. `column` is their column's name, if there are several."""
    classes = classified.classes
    known = set(map(folded, classes))
    if not known <= options.vetted_classes and _are_measurements(classified, owner):
        findings.refuse(
            f"The label has {len(classes):,} different numbers. {HOW_TO_BIN} If each is a class, declare them all with "
            "--classes."
        )
        return
    if options.ordered and in_numeric_order(classes) is None:
        findings.refuse(
            f"The classes are not numbers, so --ordered needs --classes, from the lowest to the highest. "
            f"They are {listed(classes, 12)}."
        )
        return
    for name in classes:
        separator = _separator_in(name, known)
        if separator is not None:
            findings.refuse(
                f"The label {name!r} looks like several labels in one. If it is, add --label-separator "
                f"{shlex.quote(separator)}. If it is one class, declare all the classes with --classes a,b,c."
            )
            return
    if not 2 <= len(classes) <= MAX_CLASSES:
        where = f" in {column}" if column else ""
        findings.refuse(
            f"The number of classes{where} is {len(classes):,}, and must be 2 to {MAX_CLASSES:,}. "
            "Check that the labels, or the folders directly under the path, are the classes."
        )
        return
    _check_rare_classes(classified, column, owner, options, findings)


def tell_of_spellings(classified: Classified, findings: Findings) -> None:
    """Note the spellings that were merged, and the declared classes that no record has."""
    spellings = defaultdict(list)
    for spelling, name in classified.spellings.items():
        spellings[name].append(spelling)
    for name, variants in spellings.items():
        if len(variants) > 1:
            findings.notice(f"The labels {sorted(variants)} were read as one class, {name!r}.")
    absent = [repr(name) for name in classified.classes if name not in spellings]
    if absent:
        findings.notice(f"No record has the class {', '.join(absent)}.")


def check_combinations(labelling: Labelling, findings: Findings) -> None:
    combinations = class_count(labelling.columns)
    if len(labelling.columns) > 1 and combinations > MAX_CLASSES:
        findings.refuse(
            f"The label columns have {combinations:,} combinations, and the limit is {MAX_CLASSES:,}. "
            "Use fewer columns."
        )


def check_classes_are_not_patients(
    classified: Classified, origins: Sequence[Origin], options: ReadOptions, findings: Findings
) -> None:
    """Ask about a class that holds one patient's DICOM files alone, since its name may be theirs."""
    if options.declares_classes or options.multi_label or not origins:
        return
    patients = defaultdict(set)
    for origin, label in zip(origins, classified.labels.tolist(), strict=True):
        patients[classified.classes[label]].add(origin.patient)
    everyone = {origin.patient for origin in origins}
    alone = [name for name, ids in patients.items() if len(ids) == 1 and all(ids)]
    if alone and len(everyone) > 1:
        findings.ask(
            f"The class {min(alone)!r} holds one patient's files alone, so its name may be theirs, and class "
            "names are published. Sort the files into one folder for each class, or give a table of their labels. "
            "If these are classes, declare them with --classes a,b,c."
        )
