"""Which of a folder's files are records, whether they are images or texts, and whether its subfolders are classes."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from privateset.datasets.checks.names import MASK, PART_FOLDER, SPLITS
from privateset.datasets.checks.people import suggested_unit_pattern
from privateset.datasets.convert.image_files import is_dicom, is_image
from privateset.datasets.convert.nifti import NIFTI_EXTENSIONS
from privateset.datasets.detect import suggestions
from privateset.datasets.detect.annotations import refuse_annotation_files
from privateset.datasets.detect.previews import coco_refusal, is_coco
from privateset.datasets.detect.side_tables import ask_about_table_of_people, refuse_table_of_labels
from privateset.datasets.detect.table_files import wanted_split
from privateset.datasets.files import listing, walk
from privateset.datasets.findings import BadRecordError, Findings
from privateset.datasets.options import ReadOptions
from privateset.datasets.spec import Folder
from privateset.system.errors import InputError
from privateset.system.labelling import Modality, folded

_TEXT_FILE = re.compile(r"(?!readme|licen[cs]e)([^.]+(\.\d+)?|.*\.txt)", re.DOTALL)
_COCO_FILE = re.compile(r"(?i).*(coco|instances|annotations|result)[^/]*\.json")
_MASK_FOLDERS = {"masks", "segmentations", "ground_truth"}
_IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "imagestr", "volumes"}
# Beside a folder of images, these hold masks too.
_POSSIBLE_MASK_FOLDERS = {"mask", "labels", "label", "gt", "annotations", "labelstr", "segmentationclass", "seg"}
_LAYOUT_FOLDERS = _IMAGE_FOLDERS | _POSSIBLE_MASK_FOLDERS


def _root_of_split(path: Path, options: ReadOptions, findings: Findings) -> Path:
    """The wanted split's folder, or `path` if it has no splits."""
    names = listing(path).folders
    splits = {name: SPLITS[folded(name)] for name in names if folded(name) in SPLITS}
    others = [name for name in names if name not in splits]
    if not splits:
        return path
    if others and not options.label_pattern and not any(listing(path / name).folders for name in splits):
        findings.notice(f"{', '.join(splits)} holds no class folders, so it was read as a class and not as a split.")
        return path
    if others and len(splits) == 1:
        raise InputError(
            f"{path} has {next(iter(splits))}/ beside {', '.join(others[:5])}, so it may be a split or a class. "
            "Give the folder whose subfolders are all classes, or list the images in a CSV of path and label."
        )
    wanted = [name for name, split in splits.items() if split == wanted_split(options)]
    if len(wanted) != 1:
        raise InputError(
            f"{path} has the splits {', '.join(splits)}, and needs exactly one named {wanted_split(options)}. "
            "Give the path of the split that you mean."
        )
    unread = [name for name in names if name != wanted[0]]
    if unread:
        findings.notice(f"Only {wanted[0]}/ was read, and not {', '.join(unread[:10])}.")
    return path / wanted[0]


def _without_extension(name: str) -> str:
    return name.removesuffix(".gz").rpartition(".")[0]


def _is_text(name: str, options: ReadOptions) -> bool:
    """Beside the class folders there are only notes about them."""
    is_placed = "/" in name or bool(options.label_pattern) or options.no_labels
    return is_placed and bool(_TEXT_FILE.fullmatch(name.rpartition("/")[2].lower()))


def records_among(
    root: Path, names: Sequence[str], options: ReadOptions, findings: Findings
) -> tuple[Modality, list[str]]:
    """What the records are, and their files. If either modality could be meant, no single file chooses."""
    images = [name for name in names if is_image(f"{root}/{name}")]
    others = sorted(set(names) - set(images))
    image_stems = set(map(_without_extension, images)) if others else set()
    captions = {name for name in others if _without_extension(name) in image_stems}
    may_be_texts = set(others) - captions
    texts = [name for name in names if name in may_be_texts and _is_text(name, options)]
    if 0 < len(images) <= len(texts) and not (options.wants_text or options.wants_images):
        raise InputError(
            f"{findings.source} has {len(texts):,} text files and {len(images):,} images, such as {images[0]}. For the "
            "texts add --text-column text, and for the images --channels 1 or --channels 3."
        )
    are_texts = bool(texts) and not options.wants_images and (options.wants_text or not images)
    modality = Modality.TEXT if are_texts else Modality.IMAGE
    records = texts if are_texts else images
    for name in sorted(set(names) - set(records)):
        suffix = os.path.splitext(name)[1].lower() or "no extension"
        findings.notice(f"Skipped {{count}} files that are not {modality}s ({suffix}).")
    return modality, records


