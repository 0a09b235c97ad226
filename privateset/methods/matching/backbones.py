"""The `fast` preset's networks. Each step has its own function from images to features."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from privateset.methods.matching.plans import FastPlan
from privateset.methods.matching.proxies import ConvNetPool, ConvNetProxy
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.classifiers import Shape
from privateset.models.features import blurred, convnet_cells, random_kernels
from privateset.privacy.isolation import RecordByRecord
from privateset.system.devices import scaled_to_memory
from privateset.system.errors import InputError

# From normalised images (N, C, H, W) to features (N, D).
Backbone = Callable[[Tensor], Tensor]

MICRO_BATCH_PIXELS = 800_000
CPU_MICRO_BATCH_PIXELS = 80_000  # For a network that keeps its activations, which should stay in the CPU's cache.
MIN_MICRO_BATCH_SIZE = 4
# Plain torch gets through so many pixels in about 5 seconds on two cores, and compiling the fused kernels takes 30.
MIN_PIXELS_TO_FUSE = 20_000_000


def penultimate(network: nn.Module, x: Tensor, name: str) -> Tensor:
    """The input of the `torch.nn.Linear` whose output is the network's. `name` is for the refusal if there is none."""
    calls: list[tuple[Tensor, Tensor]] = []

    def note_call(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        calls.append((inputs[0], output))

    hooks = [layer.register_forward_hook(note_call) for layer in network.modules() if isinstance(layer, nn.Linear)]
    try:
        logits = network(x.clone())
    finally:
        for hook in hooks:
            hook.remove()
    for features, output in reversed(calls):
        if output is logits:
            return features
    raise InputError(
        f"--arch {name} must end in a torch.nn.Linear, whose input the fast preset takes as the features. "
        "Return that layer's output unchanged, or use --preset paper."
    )


class Backbones:
    """Draws a fresh narrow network for each step, taking the architectures in turn.

    A ConvNet may instead have learnt from the samples, as the plan's `life` and `trained` say.

    Attributes:
        keeps_activations: Whether a backward pass needs the activations kept. The CPU's fused ConvNet does not.
        micro_batch_size: How many records a query should take at once.
    """

    def __init__(
        self, plan: FastPlan, archs: Sequence[Architecture], shape: Shape, classes: int, device: torch.device
    ) -> None:
        self._plan = plan
        self._archs = archs
        self._shape = shape
        self._classes = classes
        self._device = device
        pixels_in_run = plan.steps * (plan.expected_batch_size + plan.spc * classes) * shape[1] * shape[2]
        self._may_fuse = pixels_in_run >= MIN_PIXELS_TO_FUSE
        self._pool = ConvNetPool(classes, self._may_fuse)
        self._proxy: ConvNetProxy | None = None
        self._proxy_generation = -1

        on_cpu = device.type == "cpu"
        self.keeps_activations = not (on_cpu and self._may_fuse) or list(archs) != [CONVNET]
        pixels = CPU_MICRO_BATCH_PIXELS if on_cpu and self.keeps_activations else MICRO_BATCH_PIXELS
        self.micro_batch_size = max(MIN_MICRO_BATCH_SIZE, scaled_to_memory(pixels, device) // (shape[1] * shape[2]))

    def for_step(self, step: int, x: Tensor, y: Tensor) -> Backbone:
        """This step's network. `x` and `y` are the normalised samples and their labels."""
        arch = self._archs[step % len(self._archs)]
        if arch == CONVNET:
            cells = convnet_cells(self._convnet_kernels(step, x, y), self._may_fuse)
            return lambda images: blurred(cells(images), self._plan.blur, self._plan.pooled).flatten(1)

        network = arch.build(self._shape, self._classes, narrow=True).eval().requires_grad_(False)
        network.to(self._device, non_blocking=True)
        if arch.factory is None:
            return lambda images: penultimate(network, images, arch.name)

        def features_of_one(image: Tensor) -> Tensor:
            return penultimate(network, image[None], arch.name)[0]

        # A user's network could mix the records of a batch, so it sees one at a time.
        return RecordByRecord(features_of_one)

    def _convnet_kernels(self, step: int, x: Tensor, y: Tensor) -> list[Tensor]:
        plan = self._plan
        is_turn_of_pool = int((step + 1) * plan.trained) > int(step * plan.trained)
        if is_turn_of_pool:
            return self._pool.kernels(x, y)
        if not plan.life:
            return random_kernels(self._shape[0], self._device)
        generation = step // plan.life
        if self._proxy is None or generation != self._proxy_generation:
            self._proxy = ConvNetProxy.trained(x, y, self._classes, self._may_fuse)
            self._proxy_generation = generation
        return self._proxy.learn(x, y)
