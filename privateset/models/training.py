"""Training an image classifier from scratch under a named protocol, without privacy."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from privateset.models.augment import DSA, Augmentation, paper_augmentation
from privateset.models.classifiers import as_pixels
from privateset.models.fused.classifier import FusedConvNet
from privateset.models.targets import Targets
from privateset.system.devices import constant, send
from privateset.system.errors import check_choice
from privateset.system.options import PROTOCOLS

# SGD's settings, which every protocol shares.
BATCH_SIZE = 256
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 5e-4

# A set of more than this many batches gets no more updates than a set of this many.
MAX_BATCHES = 4

# A baseline on all the real records gets at least this many epochs.
REAL_EPOCHS = 20
# The baseline's learning rate rises from zero to this peak, and then falls to zero.
REAL_PEAK_RATE = 0.1
# The share of the baseline's updates over which the rate rises.
REAL_WARM_UP = 0.15
# The baseline's batch gradient is clipped to this norm. That is for stable training, and gives no privacy.
REAL_MAX_GRADIENT_NORM = 1.0

# A set that a teacher has labelled is of middling size. Smaller batches give it as many updates in less time.
TAUGHT_BATCH_SIZE = 64
# Its logits are for the images as they are, so those are changed only a little.
TAUGHT_AUGMENTATION = Augmentation(
    ("shift", "scale", "rotate"), per_image=True, shift=1 / 16, scale=(0.9, 1.1), degrees=10
)

# The pixels that go through a network at once. They make 50 images of 32 × 32, which suits a processor's cache.
_MICRO_BATCH_PIXELS = 51_200
# Smaller images count as this many pixels, so no micro-batch has more than 50.
_MIN_IMAGE_PIXELS = 32 * 32
# A fused network keeps no activations, so it can take this many times more images at once.
_FUSED_MICRO_BATCH_FACTOR = 8
# Keeps the deviation of a constant channel above zero.
_MIN_VARIANCE = 1e-6


@dataclass(frozen=True)
class Protocol:
    """How a classifier is trained for evaluation.

    Attributes:
        name: The value of `--protocol`.
        epochs: The passes over a small set.
        narrow: Whether built-in classifiers have their narrow form.
        augmentation: What is applied to each batch.
        on_real_data: Whether this has the schedule for many images, as a baseline on all the real records has.
        batch_size: How many images each update takes.
    """

    name: str
    epochs: int
    narrow: bool
    augmentation: Augmentation
    on_real_data: bool = False
    batch_size: int = BATCH_SIZE

    def updates(self, samples: int) -> int:
        """Return the number of SGD steps for a training set of this size."""
        batches = math.ceil(samples / self.batch_size)
        updates = self.epochs * min(batches, MAX_BATCHES)
        if self.on_real_data:
            return max(updates, REAL_EPOCHS * batches)
        return updates

    def learning_rate(self, progress: float) -> float:
        """Return the learning rate for when the share `progress` of the updates is done."""
        if self.on_real_data:
            rising = progress / REAL_WARM_UP
            falling = (1 - progress) / (1 - REAL_WARM_UP)
            return REAL_PEAK_RATE * min(rising, falling)
        if progress < 0.5:
            return LEARNING_RATE
        return LEARNING_RATE / 10

    def for_real_data(self) -> "Protocol":
        """Return the variant for many real records.

        The protocols are made for a few samples. Many records need longer, and no augmentation but a small shift.
        """
        small_shift = Augmentation(("shift",), per_image=False, shift=1 / 16, scale=(1, 1), degrees=0)
        return replace(self, augmentation=small_shift, on_real_data=True)

    def for_taught_set(self) -> "Protocol":
        """Return the variant for a transfer set or unlabelled records, which has the schedule for real records."""
        return replace(self, augmentation=TAUGHT_AUGMENTATION, on_real_data=True, batch_size=TAUGHT_BATCH_SIZE)


def protocol_for(name: str, channels: int) -> Protocol:
    """Return the named protocol. It depends on the images' channels, and never on which dataset they come from."""
    check_choice("--protocol", name, PROTOCOLS)
    if name == "dsa":
        return Protocol(name, epochs=1000, narrow=False, augmentation=DSA)
    epochs = 1000 if name == "paper" and channels == 1 else 300
    return Protocol(name, epochs, narrow=name == "quick", augmentation=paper_augmentation(channels))


def advice(channels: int) -> dict[str, object]:
    """Describe the `paper` protocol for `recipe.json`, where it tells a receiver how to train on the release."""
    grey_augmentation = "one of a shift of ±4 pixels, a scale of ±20% or a turn of ±45°"
    return {
        "normalise": "images and test images alike, by each channel's mean and deviation in coreset.npz",
        "optimiser": "SGD on the cross-entropy, with a tenth of the learning rate in the second half",
        "learning_rate": LEARNING_RATE,
        "momentum": MOMENTUM,
        "weight_decay": WEIGHT_DECAY,
        "batch_size": BATCH_SIZE,
        "epochs": protocol_for("paper", channels).epochs,
        "augmentation": grey_augmentation if channels == 1 else "none",
    }


