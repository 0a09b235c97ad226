"""What is in a release's folder, in words for someone who decides whether to send it."""

from collections.abc import Collection
from dataclasses import dataclass

from privateset.releases.release import MANIFEST, PREVIEW, README, RECIPE, SAMPLES, STATISTICS, TABLE, TEACHER, WEIGHTS
from privateset.releases.schema import LABELS_TABLE, PICTURES
from privateset.system.errors import listed

# Only so many names of files that this version does not know are shown.
_MAX_OTHER_FILES = 20

# The files in the order in which they are listed, with the most telling first.
_DESCRIPTIONS = {
    WEIGHTS: "A model, which was trained on the records to tell the classes apart.",
    TEACHER: "A model, called the teacher, which was trained on the records to tell the classes apart.",
    SAMPLES: "The synthetic samples and their labels, as arrays.",
    TABLE: "The same texts, as a table.",
    PICTURES: "The same images, as {pictures:,} PNG files.",
    PREVIEW: "A picture of the first samples.",
    STATISTICS: "Sums and averages over the records, with noise. More samples can be made from them.",
    RECIPE: "The method and its settings.",
    MANIFEST: "The guarantee, the steps that support it, and a check that the other files are unchanged.",
    README: "The guarantee in words, and code to use the release.",
}
_TRANSFER_SET = "The transfer set as arrays: synthetic samples, with the teacher's answer for each."


@dataclass(frozen=True)
class ContentLine:
    """A file or a folder of a release, and what it holds."""

    name: str
    description: str


def describe_contents(files: Collection[str], is_transfer_set: bool) -> list[ContentLine]:
    """One line for each of a manifest's `files`, except that the whole folder of pictures has one."""
    in_folder = [name for name in files if name.startswith(f"{PICTURES}/")]
    pictures = sum(name != f"{PICTURES}/{LABELS_TABLE}" for name in in_folder)
    names = {MANIFEST, *(name.partition("/")[0] for name in files)}

    lines = []
    for name, description in _DESCRIPTIONS.items():
        if name not in names:
            continue
        if name == PICTURES:
            lines.append(ContentLine(f"{PICTURES}/", description.format(pictures=pictures)))
        elif name == SAMPLES and is_transfer_set:
            lines.append(ContentLine(name, _TRANSFER_SET))
        else:
            lines.append(ContentLine(name, description))

    if others := sorted(names - _DESCRIPTIONS.keys()):
        lines.append(ContentLine(listed(others, _MAX_OTHER_FILES), "This version of privateset does not know these."))
    return lines
