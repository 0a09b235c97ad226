"""Training on images as a receiver with a pretrained network would: a probe on it, or the whole of it fine-tuned."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from privateset.evaluation.baselines import SUBSET_DRAWS, Baselines, as_many
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.finetuning import start_finetuning
from privateset.evaluation.routes import TaughtSet
from privateset.evaluation.scoring import Score, score_on
from privateset.models.augment import random_crops
from privateset.models.classifiers import as_pixels
from privateset.models.encoders.images import (
    ImageEncoder,
    micro_batch_size_of,
    recorded_sources,
    rows_of,
)
from privateset.models.probe import Probe
from privateset.models.targets import Targets
from privateset.privacy.records import Records
from privateset.system.bar import bar
from privateset.system.command_options import EvaluationOptions
from privateset.system.devices import seeded
from privateset.system.options import IMAGE_ENCODERS

PROBE = "probe"
FINETUNE = "finetune"

# The first of these that a release was not made with stands for the receiver's own choice.
UNSEEN_ENCODERS = ("timm/resnet50.a1_in1k", "google/vit-base-patch16-224", "timm/resnet34.a1_in1k")

# Fine-tuning draws batches of this size for so many epochs.
BATCH_SIZE = 32
EPOCHS = 10
# A small release would get too few updates from its epochs alone.
MIN_UPDATES = 60
# A set that the teacher has labelled repeats itself, so it gets no more updates than this, however large it is.
MAX_TAUGHT_UPDATES = 500

# The encoders that a release was made with, as `recorded_encoders` reads them from its JSON.
RecordedEncoders = Sequence[Mapping[str, Any]]


def unseen_sources(recorded: RecordedEncoders) -> list[str]:
    """The stand-ins for a receiver's encoder: one that the release never saw, or the usual ones if it saw none."""
    if not recorded:
        return list(IMAGE_ENCODERS)
    recorded_names = {encoder["name"] for encoder in recorded}
    return [name for name in UNSEEN_ENCODERS if name not in recorded_names][:1]


def default_sources(recorded: RecordedEncoders) -> list[str]:
    """The encoders to score the samples on by default: the release's own, and then the unseen ones."""
    return [*recorded_sources(recorded), *unseen_sources(recorded)]


@dataclass(frozen=True)
class _TrainingSet:
    """Images (N, C, H, W), their targets, and the frozen encoder's features (N, D) of them."""

    x: Tensor
    targets: Targets
    features: Tensor


