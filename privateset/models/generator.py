"""A small conditional DCGAN generator (Radford, Metz and Chintala, 2016), for the generator prior and for DP-MERF."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.classifiers import Shape

# The length of the latent code from which an image is made.
CODE_LENGTH = 10
# The width of the hidden linear layer.
HIDDEN_WIDTH = 128
# The channels of the first feature map.
MAP_CHANNELS = 48
# The first feature map's largest side. Images of more than `UPSAMPLING` times this side are made smaller and enlarged.
MAX_MAP_SIDE = 8
# Each of the two transposed convolutions doubles the sides.
UPSAMPLING = 4


def max_weights(classes: int) -> int:
    """Return an upper bound on a generator's number of weights, for images of any shape."""
    linear_layers = HIDDEN_WIDTH * (CODE_LENGTH + classes + 1 + MAP_CHANNELS * MAX_MAP_SIDE**2)
    convolutions = 16 * MAP_CHANNELS**2
    return linear_layers + convolutions


class Generator(nn.Module):
    """Maps codes (N, CODE_LENGTH) and class numbers (N) to images of `shape` on 0..1."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self._sides = shape[1:]
        self._classes = classes
        rows, columns = (min(math.ceil(side / UPSAMPLING), MAX_MAP_SIDE) for side in self._sides)
        self.layers = nn.Sequential(
            nn.Linear(CODE_LENGTH + classes, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Linear(HIDDEN_WIDTH, MAP_CHANNELS * rows * columns, bias=False),
            nn.Unflatten(1, (MAP_CHANNELS, rows, columns)),
            nn.BatchNorm2d(MAP_CHANNELS),
            nn.ReLU(),
            nn.ConvTranspose2d(MAP_CHANNELS, MAP_CHANNELS // 2, kernel_size=4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(MAP_CHANNELS // 2),
            nn.ReLU(),
            nn.ConvTranspose2d(MAP_CHANNELS // 2, shape[0], kernel_size=4, stride=2, padding=1),
            nn.Sigmoid(),
        )

    def forward(self, codes: Tensor, labels: Tensor) -> Tensor:
        # A label's vector is as long as a typical code, so that neither drowns the other.
        label_vectors = CODE_LENGTH**0.5 * F.one_hot(labels, self._classes)
        images = self.layers(torch.cat([codes, label_vectors], dim=1))
        if images.shape[2:] == self._sides:
            return images
        return F.interpolate(images, self._sides, mode="bilinear")
