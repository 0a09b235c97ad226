"""The schema of a release's `privacy.json` and `recipe.json`, with its limits.

A release is input from a stranger, so nothing in it is used before it has been parsed here. Keys that no command
reads are allowed, and are only carried along.
"""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from privateset.privacy.stages import MAX_KEYS, Event, Stage, epsilon_from_json
from privateset.privacy.statement import WORDING
from privateset.releases.method_traits import MethodTraits, traits_of
from privateset.system.files import to_json
from privateset.system.labelling import Modality, class_count
from privateset.system.options import ENCODER_SIZES, MAX_CLASSES, MAX_ENCODERS, MAX_EPOCHS, MAX_SIDE, MAX_SLICES
from privateset.system.version import VERSION_PATTERN, is_before

# These limits bound the time and the memory that a stranger's release can cost. docs/reference.md lists them.
MAX_PICTURES = 50_000
MAX_FILES = MAX_PICTURES + 100
MAX_TEXT_FILE_BYTES = 2**25  # For the two JSON files and the README.
MAX_FILE_BYTES = 2**33
MAX_JSON_VALUES = 10**6
MAX_JSON_DEPTH = 64
MAX_JSON_NUMBER = 1e300
MAX_STAGES = 1000
MAX_EVENTS = 5000
MAX_LABEL_COLUMNS = 10
MAX_TERMS = 200_000
MAX_SAMPLES = 10**6
MAX_SAMPLE_SIDE = 1024  # It is above `MAX_SIDE`, because stored releases may have samples of this side.

# The one folder in a release. It has a folder of PNG files for each class and, for several labels, this table.
PICTURES = "samples"
LABELS_TABLE = "metadata.csv"

# A key in an error message is a stranger's text, and is cut to this length.
_MAX_KEY_SHOWN = 40
# On some system, each of these could lead a path out of its folder, or end it early.
_PATH_CHARACTER = re.compile(r"[\x00-\x1f\\:]")


def _is_plain_name(name: str) -> bool:
    return name not in ("", ".", "..") and not _PATH_CHARACTER.search(name)


def _check_file_name(name: str) -> str:
    """A file lies in the release's own folder, or at most two levels down in that of its pictures."""
    first, *inner = name.split("/")
    is_in_place = not inner or (first == PICTURES and len(inner) <= 2)
    if not (is_in_place and first.isprintable() and all(map(_is_plain_name, (first, *inner)))):
        raise ValueError("its files are not plain names")
    return name


def _keep_as_written(number: float, check: ValidatorFunctionWrapHandler) -> float:
    """Pydantic would turn 1 into 1.0, and a release that is loaded and saved would get another fingerprint."""
    check(number)
    return number


_AS_WRITTEN = WrapValidator(_keep_as_written)

Name = Annotated[str, Field(min_length=1, max_length=10_000)]
Sentence = Annotated[str, Field(max_length=100_000)]
Term = Annotated[str, Field(min_length=1, max_length=100)]
Classes = Annotated[list[Name], Field(min_length=1, max_length=MAX_CLASSES)]
Labels = Annotated[dict[Name, Classes], Field(max_length=MAX_LABEL_COLUMNS)]
Side = Annotated[int, Field(ge=1, le=MAX_SAMPLE_SIDE)]
Shape = Annotated[list[Side], Field(min_length=3, max_length=3)]
Band = Annotated[int, Field(ge=1, le=9999)]
Tokens = Annotated[int, Field(ge=1, le=8192)]
Epsilon = Annotated[float, Field(ge=0)]
Delta = Annotated[float, Field(ge=0, lt=1), _AS_WRITTEN]
Version = Annotated[str, Field(pattern=VERSION_PATTERN)]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
Pooling = Literal["mean", "cls", "max", "lasttoken", "weightedmean"]
WordPool = dict[Term, Annotated[int, Field(ge=1, le=10**9)]]
FileName = Annotated[str, Field(min_length=1, max_length=300), AfterValidator(_check_file_name)]


class _JsonObject(BaseModel):
    """A JSON object in a release. A field with a default may be absent, but may be null only if its type says so."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, frozen=True, defer_build=True)

    def has(self, field: str) -> bool:
        """Whether the JSON has this field. If not, the field's value is only a placeholder."""
        return field in self.model_fields_set


# privacy.json


class StoredEvent(_JsonObject):
    """An `Event`, as it is stored. Only a thresholded histogram has the last two fields."""

    mechanism: Literal["gaussian", "laplace"]
    noise_multiplier: Annotated[float, Field(ge=0), _AS_WRITTEN]
    sample_rate: Annotated[float, Field(ge=0, le=1), _AS_WRITTEN]
    count: int = Field(ge=0, lt=2**63)
    most_keys: int = Field(default=0, ge=0, le=MAX_KEYS)
    threshold: Annotated[float, Field(ge=0), _AS_WRITTEN] = 0.0

    def to_event(self) -> Event:
        return Event(
            self.mechanism, self.noise_multiplier, self.sample_rate, self.count, self.most_keys, self.threshold
        )


