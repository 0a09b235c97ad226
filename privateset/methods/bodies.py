"""The fast preset's networks: each step's function from images to features."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.augment import paper_augmentation
from privateset.errors import InputError
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.classifiers import Shape
from privateset.models.features import RandomConvNets, random_weights
from privateset.privacy.isolation import each_record

Features = Callable[[Tensor], Tensor]

PUPIL_RATE = 0.02
FIRST_UPDATES = 30


def penultimate(network: nn.Module, x: Tensor, name: str) -> Tensor:
    """The input of the `torch.nn.Linear` whose output is the network's."""
    calls: list[tuple[Tensor, Tensor]] = []
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Linear)]
    hooks = [
        layer.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))) for layer in layers
    ]
    try:
        output = network(x.clone())
    finally:
        for hook in hooks:
            hook.remove()
    if not calls or calls[-1][1] is not output:
        raise InputError(
            f"--arch {name} must end in a torch.nn.Linear, whose input the fast preset takes as the features. "
            "Return that layer's output unchanged, or use --preset paper."
        )
    return calls[-1][0]


class _Pupil:
    """A random ConvNet that learns the samples as they change, as a user's network will."""

    def __init__(self, convnets: RandomConvNets, x: Tensor, classes: int) -> None:
        self._convnets = convnets
        self.weights = [kernel.requires_grad_() for kernel in random_weights(x.shape[1], x.device)]
        self._head = nn.Linear(convnets.plain(x[:1], self.weights).shape[1], classes).to(x.device)
        self._optimiser = torch.optim.SGD([*self.weights, *self._head.parameters()], PUPIL_RATE, momentum=0.9)

    def learn(self, x: Tensor, y: Tensor, updates: int) -> None:
        for _ in range(updates):
            self._optimiser.zero_grad()
            features = self._convnets.plain(paper_augmentation(x.shape[1])(x), self.weights)
            F.cross_entropy(self._head(features), y).backward()
            self._optimiser.step()


class Bodies:
    """Draws a fresh narrow network for each step, taking the architectures in turn.

    With a `life`, a ConvNet serves that many steps and is trained on the samples meanwhile. It is not checkpointed.
    """

    def __init__(
        self, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device, life: int = 0
    ) -> None:
        self._archs, self._shape, self._classes, self._device, self._life = archs, shape, classes, device, life
        self._convnets = RandomConvNets(shape, device)
        self._pupil: _Pupil | None = None
        self._generation = -1
        # How many records a query takes at once. ConvNets tile them further themselves.
        self.tile = self._convnets.tile * (32 if list(archs) == [CONVNET] else 2)

    def compile(self) -> None:
        if CONVNET in self._archs:
            self._convnets.compile()

    def _trained_weights(self, step: int, x: Tensor, y: Tensor) -> list[Tensor]:
        if self._pupil is None or step // self._life != self._generation:
            self._pupil, self._generation = _Pupil(self._convnets, x, self._classes), step // self._life
            self._pupil.learn(x, y, FIRST_UPDATES)
        self._pupil.learn(x, y, 1)
        return [kernel.detach() for kernel in self._pupil.weights]

    def __call__(self, step: int, x: Tensor, y: Tensor) -> Features:
        """This step's network. `x` and `y` are the normalised samples and their labels."""
        arch = self._archs[step % len(self._archs)]
        if arch == CONVNET:
            weights = self._trained_weights(step, x, y) if self._life else random_weights(self._shape[0], self._device)
            return lambda images: self._convnets.run(images, weights)
        network = arch.build(self._shape, self._classes, narrow=True).to(self._device).eval().requires_grad_(False)
        if arch.factory is None:
            return lambda images: penultimate(network, images, arch.name)
        return lambda images: each_record(lambda image: penultimate(network, image[None], arch.name)[0], images)
