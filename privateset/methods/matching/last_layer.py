"""The last layer that the samples would train, and the query for the records' gradient at it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.matching.backbones import Backbone
from privateset.methods.matching.plans import FastPlan
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import constant, send

BIAS = 0.3  # A constant feature, which gives the last layer a bias.
MEAN_BOUND = 1.0  # For a record's residual. Features are scaled so that the samples' have a root-mean-square norm of 1.
# For each number of heads, how an event is shared between the class means and those heads.
SHARES = {0: (1.0,), 1: (0.5, 0.5), 2: (0.5, 0.375, 0.125)}
MAX_WHITENED_DIRECTIONS = 48


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=BIAS)


def ridge_head(z: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """The W that minimises ‖z W − targets‖² + ridge ‖W‖², through the smaller of the two Gram matrices."""

    def solve(gram: Tensor, right_side: Tensor) -> Tensor:
        regularised = gram + ridge * torch.eye(len(gram), device=z.device)
        return torch.linalg.solve_ex(regularised, right_side).result  # `solve` would wait for a GPU.

    if len(z) <= z.shape[1]:
        weights_of_rows = solve(z @ z.T, targets)
        return z.T @ weights_of_rows
    return solve(z.T @ z, z.T @ targets)


@dataclass(frozen=True)
class Whitening:
    """An invertible map of features that shrinks the directions in which the samples' features vary most.

    Those directions would use up a record's bound, though a head needs the others more.

    Attributes:
        axes: (D, k), the directions, which are orthonormal.
        root: (k, k), the Cholesky factor of what is divided out along them.
        scale: What keeps the samples' features at a root-mean-square norm of 1.
    """

    axes: Tensor
    root: Tensor
    scale: Tensor

    @classmethod
    def of(cls, z: Tensor, strength: float) -> "Whitening":
        """The map under which a direction in which `z` has a variance of v shrinks by √(1 + strength × v)."""
        # One power iteration from random directions finds the leading ones.
        draws = send(torch.randn(len(z), min(MAX_WHITENED_DIRECTIONS, *z.shape)), z.device)
        first_axes = torch.linalg.qr(z.T @ draws).Q
        axes = torch.linalg.qr(z.T @ (z @ first_axes)).Q

        along_axes = z @ axes
        spread = torch.eye(axes.shape[1], device=z.device) + strength / len(z) * along_axes.T @ along_axes
        unscaled = cls(axes, torch.linalg.cholesky_ex(spread).L, z.new_ones(()))
        return replace(unscaled, scale=unscaled(z).square().sum(1).mean().sqrt().clamp(min=1e-6))

    def __call__(self, z: Tensor) -> Tensor:
        along_axes = z @ self.axes
        shrunk = torch.linalg.solve_triangular(self.root.T, along_axes, upper=True, left=False)
        return z.addmm(shrunk - along_axes, self.axes.T).div_(self.scale)

    def undo(self, z: Tensor) -> Tensor:
        along_axes = z @ self.axes
        return z.addmm(along_axes @ self.root.T - along_axes, self.axes.T) * self.scale


@dataclass(frozen=True)
class LinearHead:
    """A last layer that is fitted to the samples' features under one backbone.

    Attributes:
        features: Maps records to their centred and scaled features.
        sample_features: (N, D), those of the samples. They are differentiable in the samples.
        weights: (D + 1, classes), the layer that they train, with its bias last. It is differentiable too.
        whitening: If there is one, the records' gradient is clipped and noised in whitened features.
    """

    features: Backbone
    sample_features: Tensor
    weights: Tensor
    whitening: Whitening | None = None

    @classmethod
    def fitted(cls, backbone: Backbone, raw: Tensor, labels: Tensor, classes: int, ridge: float) -> "LinearHead":
        """`raw` are the unscaled features of the labelled samples, and `backbone` gives those of records."""
        centre = raw.detach().mean(0)
        scale = (raw.detach() - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
        sample_features = (raw - centre) / scale
        weights = ridge_head(_with_bias(sample_features), F.one_hot(labels, classes) - 1 / classes, ridge)
        return cls(lambda x: (backbone(x) - centre).div_(scale), sample_features, weights)

    def whitened(self, strength: float) -> "LinearHead":
        if not strength:
            return self
        return replace(self, whitening=Whitening.of(self.sample_features.detach(), strength))

    def gradient(self, released: Tensor) -> Tensor:
        """The records' gradient (classes, D + 1) at the weights, from the query's answer."""
        if self.whitening is None:
            return released
        return torch.cat([self.whitening.undo(released[:, :-1]), released[:, -1:]], dim=1)


def last_layer_query(heads: Sequence[LinearHead], means: Tensor, plan: FastPlan, micro_batch_size: int) -> Query:
    """One event: each class's residuals from the samples' `means`, and the cross-entropy gradient at each head.

    The residuals are in the first head's features. Each record is brought within the bounds before its class's weight
    applies, since clipping would undo the weight. Adding the log of each class's weighted share to its logit cancels
    the imbalance that the weights leave. A person's n records are scaled by 1/√n: if they are unrelated, their sum
    then has about one record's norm.
    """
    classes, width = means.shape
    means = means.detach()
    class_weights = constant(plan.class_weights, means.device)
    logit_offsets = constant(plan.class_shares, means.device).log()
    layers = [plan.temperature * head.weights.detach() for head in heads] if plan.head_weight else []

    def residual(features: Tensor, y: Tensor, one_hot: Tensor, weight: Tensor) -> Vectors:
        offset = means[y].neg_().add_(features)
        excess = (offset.norm(dim=1) / MEAN_BOUND).clamp(min=1)
        return Vectors(one_hot * (weight / excess)[:, None], offset)

    def gradient(head: LinearHead, layer: Tensor, features: Tensor, one_hot: Tensor, weight: Tensor) -> Vectors:
        inputs = _with_bias(features)
        grad_output = (inputs @ layer + logit_offsets).softmax(1) - one_hot
        if head.whitening is not None:
            inputs = _with_bias(head.whitening(features))
        excess = (inputs.norm(dim=1) * grad_output.norm(dim=1) / plan.bound).clamp(min=1)
        grad_output *= (weight / excess)[:, None]
        return Vectors(grad_output, inputs)

    def vectors(batch: Batch) -> list[Vectors]:
        weight = class_weights[batch.y] * batch.unit_size.rsqrt()
        one_hot = F.one_hot(batch.y, classes)
        features = [head.features(batch.x) for head in heads]
        parts = [residual(features[0], batch.y, one_hot, weight)]
        for index, layer in enumerate(layers):
            parts.append(gradient(heads[index], layer, features[index], one_hot, weight))
        return parts

    mean_share, *head_shares = SHARES[len(layers)]
    parts = [Part((classes, width), MEAN_BOUND, mean_share)]
    for layer, share in zip(layers, head_shares, strict=True):
        parts.append(Part((classes, len(layer)), plan.bound, share))
    return Query(tuple(parts), vectors, micro_batch_size=micro_batch_size)
