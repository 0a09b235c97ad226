"""The six classifiers, for any channel count, size and number of classes. `models/` has a card for each."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

Shape = tuple[int, int, int]


def first_padding(shape: Sequence[int]) -> tuple[int, int]:
    """What a first convolution pads beyond the usual, so that three halvings lose no pixel: 28 becomes 32."""
    return (-shape[1] % 8 + 1) // 2, (-shape[2] % 8 + 1) // 2


def _instance_norm(width: int) -> nn.Module:
    return nn.GroupNorm(width, width)


class _Stack:
    """Layers in a row, with the shape that they have reached."""

    def __init__(self, shape: Shape) -> None:
        self.layers: list[nn.Module] = []
        self.channels, *self.sides = shape
        self._extra = first_padding(shape)

    def convolve(self, width: int, kernel: int = 3, norm: bool = False, shrink: bool = False) -> None:
        base = 0 if shrink and min(self.sides) > 2 * kernel else kernel // 2
        padding = (base + self._extra[0], base + self._extra[1])
        self.layers.append(nn.Conv2d(self.channels, width, kernel, padding=padding))
        self.layers += [_instance_norm(width), nn.ReLU()] if norm else [nn.ReLU()]
        self.sides = [side + 2 * pad - kernel + 1 for side, pad in zip(self.sides, padding, strict=True)]
        self.channels, self._extra = width, (0, 0)

    def pool(self, kind: Callable[[int], nn.Module], least: int = 1) -> None:
        """Halve the sides, unless one would fall under `least`: an instance norm over one pixel gives zero."""
        if min(self.sides) // 2 >= least:
            self.layers.append(kind(2))
            self.sides = [side // 2 for side in self.sides]

    def classify(self, classes: int, *hidden: int) -> nn.Sequential:
        features = self.channels * self.sides[0] * self.sides[1]
        self.layers.append(nn.Flatten())
        for width in hidden:
            self.layers += [nn.Linear(features, width), nn.ReLU()]
            features = width
        return nn.Sequential(*self.layers, nn.Linear(features, classes))


class ConvNet(nn.Sequential):
    """What `convnet` builds. The type tells its quicker forms which layers it has."""


def convnet(shape: Shape, classes: int, thin: int = 1, width: int = 128) -> nn.Module:
    stack = _Stack(shape)
    for _ in range(3):
        stack.convolve(width // thin, norm=True)
        stack.pool(nn.AvgPool2d)
    return ConvNet(*stack.classify(classes))


def lenet(shape: Shape, classes: int, thin: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for width in (6, 16):
        stack.convolve(width, 5, shrink=True)
        stack.pool(nn.MaxPool2d)
    return stack.classify(classes, 120, 84)


def alexnet(shape: Shape, classes: int, thin: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for width, kernel, pool in ((128, 5, True), (192, 5, True), (256, 3, False), (192, 3, False), (192, 3, True)):
        stack.convolve(width // thin, kernel)
        if pool:
            stack.pool(nn.MaxPool2d)
    return stack.classify(classes)


def vgg11(shape: Shape, classes: int, thin: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for index, widths in enumerate(([64], [128], [256, 256], [512, 512], [512, 512])):
        for width in widths:
            stack.convolve(width // thin, norm=True)
        stack.pool(nn.MaxPool2d, least=2 if index < 4 else 1)
    return stack.classify(classes)


class _Residual(nn.Module):
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(channels, width, 3, stride, padding=1, bias=False),
            _instance_norm(width),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            _instance_norm(width),
        )
        self.shortcut: nn.Module = nn.Identity()
        if channels != width:
            self.shortcut = nn.Sequential(nn.Conv2d(channels, width, 1, stride, bias=False), _instance_norm(width))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


def resnet18(shape: Shape, classes: int, thin: int = 1) -> nn.Module:
    channels, side = 64 // thin, min(shape[1:])
    layers = [nn.Conv2d(shape[0], channels, 3, padding=1, bias=False), _instance_norm(channels), nn.ReLU()]
    for width in (64 // thin, 128 // thin, 256 // thin, 512 // thin):
        stride = 2 if width != channels and side > 2 else 1
        layers += [_Residual(channels, width, stride), _Residual(width, width, 1)]
        channels, side = width, -(-side // stride)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def mlp(shape: Shape, classes: int, thin: int = 1) -> nn.Module:
    return _Stack(shape).classify(classes, 128, 128)


# `thin` divides the convolutions' widths. LeNet and the MLP are small already, and ignore it.
CLASSIFIERS: dict[str, Callable[[Shape, int, int], nn.Module]] = {
    build.__name__: build for build in (convnet, lenet, alexnet, vgg11, resnet18, mlp)
}


def as_pixels(x: Tensor) -> Tensor:
    """Float32 on 0..1, from stored bytes."""
    return x / 255 if x.dtype == torch.uint8 else x