@dataclass(frozen=True)
class Normaliser:
    """A mean and a standard deviation, for each channel or for all channels alike."""

    mean: tuple[float, ...] | Tensor
    std: tuple[float, ...] | Tensor

    @classmethod
    def of(cls, x: Tensor) -> "Normaliser":
        """Measure the images `x`. The result is exact, so it is as private as they are."""
        mean = torch.zeros(x.shape[1], dtype=torch.float64, device=x.device)
        mean_square = torch.zeros_like(mean)
        for micro_batch in x.detach().split(images_at_once(x)):
            pixels = as_pixels(micro_batch).double()
            mean += pixels.mean((2, 3)).sum(0) / len(x)
            mean_square += pixels.square().mean((2, 3)).sum(0) / len(x)
        variance = (mean_square - mean.square()).clamp(min=_MIN_VARIANCE)
        return cls(mean.float(), variance.sqrt().float())

    def __call__(self, x: Tensor) -> Tensor:
        """Normalise images (N, C, H, W), which are bytes or floats on 0..1."""
        centred = as_pixels(x) - _by_channel(self.mean, x.device)
        return centred.div_(_by_channel(self.std, x.device))


def _by_channel(values: tuple[float, ...] | Tensor, device: torch.device) -> Tensor:
    """Return one value for each channel as (C, 1, 1), on `device`."""
    if isinstance(values, Tensor):
        return values.to(device).view(-1, 1, 1)
    return constant(values, device).view(-1, 1, 1)


# The mean and the deviation for methods that have no noised statistics to normalise by. The records' own would leak.
GREY = 0.3
FIXED = Normaliser(mean=(GREY,), std=(GREY,))


def images_at_once(x: Tensor) -> int:
    """Return the size of a micro-batch of images like `x`, which bounds the memory of a network's activations."""
    image_pixels = max(_MIN_IMAGE_PIXELS, x.shape[2] * x.shape[3])
    return max(2, _MICRO_BATCH_PIXELS // image_pixels)


def _micro_batch_size(network: nn.Module, x: Tensor) -> int:
    if isinstance(network, FusedConvNet):
        return images_at_once(x) * _FUSED_MICRO_BATCH_FACTOR
    return images_at_once(x)


def train(
    network: nn.Module,
    x: Tensor,
    y: Tensor | Targets,
    protocol: Protocol,
    normalise: Normaliser,
    in_micro_batches: bool,
    on_update: Callable[[], object],
) -> None:
    """Train `network` in place, by SGD on images `x` towards `y`: their class numbers, or other targets.

    With `in_micro_batches`, a batch's gradient is added up over micro-batches. That gives the same gradient only if no
    layer mixes images. `on_update` is called after each step.
    """
    network.train()
    device = next(network.parameters()).device
    optimiser = torch.optim.SGD(network.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY)
    micro_batch_size = _micro_batch_size(network, x) if in_micro_batches else protocol.batch_size
    targets = Targets.of(y)
    batches = targets.batches(protocol.batch_size)
    updates = protocol.updates(len(y))

    for update in range(updates):
        optimiser.param_groups[0]["lr"] = protocol.learning_rate((update + 0.5) / updates)
        indices = next(batches)
        images = protocol.augmentation(normalise(send(x[indices], device)))

        optimiser.zero_grad()
        _accumulate_gradient(network, images, targets, indices, micro_batch_size)
        if protocol.on_real_data:
            nn.utils.clip_grad_norm_(network.parameters(), REAL_MAX_GRADIENT_NORM)
        optimiser.step()
        on_update()


def _accumulate_gradient(
    network: nn.Module, images: Tensor, targets: Targets, rows: Tensor, micro_batch_size: int
) -> None:
    """Add the gradient of the batch's mean loss to each weight's `grad`. The `images` are the examples at `rows`."""
    for x, micro_batch in zip(images.split(micro_batch_size), rows.split(micro_batch_size), strict=True):
        loss = targets.loss(network(x), micro_batch) / len(rows)
        loss.backward()


@torch.no_grad()
def predict(network: nn.Module, x: Tensor, normalise: Normaliser) -> Tensor:
    """Put `network` in evaluation mode, and return the images' logits (N, classes) on the CPU."""
    network.eval()
    device = next(network.parameters()).device
    micro_batch_size = _micro_batch_size(network, x) if device.type == "cpu" else BATCH_SIZE
    logits = [network(normalise(images.to(device))).cpu() for images in x.split(micro_batch_size)]
    return torch.cat(logits)
