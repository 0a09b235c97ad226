"""Training image networks from scratch, and scoring them beside their baselines."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from privateset.evaluation.baselines import Baselines, as_many
from privateset.evaluation.scoring import Score, score_on
from privateset.models.architecture import Architecture
from privateset.models.targets import Targets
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

    def predictions(self, arch: Architecture, x: Tensor, y: Tensor | Targets, title: str) -> list[Tensor]:
        """Train on the images `x` towards `y`, and return each run's logits (N, classes) for the test set."""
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

    def score(self, arch: Architecture, x: Tensor, y: Tensor | Targets, trained_on: str) -> Score:
        """Score the network after training on `x`, which the progress bar calls `trained_on`."""
        if isinstance(y, Tensor):
            y = Targets.of_labels(y, len(self.test.classes), self.test.ordered)
        logits_by_run = self.predictions(arch, x, y, f"Training {arch.name} on {trained_on}")
        return score_on(self.test, arch.name, self.protocol.name, logits_by_run)

    def baselines(self, arch: Architecture, real: Records | None, sample_y: Tensor) -> Baselines:
        """The scores on all the `real` records, and on as many as there are samples with the labels `sample_y`."""
        if real is None:
            return Baselines()
        with seeded(self.device, self.seed, "subset"):
            rows = as_many(real.y, sample_y)
        on_subset = self.score(arch, real.x[rows], real.y[rows], "as many real records")
        longer_trial = replace(self, protocol=self.protocol.for_real_data())
        return Baselines(longer_trial.score(arch, real.x, real.y, "real data"), on_subset)
