"""The holder's figures on copies, and on what two sets have in common. They are not private, and reach no release."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from privateset.datasets.findings import holder_log
from privateset.datasets.records.identity import hashes, names_of, owners
from privateset.datasets.result import ReadRecords
from privateset.models.label_tasks import is_multi_label
from privateset.privacy.records import Records


def label_entries(y: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the class of each label of each record. Unlike multi-hot rows, these do not grow with the classes."""
    if is_multi_label(y):
        rows, labels = y.nonzero().T
        return rows, labels
    return torch.arange(len(y)), y


def units_by_class(records: Records) -> list[int]:
    """How many units have a record of each class."""
    classes = len(records.classes)
    rows, labels = label_entries(records.y)
    distinct_pairs = (owners(records)[rows] * classes + labels).unique()
    return (distinct_pairs % classes).bincount(minlength=classes).tolist()


def class_sizes(records: Records) -> tuple[float, ...]:
    """What the noisy histogram estimates: each unit's weight of 1 is shared among the labels of its records."""
    rows, labels = label_entries(records.y)
    units = owners(records)[rows]
    weights = 1 / units.bincount().double()[units]
    return tuple(labels.bincount(weights, minlength=len(records.classes)).clamp(min=1).tolist())


def sets_of_copies(records: Records) -> list[list[int]]:
    rows: dict[bytes, list[int]] = defaultdict(list)
    for row, content in enumerate(hashes(records)):
        rows[content].append(row)
    return [same for same in rows.values() if len(same) > 1]


def count_copies(records: Records) -> dict[str, int]:
    """The surplus copies, and how many of them are there only because of another class, or another unit."""
    sets = sets_of_copies(records)
    names = list(names_of(records))
    units = owners(records).tolist()
    units_of_sets = [len({units[row] for row in rows}) for rows in sets]
    return {
        "duplicates": sum(len(rows) - 1 for rows in sets),
        "duplicates_across_classes": sum(len({names[row] for row in rows}) - 1 for rows in sets),
        "duplicates_across_units": sum(count - 1 for count in units_of_sets),
        "most_units_of_a_record": max(units_of_sets, default=1),
    }


def count_overlap(train: Records, test: Records) -> dict[str, int]:
    """How many of the test records are training records and, if both have units, how many of its units are too."""
    known = set(hashes(train))
    counts = {"test_records": len(test.y), "overlap": sum(content in known for content in hashes(test))}
    if train.unit_ids and test.unit_ids:
        counts["test_units"] = test.units
        counts["unit_overlap"] = len(set(train.unit_ids).intersection(test.unit_ids))
    return counts


def overlap_in_words(counts: Mapping[str, int], train: str, test: str) -> str | None:
    """What `count_overlap` found, if anything. `train` and `test` name the two sets."""
    shared = []
    if counts.get("overlap"):
        shared.append(f"{counts['overlap']:,} of the {counts['test_records']:,} records")
    if counts.get("unit_overlap"):
        shared.append(f"{counts['unit_overlap']:,} of the {counts['test_units']:,} units")
    if not shared:
        return None
    return (
        f"The sets overlap: {' and '.join(shared)} of {test} are also in {train}. `privateset split` makes two sets "
        "with no person or copy in both."
    )


def without_overlap(train: Records | None, test: ReadRecords, train_flag: str, test_flag: str) -> ReadRecords:
    """The test records that are neither training records nor a training unit's. If there are none, all are kept."""
    if train is None:
        return test
    overlap = overlap_in_words(count_overlap(train, test), train_flag, test_flag)
    if overlap is None:
        return test
    known_contents = set(hashes(train))
    rows = [row for row, content in enumerate(hashes(test)) if content not in known_contents]
    if test.unit_ids:
        known_units = set(train.unit_ids)
        units = owners(test).tolist()
        rows = [row for row in rows if test.unit_ids[units[row]] not in known_units]
    if not rows:
        holder_log.warning(
            f"{overlap} Nothing is held out, so these are results on the training data: scores flatter, and attacks "
            "look weaker than they are."
        )
        return test
    holder_log.warning(f"{overlap} Only the other {len(rows):,} records are used.")
    return test.select(rows)


def copies_in_words(counts: Mapping[str, int], by_record: bool) -> str:
    """What `count_copies` found, and what to do about it."""
    if not counts["duplicates"]:
        return "No record is a copy of another."
    text = f"{counts['duplicates']:,} records are copies of others."
    if by_record:
        text += " Copies with one label count once in every run."
    if counts["duplicates_across_classes"]:
        text += f" {counts['duplicates_across_classes']:,} have another label than their twin: correct those."
    if not by_record and counts["duplicates_across_units"]:
        text += (
            f" {counts['duplicates_across_units']:,} are in another unit than their twin. If that is one person under "
            f"several ids, it weakens the guarantee: someone in {counts['most_units_of_a_record']:,} units is "
            "protected only at that many times ε. Give each person one id."
        )
    return text
