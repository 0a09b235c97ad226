"""The last layer that the samples would train, and the query for the records' gradient at it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.matching.backbones import Features
from privateset.methods.matching.recipes import Recipe
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import constant, send

# A constant feature, which gives the last layer a bias.
BIAS = 0.3
# Features are scaled so that the samples' have a root-mean-square norm of 1.
MEAN_BOUND = 1.0
# For no, one and two heads: how an event is shared between the class means and them.
SHARES = ((1.0,), (0.5, 0.5), (0.5, 0.375, 0.125))
# How many directions a whitening can shrink.
WHITENED = 48


def ridge_head(z: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """argmin ‖z W − targets‖² + ridge ‖W‖², through the smaller of the two Gram matrices."""
    dual = len(z) <= z.shape[1]
    gram = z @ z.T if dual else z.T @ z
    gram = gram + ridge * torch.eye(len(gram), device=z.device)
    solved = torch.linalg.solve_ex(gram, targets if dual else z.T @ targets).result  # `solve` would wait for a GPU.
    return z.T @ solved if dual else solved


@dataclass(frozen=True)
class Whitening:
    """An invertible map of features that shrinks the directions in which the samples' vary most.

    Those would use up a record's bound, though a head needs the others more. `axes` (D, k) are orthonormal, and `root`
    is the Cholesky factor of what is divided out along them. The samples keep a root-mean-square norm of 1.
    """

    axes: Tensor
    root: Tensor
    scale: Tensor

    @classmethod
    def of(cls, z: Tensor, strength: float) -> "Whitening":
        """A direction in which `z` has a variance of v shrinks by √(1 + strength × v)."""
        draws = send(torch.randn(len(z), min(WHITENED, *z.shape)), z.device)
        axes = torch.linalg.qr(z.T @ (z @ torch.linalg.qr(z.T @ draws).Q)).Q
        along = z @ axes
        spread = torch.eye(axes.shape[1], device=z.device) + strength / len(z) * along.T @ along
        unscaled = cls(axes, torch.linalg.cholesky_ex(spread).L, z.new_ones(()))
        return replace(unscaled, scale=unscaled(z).square().sum(1).mean().sqrt().clamp(min=1e-6))

    def __call__(self, z: Tensor) -> Tensor:
        along = z @ self.axes
        shrunk = torch.linalg.solve_triangular(self.root.T, along, upper=True, left=False)
        return z.addmm(shrunk - along, self.axes.T).div_(self.scale)

    def undo(self, z: Tensor) -> Tensor:
        along = z @ self.axes
        return z.addmm(along @ self.root.T - along, self.axes.T) * self.scale


@dataclass(frozen=True)
class LinearHead:
    """A network fitted to the samples.

    `features` maps records to their scaled features. `samples` are the samples' own, and `head` (D + 1, classes) is the
    last layer that they train; both are differentiable in the samples. With `whitening`, the records' gradient at
    the head is clipped and noised in whitened features.
    """

    features: Features
    samples: Tensor
    head: Tensor
    whitening: Whitening | None = None

    @classmethod
    def fitted(cls, body: Features, raw: Tensor, labels: Tensor, classes: int, ridge: float) -> "LinearHead":
        """`raw` are the features of the labelled samples, and `body` gives those of records."""
        centre = raw.detach().mean(0)
        scale = (raw.detach() - centre).square().sum(1).mean().sqrt().clamp(min=1e-12)
        scaled = (raw - centre) / scale
        head = ridge_head(F.pad(scaled, (0, 1), value=BIAS), F.one_hot(labels, classes) - 1 / classes, ridge)
        return cls(lambda x: (body(x) - centre).div_(scale), scaled, head)

    def whitened(self, strength: float) -> "LinearHead":
        return replace(self, whitening=Whitening.of(self.samples.detach(), strength)) if strength else self

    def gradient(self, released: Tensor) -> Tensor:
        """At the head, (classes, D + 1), from its sum as the query gives it."""
        if self.whitening is None:
            return released
        return torch.cat([self.whitening.undo(released[:, :-1]), released[:, -1:]], dim=1)


def last_layer_query(readouts: Sequence[LinearHead], means: Tensor, recipe: Recipe, micro_batch_size: int) -> Query:
    """One event: each class's residual from `means` in the first readout, and the cross-entropy gradient at each head.

    Each record is brought within the bounds before its class's weight applies, since clipping would undo the weight.
    Adding the log of each class's weighted share to its logit cancels the imbalance that the weights leave.
    A person's n records are scaled by 1/√n: if they are unrelated, their sum then has about one record's norm.
    """
    weights, mix = (constant(tuple(values), means.device) for values in (recipe.class_weights, recipe.class_shares))
    offsets = mix.log()
    means, heads = means.detach(), [recipe.temperature * r.head.detach() for r in readouts if recipe.head_weight]

    def vectors(batch: Batch) -> list[Vectors]:
        weight = weights[batch.y] * batch.unit_size.rsqrt()
        features = [readout.features(batch.x) for readout in readouts]
        residual, truth = means[batch.y].neg_().add_(features[0]), F.one_hot(batch.y, len(means))
        found = [Vectors(truth * (weight / (residual.norm(dim=1) / MEAN_BOUND).clamp(min=1))[:, None], residual)]
        for head, own, readout in zip(heads, features, readouts, strict=False):
            z = F.pad(own, (0, 1), value=BIAS)
            error = (z @ head + offsets).softmax(1) - truth
            if readout.whitening:
                z = F.pad(readout.whitening(own), (0, 1), value=BIAS)
            error *= (weight / (z.norm(dim=1) * error.norm(dim=1) / recipe.bound).clamp(min=1))[:, None]
            found.append(Vectors(error, z))
        return found

    mean_share, *shares = SHARES[len(heads)]
    gradients = (Part((len(means), len(head)), recipe.bound, share) for head, share in zip(heads, shares, strict=True))
    return Query(
        (Part((len(means), means.shape[1]), MEAN_BOUND, mean_share), *gradients),
        vectors,
        micro_batch_size=micro_batch_size,
    )
