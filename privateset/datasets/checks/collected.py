"""Every check of what a reader collected. Each only adds to the findings, or raises."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from privateset.datasets.checks.classes import (
    check_classes,
    check_classes_are_not_patients,
    check_combinations,
    tell_of_spellings,
)
from privateset.datasets.checks.contrast import check_contrast
from privateset.datasets.checks.people import Sign, columns_that_may_name_people, find_people
from privateset.datasets.checks.shapes import check_shapes
from privateset.datasets.findings import Findings
from privateset.datasets.records.collectors import Collector, ImageCollector, TextCollector
from privateset.datasets.records.labels import Classified
from privateset.datasets.result import ReadRecords
from privateset.datasets.spec import ImageTable, Layout, Npz, TextTable
from privateset.system.errors import InputError
from privateset.system.labelling import Modality, folded


def _watched(layout: Layout, collector: Collector) -> dict[str, str]:
    """The names in the origins' cells that may name people, each with what a message calls it."""
    if isinstance(layout, TextTable | ImageTable):
        columns = [name for file in layout.files for name in file.other_columns]
        return dict.fromkeys(columns_that_may_name_people(columns, layout.roles, collector.options), "column")
    if isinstance(layout, Npz):
        return dict.fromkeys(layout.people, "array")
    return {name: "key" for origin in collector.origins for name in origin.cells}


def sign_of_people(layout: Layout, collector: Collector) -> Sign | None:
    """How the collected records name their people, if they do."""
    labels = [""] * len(collector.origins)
    if labels and collector.columns and not collector.options.multi_label:
        labels = [folded(label) for label in collector.columns[0].as_written()]
    # That the slices of one volume share their path is no sign of anything.
    slices = collector.options.slices or 1
    watched = _watched(layout, collector)
    sign = find_people(collector.origins[::slices], labels[::slices], watched, collector.options.expected_unit)
    if sign is None:
        return None
    return replace(sign, ids=[person for person in sign.ids for _ in range(slices)])


def _check_labels(collector: Collector, owner: Tensor | None, classified: Sequence[Classified]) -> None:
    options = collector.options
    findings = collector.findings
    for column, settled in zip(collector.columns, classified, strict=True):
        tell_of_spellings(settled, findings)
        if not column.declared and (collector.count or options.multi_label):
            check_classes(settled, column.name, owner, options, findings)
    if options.multi_label and classified:
        unlabelled = collector.count - len(classified[0].rows.unique())
        findings.notice("{count} records have no label, and count as having none.", unlabelled)


def check_collected(collector: Collector, owner: Tensor | None, classified: Sequence[Classified]) -> None:
    """Check the records before they are put together. `classified` has the classes of each label column."""
    findings = collector.findings
    if isinstance(collector, ImageCollector):
        check_shapes(collector.shapes, collector.shape_examples, findings)
    _check_labels(collector, owner, classified)
    if isinstance(collector, TextCollector):
        noun = "text"
        check_combinations(collector.labelling(classified), findings)
    else:
        noun = "image"
        check_classes_are_not_patients(classified[0], collector.origins, collector.options, findings)
    if not collector.count and not findings.refused:
        findings.refuse(f"It holds no usable {noun}. Check the path; docs/inputs.md lists what can be read.")


def check_records(records: ReadRecords, findings: Findings) -> None:
    """Check the records as a run will get them."""
    if records.modality == Modality.IMAGE:
        check_contrast(records.x.numpy(), records.options, findings)
    elif len(set(records.classes)) < len(records.classes):
        raise InputError("Two combinations of labels have one name, since a label holds ' | '. Rename that label.")
