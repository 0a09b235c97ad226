"""The READMEs that travel with a release or an export, from the Markdown templates.

The user's text in a README is escaped, and never goes into its code.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

_MARKUP = re.compile(
    r"""
    [\\`*\[\]<>~|$]                 # These are markup wherever they stand.
    | &(?=\#?\w+;)                  # This starts an HTML entity.
    | (?<![^\W_])_ | _(?![^\W_])    # An underscore is plain only between two letters or digits.
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class Notices:
    """What every README says before its instructions.

    Attributes:
        provenance: Who the release is from and for, and why, as pairs of a key and the user's words.
        warnings: What its run found against itself.
        guarantee: Its guarantee in plain words.
    """

    provenance: Collection[tuple[str, str]]
    warnings: Sequence[str]
    guarantee: str


class ModelKind(StrEnum):
    """The kinds of classifier that can be published. The templates know them by these values."""

    SCATTERING = "scattering"
    IMAGE_PROBE = "image_probe"
    TEXT_PROBE = "text_probe"
    ADAPTED_TEXT_ENCODER = "adapted_text_encoder"
    BUILT_IN_NETWORK = "built_in_network"
    CUSTOM_NETWORK = "custom_network"


@dataclass(frozen=True)
class ModelCode:
    """What the code on a model card must share with the package's own, to give the same logits.

    Attributes:
        layers: For a built-in network, an expression that builds it.
        pooling: For a text encoder, an expression that pools its last layer, `hidden`.
        feature_length: The length to which features are scaled before the linear head.
        grey: The mean and the deviation by which a network's images are normalised.
        max_scattering_side: The side to which larger images are shrunk before their wavelet features are taken.
    """

    layers: str
    pooling: str
    feature_length: float
    grey: float
    max_scattering_side: int


@dataclass(frozen=True)
class ImageFacts:
    """What the instructions for a release of images depend on.

    Attributes:
        encoder_side: The side at which pretrained encoders saw the images, if they were made for any.
        has_statistics: Whether `synthesise` can make more samples from the release.
        teacher: Whether the release stores a teacher.
        has_own_scale: Whether the records were read with a range or with chosen bands.
        picture_stride: One image in so many is also a PNG file.
    """

    channels: int
    height: int
    width: int
    encoder_side: int | None
    multi_label: bool = False
    has_statistics: bool = False
    teacher: bool = False
    is_transfer_set: bool = False
    has_own_scale: bool = False
    picture_stride: int = 1


@dataclass(frozen=True)
class TransferCode:
    """What a README's code must share with `expand` and `evaluate`, to reach the same figures.

    Attributes:
        views: The constants of the random views, by name.
        transfer_images: How many images the transfer set has.
        views_at_once: How many views are drawn together, which decides the order of the random draws.
    """

    views: Mapping[str, float]
    transfer_images: int
    views_at_once: int
    ridge_penalty: float
    unlabelled_weight: float


@dataclass(frozen=True)
class TextEncoderCode:
    """One encoder of a teacher of text. `name`, `revision` and `pooling` are expressions."""

    name: str
    revision: str
    window: int
    max_tokens: int
    pooling: str


@dataclass(frozen=True)
class TextTeacherCode:
    """What the code for a teacher of text must share with the package's own, to give the same results.

    Attributes:
        has_folder: Whether one of the encoders was given as a folder.
        lists: How many lists of words a transfer set has.
        list_lengths: The numbers of words that a list may have.
    """

    encoders: Sequence[TextEncoderCode]
    has_folder: bool
    lists: int
    list_lengths: tuple[int, ...]
    ridge_penalty: float
    unlabelled_weight: float


def _as_text(text: str) -> str:
    """Escape text, so that Markdown shows it as it is, on one line."""
    return _MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("privateset.rendering"),
        autoescape=False,  # That would escape for HTML. The templates use `as_text`.
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["as_text"] = _as_text
    return environment


def samples_opening(contents: str, classes: int, notices: Notices) -> str:
    """The start of the README of a set of samples. `contents` says how many there are, and of what."""
    template = _environment().get_template("readme_opening.md.jinja")
    return template.render(contents=contents, classes=classes, notices=notices)


def release_header(path: str) -> str:
    """The YAML that tells Hugging Face's `datasets` which files, by the pattern `path`, hold the samples."""
    return _environment().get_template("release_header.md.jinja").render(path=path)


def image_instructions(facts: ImageFacts, code: TransferCode) -> str:
    """How to load images, and how to learn from them by each route."""
    template = _environment().get_template("readme_images.md.jinja")
    return template.render(vars(facts) | vars(code))


def text_instructions(
    *,
    preset: str | None,
    pooling_code: str,
    has_statistics: bool,
    has_labels: bool,
    multi_label: bool = False,
    is_transfer_set: bool = False,
    teacher: TextTeacherCode | None = None,
) -> str:
    """How to load texts and train on them.

    Args:
        preset: For embeddings, the preset of `distill` that made them. It is None for texts that a model wrote.
        pooling_code: For embeddings, an expression that pools the last layer, `hidden`, of their encoder.
        has_statistics: Whether `synthesise` can write more texts from the release.
        has_labels: Whether there are classes to train on.
        multi_label: Whether a text may have several labels.
        is_transfer_set: Whether the texts are from `expand`.
        teacher: The teacher that the release stores, if it stores one.
    """
    template = _environment().get_template("readme_texts.md.jinja")
    return template.render(
        preset=preset,
        pooling_code=pooling_code,
        has_statistics=has_statistics,
        has_labels=has_labels,
        multi_label=multi_label,
        is_transfer_set=is_transfer_set,
        teacher=teacher,
    )


def model_opening(
    *, kind: ModelKind, arch: str, classes: int, epochs: int, batching: str, schedule: str, notices: Notices
) -> str:
    """The start of a model card. `arch` is shown only for a built-in network."""
    template = _environment().get_template("model_opening.md.jinja")
    return template.render(
        kind=kind, arch=arch, classes=classes, epochs=epochs, batching=batching, schedule=schedule, notices=notices
    )


def model_instructions(kind: ModelKind, shape: Sequence[int], multi_label: bool, code: ModelCode) -> str:
    """How to load a model, and its limits. `shape` is (C, H, W) for images, and empty for text."""
    template = _environment().get_template("model_instructions.md.jinja")
    return template.render(kind=kind, shape=shape, multi_label=multi_label, code=code)


def dataset_card(opening: str, table: str, is_text: bool) -> str:
    """The README of a Hugging Face dataset. Its header says that the samples are in the file `table`."""
    template = _environment().get_template("dataset_card.md.jinja")
    return template.render(opening=opening, table=table, is_text=is_text)