class StoredStage(_JsonObject):
    """A `Stage`, as it is stored. An infinite ε is null."""

    epsilon: Epsilon | None
    delta: Delta
    accountant: str
    order: Annotated[float, Field(gt=1, le=256), _AS_WRITTEN] | None = None
    branches: list[list[StoredEvent]]

    def to_stage(self) -> Stage:
        branches = tuple(tuple(event.to_event() for event in branch) for branch in self.branches)
        return Stage(epsilon_from_json(self.epsilon), self.delta, self.accountant, branches, self.order)


class Assumptions(_JsonObject):
    """What a statement assumes to be public. Images have a `shape`, text has `labels`, and a combination `parts`."""

    classes: Classes
    shape: Shape = []
    labels: Labels = {}
    models: list[Name] = Field(default=[], max_length=MAX_ENCODERS)
    records: int = Field(default=1, ge=1)
    parts: list["Assumptions"] = []

    @property
    def declared_units(self) -> int | None:
        """The number of units, if `--records` declared it."""
        return self.records if self.has("records") else None

    @property
    def all_models(self) -> set[str]:
        """The pretrained models of this release, and of any that was combined into it."""
        models = set(self.models)
        for part in self.parts:
            models |= part.all_models
        return models


class StoredManifest(_JsonObject):
    """The content of `privacy.json`. `files` has the SHA-256 of each other file in the release."""

    format: int
    epsilon: Epsilon | None
    delta: Delta
    unit: Name
    stages: list[StoredStage] = Field(max_length=MAX_STAGES)
    public: Assumptions
    wording: int
    files: dict[FileName, str] = Field(min_length=1, max_length=MAX_FILES)

    @model_validator(mode="after")
    def _check_events_and_wording(self) -> Self:
        events = sum(len(branch) for stage in self.stages for branch in stage.branches)
        if events > MAX_EVENTS:
            raise ValueError(f"it has more than {MAX_EVENTS:,} events")
        if not 1 <= self.wording <= WORDING:
            raise ValueError(f"its wording {self.wording!r} is unknown, and may need a newer privateset")
        return self


# recipe.json


class RecordedEncoder(_JsonObject):
    """An image encoder that a release was made with. One that was given as a folder has no `revision`."""

    name: Name
    revision: Commit | None
    fingerprint: Fingerprint
    width: int = Field(ge=1, le=2**16)


class TeacherEncoder(_JsonObject):
    """A text encoder under the teacher. It reads a text's first `max_tokens` tokens, a `window` of them at a time."""

    model: Name
    model_is_folder: bool
    revision: Commit | None
    fingerprint: Fingerprint
    weights: Fingerprint = ""
    pooling: Pooling
    max_tokens: Tokens
    window: Tokens


