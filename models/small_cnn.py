"""An example of your own network: `privateset distill DATA --arch models/small_cnn.py ...`."""

from torch import nn


def build(shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Return a new, randomly initialised network for images of `shape`, which is (C, H, W).

    A network that is shown private records must treat each image on its own, so this one has GroupNorm where BatchNorm
    is usual. It ends in a Linear layer, whose input the `fast` preset takes as the features.
    """
    return nn.Sequential(
        nn.Conv2d(shape[0], 16, 3, padding=1),
        nn.GroupNorm(16, 16),
        nn.ReLU(),
        nn.AvgPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.GroupNorm(32, 32),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(4),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, classes),
    )
