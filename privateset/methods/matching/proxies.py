"""Networks that learn the samples as those change, as a user's network will. They are not checkpointed."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.augment import paper_augmentation
from privateset.models.classifiers import Shape, mlp
from privateset.models.features import convnet_cells, random_kernels
from privateset.system.devices import send

FIRST_UPDATES = 30
MOMENTUM = 0.9
CONVNET_RATE, MLP_RATE = 0.02, 0.05
# A pool has so many networks. Each is replaced after its life, in updates by Adam on so many samples.
POOL, POOL_LIFE, POOL_RATE, POOL_BATCH = 3, 130, 0.002, 100


def _descend(optimiser: torch.optim.Optimizer, logits: Tensor, labels: Tensor) -> None:
    optimiser.zero_grad()
    F.cross_entropy(logits, labels).backward()
    optimiser.step()


class ConvNetProxy:
    """A random narrow ConvNet for images like `x`, which learns from augmented samples."""

    def __init__(self, x: Tensor, classes: int, optimiser: Callable[[list[Tensor]], torch.optim.Optimizer]) -> None:
        self._kernels = [kernel.requires_grad_() for kernel in random_kernels(x.shape[1], x.device)]
        self._head = nn.Linear(convnet_cells(self._kernels)(x[:1]).numel(), classes).to(x.device, non_blocking=True)
        self._optimiser = optimiser([*self._kernels, *self._head.parameters()])

    @classmethod
    def trained(cls, x: Tensor, y: Tensor, classes: int) -> "ConvNetProxy":
        """One that has learnt a little from the normalised samples `x`."""
        proxy = cls(x, classes, partial(torch.optim.SGD, lr=CONVNET_RATE, momentum=MOMENTUM))
        for _ in range(FIRST_UPDATES):
            proxy.learn(x, y)
        return proxy

    def learn(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Its kernels after one more update."""
        features = convnet_cells(self._kernels)(paper_augmentation(x.shape[1])(x)).flatten(1)
        _descend(self._optimiser, self._head(features), y)
        return [kernel.detach() for kernel in self._kernels]


class ConvNetPool:
    """Narrow ConvNets that take turns. One alone would be fitted too closely (Zhou, Nezhadarya and Ba, 2022)."""

    def __init__(self, classes: int) -> None:
        self._classes, self._turns = classes, 0
        self._members: dict[int, ConvNetProxy] = {}

    def kernels(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """Of the next one, after one more update on the normalised samples `x`. Their lives are staggered."""
        age, place = divmod(self._turns, POOL)
        self._turns += 1
        if age == 0 or (age + place * POOL_LIFE // POOL) % POOL_LIFE == 0:
            self._members[place] = ConvNetProxy(x, self._classes, partial(torch.optim.Adam, lr=POOL_RATE))
        rows = send(torch.randperm(len(x))[:POOL_BATCH], x.device)
        return self._members[place].learn(x[rows], y[rows])


class MlpProxy:
    def __init__(self, shape: Shape, classes: int, device: torch.device) -> None:
        self._layers = nn.Sequential(*mlp(shape, classes).children()).to(device, non_blocking=True)
        self._optimiser = torch.optim.SGD(self._layers.parameters(), MLP_RATE, MOMENTUM)

    def learn(self, x: Tensor, y: Tensor) -> None:
        _descend(self._optimiser, self._layers(x), y)

    def features(self, x: Tensor) -> Tensor:
        return self._layers[:-1](x)
