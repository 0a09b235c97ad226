"""The fast preset's networks: each step's function from images to features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from privateset.methods.matching.proxies import ConvNetPool, ConvNetProxy
from privateset.methods.matching.recipes import Recipe
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.classifiers import Shape
from privateset.models.features import blurred, convnet_cells, random_kernels
from privateset.privacy.isolation import each_record
from privateset.system.errors import InputError

Features = Callable[[Tensor], Tensor]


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
    calls = [call for call in calls if call[1] is output]
    if not calls:
        raise InputError(
            f"--arch {name} must end in a torch.nn.Linear, whose input the fast preset takes as the features. "
            "Return that layer's output unchanged, or use --preset paper."
        )
    return calls[-1][0]


class Backbones:
    """Draws a fresh narrow network for each step, taking the architectures in turn.

    If the recipe has a `life`, a ConvNet serves that many steps and is trained on the samples meanwhile. Its `trained`
    is the share of the steps that take their ConvNet from a pool of such networks.
    """

    def __init__(
        self, recipe: Recipe, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device
    ) -> None:
        self._archs, self._shape, self._classes, self._device = archs, shape, classes, device
        self._recipe, self._pool = recipe, ConvNetPool(classes)
        self._proxy: ConvNetProxy | None = None
        self._generation = -1
        self.keep_activations = device.type != "cpu" or list(archs) != [CONVNET]
        # How many records a query takes at once.
        pixels = 80_000 if device.type == "cpu" and self.keep_activations else 800_000
        self.micro_batch_size = max(4, pixels // (shape[1] * shape[2]))

    def _kernels(self, step: int, x: Tensor, y: Tensor) -> list[Tensor]:
        if int((step + 1) * self._recipe.trained) > int(step * self._recipe.trained):
            return self._pool.kernels(x, y)
        if not (life := self._recipe.life):
            return random_kernels(self._shape[0], self._device)
        if self._proxy is None or step // life != self._generation:
            self._proxy, self._generation = ConvNetProxy.trained(x, y, self._classes), step // life
        return self._proxy.learn(x, y)

    def __call__(self, step: int, x: Tensor, y: Tensor) -> Features:
        """This step's network. `x` and `y` are the normalised samples and their labels."""
        arch = self._archs[step % len(self._archs)]
        if arch == CONVNET:
            cells = convnet_cells(self._kernels(step, x, y))
            return lambda images: blurred(cells(images), self._recipe.blur, self._recipe.pooled).flatten(1)
        network = arch.build(self._shape, self._classes, narrow=True).eval().requires_grad_(False)
        network.to(self._device, non_blocking=True)
        if arch.factory is None:
            return lambda images: penultimate(network, images, arch.name)
        return lambda images: each_record(lambda image: penultimate(network, image[None], arch.name)[0], images)
