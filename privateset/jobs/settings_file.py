"""The file that `inspect --write-settings` writes: all that was detected or given, for every later command."""

import os
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import tomlkit
from tomlkit import TOMLDocument
from tomlkit.items import Table

from privateset.datasets.result import ReadRecords
from privateset.releases.release import check_outside_releases
from privateset.system.errors import InputError
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.labelling import Modality
from privateset.system.method_options import GENERATORS, PRESETS
from privateset.system.options import Options, flag_of
from privateset.system.people import RECORD, VOLUME
from privateset.system.reading_flags import ReadingFlags
from privateset.system.run_options import RunOptions
from privateset.system.workspaces import staged_output

_OPENING = (
    "Give this file to any command with --settings, and it takes the keys that concern it.",
    "A flag that is typed beats the file. Paths are from the folder in which a command is run.",
)
_EPSILON_HELP = "the budget: 1 is strong, 10 is weak"
# What only the holder can decide. These are examples, and are written as comments.
_TO_DECIDE = {
    "eps": 1,
    "ledger": "ledger.json",
    "total_eps": 8,
    "owner": "Our department",
    "recipient": "A vendor",
    "purpose": "A prototype",
}
# These are about one run, and not about the data or the release.
_NOT_KEPT = ("out", "overwrite", "resume", "data_moved", "progress")


def check_settings_path(path: StrPath) -> Path:
    resolved = resolve(path)
    if resolved.suffix.lower() != ".toml" or resolved.exists():
        raise InputError(f"--write-settings {path} must be a new file ending in .toml. Choose another name.")
    check_outside_releases(resolved, "--write-settings")
    check_writable(resolved)
    return resolved


def _as_toml(name: str, value: object) -> object:
    """A keyword's value as the file holds it, or a refusal of what only Python can give."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping) and name == "classes":
        return tomlkit.inline_table() | {column: _as_toml(name, names) for column, names in value.items()}
    if isinstance(value, list | tuple) and name not in ("unit", "block", "allow", "examples"):
        items = [_as_toml(name, item) for item in value]
        is_one_side = name == "size" and len(set(items)) == 1
        return items[0] if len(items) == 1 or is_one_side else items
    if isinstance(value, str | int | float):
        return value
    raise InputError(f"{name} is given as an object, which a settings file cannot hold. Give a name or a path.")


def _add(place: TOMLDocument | Table, name: str, value: object, comment: str) -> None:
    place.add(tomlkit.comment(comment))
    place.add(flag_of(name).removeprefix("--"), _as_toml(name, value))


def _help_by_name(kind: type[Options]) -> dict[str, str]:
    """Each option's help, without what it says of its default."""
    declared = (known for known in fields(kind) if known.metadata)
    return {known.name: known.metadata["help"].partition(" (default")[0].replace("%%", "%") for known in declared}


def _changed(options: Options) -> dict[str, Any]:
    """The options that are not at their defaults."""
    changed = {}
    for known in fields(options):
        value = getattr(options, known.name)
        is_default = type(value) is type(known.default) and value == known.default
        if not is_default and known.name not in _NOT_KEPT:
            changed[known.name] = value
    return changed


def _detected(records: ReadRecords, given: ReadingFlags) -> dict[str, Any]:
    """The flags that would read the records as they were read.

    The classes and the unit `record` are left out. They declare something, and so would turn off a check.
    """
    detected = dict(records.column_flags)
    if records.modality == Modality.IMAGE:
        channels, *sides = records.shape
        detected |= {"size": sides, "channels": channels}
    if records.options.unit not in (None, VOLUME) and not given.unit_pattern:
        detected["unit"] = records.options.unit
    return {name: value for name, value in detected.items() if not given.is_given(name)}


def _add_run(document: TOMLDocument, records: ReadRecords, run: RunOptions, eps: float | None) -> None:
    help_by_name = {"eps": _EPSILON_HELP, **_help_by_name(RunOptions)}
    given = _changed(run)
    if eps is not None:
        given["eps"] = eps
    detected = _detected(records, run)
    for name, help in help_by_name.items():
        if name in given:
            _add(document, name, given[name], help)
        elif name in detected:
            _add(document, name, detected[name], f"{help} (detected)")

    document.add(tomlkit.nl())
    document.add(tomlkit.comment("For you to decide. Take the # from each line that you want."))
    undecided = {name: example for name, example in _TO_DECIDE.items() if name not in given}
    if not (records.options.unit or run.is_given("unit")):
        undecided = {"unit": RECORD, **undecided}
    for name, example in undecided.items():
        line = tomlkit.dumps({flag_of(name).removeprefix("--"): example}).strip()
        document.add(tomlkit.comment(f"{line}  # {help_by_name[name]}"))


def _add_method(document: TOMLDocument, method: str, options: Options) -> None:
    """A method's options stand under its command's name, since another command may mean something else by them."""
    table = tomlkit.table()
    if method in GENERATORS:
        _add(table, "method", method, "how the samples are made")
    help_by_name = _help_by_name(type(options))
    for name, value in _changed(options).items():
        _add(table, name, value, help_by_name[name])
    if table:
        command = "distill" if method in PRESETS else method
        document.add(tomlkit.nl())
        document.add("generate" if method in GENERATORS else command, table)


def settings_text(records: ReadRecords, run: RunOptions, eps: float | None, method: str, options: Options) -> str:
    """`run` and `options` are as they were given, and `eps` is None unless one was."""
    document = tomlkit.document()
    for line in _OPENING:
        document.add(tomlkit.comment(line))
    document.add(tomlkit.nl())
    _add_run(document, records, run, eps)
    _add_method(document, method, options)
    return tomlkit.dumps(document)


def write_settings_file(path: Path, text: str) -> None:
    with writing(path), staged_output(path) as draft:
        draft.write_text(text, encoding="utf-8")
