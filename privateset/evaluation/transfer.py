"""Training on images as a receiver with a pretrained network would: a probe on it, or the whole of it fine-tuned."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from privateset.evaluation.baselines import SUBSET_DRAWS, as_many
from privateset.evaluation.finetuning import start_finetuning
from privateset.evaluation.scoring import Score, score
from privateset.models.augment import random_crops
from privateset.models.classifiers import as_pixels
from privateset.models.encoders.images import (
    ImageEncoder,
    Sources,
    load_encoders,
    micro_batch_size_of,
    recorded_sources,
    rows_of,
)
from privateset.models.label_tasks import is_multi_label, task_of
from privateset.models.probe import Probe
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

# The encoders that a release was made with, as `recorded_encoders` reads them from its JSON.
RecordedEncoders = Sequence[Mapping[str, Any]]


def default_sources(recorded: RecordedEncoders) -> list[str]:
    """The encoders to score on by default: a release's own and one that it never saw, or else the usual ones."""
    if not recorded:
        return list(IMAGE_ENCODERS)
    recorded_names = {encoder["name"] for encoder in recorded}
    unseen = [name for name in UNSEEN_ENCODERS if name not in recorded_names]
    return [*recorded_sources(recorded), *unseen[:1]]


def encoders_for(
    recorded: RecordedEncoders, sources: Sources | None, side: int | None, device: torch.device
) -> list[ImageEncoder]:
    """Load the encoders to score on. Unless a `side` is given, they see images as the release's own encoders did."""
    if sources is None:
        sources = default_sources(recorded)
    if side is None and recorded:
        side = recorded[0]["side"]
    return load_encoders(sources, side, device)


@dataclass(frozen=True)
class _TrainingSet:
    """Images (N, C, H, W), their labels, and the frozen encoder's features (N, D) of them."""

    x: Tensor
    y: Tensor
    features: Tensor

    def select(self, rows: Tensor) -> "_TrainingSet":
        return _TrainingSet(self.x[rows], self.y[rows], self.features[rows])


class TransferTrial:
    """Trains students on one pretrained encoder, and scores them on the `test` records.

    With `real` records, each student is also trained on all of those, and on as many as there are samples.
    """

    def __init__(self, encoder: ImageEncoder, test: Records, real: Records | None, options: EvaluationOptions) -> None:
        self._encoder = encoder
        self._test = test
        self._real = real
        self._options = options
        # Encoding takes most of the time, so each set of images is encoded once. Tensors hash by identity.
        self._features_by_images: dict[Tensor, Tensor] = {}

    def score_with_baselines(self, arch: str, x: Tensor, y: Tensor) -> Score:
        """Score the student `arch` of `TRANSFER_STUDENTS` after training on the samples `x` with the labels `y`."""
        if TRANSFER_STUDENTS[arch].has_one_solution:
            runs = 1
            subset_draws = SUBSET_DRAWS
        else:
            runs = self._options.runs
            subset_draws = self._options.runs

        samples = _TrainingSet(x, y, self._features(x))
        result = self._score(arch, runs, lambda: samples)
        if self._real is None:
            return result

        real = _TrainingSet(self._real.x, self._real.y, self._features(self._real.x))
        on_subset = self._score(arch, subset_draws, lambda: real.select(as_many(real.y, y)))
        on_all = self._score(arch, runs, lambda: real)
        return replace(result, real=on_all, real_subset=on_subset)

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
        return rows_of(logits_of, self._test.x, tuned, self._bar_title("Testing"))

    def _optimise(
        self, logits_of: Callable[[Tensor], Tensor], optimiser: torch.optim.Optimizer, train: _TrainingSet
    ) -> None:
        """Minimise the loss on random crops of class-balanced batches, at a learning rate that falls to zero."""
        device = self._encoder.device
        micro_batch_size = micro_batch_size_of(self._encoder.side, device)
        task = task_of(train.y)
        sampling_weights = _sampling_weights(train.y)
        updates = max(MIN_UPDATES, EPOCHS * math.ceil(len(train.y) / BATCH_SIZE))
        scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=updates)

        title = f"Fine-tuning {self._encoder.name}"
        with bar(title, updates, self._options.progress) as progress, torch.enable_grad():
            for _ in range(updates):
                optimiser.zero_grad()
                batch = sampling_weights.multinomial(BATCH_SIZE, replacement=True)
                for rows in batch.split(micro_batch_size):
                    images = random_crops(as_pixels(train.x[rows].to(device)))
                    task.loss(logits_of(images), train.y[rows].to(device)).backward()
                optimiser.step()
                scheduler.step()
                progress.update()

    def _score(self, arch: str, runs: int, draw_training_set: Callable[[], _TrainingSet]) -> Score:
        student = TRANSFER_STUDENTS[arch]
        logits_by_run = []
        for run in range(runs):
            with seeded(self._encoder.device, self._options.seed, "evaluate", run):
                logits_by_run.append(student.train(self, draw_training_set()))
        result = score(arch, arch, logits_by_run, self._test.y, self._test.classes, self._test.owner)
        return replace(result, encoder=self._encoder.name)

    def _fit_probe(self, train: _TrainingSet) -> tuple[Probe, Tensor]:
        """Fit a probe on the features over their spread, so that one penalty suits every encoder. Returns both.

        The spread is the features' mean distance from their centre.
        """
        centred = train.features - train.features.mean(0)
        spread = centred.norm(dim=1).mean().clamp(min=1e-6)
        return Probe.fitted(train.features / spread, train.y, len(self._test.classes)), spread

    def _features(self, images: Tensor) -> Tensor:
        if images not in self._features_by_images:
            title = self._bar_title(f"Encoding with {self._encoder.name}")
            self._features_by_images[images] = rows_of(self._encoder, images, self._encoder, title)
        return self._features_by_images[images]

    def _bar_title(self, title: str) -> str:
        """The title for `rows_of`, which shows no bar for an empty one."""
        return title if self._options.progress else ""


def _sampling_weights(y: Tensor) -> Tensor:
    """Weights (N) under which each class is drawn as often. Records with several labels are drawn uniformly."""
    if is_multi_label(y):
        return torch.ones(len(y))
    return 1 / y.bincount()[y]


@dataclass(frozen=True)
class TransferStudent:
    """A way to train on a pretrained encoder. One that `has_one_solution` gains nothing from further runs."""

    train: Callable[[TransferTrial, _TrainingSet], Tensor]
    has_one_solution: bool


# The students by their names in `--arch`. Any other name there is a network to train from scratch.
TRANSFER_STUDENTS = {
    PROBE: TransferStudent(TransferTrial.probe, has_one_solution=True),
    FINETUNE: TransferStudent(TransferTrial.finetune, has_one_solution=False),
}
