"""The `paper` preset's objective: match whole gradients along the training of a network on the samples."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.methods.matching.objective import Loss, Objective
from privateset.methods.matching.plans import ImagePaperPlan, PaperPlan
from privateset.methods.matching.priors import Generated, Pixels, Prior
from privateset.models.architecture import Architecture
from privateset.models.augment import DSA
from privateset.models.classifiers import Shape
from privateset.models.fused.classifier import quickest
from privateset.models.rearranged import logits
from privateset.models.training import BATCH_SIZE, FIXED, GREY
from privateset.privacy.gradients import gradient_query, like_weights, trainable
from privateset.privacy.query import Query
from privateset.system.devices import seeded, send

# As in Chen, Kerkouche and Fritz (2022).
NETWORK_LEARNING_RATE = 0.01
SAMPLE_MOMENTUM = 0.5

# From samples or records to a network's input.
Prepare = Callable[[Tensor], Tensor]


def _cosine_distances(rows: Tensor, other_rows: Tensor) -> Tensor:
    return 1 - F.cosine_similarity(rows, other_rows, eps=1e-12)


def _as_one_row(gradient: Sequence[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in gradient])[None]


def distance(gradient: Sequence[Tensor], target: Sequence[Tensor], kind: str) -> Tensor:
    """How far apart two gradients are. Each has one tensor for each weight.

    "rows" sums 1 − cosine over each output row of each weight, and leaves out one-dimensional weights. "cosine" and
    "squared" take each gradient as one vector.
    """
    if kind == "squared":
        return F.mse_loss(_as_one_row(gradient), _as_one_row(target), reduction="sum")
    if kind == "cosine":
        return _cosine_distances(_as_one_row(gradient), _as_one_row(target)).sum()
    distances = []
    for part, target_part in zip(gradient, target, strict=True):
        if part.ndim > 1:
            distances.append(_cosine_distances(part.flatten(1), target_part.flatten(1)))
    return torch.cat(distances).sum()


class TrajectoryMatching(Objective):
    """What images and text share. The network is not checkpointed, so a resumed run starts a fresh one.

    A *restart* is the life of one network, counted from 0.
    """

    def __init__(self, plan: PaperPlan, classes: int, device: torch.device) -> None:
        self._plan = plan
        self._classes = classes
        self._labels = torch.arange(classes, device=device).repeat_interleave(plan.spc)
        self._network: nn.Module | None = None
        self._restart = -1

    @abstractmethod
    def _build(self, restart: int) -> nn.Module:
        """A freshly initialised network."""

    @abstractmethod
    def _normalised(self, samples: Tensor) -> Tensor:
        """The samples as the network trains on them."""

    @abstractmethod
    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Prepare]:
        """The query for the records' gradients at `network`, and how this step turns the samples into its input."""

    def learning_rate(self, step: int) -> float:
        return self._plan.learning_rate

    def query_and_loss(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        plan = self._plan
        restart = step // (plan.outer * plan.batches)
        if self._network is None or restart != self._restart:
            self._network = self._build(restart).to(samples.device, non_blocking=True)
            self._restart = restart
        elif step % plan.batches == 0:
            self._train(self._network, samples, plan.inner)
        network = self._network.eval()
        query, prepare = self._query(network, restart)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            weights = list(trainable(network).values())
            sample_loss = F.cross_entropy(logits(network, prepare(samples)), self._labels)
            gradient = torch.autograd.grad(sample_loss, weights, create_graph=True, materialize_grads=True)
            target = like_weights(sums[0] / plan.expected_batch_size, weights)
            return distance(gradient, target, plan.distance)

        return query, loss

    def _train(self, network: nn.Module, samples: Tensor, epochs: int) -> None:
        x = self._normalised(samples.detach())
        optimiser = torch.optim.SGD(network.train().parameters(), NETWORK_LEARNING_RATE)
        for _ in range(epochs):
            for rows in send(torch.randperm(len(x)), x.device).split(BATCH_SIZE):
                optimiser.zero_grad()
                F.cross_entropy(quickest(network)(x[rows]), self._labels[rows]).backward()
                optimiser.step()
        optimiser.zero_grad()

    def occasional_seconds(self, samples: Tensor) -> float:
        """The network's training between rounds."""
        assert self._network is not None
        began = time.perf_counter()
        self._train(self._network, samples, epochs=1)
        seconds_per_epoch = time.perf_counter() - began

        plan = self._plan
        later_rounds = (plan.steps - 1) // plan.batches
        later_restarts = (plan.steps - 1) // (plan.batches * plan.outer)
        return seconds_per_epoch * plan.inner * (later_rounds - later_restarts) / plan.steps


class WholeGradientMatching(TrajectoryMatching):
    """The objective for images. Successive networks take the architectures in turn."""

    def __init__(
        self, plan: ImagePaperPlan, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device
    ) -> None:
        super().__init__(plan, classes, device)
        self._shares_augmentation = plan.shared_augment
        self._archs = archs
        self._shape = shape

    def begin(self, start: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        device = self._labels.device
        if self._plan.prior == "generator":
            generated = Generated(self._shape, self._classes, self._plan.spc).to(device)
            return generated, torch.optim.Adam(generated.parameters())
        # The samples are learnt as the network sees them, normalised by `FIXED`, and start as standard normal noise.
        noise = torch.randn(len(self._labels), *self._shape).to(device)
        pixels = Pixels(GREY + GREY * noise, offset=GREY, scale=GREY, bounded=False)
        return pixels, torch.optim.SGD(pixels.parameters(), momentum=SAMPLE_MOMENTUM)

    def _arch(self, restart: int) -> Architecture:
        return self._archs[restart % len(self._archs)]

    def _build(self, restart: int) -> nn.Module:
        return self._arch(restart).build(self._shape, self._classes)

    def _normalised(self, samples: Tensor) -> Tensor:
        return FIXED(samples)

    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Prepare]:
        augmentation_seed = int(torch.randint(2**31, ()))

        def prepare(x: Tensor) -> Tensor:
            if not self._shares_augmentation:
                return FIXED(x)
            # One transformation, fixed before the query, serves samples and records alike.
            with seeded(x.device, augmentation_seed):
                return DSA(FIXED(x), shared=True)

        is_built_in = self._arch(restart).factory is None
        return gradient_query(network, self._shape, self._plan.bound, prepare, is_built_in), prepare
