"""The paper preset's objective: match whole gradients along the training of a network on the samples."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.methods.matching.objective import Loss
from privateset.methods.matching.priors import Generated, Pixels, Prior
from privateset.methods.matching.recipes import Recipe
from privateset.models.architecture import Architecture
from privateset.models.augment import DSA
from privateset.models.classifiers import Shape
from privateset.models.fused.classifier import quickest
from privateset.models.rearranged import logits
from privateset.models.training import BATCH_SIZE, FIXED, GREY
from privateset.privacy.gradients import gradient_query, like_weights, trainable
from privateset.privacy.query import Query
from privateset.system.devices import seeded, send

NETWORK_RATE = 0.01


def distance(ours: Sequence[Tensor], theirs: Sequence[Tensor], kind: str) -> Tensor:
    """`rows` sums 1 − cosine over each output row of each weight, leaving out one-dimensional parameters."""
    if kind == "rows":
        pairs = [(a.flatten(1), b.flatten(1)) for a, b in zip(ours, theirs, strict=True) if a.ndim > 1]
    else:
        pairs = [(torch.cat([a.flatten() for a in ours])[None], torch.cat([b.flatten() for b in theirs])[None])]
    if kind == "squared":
        return F.mse_loss(*pairs[0], reduction="sum")
    return torch.cat([1 - F.cosine_similarity(a, b, eps=1e-12) for a, b in pairs]).sum()


class TrainedAlong(ABC):
    """What images and text share. The network is not checkpointed: a resumed run starts a fresh one."""

    def __init__(self, recipe: Recipe, classes: int, device: torch.device) -> None:
        self._recipe, self._classes = recipe, classes
        self._labels = torch.arange(classes, device=device).repeat_interleave(recipe.spc)
        self._network: nn.Module | None = None
        self._restart = -1

    @abstractmethod
    def _build(self, restart: int) -> nn.Module: ...

    @abstractmethod
    def _normalised(self, samples: Tensor) -> Tensor: ...

    @abstractmethod
    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Callable[[Tensor], Tensor]]:
        """The records' gradients at `network`, and how this step turns the samples into its input."""

    def learning_rate(self, step: int) -> float:
        return self._recipe.learning_rate

    def _train(self, network: nn.Module, samples: Tensor, epochs: int) -> None:
        x = self._normalised(samples.detach())
        optimiser = torch.optim.SGD(network.train().parameters(), NETWORK_RATE)
        for _ in range(epochs):
            for rows in send(torch.randperm(len(x)), x.device).split(BATCH_SIZE):
                optimiser.zero_grad()
                F.cross_entropy(quickest(network)(x[rows]), self._labels[rows]).backward()
                optimiser.step()
        optimiser.zero_grad()

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        recipe = self._recipe
        restart = step // (recipe.outer * recipe.batches)
        if self._network is None or restart != self._restart:
            self._network, self._restart = self._build(restart).to(samples.device, non_blocking=True), restart
        elif step % recipe.batches == 0:
            self._train(self._network, samples, recipe.inner)
        network = self._network.eval()
        query, prepare = self._query(network, restart)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            weights = list(trainable(network).values())
            fit = F.cross_entropy(logits(network, prepare(samples)), self._labels)
            ours = torch.autograd.grad(fit, weights, create_graph=True, materialize_grads=True)
            return distance(ours, like_weights(sums[0] / recipe.expected_batch_size, weights), recipe.distance)

        return query, loss

    def upkeep(self, samples: Tensor) -> float:
        assert self._network is not None
        recipe, began = self._recipe, time.perf_counter()
        self._train(self._network, samples, 1)
        trainings = (recipe.steps - 1) // recipe.batches - (recipe.steps - 1) // (recipe.batches * recipe.outer)
        return (time.perf_counter() - began) * recipe.inner * trainings / recipe.steps


class WholeGradientMatching(TrainedAlong):
    """For images."""

    def __init__(
        self, recipe: Recipe, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device
    ) -> None:
        super().__init__(recipe, classes, device)
        self._archs, self._shape = archs, shape

    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        recipe, device = self._recipe, self._labels.device
        if recipe.prior == "generator":
            generated = Generated(self._shape, self._classes, recipe.spc).to(device)
            return generated, torch.optim.Adam(generated.parameters())
        pixels = Pixels(
            GREY + GREY * torch.randn(len(self._labels), *self._shape).to(device), GREY, GREY, bounded=False
        )
        return pixels, torch.optim.SGD(pixels.parameters(), momentum=0.5)

    def _build(self, restart: int) -> nn.Module:
        return self._archs[restart % len(self._archs)].build(self._shape, self._classes)

    def _normalised(self, samples: Tensor) -> Tensor:
        return FIXED(samples)

    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Callable[[Tensor], Tensor]]:
        recipe, built_in = self._recipe, self._archs[restart % len(self._archs)].factory is None
        view = int(torch.randint(2**31, ()))

        def prepare(x: Tensor) -> Tensor:
            if not recipe.shared_augment:
                return FIXED(x)
            with seeded(x.device, view):  # One transformation, fixed before the query, for samples and records alike.
                return DSA(FIXED(x), shared=True)

        return gradient_query(network, self._shape, recipe.bound, prepare, built_in), prepare
