"""Reading a folder of images or of text files, whose paths give the labels and perhaps the units."""

from collections.abc import Iterator

from privateset.datasets.encodings import decoded, encoding_of, is_legacy
from privateset.datasets.files import MASK, SeenFiles, matched
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images.workers import PendingImage, add_entries
from privateset.datasets.limits import MAX_CELL
from privateset.datasets.options import ReadOptions
from privateset.datasets.records.collectors import ImageCollector, TextCollector
from privateset.datasets.records.units import Origin
from privateset.datasets.result import ReadRecords
from privateset.datasets.spec import Folder
from privateset.system.labelling import Modality

_MASK = BadRecordError(
    "The file is a mask of the image beside it. Only a label for each whole image is read, so move the masks away."
)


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
        if folder.has_masks and MASK.search(name):
            findings.bad_record(_MASK, place)
            continue
        try:
            file = f"{folder.root}/{name}"
            label = _label_of(name, place, options)
            unit = _unit_of(name, place, options)
            if seen.is_new(file, label, unit, place):
                yield PendingImage(file, place, label, unit, Origin(path=name))
        except BadRecordError as error:
            findings.bad_record(error, place)


def text_of_file(path: str, place: str, options: ReadOptions, findings: Findings) -> str:
    """One file's text. Its encoding follows from that file alone."""
    try:
        with open(path, "rb") as file:
            content = file.read(4 * MAX_CELL + 4)
        encoding = options.encoding or encoding_of(content, place)
        text = decoded(content, encoding)
    except (OSError, UnicodeError) as error:
        raise BadRecordError(f"The file cannot be read as text ({type(error).__name__}). Replace it.") from None
    if is_legacy(encoding) and not options.encoding:
        findings.notice(f"{{count}} files are not UTF-8, and were read as {encoding}. --encoding overrules that.")
    return text


def _read_texts(folder: Folder, options: ReadOptions, findings: Findings) -> ReadRecords:
    label_names = () if options.no_labels else options.label_column[:1] or ("label",)
    collector = TextCollector(options, findings, label_names)
    for entry in _entries(folder, options, findings):
        with findings.record(entry.place):
            text = text_of_file(str(entry.image), entry.place, options, findings)
            labels = [entry.label] if label_names else []
            collector.add(text, labels, entry.unit, entry.place, entry.origin)
    return collector.finish()


def read_folder(folder: Folder, options: ReadOptions, findings: Findings) -> ReadRecords:
    if folder.modality == Modality.TEXT:
        return _read_texts(folder, options, findings)
    collector = ImageCollector(options, findings, expected=len(folder.files))
    add_entries(collector, _entries(folder, options, findings), folder.unit_tag)
    return collector.finish()
