"""The types of the public functions' keywords, for editors and type checkers. A test holds them to the options."""

from typing import TypedDict

import torch

from privateset.datasets.reading import Data
from privateset.jobs.lines import Descriptions, Lines
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.system.files import StrPath
from privateset.system.reading_flags import Classes, ReadingKeywords


class CountKeywords(ReadingKeywords, total=False):
    """For `count` and `histogram`: the reading, the unit and the ledger."""

    classes: Classes | None
    ledger: StrPath | None
    total_eps: float | None
    owner: str | None
    recipient: str | None
    purpose: str | None


class RunKeywords(CountKeywords, total=False):
    """For every call that writes a release."""

    delta: float
    records: int | None
    no_labels: bool
    out: StrPath | None
    overwrite: bool
    resume: bool
    data_moved: bool
    hide_shares: bool
    device: str | torch.device
    seed: int
    progress: bool


class MatchingKeywords(RunKeywords, total=False):
    """For `continual`, and for `distill` on images."""

    preset: str | None
    spc: int
    steps: int | None
    batch_size: int | None
    prior: str
    arch: Arch | None
    distance: str | None
    shared_augment: bool
    encoder: Sources | None
    encoder_size: int | None


class DistillKeywords(MatchingKeywords, total=False):
    """For `distill`."""

    model: StrPath | None
    tokens: int | None
    max_tokens: int | None
    describe: Descriptions | None
    block: Lines | None
    allow: Lines | None


class _TrainingKeywords(RunKeywords, total=False):
    """What `publish` and `generate` share."""

    model: StrPath | None
    max_tokens: int | None
    batch_size: int | None


class PublishKeywords(_TrainingKeywords, total=False):
    """For `publish`."""

    arch: Arch | None
    batching: str
    schedule: str
    public_validation: Data | None
    epochs: int | None
    sigma: float | None
    learning_rate: float | None
    encoder: Sources | None
    encoder_size: int | None


class _WriterKeywords(TypedDict, total=False):
    """What `generate` and `synthesise` share."""

    samples: int | None
    about: str | None
    examples: Lines | None
    describe: Descriptions | None
    block: Lines | None
    allow: Lines | None
    drafts: int | None
    temperature: float | None
    endpoint: str | None
    timeout: float | None


class RewritingKeywords(_WriterKeywords, total=False):
    """For `synthesise` on a release of text."""

    model: StrPath | None
    max_tokens: int | None


class GenerateKeywords(_TrainingKeywords, _WriterKeywords, total=False):
    """For `generate`, with the options of all its methods."""

    template: str | None
    epochs: float | None
    prompt_variance: float | None
    guidance: float | None
    encoder: Sources | None
    rounds: int | None
    variations: int | None
    variation: str | None
    selection: str | None


class InspectKeywords(GenerateKeywords, total=False):
    """For `inspect`, with the options of every method."""

    preset: str | None
    spc: int
    steps: int | None
    prior: str
    arch: Arch | None
    distance: str | None
    shared_augment: bool
    encoder_size: int | None
    tokens: int | None
    batching: str
    schedule: str
    public_validation: Data | None
    sigma: float | None
    learning_rate: float | None