class ImageEncoderTrial:
    """Trains the students of `ENCODER_STUDENTS` on one pretrained encoder, and scores them on the test records."""

    def __init__(self, encoder: ImageEncoder, test: Records, options: EvaluationOptions, cache: FeatureCache) -> None:
        self._encoder = encoder
        self._test = test
        self._options = options
        self._cache = cache

    def score_samples(self, arch: str, x: Tensor, y: Tensor) -> Score:
        """Score the student `arch` after training on the images `x` with the labels `y`."""
        return self._score_one_set(arch, _TrainingSet(x, self._targets(y), self._features(x)))

    def score_taught(self, arch: str, taught: TaughtSet) -> Score:
        """Score the student `arch` after training on what the teacher has labelled."""
        features = torch.cat([self._features(part) for part in taught.image_parts])
        return taught.score(lambda targets: self._score_one_set(arch, _TrainingSet(taught.images, targets, features)))

    def baselines(self, arch: str, real: Records | None, sample_y: Tensor) -> Baselines:
        """The scores on all the `real` records, and on as many as there are samples with the labels `sample_y`."""
        if real is None:
            return Baselines()
        features = self._features(real.x)

        def draw_subset() -> _TrainingSet:
            rows = as_many(real.y, sample_y)
            return _TrainingSet(real.x[rows], self._targets(real.y[rows]), features[rows])

        draws = SUBSET_DRAWS if ENCODER_STUDENTS[arch].has_one_solution else self._options.runs
        on_subset = self._score(arch, draws, draw_subset)
        on_all = self._score_one_set(arch, _TrainingSet(real.x, self._targets(real.y), features))
        return Baselines(on_all, on_subset)

    def probe(self, train: _TrainingSet) -> Tensor:
        """Fit a linear head on the frozen features, and return its logits for the test records."""
        probe, spread = self._fit_probe(train)
        return probe(self._features(self._test.x) / spread)

    def finetune(self, train: _TrainingSet) -> Tensor:
        """Train every layer, starting from the fitted probe, and return the logits for the test records.

        The network stays in evaluation mode, so batch norm keeps its statistics.
        """
        tuned = copy.copy(self._encoder)
        tuned.network = copy.deepcopy(self._encoder.network).requires_grad_()
        fitted, spread = self._fit_probe(train)
        probe, optimiser = start_finetuning(tuned.network, fitted, self._encoder.device)

        def logits_of(images: Tensor) -> Tensor:
            return probe(tuned(images) / spread)

        self._optimise(logits_of, optimiser, train)
        return rows_of(logits_of, self._test.x, tuned, "Testing" if self._options.progress else "")

    def _optimise(
        self, logits_of: Callable[[Tensor], Tensor], optimiser: torch.optim.Optimizer, train: _TrainingSet
    ) -> None:
        """Minimise the loss on random crops of class-balanced batches, at a learning rate that falls to zero."""
        device = self._encoder.device
        micro_batch_size = micro_batch_size_of(self._encoder.side, device, with_gradients=True)
        batches = train.targets.balanced_batches(BATCH_SIZE)
        updates = _count_updates(train.targets)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=updates)

        title = f"Fine-tuning {self._encoder.name}"
        with bar(title, updates, self._options.progress) as progress, torch.enable_grad():
            for _ in range(updates):
                optimiser.zero_grad()
                for rows in next(batches).split(micro_batch_size):
                    images = random_crops(as_pixels(train.x[rows].to(device)))
                    train.targets.loss(logits_of(images), rows).backward()
                optimiser.step()
                scheduler.step()
                progress.update()

    def _score_one_set(self, arch: str, train: _TrainingSet) -> Score:
        runs = 1 if ENCODER_STUDENTS[arch].has_one_solution else self._options.runs
        return self._score(arch, runs, lambda: train)

    def _score(self, arch: str, runs: int, draw_training_set: Callable[[], _TrainingSet]) -> Score:
        student = ENCODER_STUDENTS[arch]
        logits_by_run = []
        for run in range(runs):
            with seeded(self._encoder.device, self._options.seed, "evaluate", run):
                logits_by_run.append(student.train(self, draw_training_set()))
        result = score_on(self._test, arch, arch, logits_by_run)
        return replace(result, encoder=self._encoder.name)

    def _fit_probe(self, train: _TrainingSet) -> tuple[Probe, Tensor]:
        """Fit a probe on the features over their spread, so that one penalty suits every encoder. Returns both.

        The spread is the features' mean distance from their centre.
        """
        centred = train.features - train.features.mean(0)
        spread = centred.norm(dim=1).mean().clamp(min=1e-6)
        return Probe.trained(train.features / spread, train.targets, len(self._test.classes)), spread

    def _targets(self, y: Tensor) -> Targets:
        return Targets.of_labels(y, len(self._test.classes), self._test.ordered)

    def _features(self, images: Tensor) -> Tensor:
        return self._cache.features(self._encoder, images)


def _count_updates(targets: Targets) -> int:
    """How many updates fine-tuning gets. Only a set that the teacher has labelled has weights."""
    updates = max(MIN_UPDATES, EPOCHS * math.ceil(len(targets) / BATCH_SIZE))
    if targets.weights is None:
        return updates
    return min(updates, MAX_TAUGHT_UPDATES)


@dataclass(frozen=True)
class EncoderStudent:
    """A way to train on a pretrained encoder. One that `has_one_solution` gains nothing from further runs."""

    train: Callable[[ImageEncoderTrial, _TrainingSet], Tensor]
    has_one_solution: bool


# The students by their names in `--arch`. Any other name there is a network to train from scratch.
ENCODER_STUDENTS = {
    PROBE: EncoderStudent(ImageEncoderTrial.probe, has_one_solution=True),
    FINETUNE: EncoderStudent(ImageEncoderTrial.finetune, has_one_solution=False),
}
