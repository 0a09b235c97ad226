"""One record's labels, from the way in which they are written."""

import ast
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Sequence

from privateset.datasets.findings import BadRecordError
from privateset.datasets.options import ReadOptions, name_fault
from privateset.system.errors import listed
from privateset.system.grades import as_number, bin_names
from privateset.system.labelling import folded

# What programs write where a value is missing, or where a spreadsheet's formula failed. NA and None may be names.
MISSING = frozenset(
    {"nan", "null", "<na>", "\\n", "#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!", "#spill!"}
)
# Beside the missing values: where IMDb, CVAT and Roboflow put what has no label.
_NO_LABEL = MISSING | {"unsup", "no_label", "unlabeled"}
_WHOLE_FLOAT = re.compile(r"(-?[0-9]+)\.0+")
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# A list as JSON, Python or NumPy writes one, perhaps inside Label Studio's object.
_LIST = re.compile(rf"""(?:\{{\s*["']choices["']:\s*)?\[((?:{_QUOTED}|[^\[\]'"])*+)\](?:\s*\}})?""")
_MARKS = {"": 0, "nan": 0, "false": 0, "no": 0, "true": 1, "yes": 1}

HOW_TO_BIN = "If the labels are measurements, cut them into classes at edges that you choose, as in --bins 10,20,40."

# One cell or, for a multi-label record, the names of its labels.
Label = str | tuple[str, ...]


def trimmed_label(spelling: str) -> str:
    """A label without its outer spaces. One container writes 1.0 where another writes 1."""
    spelling = unicodedata.normalize("NFC", spelling.strip())
    whole = _WHOLE_FLOAT.fullmatch(spelling)
    return whole[1] if whole else spelling


def class_key(label: str) -> str:
    """What the spellings of one class have in common."""
    return folded(trimmed_label(label))


def listed_labels(cell: str) -> tuple[str, ...] | None:
    """The labels of a cell that is written as a list, or None if it is not."""
    match = _LIST.fullmatch(cell.strip())
    if match is None:
        return None
    quoted = re.findall(_QUOTED, match[1])
    try:
        if quoted:
            return tuple(ast.literal_eval(item) for item in quoted)
    except (ValueError, SyntaxError):
        return None
    if re.fullmatch(r"[\d\s]*", match[1]):
        return tuple(match[1].split())
    return tuple(match[1].split(","))


def _bin_of(label: str, edges: Sequence[float]) -> str:
    """The name of the bin that a number is in. A split's tables hold those names already."""
    names = bin_names(edges)
    number = as_number(label)
    if number is not None:
        return names[bisect_right(edges, number)]
    if label.strip() in names:
        return label.strip()
    # A comma is a decimal point in some countries, and stands between thousands in others.
    cause = (
        "has a comma. Write it with a decimal point and nothing else" if "," in label else "is not a number. Correct it"
    )
    raise BadRecordError(f"--bins cuts numbers, and the label {cause}.")


def parts_of(label: Label, options: ReadOptions) -> tuple[str, ...]:
    """A record's labels, one by one."""
    if not isinstance(label, str):
        return label
    if options.bins:
        return (_bin_of(label, options.bins),)
    if not options.multi_label:
        return (label,)
    parts: Sequence[str] | None = listed_labels(label)
    if parts is None:
        parts = label.split(options.label_separator) if options.label_separator else [label]
    return tuple(part for part in parts if part.strip())


def _is_marked(cell: str, column: str, uncertain: int | None) -> bool:
    text = folded(cell)
    try:
        mark = _MARKS[text] if text in _MARKS else float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        mark = None
    if mark == -1 and uncertain is None:
        cause = "A label is -1, for uncertain. Say what that is with --uncertain 0 or --uncertain 1."
        raise BadRecordError(cause, skippable=False)
    if mark not in (-1, 0, 1):
        raise BadRecordError(f"The {column} is not 0, 1 or blank. Correct it.")
    return bool(uncertain if mark == -1 else mark)


def from_multi_hot(cells: Sequence[str], options: ReadOptions) -> Label:
    """The label of a record that has one cell for each of `options.multi_hot_columns`."""
    columns = options.multi_hot_columns
    if len(cells) != len(columns):
        raise BadRecordError(f"The record does not have a mark for each of the {len(columns)} --labels.", False)
    pairs = zip(columns, cells, strict=True)
    names = tuple(column for column, cell in pairs if _is_marked(cell, column, options.uncertain))
    if options.multi_label:
        return names
    if len(names) != 1:
        raise BadRecordError("The row does not have exactly one of --labels. Correct it, or leave out --one-hot.")
    return names[0]


def check_spelling(
    spelling: str, column: str, declared: Sequence[str] | None, is_declared: bool, options: ReadOptions
) -> None:
    """Raise a `BadRecordError` for a label that cannot be a class. `column` is its name, if there are several."""
    noun = f"label in {column}" if column else "label"
    if fault := name_fault(spelling):
        raise BadRecordError(f"The {noun} {fault}. Give each record a label.")
    if not declared and folded(spelling) in _NO_LABEL:
        raise BadRecordError(
            f"The {noun} {spelling!r} stands for a missing one. Give each record a label or, if that is a class, "
            "declare all the classes with --classes a,b,c."
        )
    if declared and not is_declared:
        if options.scoring:
            known = listed(declared, 12)
            raise BadRecordError(f"The {noun} {spelling!r} is not a class of the release ({known}). Use its names.")
        raise BadRecordError(f"The {noun} {spelling!r} is not in --classes. Add it there, or correct it.")
