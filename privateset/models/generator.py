"""A small conditional DCGAN generator (Radford, Metz and Chintala, 2016), for the generator prior and for DP-MERF."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape

CODE = 10
WIDTH = 48
# It draws at up to four times this side. Larger images are its drawings, enlarged.
MAX_CELLS = 8
HIDDEN = 128


def most_weights(classes: int) -> int:
    """An upper bound on a generator's number of weights."""
    return HIDDEN * (CODE + classes + 1 + WIDTH * MAX_CELLS**2) + 16 * WIDTH**2


class Generator(nn.Module):
    """From codes (N, CODE) and labels (N) to images of `shape` on 0..1."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self._sides, self._classes = shape[1:], classes
        rows, columns = (min(-(-side // 4), MAX_CELLS) for side in self._sides)
        self.layers = nn.Sequential(
            nn.Linear(CODE + classes, HIDDEN),
            nn.ReLU(),
            nn.Linear(HIDDEN, WIDTH * rows * columns, bias=False),
            nn.Unflatten(1, (WIDTH, rows, columns)),
            nn.BatchNorm2d(WIDTH),
            nn.ReLU(),
            nn.ConvTranspose2d(WIDTH, WIDTH // 2, 4, 2, 1, bias=False),
            nn.BatchNorm2d(WIDTH // 2),
            nn.ReLU(),
            nn.ConvTranspose2d(WIDTH // 2, shape[0], 4, 2, 1),
            nn.Sigmoid(),
        )

    def forward(self, codes: Tensor, labels: Tensor) -> Tensor:
        # A label's entry is as long as a typical code, so that neither drowns the other.
        x = self.layers(torch.cat([codes, CODE**0.5 * F.one_hot(labels, self._classes)], dim=1))
        return x if x.shape[2:] == self._sides else F.interpolate(x, self._sides, mode="bilinear")