class Settings(_JsonObject):
    """Every setting that a command reads, of any method. A method's `MethodTraits` say which it must have."""

    # Of `distill`.
    preset: Literal["fast", "paper", "pretrained"] = "fast"
    prior: Literal["pixels", "generator", "tokens"] = "pixels"
    thumbnail: Shape = []

    # The image encoders, and the side at which they saw the images.
    encoders: list[RecordedEncoder] = Field(default=[], min_length=1, max_length=MAX_ENCODERS)
    encoder_size: int = Field(default=0, ge=ENCODER_SIZES[0], le=ENCODER_SIZES[1])

    # The text model of `--model`. `fingerprint` is the hash of its token table, and `weights` of all its weights.
    model: Name = ""
    model_is_folder: bool = False
    revision: Commit | None = None
    fingerprint: Fingerprint = ""
    weights: Fingerprint = ""
    pooling: Pooling = "mean"

    # The text encoder of `--encoder`, in which a writer's drafts were compared.
    encoder: Name = ""
    encoder_is_folder: bool = False
    encoder_revision: Commit | None = None
    encoder_fingerprint: Fingerprint = ""
    encoder_weights: Fingerprint = ""

    # Of the teacher of text. Each class's pool has the weight of each of its words in a transfer set.
    teacher_encoders: list[TeacherEncoder] = Field(default=[], min_length=1, max_length=MAX_ENCODERS)
    word_pools: list[WordPool] = Field(default=[], max_length=MAX_CLASSES)
    describe: dict[Name, Sentence] | None = None

    # Of the methods that write text.
    terms: list[Term] = Field(default=[], max_length=MAX_TERMS)
    about: Sentence | None = None
    examples: list[Sentence] | None = Field(default=None, max_length=100)
    drafts: int = Field(default=1, ge=1, le=100)
    temperature: float = Field(default=1, ge=0)
    max_tokens: Tokens = 1
    rounds: int = Field(default=0, ge=0)

    # The networks, and how they were trained.
    arch: Name | list[Name] = ""
    arch_is_yours: bool = False
    batching: Literal["poisson", "shuffle"] = "poisson"
    schedule: Annotated[str, Field(pattern=r"^[a-z]{1,20}$")] = ""
    epochs: float | None = Field(default=None, ge=0, le=MAX_EPOCHS)
    epochs_run: int = Field(default=0, ge=0, le=10**9)

    # Of `continual`. Each task has settings of its own, with its `classes`.
    tasks: list["Settings"] = Field(default=[], min_length=1, max_length=MAX_CLASSES)
    classes: Classes = []

    # Of `combine`.
    parts: list["Recipe"] = Field(default=[], min_length=2, max_length=MAX_STAGES)
    disjoint: bool = False
    # How well the parts together know each class, and a hash of what each run among them measured.
    class_signals: list[Annotated[float, Field(gt=0, le=1e15)]] = Field(default=[], max_length=MAX_CLASSES)
    origins: list[Fingerprint] = Field(default=[], max_length=MAX_STAGES)

    def require(self, *fields: str) -> None:
        for field in fields:
            if not self.has(field):
                raise ValueError(f"its settings lack {field}")

    def to_json(self) -> dict[str, Any]:
        """The settings that are both present and checked, for the loaders of pretrained models."""
        return self.model_dump(exclude_unset=True, by_alias=True)

    @model_validator(mode="after")
    def _check_dependent_settings(self) -> Self:
        if self.preset == "pretrained":
            self.require("encoders", "thumbnail", "prior")
        if self.encoders:
            self.require("encoder_size")
        for task in self.tasks:
            task.require("classes")
        return self


class Preprocessing(_JsonObject):
    """How the records were converted as they were read. Real records are read likewise to score a release."""

    # Unknown keys are kept, so that `combine` carries them along.
    model_config = ConfigDict(extra="allow")

    size: Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    channels: Literal[1, 3] | None = None
    bands: Annotated[list[Band], Field(min_length=1, max_length=3)] | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    slices: Annotated[int, Field(ge=1, le=MAX_SLICES)] | None = None
    axis: Literal[0, 1, 2] | None = None
    text_column: Name | list[Name] | None = None
    max_tokens: Tokens | None = None


class Transfer(_JsonObject):
    """How `expand` made a transfer set."""

    samples: int = Field(ge=1, le=MAX_SAMPLES)


