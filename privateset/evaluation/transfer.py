"""`evaluate` as a receiver with a pretrained network would: a probe on it, or the whole of it fine-tuned."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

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
from privateset.models.label_tasks import task_of
from privateset.models.probe import Probe
from privateset.privacy.records import Records
from privateset.system.bar import bar
from privateset.system.devices import seeded
from privateset.system.errors import check_whole
from privateset.system.options import ENCODER_SIZES, IMAGE_ENCODERS

PROBE, FINETUNE = TRANSFER_ARCHS = "probe", "finetune"
# The first of these that a release was not made with stands for the receiver's own choice.
UNSEEN = ("timm/resnet50.a1_in1k", "google/vit-base-patch16-224", "timm/resnet34.a1_in1k")
# A probe on few real records varies with their choice, and is cheap to repeat.
DRAWS = 8
BATCH_SIZE = 32
EPOCHS = 10
MIN_UPDATES = 60


def default_sources(recorded: Sequence[Mapping[str, Any]]) -> list[str]:
    """A release's own encoders, and one that it never saw."""
    unseen = [name for name in UNSEEN if name not in {known["name"] for known in recorded}]
    return [*recorded_sources(recorded), *unseen[:1]] if recorded else list(IMAGE_ENCODERS)


def encoders_for(
    recorded: Sequence[Mapping[str, Any]], given: Sources | None, side: int | None, device: torch.device
) -> list[ImageEncoder]:
    given = default_sources(recorded) if given is None else given
    side = None if side is None else check_whole("--encoder-size", side, *ENCODER_SIZES)
    return load_encoders(given, side or (recorded[0]["side"] if recorded else None), device)


def as_many(y: Tensor, like: Tensor) -> Tensor:
    """Random rows of `y`, with as many of each class as `like` has, or all that there are."""
    order = torch.randperm(len(y))
    if y.ndim == 2:  # An equal share for each label, as the samples have.
        ranks = y[order].cumsum(0).where(y[order] > 0, len(y)).amin(1)
        return order[ranks.argsort(stable=True)[: len(like)]]
    return torch.cat([order[y[order] == label][:count] for label, count in enumerate(like.bincount().tolist())])


def _fitted(features: Tensor, y: Tensor, classes: int) -> tuple[Probe, Tensor]:
    """A probe on features over their mean distance from their centre, so that one penalty suits every encoder."""
    spread = (features - features.mean(0)).norm(dim=1).mean().clamp(min=1e-6)
    return Probe.fitted(features / spread, y, classes), spread


@dataclass(frozen=True)
class TransferTrial:
    """`real`, if given, is scored whole and in a draw as large as the release."""

    test: Records
    real: Records | None
    runs: int
    seed: int
    progress: bool

    def _finetuned(self, encoder: ImageEncoder, x: Tensor, y: Tensor, features: Tensor, title: str) -> Tensor:
        """Every layer, under the probe (Kumar and others, 2022). Batch norm keeps its statistics."""
        tuned, device = copy.copy(encoder), encoder.device
        tuned.network = copy.deepcopy(encoder.network).requires_grad_()
        start, spread = _fitted(features, y, len(self.test.classes))
        probe = Probe(start.centre.to(device), nn.Parameter(start.head.to(device)))
        groups = [{"params": list(tuned.network.parameters()), "lr": 3e-5}, {"params": [probe.head], "lr": 1e-2}]
        updates = max(MIN_UPDATES, EPOCHS * math.ceil(len(y) / BATCH_SIZE))
        optimiser, chances = torch.optim.AdamW(groups), 1 / y.bincount()[y] if y.ndim == 1 else torch.ones(len(y))
        rates = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, updates)
        with bar(title, updates, self.progress) as progress, torch.enable_grad():
            for _ in range(updates):
                optimiser.zero_grad()
                for rows in chances.multinomial(BATCH_SIZE, True).split(micro_batch_size_of(encoder.side, device)):
                    logits = probe(tuned(random_crops(as_pixels(x[rows].to(device)))) / spread)
                    task_of(y).loss(logits, y[rows].to(device)).backward()
                optimiser.step()
                rates.step()
                progress.update()
        return rows_of(lambda part: probe(tuned(part) / spread), self.test.x, tuned, "Testing" * self.progress)

    def scores(self, encoder: ImageEncoder, archs: Sequence[str], x: Tensor, y: Tensor) -> Iterator[Score]:
        test, real = self.test, self.real

        @cache
        def features(images: Tensor) -> Tensor:
            return rows_of(encoder, images, encoder, f"Encoding with {encoder.name}" * self.progress)

        def run(arch: str, x: Tensor, y: Tensor, runs: int, choose: Callable[[], Tensor | slice]) -> Score:
            logits = []
            for index in range(runs):
                with seeded(encoder.device, self.seed, "evaluate", index):
                    rows = choose()
                    if arch == PROBE:
                        probe, spread = _fitted(features(x)[rows], y[rows], len(test.classes))
                        logits.append(probe(features(test.x) / spread))
                    else:
                        title = f"Fine-tuning {encoder.name}"
                        logits.append(self._finetuned(encoder, x[rows], y[rows], features(x)[rows], title))
            return replace(score(arch, arch, logits, test.y, test.classes, test.owner), encoder=encoder.name)

        for arch in archs:
            runs, draws = (1, DRAWS) if arch == PROBE else (self.runs, self.runs)  # The probe has one solution.
            found = run(arch, x, y, runs, lambda: slice(None))
            if real is not None:
                subset = run(arch, real.x, real.y, draws, lambda: as_many(real.y, y))
                found = replace(found, real=run(arch, real.x, real.y, runs, lambda: slice(None)), real_subset=subset)
            yield found
