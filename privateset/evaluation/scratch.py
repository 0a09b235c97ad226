"""Training image networks from scratch, and scoring them beside their baselines."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.evaluation.baselines import as_many
from privateset.evaluation.scoring import Score, score
from privateset.models.architecture import Architecture
from privateset.models.training import Normaliser, Protocol, predict, train
from privateset.privacy.records import Records
from privateset.system.bar import bar
from privateset.system.devices import seeded


@dataclass(frozen=True)
class Trial:
    """Trains image networks from scratch under one protocol, and tests them on real records.

    Attributes:
        normaliser: How images are normalised. Without one, it is by each training set's own mean and deviation.
        runs: How many networks are trained on each training set, each from a seed of its own.
    """

    test: Records
    protocol: Protocol
    normaliser: Normaliser | None
    runs: int
    device: torch.device
    seed: int
    progress: bool

    def predictions(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> list[Tensor]:
        """Train on the images `x` with the labels `y`, and return each run's logits (N, classes) for the test set."""
        normaliser = self.normaliser or Normaliser.of(x)
        # Micro-batches are quicker on a CPU. They need a network in which no layer mixes images, as in ours.
        in_micro_batches = arch.factory is None and self.device.type == "cpu"
        class_count = len(self.test.classes)
        total_updates = self.runs * self.protocol.updates(len(y))

        logits_by_run = []
        with bar(title, total_updates, self.progress) as progress, arch.wrapping_errors():
            for run in range(self.runs):
                with seeded(self.device, self.seed, "evaluate", run), torch.enable_grad():
                    network = arch.build_to_train(self.test.shape, class_count, self.protocol.narrow, self.device)
                    train(network, x, y, self.protocol, normaliser, in_micro_batches, progress.update)
                    logits_by_run.append(predict(network, self.test.x, normaliser))
        return logits_by_run

    def score_with_baselines(self, arch: Architecture, x: Tensor, y: Tensor, real: Records | None) -> Score:
        """Score the samples. With `real` records, add the scores of all of those and of as many as the samples."""
        title = f"Training {arch.name}"
        result = self._score(arch, x, y, title)
        if real is None:
            return result

        with seeded(self.device, self.seed, "subset"):
            rows = as_many(real.y, y)
        on_subset = self._score(arch, real.x[rows], real.y[rows], f"{title} on as many real records")
        longer_trial = replace(self, protocol=self.protocol.for_real_data())
        on_all = longer_trial._score(arch, real.x, real.y, f"{title} on real data")
        return replace(result, real=on_all, real_subset=on_subset)

    def _score(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> Score:
        logits_by_run = self.predictions(arch, x, y, title)
        return score(arch.name, self.protocol.name, logits_by_run, self.test.y, self.test.classes, self.test.owner)
