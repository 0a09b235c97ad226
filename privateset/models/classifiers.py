"""The six built-in image classifiers, for any number of channels, image size and number of classes.

docs/images.md lists their layers. None has batch normalisation, so each image's logits depend on that image alone.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

# An image's channels, height and width.
Shape = tuple[int, int, int]

CONVNET_BLOCKS = 3


def as_pixels(x: Tensor) -> Tensor:
    """Return images as floats on 0..1, whether they were stored so or as bytes."""
    if x.dtype == torch.uint8:
        return x / 255
    return x


def first_padding(shape: Sequence[int]) -> tuple[int, int]:
    """Return the rows and columns that a first convolution pads on each side, beyond its usual padding.

    They bring the sides of `shape` (C, H, W) up to a multiple of 8, or one more, so that three halvings lose no pixel
    of the image. A side of 28 becomes 32.
    """
    missing_rows = -shape[1] % 8
    missing_columns = -shape[2] % 8
    return math.ceil(missing_rows / 2), math.ceil(missing_columns / 2)


def _instance_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels, channels)


class _Stack:
    """Builds a sequence of layers, and keeps track of the shape of their output."""

    def __init__(self, shape: Shape) -> None:
        self._layers: list[nn.Module] = []
        self._channels = shape[0]
        self._sides = list(shape[1:])
        self._extra_padding = first_padding(shape)

    def convolve(self, width: int, kernel_size: int = 3, norm: bool = False, shrink: bool = False) -> None:
        """Add a convolution and a ReLU. With `shrink`, maps that are large enough are not padded to keep their size."""
        shrinks = shrink and min(self._sides) > 2 * kernel_size
        usual_padding = 0 if shrinks else kernel_size // 2
        padding = (usual_padding + self._extra_padding[0], usual_padding + self._extra_padding[1])

        self._layers.append(nn.Conv2d(self._channels, width, kernel_size, padding=padding))
        if norm:
            self._layers.append(_instance_norm(width))
        self._layers.append(nn.ReLU())

        self._channels = width
        self._sides = [side + 2 * pad - kernel_size + 1 for side, pad in zip(self._sides, padding, strict=True)]
        self._extra_padding = (0, 0)

    def pool(self, pooling: Callable[[int], nn.Module], min_side: int = 1) -> None:
        """Add a layer that halves the sides, unless a side would fall under `min_side`."""
        if min(self._sides) // 2 >= min_side:
            self._layers.append(pooling(2))
            self._sides = [side // 2 for side in self._sides]

    def classify(self, classes: int, hidden_widths: Sequence[int] = ()) -> nn.Sequential:
        """Add the linear layers that end in the logits, and return the whole network."""
        features = self._channels * math.prod(self._sides)
        self._layers.append(nn.Flatten())
        for width in hidden_widths:
            self._layers.append(nn.Linear(features, width))
            self._layers.append(nn.ReLU())
            features = width
        self._layers.append(nn.Linear(features, classes))
        return nn.Sequential(*self._layers)


class ConvNet(nn.Sequential):
    """Three blocks of convolution, instance norm, ReLU and average pooling, and then a linear head.

    `convnet` builds it. It has a type of its own so that its faster forms, in `fused` and `rearranged`, can know it.
    """

    def convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self if isinstance(layer, nn.Conv2d)]

    def norms(self) -> list[nn.GroupNorm]:
        return [layer for layer in self if isinstance(layer, nn.GroupNorm)]

    def linear_head(self) -> nn.Linear:
        [head] = [layer for layer in self if isinstance(layer, nn.Linear)]
        return head


def convnet(shape: Shape, classes: int, width_divisor: int = 1, width: int = 128) -> nn.Module:
    stack = _Stack(shape)
    for _ in range(CONVNET_BLOCKS):
        stack.convolve(width // width_divisor, norm=True)
        stack.pool(nn.AvgPool2d)
    return ConvNet(*stack.classify(classes))


def lenet(shape: Shape, classes: int, width_divisor: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for width in (6, 16):
        stack.convolve(width, kernel_size=5, shrink=True)
        stack.pool(nn.MaxPool2d)
    return stack.classify(classes, hidden_widths=(120, 84))


def alexnet(shape: Shape, classes: int, width_divisor: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for width in (128, 192):
        stack.convolve(width // width_divisor, kernel_size=5)
        stack.pool(nn.MaxPool2d)
    for width in (256, 192, 192):
        stack.convolve(width // width_divisor)
    stack.pool(nn.MaxPool2d)
    return stack.classify(classes)


def vgg11(shape: Shape, classes: int, width_divisor: int = 1) -> nn.Module:
    stack = _Stack(shape)
    for widths in ([64], [128], [256, 256], [512, 512]):
        for width in widths:
            stack.convolve(width // width_divisor, norm=True)
        # Another instance norm follows, and over a single pixel it would give zero.
        stack.pool(nn.MaxPool2d, min_side=2)
    for width in (512, 512):
        stack.convolve(width // width_divisor, norm=True)
    stack.pool(nn.MaxPool2d)
    return stack.classify(classes)


class _Residual(nn.Module):
    """ResNet's basic block, with instance norm. A release's weights are named for `main` and `shortcut`."""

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


def resnet18(shape: Shape, classes: int, width_divisor: int = 1) -> nn.Module:
    widths = [width // width_divisor for width in (64, 128, 256, 512)]
    channels = widths[0]
    side = min(shape[1:])
    layers = [nn.Conv2d(shape[0], channels, 3, padding=1, bias=False), _instance_norm(channels), nn.ReLU()]
    for width in widths:
        # The maps never shrink to a single pixel, over which an instance norm would give zero.
        stride = 2 if width != channels and side > 2 else 1
        layers.append(_Residual(channels, width, stride))
        layers.append(_Residual(width, width, stride=1))
        channels = width
        side = math.ceil(side / stride)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))


def mlp(shape: Shape, classes: int, width_divisor: int = 1) -> nn.Module:
    return _Stack(shape).classify(classes, hidden_widths=(128, 128))


# Each takes the images' shape, the number of classes, and a number that divides the convolutions' widths. LeNet and
# the MLP are small already, and ignore the divisor.
CLASSIFIERS: dict[str, Callable[[Shape, int, int], nn.Module]] = {
    "convnet": convnet,
    "lenet": lenet,
    "alexnet": alexnet,
    "vgg11": vgg11,
    "resnet18": resnet18,
    "mlp": mlp,
}
