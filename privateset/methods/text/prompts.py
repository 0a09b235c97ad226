"""Each class's prompt, from `--template`."""

import re

from privateset.system.errors import InputError
from privateset.system.labelling import Labelling, as_words, folded

_CODE = re.compile(r"[A-Za-z]{0,3}[-_ ]?\d+|[A-Za-z]")
_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def class_prompts(
    template: str | None, labelling: Labelling, about: str | None = None, needed: bool = True
) -> list[str]:
    """`{COLUMN}` stands for that column's value, and `{label}` for the only column's. `{{` and `}}` are braces.

    Unless the labels are `needed`, the classes may share a prompt, and do if their names are only codes.
    """
    columns = [folded(column) for column in labelling.columns]
    if template is None:
        facts = [
            " and ".join(f"the {as_words(c)} {as_words(value)}" for c, value in zip(columns, row, strict=True))
            for row in labelling.rows
        ]
        codes = not needed and all(_CODE.fullmatch(name) for name in labelling.classes)
        codes &= bool(about) or not all(map(str.isdecimal, labelling.classes)) or columns == ["label"]
        start = f"Write one short example of: {about.rstrip('.')}" if about else "Write a short text"
        joined = ". It has" if about else " that has"
        return [f"{start}{joined} {fact}." if fact and not codes else f"{start}." for fact in facts]
    if not (isinstance(template, str) and template.strip()):
        raise InputError('--template is empty. Give a prompt, as in --template "Write a {label} review of a film."')
    places = {"label": 0} if len(columns) == 1 else {}
    places |= {column: place for place, column in enumerate(columns)}
    fields = [folded(found[1]) for found in _FIELD.finditer(template) if found[1] is not None]
    usable = ", ".join(f"{{{column}}}" for column in labelling.columns) or "none, as the text has no labels"
    if unknown := [field for field in fields if field not in places]:
        raise InputError(
            f"--template has {{{unknown[0]}}}, which is not a label column. Its fields can be {usable}. "
            "Name more with --label-column, and double a brace that is only text."
        )
    if needed and len({places[field] for field in fields}) < len(columns):
        raise InputError(f"--template must have each of {usable}, or the model cannot tell the classes apart.")

    def filled(row: tuple[str, ...]) -> str:
        return _FIELD.sub(
            lambda found: found[0][0] if found[1] is None else as_words(row[places[folded(found[1])]]), template
        )

    return [f"The texts are {about.rstrip('.')}. " + filled(row) if about else filled(row) for row in labelling.rows]
