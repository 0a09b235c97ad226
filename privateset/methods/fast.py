"""The fast preset's objective: match the last layer's gradient and the class means at a fresh random network."""

import logging
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from privateset.augment import paper_augmentation
from privateset.methods import kmeans
from privateset.methods.bodies import Bodies, Features
from privateset.methods.objective import Loss
from privateset.methods.recipes import Recipe
from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.priors import Generated, Pixels, Prior
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.training import Normaliser

# A constant feature, which gives the last layer a bias.
BIAS = 0.3
# Features are scaled so that the samples' have a root-mean-square norm of 1.
MEAN_BOUND = 1.0
HEAD_WEIGHT = 8.0
# Past this many pixels, the samples' activations are recomputed in the backward pass, to bound memory.
MOST_PIXELS = 2**20
# Compiling takes about half a minute the first time, which a run with fewer pixels to process would not win back.
WORTH_COMPILING = 3e8

_log = logging.getLogger("privateset")


def ridge_head(z: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """argmin ‖z W − targets‖² + ridge ‖W‖², through the smaller of the two Gram matrices."""
    dual = len(z) <= z.shape[1]
    gram = z @ z.T if dual else z.T @ z
    gram = gram + ridge * torch.eye(len(gram), device=z.device)
    return z.T @ torch.linalg.solve(gram, targets) if dual else torch.linalg.solve(gram, z.T @ targets)


def _spread(classes: int, spc: int, each: int) -> Tensor:
    """The indices of `each` random samples of every class, with no repeat until all are used."""
    order = torch.rand(classes, spc).argsort(1)[:, torch.arange(each) % spc]
    return (order + spc * torch.arange(classes)[:, None]).flatten()


def last_layer_query(features: Features, head: Tensor, means: Tensor, recipe: Recipe, tile: int) -> Query:
    """Two sums as one event: the cross-entropy gradient at `head` (classes, D + 1), and each class's feature residual.

    Each record is brought within the bounds before its class's weight applies, since clipping would undo the weight.
    Adding the log of each class's weighted share to its logit cancels the imbalance that the weights leave.
    A person's n records are scaled by 1/√n: if they are unrelated, their sum then has about one record's norm.
    """
    weights, offsets = head.new_tensor(recipe.class_weights), head.new_tensor(recipe.class_shares).log()

    def vectors(batch: Batch) -> list[Vectors]:
        found = features(batch.x)
        z = F.pad(found, (0, 1), value=BIAS)
        error = (recipe.temperature * z @ head + offsets).softmax(1) - F.one_hot(batch.y, len(means))
        residual = found - means[batch.y]
        weight = weights[batch.y] * batch.unit_size.rsqrt()
        error *= (weight / (z.norm(dim=1) * error.norm(dim=1) / recipe.bound).clamp(min=1))[:, None]
        residual *= (weight / (residual.norm(dim=1) / MEAN_BOUND).clamp(min=1))[:, None]
        return [Vectors(error, z), Vectors(batch.y, residual)]

    classes, width = means.shape
    return Query(
        (Part((classes, width + 1), recipe.bound, 0.5), Part((classes, width), MEAN_BOUND, 0.5)), vectors, tile=tile
    )


class LastLayerMatching:
    def __init__(
        self, recipe: Recipe, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device
    ) -> None:
        self._recipe, self._shape, self._classes, self._device = recipe, shape, classes, device
        self._bodies = Bodies(archs, shape, classes, device, recipe.life)

    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        recipe = self._recipe
        if centres is None:
            centres = kmeans.first_centres(self._classes, self._shape, self._device)
        start = kmeans.as_samples(centres, recipe.spc, self._shape)
        if recipe.prior == "generator":
            prior: Prior = Generated(self._shape, self._classes, recipe.spc).to(self._device).fit(start)
        else:
            prior = Pixels(start, colour=recipe.colour)
        return prior, torch.optim.Adam(prior.parameters())

    def learning_rate(self, step: int) -> float:
        return self._recipe.learning_rate * (1 + math.cos(math.pi * step / self._recipe.steps)) / 2

    def compile_if_worthwhile(self, steps: int) -> None:
        pixels = steps * self._recipe.images_a_step(self._classes) * math.prod(self._shape[1:])
        if self._device.type == "cpu" and pixels >= WORTH_COMPILING:
            _log.info("Compiling the networks, which takes about half a minute the first time.")
            self._bodies.compile()

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        recipe, classes, normalise = self._recipe, self._classes, Normaliser.of(samples)
        views, labels = normalise(samples), torch.arange(classes, device=samples.device).repeat_interleave(recipe.spc)
        body = self._bodies(step, views.detach(), labels)
        if recipe.augmented:  # Whoever trains on the release augments it, so the last layer sees such copies too.
            copied = _spread(classes, recipe.spc, recipe.augmented).to(samples.device)
            views = torch.cat([views, paper_augmentation(samples.shape[1])(views[copied])])
            labels = torch.cat([labels, labels[copied]])
        parts = views.split(max(1, MOST_PIXELS // views[0, 0].numel()))
        raw = body(views) if len(parts) == 1 else torch.cat([checkpoint(body, p, use_reentrant=False) for p in parts])
        centre = raw.detach().mean(0)
        scale = (raw.detach() - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
        features = (raw - centre) / scale

        means = features[: len(samples)].view(classes, recipe.spc, -1).mean(1)
        head = ridge_head(F.pad(features, (0, 1), value=BIAS), F.one_hot(labels, classes) - 1 / classes, recipe.ridge)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            # The samples' own gradient at `head` is zero, so the records' is the whole mismatch. Both terms are linear
            # in a released sum, so the noise averages out over the steps.
            gradient, gap = (value.float() / recipe.expected_batch_size for value in sums)
            gap = gap / (classes * gap.new_tensor(recipe.class_shares))[:, None]
            return HEAD_WEIGHT * (gradient.T * head).sum() - recipe.mean_weight * (gap * means).sum()

        def record_features(x: Tensor) -> Tensor:
            return (body(normalise(x)) - centre).div_(scale)

        return last_layer_query(record_features, head.detach(), means.detach(), recipe, self._bodies.tile), loss

    def upkeep(self, samples: Tensor) -> float:
        return 0.0
