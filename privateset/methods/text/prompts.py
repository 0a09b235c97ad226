"""Each class's prompt, from `--template` or else from `--about` and the labels."""

import re

from privateset.system.errors import InputError
from privateset.system.labelling import Labelling, as_words, folded

_CODE = re.compile(r"[A-Za-z]{0,3}[-_ ]?\d+|[A-Za-z]")  # A class name such as Q01, which tells a model nothing.
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")  # A doubled brace, or a field with its name in group 1.


def _names_are_codes(labelling: Labelling, about: str | None) -> bool:
    if not all(_CODE.fullmatch(name) for name in labelling.classes):
        return False
    # Numbers in a column such as `stars` do mean something, which is worth saying if nothing else is known.
    are_numbers = all(name.isdecimal() for name in labelling.classes)
    has_own_name = [folded(column) for column in labelling.columns] != ["label"]
    return bool(about) or not (are_numbers and has_own_name)


def _default_prompt(labelling: Labelling, row: tuple[str, ...], about: str | None, with_labels: bool) -> str:
    request = f"Write one short example of: {about.rstrip('.')}" if about else "Write a short text"
    if not (row and with_labels):
        return f"{request}."
    labels = " and ".join(
        f"the {as_words(folded(column))} {as_words(value)}"
        for column, value in zip(labelling.columns, row, strict=True)
    )
    if about:
        return f"{request}. It has {labels}."
    return f"{request} that has {labels}."


def _column_of_field(template: str, labelling: Labelling, needs_labels: bool) -> dict[str, int]:
    """The position of the label column that each usable field stands for, once the template has been checked."""
    if not (isinstance(template, str) and template.strip()):
        raise InputError('--template is empty. Give a prompt, as in --template "Write a {label} review of a film."')
    column_of_field = {"label": 0} if len(labelling.columns) == 1 else {}
    column_of_field |= {folded(column): position for position, column in enumerate(labelling.columns)}
    usable = ", ".join(f"{{{column}}}" for column in labelling.columns) or "none, as the text has no labels"

    fields = [folded(match[1]) for match in _FIELD.finditer(template) if match[1] is not None]
    for field in fields:
        if field not in column_of_field:
            raise InputError(
                f"--template has {{{field}}}, which is not a label column. Its fields can be {usable}. "
                "Name more with --label-column, and double a brace that is only text."
            )
    if needs_labels and len({column_of_field[field] for field in fields}) < len(labelling.columns):
        raise InputError(f"--template must have each of {usable}, or the model cannot tell the classes apart.")
    return column_of_field


def _filled(template: str, row: tuple[str, ...], column_of_field: dict[str, int]) -> str:
    def replacement(match: re.Match[str]) -> str:
        if match[1] is None:
            return match[0][0]
        return as_words(row[column_of_field[folded(match[1])]])

    return _FIELD.sub(replacement, template)


def class_prompts(
    template: str | None, labelling: Labelling, about: str | None = None, needs_labels: bool = True
) -> list[str]:
    """A prompt for each class.

    In a template, `{COLUMN}` stands for that column's value and `{label}` for the only column's, and `{{` and `}}` are
    braces. Unless the method `needs_labels`, classes may share a prompt, and by default do if their names are codes.
    """
    if template is None:
        with_labels = needs_labels or not _names_are_codes(labelling, about)
        return [_default_prompt(labelling, row, about, with_labels) for row in labelling.rows]
    column_of_field = _column_of_field(template, labelling, needs_labels)
    opening = f"The texts are {about.rstrip('.')}. " if about else ""
    return [opening + _filled(template, row, column_of_field) for row in labelling.rows]
