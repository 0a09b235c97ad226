"""The fast preset's networks: each step's function from images to features."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from privateset.errors import InputError
from privateset.methods.fast import Features
from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.models.features import RandomConvNets
from privateset.privacy.isolation import each_record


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


class Bodies:
    """Draws a fresh narrow network for each step, taking the architectures in turn."""

    def __init__(self, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device) -> None:
        self._archs, self._shape, self._classes, self._device = archs, shape, classes, device
        self._convnets = RandomConvNets(shape, device)
        self.tile = 32 * self._convnets.tile if list(archs) == [Architecture("convnet")] else 2 * self._convnets.tile

    def compile(self) -> None:
        if Architecture("convnet") in self._archs:
            self._convnets.compile()

    def __call__(self, step: int) -> Features:
        arch = self._archs[step % len(self._archs)]
        if arch == Architecture("convnet"):
            return self._convnets.draw()
        network = arch.build(self._shape, self._classes, narrow=True).to(self._device).eval().requires_grad_(False)
        if arch.factory is None:
            return lambda x: penultimate(network, x, arch.name)
        return lambda x: each_record(lambda image: penultimate(network, image[None], arch.name)[0], x)