class Recipe(_JsonObject):
    """The content of `recipe.json`, which says how a release was made.

    Attributes:
        version: The version of privateset that wrote the release.
        read_by: The version that read the records, if that was another.
        classes: The class names. Only a model, and a part of a combination, has them here.
        shape: The shape (C, H, W) of the images that a model takes.
        labels: For text, the values of each label column.
        multi_label: Whether a record or a sample may have several labels.
        units: The noisy or declared number of units. A combination has none.
        warnings: What the run found against itself, from public and noised values.
        provenance: Who the release is from and for, and why, in the user's words.
        ordered: Whether the classes are grades, in their order.
        bins: The edges at which a numeric label was cut into the classes, if it was.
        shares_hidden: Whether the release was made with `--hide-shares`.
        transfer: Only a transfer set has this. The settings are then those of the release that it was made from.
    """

    version: Version
    read_by: Version = ""
    method: Annotated[str, Field(pattern=r"^[a-z_]{1,40}$")]
    settings: Settings
    preprocessing: Preprocessing
    classes: Classes = []
    shape: Shape = []
    labels: Labels = {}
    multi_label: bool = False
    units: int = Field(default=1, ge=0, le=10**12)
    warnings: list[Sentence] = Field(default=[], max_length=1000)
    provenance: dict[Literal["owner", "recipient", "purpose"], Sentence] = Field(default={}, alias="trail")
    ordered: bool = False
    bins: list[float] = Field(default=[], max_length=MAX_CLASSES)
    shares_hidden: bool = False
    transfer: Transfer | None = None

    @property
    def traits(self) -> MethodTraits:
        return traits_of(self.method)

    @property
    def is_text(self) -> bool:
        """No field names the modality. Text alone has `labels`, which are empty if it has no label column."""
        return self.has("labels")

    @property
    def modality(self) -> Modality:
        return Modality.TEXT if self.is_text else Modality.IMAGE

    @property
    def is_transfer_set(self) -> bool:
        """Whether the samples are from `expand`, and have the teacher's logits."""
        return self.transfer is not None

    @property
    def has_embeddings(self) -> bool:
        """Whether the release's samples are token embeddings, with texts that were decoded from them."""
        if self.traits.releases_model or self.is_transfer_set:
            return False
        return self.is_text and self.traits.tied_to_text_encoder

    @property
    def never_subsamples(self) -> bool:
        """Whether each Gaussian sum takes every unit, and would have done so on any other data."""
        return self.traits.never_subsamples or self.settings.preset == "pretrained"

    @property
    def reader_version(self) -> str:
        """The version of privateset that read the records. For a combination, it is the earliest of its parts'."""
        earliest = self.read_by or self.version
        for part in self.settings.parts:
            version = part.reader_version
            if is_before(version, earliest):
                earliest = version
        return earliest

    @model_validator(mode="after")
    def _check_against_method(self) -> Self:
        traits = self.traits
        if class_count(self.labels) > MAX_CLASSES:
            raise ValueError(f"its labels have more than {MAX_CLASSES:,} combinations")
        if self.is_text and self.multi_label and len(self.labels) != 1:
            raise ValueError("text with several labels per record has one label column")
        if len(self.settings.word_pools) not in (0, class_count(self.labels)):
            raise ValueError("it needs one pool of words for each class")
        if self.bins != sorted(set(self.bins)) or (self.bins and not self.ordered):
            raise ValueError("its bins must rise, and its classes be ordered")
        if self.ordered and (self.multi_label or len(self.labels) > 1):
            raise ValueError("ordered classes need one label for each record")
        self.settings.require(*traits.required_settings)
        if traits.has_parts and self.is_text:
            self.settings.require(*traits_of("keywords").required_settings)
        if traits.releases_model:
            self._check_model()
        if traits.tied_to_text_encoder and self.is_text:
            self.settings.require("model", "model_is_folder", "fingerprint")
        if traits.only_text and not self.is_text:
            raise ValueError("a release of text needs labels")
        if traits.has_parts != bool(self.settings.parts) or traits.has_tasks != bool(self.settings.tasks):
            raise ValueError("only a combination has parts, and only a course has tasks, and each must")
        return self

    def _check_model(self) -> None:
        if not isinstance(self.settings.arch, str) or not self.classes:
            raise ValueError("a model needs one arch, and its classes")
        if self.is_text and self.preprocessing.max_tokens is None:
            raise ValueError("a model for text needs max_tokens")
        if self.is_text == bool(self.shape):
            raise ValueError("a model needs either labels or a shape")
        if self.shape:
            channels, *sides = self.shape
            if channels not in (1, 3) or max(sides) > MAX_SIDE:
                raise ValueError(f"a model takes 1 or 3 channels, and at most {MAX_SIDE} pixels a side")


# Parsing

_Parsed = TypeVar("_Parsed", bound=_JsonObject)


def check_json_limits(content: object) -> None:
    """Raise `ValueError` for JSON that is too large or too deep. It comes before anything else walks the JSON.

    The walk takes one level at a time, so no depth can overflow the stack.
    """
    level = [content]
    count = 0
    for _ in range(MAX_JSON_DEPTH):
        count += len(level)
        if count > MAX_JSON_VALUES:
            raise ValueError(f"it has more than {MAX_JSON_VALUES:,} values")
        level = _check_level(level)
    if level:
        raise ValueError(f"it is nested more than {MAX_JSON_DEPTH} deep")


def _check_level(level: list[object]) -> list[object]:
    """Check the strings and numbers at one depth, and return the keys and values at the next."""
    below: list[object] = []
    for value in level:
        if isinstance(value, dict):
            below += value.keys()
            below += value.values()
        elif isinstance(value, list):
            below += value
        elif isinstance(value, str):
            value.encode()  # This fails for half of a surrogate pair, which could not be written again.
        elif isinstance(value, int | float) and not abs(value) < MAX_JSON_NUMBER:
            raise ValueError("it has a number that is too large")
    return below


def _parse(model: type[_Parsed], content: Mapping[str, Any]) -> _Parsed:
    try:
        return model.model_validate(content)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(str(key)[:_MAX_KEY_SHOWN] for key in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise ValueError(f"at {place}: {cause}" if place else cause) from None


def parse_manifest(content: Mapping[str, Any]) -> StoredManifest:
    """Parse a `privacy.json` in today's form. Raises `ValueError` with its first fault."""
    return _parse(StoredManifest, content)


def parse_recipe(content: Mapping[str, Any]) -> Recipe:
    """Parse a `recipe.json` in today's form. Raises `ValueError` with its first fault."""
    return _parse(Recipe, content)


def parse_recipe_in_memory(recipe: Mapping[str, Any]) -> Recipe:
    """Parse a recipe as a reader of its file would get it, with lists in place of tuples."""
    return parse_recipe(json.loads(to_json(recipe)))
