"""Networks that learn the samples as those change, as a receiver's network will.

They see no record. They are not checkpointed, so a resumed run starts fresh ones.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.augment import paper_augmentation
from privateset.models.classifiers import Shape, mlp
from privateset.models.features import convnet_cells, random_kernels
from privateset.system.devices import send

FIRST_UPDATES = 30  # What a lone ConvNet learns before it first serves.
MOMENTUM = 0.9
CONVNET_LEARNING_RATE = 0.02
MLP_LEARNING_RATE = 0.05

POOL_SIZE = 3
POOL_LIFE = 130  # A network of the pool is replaced after this many updates.
POOL_LEARNING_RATE = 0.002  # Adam's.
POOL_BATCH_SIZE = 100


def _update(optimiser: torch.optim.Optimizer, logits: Tensor, labels: Tensor) -> None:
    optimiser.zero_grad()
    F.cross_entropy(logits, labels).backward()
    optimiser.step()


class ConvNetProxy:
    """A random narrow ConvNet for images like `x`, which learns from augmented samples."""

    def __init__(
        self, x: Tensor, classes: int, make_optimiser: Callable[[list[Tensor]], torch.optim.Optimizer], may_fuse: bool
    ) -> None:
        self._may_fuse = may_fuse
        self._kernels = [kernel.requires_grad_() for kernel in random_kernels(x.shape[1], x.device)]
        width = convnet_cells(self._kernels, self._may_fuse)(x[:1]).numel()
        self._head = nn.Linear(width, classes).to(x.device, non_blocking=True)
        self._optimiser = make_optimiser([*self._kernels, *self._head.parameters()])

    @classmethod
    def trained(cls, x: Tensor, y: Tensor, classes: int, may_fuse: bool) -> "ConvNetProxy":
        """A ConvNet that has learnt a little from the normalised samples `x`."""
        proxy = cls(x, classes, partial(torch.optim.SGD, lr=CONVNET_LEARNING_RATE, momentum=MOMENTUM), may_fuse)
        for _ in range(FIRST_UPDATES):
            proxy.learn(x, y)
        return proxy

    def learn(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Take one update, and return the kernels."""
        augmented = paper_augmentation(x.shape[1])(x)
        features = convnet_cells(self._kernels, self._may_fuse)(augmented).flatten(1)
        _update(self._optimiser, self._head(features), y)
        return [kernel.detach() for kernel in self._kernels]


class ConvNetPool:
    """Narrow ConvNets that take turns. One alone would be fitted too closely (Zhou, Nezhadarya and Ba, 2022)."""

    def __init__(self, classes: int, may_fuse: bool = True) -> None:
        self._classes = classes
        self._may_fuse = may_fuse
        self._turns = 0
        self._members: dict[int, ConvNetProxy] = {}

    def kernels(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """The next network's kernels, after one more update on the normalised samples `x`."""
        round_number, member = divmod(self._turns, POOL_SIZE)
        self._turns += 1
        head_start = member * POOL_LIFE // POOL_SIZE  # So that the networks are not all replaced at once.
        if round_number == 0 or (round_number + head_start) % POOL_LIFE == 0:
            make_optimiser = partial(torch.optim.Adam, lr=POOL_LEARNING_RATE)
            self._members[member] = ConvNetProxy(x, self._classes, make_optimiser, self._may_fuse)
        rows = send(torch.randperm(len(x))[:POOL_BATCH_SIZE], x.device)
        return self._members[member].learn(x[rows], y[rows])


class MlpProxy:
    """A random MLP, which learns from the samples."""

    def __init__(self, shape: Shape, classes: int, device: torch.device) -> None:
        self._layers = nn.Sequential(*mlp(shape, classes).children()).to(device, non_blocking=True)
        self._optimiser = torch.optim.SGD(self._layers.parameters(), MLP_LEARNING_RATE, MOMENTUM)

    def learn(self, x: Tensor, y: Tensor) -> None:
        """Take one update."""
        _update(self._optimiser, self._layers(x), y)

    def features(self, x: Tensor) -> Tensor:
        """The input of the last layer."""
        return self._layers[:-1](x)
