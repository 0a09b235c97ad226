"""Folders with one subfolder a class, with or without splits above them and people below."""

import os
from collections.abc import Iterator
from pathlib import Path

from privateset.datasets.collector import Collector
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.images import is_image, read_image
from privateset.datasets.options import ReadOptions
from privateset.privacy.records import Records
from privateset.releases.release import UNFINISHED, is_release
from privateset.system.errors import InputError, reason
from privateset.system.files import is_clutter
from privateset.system.labelling import folded

SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation"), "val")


def _is_our_output(folder: Path) -> bool:
    """A release, or an unfinished one, that was written among the class folders."""
    return folder.name.endswith(UNFINISHED) or is_release(folder)


def _listing(folder: Path) -> tuple[list[str], list[str]]:
    """The names of the subfolders and of the files."""
    folders, files = list[str](), list[str]()
    with os.scandir(folder) as entries:
        for entry in entries:
            if not is_clutter(entry.name) and not (entry.is_dir() and _is_our_output(Path(entry.path))):
                (folders if entry.is_dir() else files).append(entry.name)
    return sorted(folders), sorted(files)


def _choose_split(root: Path, test: bool, findings: Findings) -> Path:
    names = _listing(root)[0]
    splits = {name: SPLITS[folded(name)] for name in names if folded(name) in SPLITS}
    others = [name for name in names if name not in splits]
    if not splits:
        return root
    if others and not any(_listing(root / name)[0] for name in splits):
        findings.notice(f"{', '.join(splits)} holds no class folders, so it was read as a class and not as a split.")
        return root
    wanted = "test" if test else "train"
    found = [name for name, split in splits.items() if split == wanted]
    if others and len(splits) == 1:
        raise InputError(
            f"{root} has {next(iter(splits))}/ beside {', '.join(others[:5])}, so it may be a split or a class. "
            "Give the folder whose subfolders are all classes, or list the images in a CSV of path and label."
        )
    if len(found) != 1:
        raise InputError(
            f"{root} has the splits {', '.join(splits)}, and needs exactly one named {wanted}. "
            "Give the path of the split that you mean."
        )
    findings.notice(
        f"Only {found[0]}/ was read, and not {', '.join(n for n in names if n != found[0])}.", len(names) - 1
    )
    return root / found[0]


def _walk(root: Path, parts: tuple[str, ...], seen: set[Path], findings: Findings) -> Iterator[tuple[str, ...]]:
    """Every file under root/parts, as the names on the way to it from the root."""
    folder = root.joinpath(*parts)
    try:
        if folder.resolve() in seen:
            # Of two ways to one folder, the order of their names must not choose the class and the person.
            loop = any(folder.resolve() == root.joinpath(*parts[:depth]).resolve() for depth in range(len(parts)))
            raise BadRecordError("A link leads to a folder that is read another way too. Remove the link.", loop)
        seen.add(folder.resolve())
        folders, files = _listing(folder)
    except (OSError, BadRecordError) as error:
        cause = f"The folder cannot be listed: {reason(error)}. Allow reading it."
        findings.bad_record(error if isinstance(error, BadRecordError) else BadRecordError(cause), "/".join(parts))
        return
    findings.notice("{count} folders are empty.", not folders and not files)
    yield from ((*parts, name) for name in files)
    for name in folders:
        yield from _walk(root, (*parts, name), seen, findings)


def suits(path: Path) -> bool:
    return path.is_dir()


def read(path: Path, options: ReadOptions, findings: Findings) -> Records:
    collector = Collector(options, findings)
    root = _choose_split(path, options.test, findings)
    by_folder = options.unit is not None and folded(options.unit) == "folder"
    files = list(_walk(root, (), set(), findings))
    collector.expect(sum(is_image(root.joinpath(*parts)) for parts in files))
    for parts in files:
        file = root.joinpath(*parts)
        if not is_image(file):
            findings.notice(f"Skipped {{count}} files that are not images ({file.suffix.lower() or 'no extension'}).")
            continue
        place = "/".join(parts if root == path else (root.name, *parts))
        with collector.record(place):
            if len(parts) == 1:
                raise BadRecordError(
                    "The image is in no class folder. Move it into one, or give a CSV of path and label."
                )
            if by_folder and len(parts) != 3:
                raise BadRecordError(
                    "--unit folder needs the layout class/person/image; at another depth, the folder may not be one "
                    "person. Move the images, or give a CSV with the columns path, label and a unit.",
                    skippable=False,
                )
            if options.unit and not by_folder:
                x, tag = read_image(file, collector, options.unit)
                collector.add_one(x, parts[0], tag, place)
            elif collector.shard.takes(person := parts[1] if by_folder else None, place):
                collector.keep_one(read_image(file, collector)[0], parts[0], person, place)
            if len(parts) > 2 and not options.unit and not options.scoring:
                findings.notice("{count} images are in subfolders of their class. If those are people: --unit folder.")
    return collector.finish()
