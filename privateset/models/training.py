"""Training a classifier from scratch under a named protocol, without privacy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.augment import DSA, Augmentation, paper_augmentation
from privateset.models.classifiers import as_pixels
from privateset.models.fused.classifier import FusedConvNet
from privateset.system.devices import constant, send
from privateset.system.errors import check_choice
from privateset.system.options import PROTOCOLS

BATCH_SIZE = 256
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4
# A set of more than this many batches gets no more updates than one of this many.
MAX_BATCHES = 4
# A baseline on all the real records gets at least so many epochs. Its rate rises to the peak and falls to zero.
REAL_EPOCHS = 20
REAL_PEAK_RATE = 0.1
REAL_WARM_UP = 0.15
REAL_MAX_GRADIENT_NORM = 1.0


@dataclass(frozen=True)
class Protocol:
    name: str
    epochs: int
    narrow: bool
    augmentation: Augmentation
    on_real_data: bool = False

    def updates(self, samples: int) -> int:
        batches = math.ceil(samples / BATCH_SIZE)
        updates = self.epochs * min(batches, MAX_BATCHES)
        return max(updates, REAL_EPOCHS * batches) if self.on_real_data else updates

    def learning_rate(self, progress: float) -> float:
        """When this share of the updates is done."""
        if self.on_real_data:
            return REAL_PEAK_RATE * min(progress / REAL_WARM_UP, (1 - progress) / (1 - REAL_WARM_UP))
        return LEARNING_RATE if progress < 0.5 else LEARNING_RATE / 10

    def for_real_data(self) -> "Protocol":
        """The protocols are made for a few samples. Many need longer, and no more augmentation than a small shift."""
        shift = Augmentation(("shift",), False, 1 / 16, (1, 1), 0)
        return replace(self, augmentation=shift, on_real_data=True)


def protocol_for(name: str, channels: int) -> Protocol:
    """A protocol depends on the images' shape, never on which dataset they come from."""
    check_choice("--protocol", name, PROTOCOLS)
    if name == "dsa":
        return Protocol(name, 1000, False, DSA)
    epochs = 1000 if name == "paper" and channels == 1 else 300
    return Protocol(name, epochs, name == "quick", paper_augmentation(channels))


def advice(channels: int) -> dict[str, object]:
    """How to train on a release, for `recipe.json`: the `paper` protocol."""
    protocol = protocol_for("paper", channels)
    return {
        "normalise": "images and test images alike, by each channel's mean and deviation in coreset.npz",
        "optimiser": "SGD on the cross-entropy, with a tenth of the learning rate in the second half",
        "learning_rate": LEARNING_RATE,
        "momentum": MOMENTUM,
        "weight_decay": WEIGHT_DECAY,
        "batch_size": BATCH_SIZE,
        "epochs": protocol.epochs,
        "augmentation": "one of a shift of ±4 pixels, a scale of ±20% or a turn of ±45°" if channels == 1 else "none",
    }


@dataclass(frozen=True)
class Normaliser:
    """A mean and a deviation for each channel. Called on images, as bytes or on 0..1, it normalises them."""

    mean: tuple[float, ...] | Tensor
    std: tuple[float, ...] | Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Normaliser":
        moments = torch.zeros(2, x.shape[1], dtype=torch.float64, device=x.device)
        for part in x.detach().split(images_at_once(x)):
            values = as_pixels(part).double()
            moments += torch.stack([values.mean((2, 3)).sum(0), values.square().mean((2, 3)).sum(0)]) / len(x)
        std = (moments[1] - moments[0].square()).clamp(min=1e-6).sqrt()
        return cls(moments[0].float(), std.float())

    def __call__(self, x: Tensor) -> Tensor:
        mean, std = (v.to(x.device) if isinstance(v, Tensor) else constant(v, x.device) for v in (self.mean, self.std))
        return (as_pixels(x) - mean.view(-1, 1, 1)).div_(std.view(-1, 1, 1))


# For methods that have no noised statistics to normalise by. The records' own would leak.
GREY = 0.3
FIXED = Normaliser((GREY,), (GREY,))


def images_at_once(x: Tensor) -> int:
    """How many images to run at once: 50 small ones, which bounds memory and suits a processor's cache."""
    return max(2, 51_200 // max(1024, x.shape[2] * x.shape[3]))


def _tile(network: nn.Module, x: Tensor) -> int:
    """A fused network keeps no activations."""
    return images_at_once(x) * (8 if isinstance(network, FusedConvNet) else 1)


def train(
    network: nn.Module,
    x: Tensor,
    y: Tensor,
    protocol: Protocol,
    normalise: Normaliser,
    in_tiles: bool,
    on_update: Callable[[], object],
) -> None:
    """SGD on hard labels.

    `in_tiles` adds up a batch's gradient piece by piece, which is the same only if no layer mixes images.
    """
    device = next(network.parameters()).device
    optimiser = torch.optim.SGD(network.train().parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY)
    updates = protocol.updates(len(y))
    batches: list[Tensor] = []
    for update in range(updates):
        optimiser.param_groups[0]["lr"] = protocol.learning_rate((update + 0.5) / updates)
        batches = batches or list(torch.randperm(len(y)).split(BATCH_SIZE))[::-1]
        rows = batches.pop()
        images, labels = protocol.augmentation(normalise(send(x[rows], device))), send(y[rows], device)
        optimiser.zero_grad()
        size = _tile(network, x) if in_tiles else BATCH_SIZE
        for part, truth in zip(images.split(size), labels.split(size), strict=True):
            (F.cross_entropy(network(part), truth, reduction="sum") / len(rows)).backward()
        if protocol.on_real_data:
            nn.utils.clip_grad_norm_(network.parameters(), REAL_MAX_GRADIENT_NORM)
        optimiser.step()
        on_update()


@torch.no_grad()
def predict(network: nn.Module, x: Tensor, normalise: Normaliser) -> Tensor:
    """Each image's logits, on the CPU."""
    device = next(network.eval().parameters()).device
    size = _tile(network, x) if device.type == "cpu" else BATCH_SIZE
    return torch.cat([network(normalise(part.to(device))).cpu() for part in x.split(size)])
