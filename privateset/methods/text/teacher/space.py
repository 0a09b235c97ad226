"""The space in which the head is trained: the features, whitened by public texts, about a noised centre."""

from dataclasses import dataclass

import torch
from torch import Tensor

BIAS = 0.2  # A constant feature, which gives the head its bias.
MAX_DIRECTIONS = 64  # The whitening changes no more directions than this.
# A direction that holds a share v of the public texts' variance is shrunk by √(1 + v times this).
WHITENING_STRENGTH = 40


@dataclass(frozen=True)
class Whitening:
    """Multiplies the part of a vector along each of some orthonormal `directions` (R, D) by its entry in `gains` (R).

    A few directions hold most of what texts on one subject differ in, and would take most of the clipping bound.
    """

    directions: Tensor
    gains: Tensor

    @classmethod
    def none(cls, width: int) -> "Whitening":
        return cls(torch.zeros(0, width), torch.zeros(0))

    @classmethod
    def of(cls, features: Tensor, shares: Tensor) -> "Whitening":
        """The whitening for public texts with these `features` (N, D), whose `shares` (N) add up to 1."""
        offsets = (features - shares @ features) * shares.sqrt()[:, None]
        _, deviations, directions = torch.linalg.svd(offsets, full_matrices=False)
        variance_shares = deviations.square() / deviations.square().sum().clamp(min=1e-6)
        gains = (1 + WHITENING_STRENGTH * variance_shares).rsqrt()
        return cls(directions[:MAX_DIRECTIONS].contiguous(), gains[:MAX_DIRECTIONS].contiguous())

    def __call__(self, vectors: Tensor) -> Tensor:
        return vectors + (vectors @ self.directions.T * (self.gains - 1)) @ self.directions

    def inverse(self) -> "Whitening":
        return Whitening(self.directions, 1 / self.gains)


@dataclass(frozen=True)
class Space:
    """A head in this space is (classes, D + 1), and its last column is for the constant feature.

    Attributes:
        centre: The mean of the records' whitened features (D).
        radius: Their usual distance from it.
    """

    whitening: Whitening
    centre: Tensor
    radius: Tensor

    def offsets(self, rows: Tensor) -> Tensor:
        """Vectors (N, D) of about length 1, from rows whose last D columns are features."""
        return (self.whitening(rows[:, -len(self.centre) :]) - self.centre) / self.radius

    def features(self, offsets: Tensor) -> Tensor:
        """Undo `offsets`."""
        return self.whitening.inverse()(self.centre + self.radius * offsets)

    def layer_of(self, head: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the linear layer on plain features that gives the logits of `head`."""
        weight = head[:, :-1] / self.radius
        return self.whitening(weight), BIAS * head[:, -1] - weight @ self.centre

    def head_of(self, weight: Tensor, bias: Tensor) -> Tensor:
        """Undo `layer_of`."""
        on_whitened = self.whitening.inverse()(weight)
        constant = (bias + on_whitened @ self.centre) / BIAS
        return torch.cat([on_whitened * self.radius, constant[:, None]], dim=1)
