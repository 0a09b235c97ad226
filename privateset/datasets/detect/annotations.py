"""Masks, boxes and entity spans. Only a label for each whole record is read, so they are refused by name."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from privateset.datasets.options import ReadOptions
from privateset.system.errors import InputError
from privateset.system.labelling import folded

_FOR_IMAGES = (
    "Only a label for each whole image is read. Crop each object to an image of its own, with --unit naming its source "
    "or person, or give a table of path and label."
)
_FOR_TEXTS = (
    "Only a label for each whole text is read. Give each text one, such as the kinds of entity that it holds, in a "
    "table of text and label."
)
# A table that has all the columns of one of these sets, without their marks, has boxes.
_BOX_COLUMNS = (
    {"xmin", "ymin", "xmax", "ymax"},
    {"x1", "y1", "x2", "y2"},
    {"x", "y", "width", "height"},
    {"x", "y", "w", "h"},
    {"bbox"},
    {"bboxes"},
    {"boxes"},
)
_MASK_COLUMNS = {"mask", "masks", "maskpath", "segmentation", "encodedpixels", "rle"}
_SPAN_COLUMNS = {"spans", "entities", "ents", "nertags", "ner"}
# In a label's cell: Label Studio's regions, and doccano's [[start, end, "KIND"]] or tags such as B-PER.
_BOX_IN_CELL = re.compile(r"""^\[\s*\{.*["'](rectangle|polygon|brush|keypoint)labels["']""", re.DOTALL)
_SPAN_IN_CELL = re.compile(
    r"""^\[\s*(\{.*["']start["']|[\[(](\s*"?\d+"?\s*,){2})|(?<!\S)O\s+B-[A-Z]+(?!\S)""", re.DOTALL
)
_YOLO_LINE = re.compile(r"\d+( +[01]?\.\d+(e-\d+)?| +[01]){4,}")
_FILES_TRIED = 5
_CHARACTERS_TRIED = 4000


def refuse_annotated_columns(path: Path, columns: Collection[str], options: ReadOptions) -> None:
    """For a table that lacks the columns of labelled records, or whose user has not said which column is the label."""
    if options.label_column or options.labels or options.label_pattern or options.no_labels:
        return
    names = {re.sub(r"[\W_]", "", folded(column)) for column in columns}
    own_label = "If a column labels each whole record, name it with --label-column."
    if any(box <= names for box in _BOX_COLUMNS):
        raise InputError(f"{path} holds boxes. {_FOR_IMAGES} {own_label}")
    if "label" in names:  # Masks or spans beside a label are only further columns.
        return
    if names & _MASK_COLUMNS:
        raise InputError(f"{path} lists masks. {_FOR_IMAGES} {own_label}")
    if names & _SPAN_COLUMNS or {"tokens", "tags"} <= names or {"start", "end"} <= names:
        raise InputError(f"{path} holds entity spans. {_FOR_TEXTS} {own_label}")


def refuse_annotations_as_labels(path: Path, cells: Sequence[str]) -> None:
    """`cells` are the first of a label column."""
    if 2 * sum(bool(_BOX_IN_CELL.search(cell.strip())) for cell in cells) > len(cells):
        raise InputError(f"The labels of {path} are boxes or masks. {_FOR_IMAGES}")
    if 2 * sum(bool(_SPAN_IN_CELL.search(cell.strip())) for cell in cells) > len(cells):
        raise InputError(f"The labels of {path} are entity spans. {_FOR_TEXTS}")


def _start_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_CHARACTERS_TRIED)


def refuse_annotation_files(root: Path, names: Sequence[str]) -> None:
    """For a folder whose subfolders do not look like classes. `names` are all its files."""

    def starts_of(suffix: str) -> list[str]:
        with_suffix = [name for name in names if name.lower().endswith(suffix)]
        return [_start_of(root / name) for name in with_suffix[:_FILES_TRIED]]

    if any(_YOLO_LINE.fullmatch(start.partition("\n")[0].strip()) for start in starts_of(".txt")):
        raise InputError(f"{root} holds boxes, in YOLO's format. {_FOR_IMAGES}")
    if any("<bndbox>" in start for start in starts_of(".xml")):
        raise InputError(f"{root} holds boxes, in Pascal VOC's format. {_FOR_IMAGES}")
    if any('"shapes"' in start for start in starts_of(".json")):
        raise InputError(f"{root} holds boxes or masks, in LabelMe's format. {_FOR_IMAGES}")
    if any(re.match(r"T\d+\t\S+ \d+ \d+", start) for start in starts_of(".ann")):
        raise InputError(f"{root} holds entity spans, in brat's format. {_FOR_TEXTS}")


def refuse_tagged_words(path: Path) -> None:
    """Refuse a file in CoNLL's format, which has a word and its tag on each line."""
    if path.suffix.lower() not in ("", ".txt", ".tsv", ".conll", ".conllu", ".iob", ".bio", ".train"):
        return
    rows = [line.split() for line in _start_of(path).splitlines()[:-1] if line.strip()]
    tags = [row[-1] for row in rows if 2 <= len(row) <= 4 and re.fullmatch(r"O|[BIES]-\w+", row[-1])]
    if len(tags) > 0.9 * len(rows) and "O" in tags and len(set(tags)) > 1:
        raise InputError(f"{path} holds entity spans, as a tag for each word. {_FOR_TEXTS}")
