"""The one schema of a release's `privacy.json` and `recipe.json`, with its limits.

A release is input from a stranger, so nothing in it is used before it has passed. Keys that no command uses are
allowed, and are only carried along.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from privateset.privacy.stages import MAX_KEYS
from privateset.system.labelling import class_count
from privateset.system.options import ENCODER_SIZES, MAX_CLASSES, MAX_EPOCHS, MAX_SIDE
from privateset.system.version import VERSION_PATTERN

MAX_FILES = 100
MAX_TEXT_FILE_BYTES = 2**24
MAX_FILE_BYTES = 2**33
# The most JSON values in one file, and how deep they may lie.
MAX_VALUES = 10**6
MAX_DEPTH = 64
MAX_STAGES = 1000
MAX_EVENTS = 5000
MAX_ENCODERS = 16
MAX_TERMS = 200_000
MAX_SAMPLES = 10**6
# Version 0.2.0 could synthesise images of this side.
MAX_SAMPLE_SIDE = 1024


def _one_name(name: str) -> str:
    if name in (".", "..") or not name.isprintable() or "/" in name or "\\" in name:
        raise ValueError("its files are not plain names")
    return name


Name = Annotated[str, Field(min_length=1, max_length=10_000)]
Sentence = Annotated[str, Field(max_length=100_000)]
Classes = Annotated[list[Name], Field(min_length=1, max_length=MAX_CLASSES)]
Labels = Annotated[dict[Name, Classes], Field(max_length=10)]
Side = Annotated[int, Field(ge=1, le=MAX_SAMPLE_SIDE)]
Shape = Annotated[list[Side], Field(min_length=3, max_length=3)]
Epsilon = Annotated[float, Field(ge=0)]
Delta = Annotated[float, Field(ge=0, lt=1)]
Tokens = Annotated[int, Field(ge=1, le=8192)]
Version = Annotated[str, Field(pattern=VERSION_PATTERN)]
Commit = Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")]
Fingerprint = Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
FileName = Annotated[str, Field(min_length=1, max_length=255), AfterValidator(_one_name)]


class _Part(BaseModel):
    """A field with a default may be absent. Unless its type says so, it may not be null."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)


class Event(_Part):
    mechanism: Literal["gaussian", "laplace"]
    noise_multiplier: float = Field(ge=0)
    sample_rate: float = Field(ge=0, le=1)
    count: int = Field(ge=0, lt=2**63)
    most_keys: int = Field(default=0, ge=0, le=MAX_KEYS)
    threshold: float = Field(default=0, ge=0)


class Stage(_Part):
    epsilon: Epsilon | None
    delta: Delta
    accountant: str
    order: float | None = Field(default=None, gt=1, le=256)
    branches: list[list[Event]]


class Public(_Part):
    classes: Classes
    shape: Shape = []
    labels: Labels = {}
    models: list[Name] = Field(default=[], max_length=MAX_ENCODERS)
    records: int = Field(default=1, ge=1)
    parts: list["Public"] = []


class Manifest(_Part):
    epsilon: Epsilon | None
    delta: Delta
    unit: Name
    stages: list[Stage] = Field(max_length=MAX_STAGES)
    public: Public
    wording: int = 1
    files: dict[FileName, str] = Field(min_length=1, max_length=MAX_FILES)

    @model_validator(mode="after")
    def _check_events(self) -> Self:
        if sum(len(branch) for stage in self.stages for branch in stage.branches) > MAX_EVENTS:
            raise ValueError(f"it has more than {MAX_EVENTS:,} events")
        return self


class ImageEncoder(_Part):
    name: Name
    revision: Commit | None
    fingerprint: Fingerprint
    width: int = Field(ge=1, le=2**16)


