"""The reading settings that a folder from `split` carries, so that no flag has to be typed again."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from privateset.datasets.findings import Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.result import ReadRecords
from privateset.migrations.splits import question_about_split_without_settings, upgraded_split_settings
from privateset.system.errors import InputError
from privateset.system.files import to_json, versioned_json
from privateset.system.labelling import folded

FORMAT = 2
SPLIT_NOTE = "PRIVATE-split.md"
SPLIT_SETTINGS = "PRIVATE-split.settings"
# These flags say where in the data a record's parts are. A split's tables have them in places of their own.
_LAYOUT_FLAGS = (
    *("unit", "unit_pattern", "encoding", "text_column", "label_column", "image_column", "images", "columns"),
    *("label_pattern", "labels", "one_hot", "uncertain", "label_separator"),
)


def _as_json(value: object) -> object:
    return json.loads(json.dumps(value, default=os.fspath))


def write_settings(
    folder: Path, keywords: Mapping[str, Any], source: ReadRecords, classes: Sequence[str], converted: bool
) -> None:
    """`keywords` read the tables, `classes` passed the checks before the split, and images may be `converted`."""
    source_flags = source.options.pick(*_LAYOUT_FLAGS)
    source_flags |= {name: value for name, value in source.column_flags.items() if not source_flags[name]}
    content = {
        "format": FORMAT,
        "keywords": keywords,
        "source": _as_json(source_flags),
        "classes": classes,
        "converted": converted,
    }
    (folder / SPLIT_SETTINGS).write_text(to_json(content), encoding="utf-8")


def _without_flags_of_source(given: ReadOptions, source_flags: Mapping[str, object]) -> ReadOptions:
    """One settings file serves the data and its split, so flags that only repeat how the data was read are dropped.

    Any other flag is obeyed. A unit that the split was not made with must never be passed over.
    """
    unset = ReadOptions()
    repeated = [name for name in _LAYOUT_FLAGS if _as_json(getattr(given, name)) == source_flags.get(name)]
    if given.unit_pattern != source_flags.get("unit_pattern"):
        repeated = [name for name in repeated if name != "unit"]
    return replace(given, **unset.pick(*repeated))


def _completed(given: ReadOptions, kept: ReadOptions) -> ReadOptions:
    """The split's settings, wherever the user gave none of that kind."""
    if kept.slices and (given.slices not in (None, kept.slices) or given.axis not in (None, kept.axis)):
        raise InputError("The split holds only the slices that it took. For other --slices or --axis, split again.")
    options = replace(
        given,
        size=given.size or kept.size,
        channels=given.channels or kept.channels,
        range=given.range or kept.range,
        bands=given.bands or kept.bands,
        slices=given.slices or kept.slices,
        axis=kept.axis if kept.slices else given.axis,
        ordered=given.ordered or kept.ordered,
        bins=given.bins or kept.bins,
    )
    if not (given.unit or given.by_record):
        options = replace(options, unit=kept.unit, by_record=kept.by_record)
    if not given.image_column:
        options = replace(options, text_column=given.text_column or kept.text_column)
    if not (given.label_column or given.labels or given.label_separator or given.label_pattern or given.no_labels):
        options = replace(
            options,
            label_column=kept.label_column,
            labels=kept.labels,
            label_separator=kept.label_separator,
            no_labels=kept.no_labels,
            multi_label=given.multi_label or kept.multi_label,
        )
    if not (given.classes or given.values or options.no_labels) and options.label_column == kept.label_column:
        options = replace(options, classes=kept.classes, values=kept.values)
    return options


def is_split(path: Path) -> bool:
    """Whether `path` is a split's folder or one of its tables."""
    folder = path.parent if path.name in ("train.csv", "test.csv") else path
    return os.path.isfile(folder / SPLIT_NOTE)


def with_split_settings(path: Path, options: ReadOptions, findings: Findings) -> ReadOptions:
    """The options for `path`, with those that it carries if it is a split."""
    if not is_split(path):
        return options
    folder = path if path.is_dir() else path.parent
    if not (folder / SPLIT_SETTINGS).is_file():
        findings.ask(question_about_split_without_settings(folder, SPLIT_SETTINGS))
        return options
    with versioned_json(folder / SPLIT_SETTINGS, FORMAT, "Run privateset split again.") as stored:
        content = upgraded_split_settings(stored)
        options = _completed(_without_flags_of_source(options, content["source"]), ReadOptions.of(content["keywords"]))
        vetted = frozenset(map(folded, content["classes"]))
        return replace(options, vetted_classes=vetted, converted=bool(content["converted"]))
