"""The fast preset's objective: match the last layer's gradient and the class means at a fresh random network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from privateset.augment import paper_augmentation
from privateset.methods.objective import Loss
from privateset.methods.recipes import Recipe
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.training import Normaliser

Features = Callable[[Tensor], Tensor]

# A constant feature, which gives the last layer a bias.
BIAS = 0.3
# Features are scaled so that the samples' have a root-mean-square norm of 1.
MEAN_BOUND = 1.0
HEAD_WEIGHT = 8.0
# Past this many pixels, the samples' activations are recomputed in the backward pass, to bound memory.
MOST_PIXELS = 2**20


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


@dataclass(frozen=True)
class LastLayerMatching:
    """`draw(step, samples, labels)` gives that step's network, as a function from normalised images to features."""

    recipe: Recipe
    draw: Callable[[int, Tensor, Tensor], Features]
    tile: int

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        recipe, normalise = self.recipe, Normaliser.of(samples)
        classes = len(samples) // recipe.spc
        views, labels = normalise(samples), torch.arange(classes, device=samples.device).repeat_interleave(recipe.spc)
        body = self.draw(step, views.detach(), labels)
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

        return last_layer_query(record_features, head.detach(), means.detach(), recipe, self.tile), loss

    def upkeep(self, samples: Tensor) -> float:
        return 0.0