def _refuse_coco(root: Path, names: Sequence[str]) -> None:
    for name in [name for name in names if _COCO_FILE.fullmatch(name)][:3]:
        if (root / name).is_file() and is_coco((root / name).read_text(encoding="utf-8-sig", errors="replace")):
            raise coco_refusal(root / name)


def _refuse_folders_that_are_no_classes(classes: Sequence[str]) -> None:
    if classes and all(map(PART_FOLDER.fullmatch, classes)):
        raise InputError(
            f"The folders {', '.join(classes[:3])} look like parts of one dataset, and not classes. Give the table of "
            "its labels as the data, or use --label-pattern. If they are classes, declare them with --classes."
        )
    names = set(map(folded, classes))
    masks = names & (_MASK_FOLDERS | _POSSIBLE_MASK_FOLDERS if names & _IMAGE_FOLDERS else _MASK_FOLDERS)
    if masks:
        raise InputError(
            f"The folder {min(masks)} seems to hold masks, and not a class. Only a label for each whole image is read, "
            "so give a table of path and label. If it is a class, declare all the classes with --classes."
        )


def _has_masks(names: Sequence[str]) -> bool:
    """Whether most of the files that are named like masks have an image of their name, in their class."""

    def identity(name: str) -> tuple[str, str]:
        return name.partition("/")[0] if "/" in name else "", _without_extension(name.rpartition("/")[2])

    masks = [name for name in names if MASK.search(name)]
    if not masks:
        return False
    if all(name.lower().endswith(NIFTI_EXTENSIONS) for name in masks):  # Each of a case's volumes has its own name.
        return True
    images = {identity(name) for name in names if not MASK.search(name)}
    return 2 * sum(identity(MASK.sub("", name)) in images for name in masks) > len(masks)


def _without_masks(names: Sequence[str], split: str, findings: Findings) -> list[str]:
    error = BadRecordError(
        "The file is a mask of the image beside it. Only a label for each whole image is read, so move the masks away."
    )
    for name in filter(MASK.search, names):
        findings.bad_record(error, split + name)
    return [name for name in names if not MASK.search(name)]


def _well_placed(names: Sequence[str], split: str, options: ReadOptions, findings: Findings) -> list[str]:
    """The files whose own paths have a place for their label and, with `--unit folder`, for their person."""
    loose = [name for name in names if "/" not in name]
    if loose and not (options.label_pattern or options.no_labels):
        error = BadRecordError(
            "The file is in no class folder. Move it into one, list it in a table, or take the label from its "
            f"name with {suggestions.label_pattern(loose)}."
        )
        for name in loose:
            findings.bad_record(error, split + name)
        names = [name for name in names if "/" in name]
    if not options.by_folder:
        return list(names)
    misplaced = [name for name in names if options.label_pattern or name.count("/") != 2]
    if misplaced:
        findings.refuse(
            "--unit folder needs the layout class/person/image; otherwise the folder may not be one person. "
            f"Use {suggested_unit_pattern(names)} in its place.",
            *(split + name for name in misplaced),
        )
    return [name for name in names if not options.label_pattern and name.count("/") == 2]


def detect_folder(path: Path, options: ReadOptions, findings: Findings) -> Folder:
    options.refuse("a folder with no table of labels in it", "image_column", "images", "columns", "labels")
    root = _root_of_split(path, options, findings)
    everything = list(walk(root, findings))
    folders = {folded(name.partition("/")[0]) for name in everything if "/" in name}
    if not (options.classes or options.label_pattern) and (len(folders) < 2 or folders & _LAYOUT_FOLDERS):
        refuse_annotation_files(root, everything)
    modality, names = records_among(root, everything, options, findings)
    if modality == Modality.IMAGE and not (options.classes or options.label_pattern):
        classes = sorted({name.partition("/")[0] for name in names if "/" in name})
        # COCO keeps its images in one folder, or in folders such as train2017.
        if len(classes) < 2 or all(name.rstrip("0123456789") in SPLITS for name in classes):
            _refuse_coco(root, everything)
        refuse_table_of_labels({path, root}, root, names, options)
        _refuse_folders_that_are_no_classes(classes)
    are_dicom = bool(names) and is_dicom(f"{root}/{names[0]}")
    if not (options.unit or options.by_record or options.scoring or are_dicom):
        ask_about_table_of_people({path, root}, options, findings)
    unit_tag = None if options.unit_pattern or options.by_folder else options.unit
    if unit_tag and modality == Modality.TEXT:
        raise InputError(f"Text files have no column {unit_tag}. Use --unit folder or --unit-pattern.")
    split = "" if root == path else f"{root.name}/"
    files = _well_placed(names, split, options, findings)
    if modality == Modality.IMAGE and _has_masks(files):
        files = _without_masks(files, split, findings)
    return Folder(root, tuple(files), modality, split, unit_tag)
