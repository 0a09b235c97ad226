"""Networks that learn the samples as those change, as a user's network will. They are not checkpointed."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.augment import paper_augmentation
from privateset.models.classifiers import Shape, mlp
from privateset.models.features import convnet_cells, random_kernels

FIRST_UPDATES = 30
MOMENTUM = 0.9
CONVNET_RATE, MLP_RATE = 0.02, 0.05


def _descend(optimiser: torch.optim.Optimizer, logits: Tensor, labels: Tensor) -> None:
    optimiser.zero_grad()
    F.cross_entropy(logits, labels).backward()
    optimiser.step()


class ConvNetProxy:
    """A random narrow ConvNet, first trained a little on the normalised samples `x`."""

    def __init__(self, x: Tensor, y: Tensor, classes: int) -> None:
        self._kernels = [kernel.requires_grad_() for kernel in random_kernels(x.shape[1], x.device)]
        self._head = nn.Linear(convnet_cells(self._kernels)(x[:1]).numel(), classes).to(x.device, non_blocking=True)
        self._optimiser = torch.optim.SGD([*self._kernels, *self._head.parameters()], CONVNET_RATE, MOMENTUM)
        for _ in range(FIRST_UPDATES):
            self.learn(x, y)

    def learn(self, x: Tensor, y: Tensor) -> None:
        features = convnet_cells(self._kernels)(paper_augmentation(x.shape[1])(x)).flatten(1)
        _descend(self._optimiser, self._head(features), y)

    @property
    def kernels(self) -> list[Tensor]:
        return [kernel.detach() for kernel in self._kernels]


class MlpProxy:
    def __init__(self, shape: Shape, classes: int, device: torch.device) -> None:
        self._layers = nn.Sequential(*mlp(shape, classes).children()).to(device, non_blocking=True)
        self._optimiser = torch.optim.SGD(self._layers.parameters(), MLP_RATE, MOMENTUM)

    def learn(self, x: Tensor, y: Tensor) -> None:
        _descend(self._optimiser, self._layers(x), y)

    def features(self, x: Tensor) -> Tensor:
        return self._layers[:-1](x)
