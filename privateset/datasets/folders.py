"""Reading a folder of images or of text files, whose paths give the labels and perhaps the units."""

from collections.abc import Iterator

from privateset.datasets.convert.texts import text_of_file
from privateset.datasets.files import SeenFiles, matched
from privateset.datasets.findings import Findings
from privateset.datasets.images.workers import PendingImage, add_entries
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import Collector, ImageCollector, TextCollector
from privateset.datasets.records.units import Origin
from privateset.datasets.spec import Folder
from privateset.system.labelling import Modality


def _label_of(name: str, place: str, options: ReadOptions) -> str:
    if options.label_pattern:
        return matched("--label-pattern", options.label_pattern, (name, place))
    if options.no_labels:
        return ""
    return name.partition("/")[0]


def _unit_of(name: str, place: str, options: ReadOptions) -> str | None:
    if options.unit_pattern:
        return matched("--unit-pattern", options.unit_pattern, (name, place))
    if options.by_folder:
        _, person, _ = name.split("/")
        return person
    return None


def _entries(folder: Folder, options: ReadOptions, findings: Findings) -> Iterator[PendingImage]:
    seen = SeenFiles(options, findings)
    for name in folder.files:
        place = folder.split + name
        with findings.record(place):
            file = f"{folder.root}/{name}"
            label = _label_of(name, place, options)
            unit = _unit_of(name, place, options)
            if seen.is_new(file, label, unit, place):
                yield PendingImage(file, place, label, unit, Origin(path=name))


def _read_texts(folder: Folder, options: ReadOptions, findings: Findings) -> Collector:
    label_names = () if options.no_labels else options.label_column[:1] or ("label",)
    collector = TextCollector(options, findings, label_names)
    for entry in _entries(folder, options, findings):
        with findings.record(entry.place):
            text = text_of_file(str(entry.image), entry.place, options, findings)
            labels = [entry.label] if label_names else []
            collector.add(text, labels, entry.unit, entry.place, entry.origin)
    return collector


def read_folder(folder: Folder, options: ReadOptions, findings: Findings) -> Collector:
    if folder.modality == Modality.TEXT:
        return _read_texts(folder, options, findings)
    collector = ImageCollector(options, findings, expected=len(folder.files))
    add_entries(collector, _entries(folder, options, findings), folder.unit_tag)
    return collector
