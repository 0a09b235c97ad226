"""Unlabelled arrays: in memory, in an `.npz` or an `.npy` file, in IDX files, or a benchmark's."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path

from privateset.datasets.checks.damage import naming_array_damage
from privateset.datasets.convert.cells import other_cell, plain_cell
from privateset.datasets.convert.texts import checked_text
from privateset.datasets.detect.arrays import IMAGE_KEYS, detect_benchmark, detect_idx, keys_of, spellings_of
from privateset.datasets.detect.table_files import wanted_split
from privateset.datasets.findings import Findings
from privateset.datasets.images.array_files import idx_stream, npy_stream
from privateset.datasets.images.arrays import Stream, converted_chunks
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import Arrays, Idx
from privateset.datasets.unlabelled.source import Record, Source, Wanted, converted, other_modality
from privateset.system.errors import InputError
from privateset.system.labelling import folded

# Each call opens the array afresh, at its first row.
Opener = Callable[[], AbstractContextManager[Stream]]

_TEXT_KEYS = ("texts", "text", "x")
# An axis of at most this length holds an image's channels, and is not its width.
_MAX_CHANNELS = 4


def _check_holds_images(stream: Stream, wanted: Wanted, source: str) -> None:
    """One image that lacks the first axis must not be read as many narrow ones, or as three grey ones."""
    shape = stream.shape
    if len(shape) == 1:
        raise other_modality(source, wanted.options)
    may_be_one_image = len(shape) == 3 and (shape[2] <= _MAX_CHANNELS or shape[0] == wanted.shape[0] == 3)
    if len(shape) < 3 or may_be_one_image:
        raise InputError(
            f"The array of {source} has the shape {shape}, which does not say where each image ends. Reshape it to "
            "(N, C, H, W) or (N, H, W, C), with N = 1 for one image."
        )


def _text_of(value: object) -> str:
    return checked_text(plain_cell(value, "text"))


def array_source(opened: Opener, wanted: Wanted, source: str) -> Source:
    """Records are numbered from 0."""
    options = wanted.options
    with opened() as stream:
        if not options.text_only:
            _check_holds_images(stream, wanted, source)
        elif stream.shape[1:] not in ((), (1,)):
            raise other_modality(source, options)
        count = stream.count

    def images(findings: Findings) -> Iterator[Record]:
        with opened() as stream:
            for start, chunk in converted_chunks(stream, options, findings):
                for number, image in enumerate(chunk, start):
                    yield Record(f"record {number}", [str(number)], image)

    def texts(findings: Findings) -> Iterator[Record]:
        with opened() as stream:
            for number in range(count):
                value = stream.take(number, number + 1).item()
                if not isinstance(value, str | bytes):
                    raise InputError(f"The release classifies text, and {source} holds numbers. Give it texts.")
                yield converted(f"record {number}", [other_cell(value)], partial(_text_of, value), findings)

    if options.text_only:
        return Source(["text"], count, texts)
    return Source(["record"], count, images)


def in_memory(array: object) -> Opener:
    stream = Stream.of(array)
    return lambda: nullcontext(stream)


@contextmanager
def _opened_npy(path: Path) -> Iterator[Stream]:
    with naming_array_damage(path), path.open("rb") as file:
        yield npy_stream(file)


@contextmanager
def _opened_member(path: Path, key: str) -> Iterator[Stream]:
    with naming_array_damage(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
        yield npy_stream(file)


@contextmanager
def _opened_idx(path: Path) -> Iterator[Stream]:
    with ExitStack() as stack:
        yield idx_stream(path, stack)


def _key_of_records(path: Path, options: ReadOptions, findings: Findings) -> str:
    """The archive's only array, or the one that is named for records: of the wanted split, of none, or of another."""
    keys = keys_of(path)
    if len(keys) == 1:
        return keys[0]
    own_names = _TEXT_KEYS if options.text_only else IMAGE_KEYS
    for names in (own_names, (*IMAGE_KEYS, *_TEXT_KEYS)):
        for split in (wanted_split(options), "", "train", "test"):
            matching = [key for key in keys if folded(key) in spellings_of(names, split)]
            if len(matching) == 1:
                findings.notice(f"Only the array {matching[0]} was read.")
                return matching[0]
    raise InputError(
        f"{path} needs one array of records, named {' or '.join(own_names)}. It has: {', '.join(keys) or 'none'}. "
        "Save it again with such a name."
    )


def _opener(path: Path, options: ReadOptions, findings: Findings) -> Opener | None:
    if path.suffix.lower() == ".npy" and path.is_file():
        return partial(_opened_npy, path)
    if path.suffix.lower() == ".npz" and path.is_file():
        return partial(_opened_member, path, _key_of_records(path, options, findings))
    plain = ReadOptions(test=options.test)
    layout = detect_idx(path, plain, findings.source) or detect_benchmark(path, plain, findings.source)
    if isinstance(layout, Idx):
        findings.notice(f"Only {layout.images.name} was read.")
        return partial(_opened_idx, layout.images)
    if isinstance(layout, Arrays):
        findings.notice(f"Only the {wanted_split(options)} split was read.")
        return in_memory(layout.images)
    return None


def array_file_source(path: Path, wanted: Wanted, findings: Findings) -> Source | None:
    """None means that the data is not a file of arrays."""
    opened = _opener(path, wanted.options, findings)
    return None if opened is None else array_source(opened, wanted, findings.source)