class Settings(_Part):
    """Every key that a command reads, of any method. `Recipe` says which must be there."""

    preset: Literal["fast", "paper", "pretrained"] = "fast"
    prior: Literal["pixels", "generator", "tokens"] = "pixels"
    thumbnail: Shape = []
    encoders: list[ImageEncoder] = Field(default=[], min_length=1, max_length=MAX_ENCODERS)
    encoder_size: int = Field(default=0, ge=ENCODER_SIZES[0], le=ENCODER_SIZES[1])
    model: Name = ""
    model_is_folder: bool = False
    revision: Commit | None = None
    fingerprint: Fingerprint = ""
    weights: Fingerprint = ""
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean"] = "mean"
    encoder: Name = ""
    encoder_is_folder: bool = False
    encoder_revision: Commit | None = None
    encoder_fingerprint: Fingerprint = ""
    encoder_weights: Fingerprint = ""
    terms: list[Annotated[str, Field(min_length=1, max_length=100)]] = Field(default=[], max_length=MAX_TERMS)
    about: Sentence | None = None
    examples: list[Sentence] | None = Field(default=None, max_length=100)
    drafts: int = Field(default=1, ge=1, le=100)
    temperature: float = Field(default=1, ge=0)
    max_tokens: Tokens = 1
    arch: Name | list[Name] = ""
    arch_is_yours: bool = False
    batching: Literal["poisson", "shuffle"] = "poisson"
    schedule: Annotated[str, Field(pattern=r"^[a-z]{1,20}$")] = ""
    epochs: float | None = Field(default=None, ge=0, le=MAX_EPOCHS)
    epochs_run: int = Field(default=0, ge=0, le=10**9)
    rounds: int = Field(default=0, ge=0)
    classes: Classes = []
    tasks: list["Settings"] = Field(default=[], min_length=1, max_length=MAX_CLASSES)
    disjoint: bool = False
    parts: list["Recipe"] = Field(default=[], min_length=2, max_length=MAX_STAGES)

    def require(self, *keys: str) -> None:
        if missing := [key for key in keys if key not in self.model_fields_set]:
            raise ValueError(f"its settings lack {missing[0]}")

    @model_validator(mode="after")
    def _check_image_encoders(self) -> Self:
        if self.preset == "pretrained":
            self.require("encoders", "thumbnail", "prior")
        if self.encoders:
            self.require("encoder_size")
        for task in self.tasks:
            task.require("classes")
        return self


class Preprocessing(_Part):
    size: Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    channels: Literal[1, 3] | None = None
    bands: Annotated[list[Annotated[int, Field(ge=1, le=9999)]], Field(min_length=1, max_length=3)] | None = None
    range: Annotated[list[float], Field(min_length=2, max_length=2)] | None = None
    text_column: Name | list[Name] | None = None
    max_tokens: Tokens | None = None


class Recipe(_Part):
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

    @property
    def _is_text(self) -> bool:
        return "labels" in self.model_fields_set

    def _check_model(self) -> None:
        self.settings.require("arch", "batching", "schedule", "epochs_run")
        if not (isinstance(self.settings.arch, str) and self.classes):
            raise ValueError("a model needs one arch, and its classes")
        if self._is_text and self.preprocessing.max_tokens is None:
            raise ValueError("a model for text needs max_tokens")
        if self._is_text == bool(self.shape):
            raise ValueError("a model needs either labels or a shape")
        if self.shape and (self.shape[0] not in (1, 3) or max(self.shape[1:]) > MAX_SIDE):
            raise ValueError(f"a model takes 1 or 3 channels, and at most {MAX_SIDE} pixels a side")

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        settings = self.settings
        if class_count(self.labels) > MAX_CLASSES:
            raise ValueError(f"its labels have more than {MAX_CLASSES:,} combinations")
        if self.method == "publish":
            self._check_model()
        if self.method in ("distill", "publish") and self._is_text:
            settings.require("model", "model_is_folder", "fingerprint")
        if self.method == "keywords":
            settings.require("model", "encoder", "encoder_is_folder", "encoder_fingerprint", "terms")
            settings.require("about", "examples", "drafts", "temperature", "max_tokens")
        if self.method in ("keywords", "finetune", "evolve") and not self._is_text:
            raise ValueError("a release of text needs labels")
        if self.method == "combine":
            settings.require("disjoint")
        if (self.method == "combine") != bool(settings.parts) or (self.method == "continual") != bool(settings.tasks):
            raise ValueError("only a combination has parts, and only a course has tasks, and each must")
        return self


def _check_size(value: Any) -> None:
    """Before anything walks it. What could not be written again, as half of a surrogate pair, is refused too."""
    level = [value]
    count = 0
    for _ in range(MAX_DEPTH):
        count += len(level)
        if count > MAX_VALUES:
            raise ValueError(f"it has more than {MAX_VALUES:,} values")
        level = [inner for outer in level for inner in _children(outer)]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")


def _children(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, int | float) and not abs(value) < 1e300:
        raise ValueError("it has a number that is too large")
    return value if isinstance(value, list) else []


def _check(kind: type[BaseModel], value: Mapping[str, Any]) -> None:
    _check_size(value)
    try:
        kind.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(str(key)[:40] for key in first["loc"])
        cause = first["msg"].removeprefix("Value error, ")
        raise ValueError(f"at {place}: {cause}" if place else cause) from None


def check_manifest(value: Mapping[str, Any]) -> None:
    """Raises `ValueError` with the first fault of a `privacy.json`."""
    _check(Manifest, value)


def check_recipe(value: Mapping[str, Any]) -> None:
    """Raises `ValueError` with the first fault of a `recipe.json`."""
    _check(Recipe, value)
