"""What `--describe` says of the classes. It is public, as their names are."""

import logging
from collections.abc import Mapping

from privateset.system.errors import InputError, listed
from privateset.system.labelling import Labelling, as_words, folded

_log = logging.getLogger("privateset")


def used_descriptions(descriptions: Mapping[str, str] | None, labelling: Labelling) -> dict[str, str] | None:
    """The description of each label that has one, under the label's own spelling. The others are never published."""
    if descriptions is None:
        return None
    by_folded_label = {folded(label): description for label, description in descriptions.items()}
    labels = [label for values in labelling.columns.values() for label in values]
    if not labels:
        raise InputError("The texts have no labels, so there is nothing to describe. Leave out --describe.")
    used = {label: by_folded_label[folded(label)] for label in labels if folded(label) in by_folded_label}
    if not used:
        raise InputError(
            f"--describe has the labels {listed(list(descriptions))}, and none is among the classes, which are "
            f"{listed(labels)}. Spell them as the data does."
        )
    undescribed = [label for label in labels if label not in used]
    if undescribed:
        _log.warning(f"--describe has no row for {listed(undescribed)}, so only those names are used.")
    return used


def described(labelling: Labelling, descriptions: Mapping[str, str] | None) -> Labelling:
    """The same columns, with each label's description in its place."""
    known = descriptions or {}
    columns = {name: [known.get(label, label) for label in labels] for name, labels in labelling.columns.items()}
    return Labelling(columns)


def class_texts(labelling: Labelling, descriptions: Mapping[str, str] | None) -> list[str]:
    """Each class as an encoder should read it: its labels' descriptions, or else their names."""
    return [", ".join(map(as_words, row)) for row in described(labelling, descriptions).rows]


def class_descriptions(labelling: Labelling, descriptions: Mapping[str, str] | None) -> list[str]:
    """Each class's descriptions alone. A class that has none gets an empty text."""
    known = descriptions or {}
    return [", ".join(known[label] for label in row if label in known) for row in labelling.rows]
