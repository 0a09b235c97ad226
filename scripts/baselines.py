"""What `benchmark.py` compares with: the same work in ordinary torch, as one would first write it. None is private.

Run as a script, it is a whole plain run of the fast preset on MNIST at ε = 10: `python scripts/baselines.py OUT.npz`.
"""

import gzip
import math
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import dp_accounting as dpa
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

MNIST = Path(__file__).parents[1] / "experiments" / "data" / "mnist"
MEAN = 0.1307
STD = 0.3081
BLACK = -MEAN / STD
WHITE = (1 - MEAN) / STD
CLASSES = 10
SPC = 10
LABELS = torch.arange(CLASSES).repeat_interleave(SPC)

# These have the meanings of the `fast` preset's settings.
BIAS = 0.3
BOUND = 0.5
TEMPERATURE = 8
HEAD_WEIGHT = 8
MEAN_WEIGHT = 40
START_ROUNDS = 10
SUM_SHARE = 0.95
# These two are the published settings of the `paper` preset.
PAPER_BOUND = 0.1
PAPER_BATCH_SIZE = 256

Step = Callable[[], object]


def _idx_values(name: str, header_bytes: int) -> Tensor:
    content = gzip.decompress((MNIST / name).read_bytes())
    return torch.tensor(np.frombuffer(content[header_bytes:], np.uint8))


def digits() -> tuple[Tensor, Tensor]:
    """Normalised training images, and their labels."""
    x = _idx_values("train-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28)
    y = _idx_values("train-labels-idx1-ubyte.gz", 8)
    return (x / 255 - MEAN) / STD, y.long()


def _clipped(rows: Tensor, bound: float, norms: Tensor | None = None) -> Tensor:
    if norms is None:
        norms = rows.norm(dim=1)
    return rows / (norms / bound).clamp(min=1)[:, None]


def _noised(total: Tensor, deviation: float) -> Tensor:
    return total + deviation * torch.randn_like(total)


def _with_bias(features: Tensor) -> Tensor:
    return F.pad(features, (0, 1), value=BIAS)


def _random_convnet() -> nn.Module:
    """A frozen ConvNet of widths 16, 32 and 64, in stock layers."""
    network = nn.Sequential()
    for channels, width in ((1, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(channels, width, 3, padding=3 if channels == 1 else 1)
        network.extend([convolution, nn.GroupNorm(width, width), nn.ReLU(), nn.AvgPool2d(2)])
    network.append(nn.Flatten())
    network.requires_grad_(False).to(memory_format=torch.channels_last)
    return network


@torch.no_grad()
def _noised_sums(features: Tensor, y: Tensor, head: Tensor, means: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """The records' gradient at the head, and their residuals from the class means. Each has half of the event."""
    multiplier = sigma * math.sqrt(2)
    inputs = _with_bias(features)
    one_hot = F.one_hot(y, CLASSES).float()
    grad_logits = (TEMPERATURE * inputs @ head).softmax(1) - one_hot
    gradient = inputs.T @ _clipped(grad_logits, BOUND, norms=grad_logits.norm(dim=1) * inputs.norm(dim=1))
    residuals = one_hot.T @ _clipped(features - means[y], 1)
    return _noised(gradient, BOUND * multiplier), _noised(residuals, multiplier)


def fast_step(
    samples: Tensor, x: Tensor, y: Tensor, batch_size: int, sigma: float, optimiser: torch.optim.Optimizer
) -> None:
    """A step of the `fast` preset: a fresh ConvNet, a ridge head, and the two clipped sums."""
    network = _random_convnet()
    raw = network(samples)
    centre = raw.detach().mean(0)
    scale = (raw.detach() - centre).norm() / math.sqrt(len(raw))
    inputs = _with_bias((raw - centre) / scale)
    means = inputs[:, :-1].unflatten(0, (CLASSES, -1)).mean(1)
    gram = inputs @ inputs.T + torch.eye(len(inputs)) / 100
    head = inputs.T @ torch.linalg.solve(gram, F.one_hot(LABELS) - 1 / CLASSES)

    rows = (torch.rand(len(y)) < batch_size / len(y)).nonzero()[:, 0]
    features = (torch.cat([network(x[micro_batch]) for micro_batch in rows.split(128)]) - centre) / scale
    gradient, residuals = _noised_sums(features, y[rows], head, means, sigma)

    loss = (HEAD_WEIGHT * (gradient * head).sum() - MEAN_WEIGHT * (residuals * means).sum()) / batch_size
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def _split_largest(centres: Tensor, counts: Tensor) -> Tensor:
    largest = counts.topk(min(len(centres), SPC - len(centres))).indices
    nudge = F.interpolate(torch.randn(len(largest), 1, 7, 7), 28, mode="bilinear").flatten(1) / 20
    return torch.cat([centres.index_add(0, largest, nudge), centres[largest] - nudge])


def _centres(rows: Tensor, sigma: float) -> Tensor:
    """Noisy rounds of k-means on one class."""
    centres = torch.zeros(1, rows.shape[1])
    for round_number in range(START_ROUNDS):
        bound = 30 if round_number == 0 else 15
        deviation = bound * sigma / math.sqrt(SUM_SHARE)
        nearest = torch.cdist(rows, centres).argmin(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, _clipped(rows - centres[nearest], bound))
        exact_counts = nearest.bincount(minlength=len(centres)).float()
        counts = _noised(exact_counts, sigma / math.sqrt(1 - SUM_SHARE)).clamp(min=1)[:, None]

        shrinkage = 1 + 10 * (deviation / counts) ** 2
        centres += _noised(sums, deviation) / counts / shrinkage
        centres.clamp_(BLACK, WHITE)
        if round_number % 2 == 0 and len(centres) < SPC:
            centres = _split_largest(centres, counts[:, 0])
    return centres


def _calibrated_sigma(start_sigma: float, sample_rate: float, steps: int) -> float:
    """The steps' noise multiplier, with which they and the start spend ε = 10."""

    def events(sigma: float) -> dpa.DpEvent:
        start = dpa.SelfComposedDpEvent(dpa.GaussianDpEvent(start_sigma), START_ROUNDS)
        step = dpa.PoissonSampledDpEvent(sample_rate, dpa.GaussianDpEvent(sigma))
        return dpa.ComposedDpEvent([start, dpa.SelfComposedDpEvent(step, steps)])

    return dpa.calibrate_dp_mechanism(
        lambda: dpa.pld.PLDAccountant(value_discretization_interval=1e-3),
        events,
        target_epsilon=10,
        target_delta=1e-5,
        bracket_interval=dpa.ExplicitBracketInterval(0.2, 200),
        tol=1e-3,
    )


def whole_run(out: str, batch_size: int = 512, steps: int = 1500) -> None:
    """Distil MNIST at ε = 10, and save the samples as `x` in the file `out`."""
    x, y = digits()
    start_sigma = math.sqrt(START_ROUNDS) * dpa.get_sigma_gaussian(3.5, 1e-5)
    sigma = _calibrated_sigma(start_sigma, batch_size / len(y), steps)
    centres = [_centres(x[y == label].flatten(1), start_sigma) for label in range(CLASSES)]
    samples = torch.cat(centres).view(-1, 1, 28, 28).requires_grad_()

    optimiser = torch.optim.Adam([samples], 0.03)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        fast_step(samples, x, y, batch_size, sigma, optimiser)
        decay.step()
        samples.data.clamp_(BLACK, WHITE)
    np.savez(out, x=(samples.detach() * STD + MEAN).clamp(0, 1).numpy())


class PaperStep:
    """The published step. The records' gradients come from Opacus's GradSampleModule, on a `twin` of the network."""

    def __init__(self, network: nn.Module, twin: nn.Module, samples: Tensor) -> None:
        from opacus import GradSampleModule

        self._network = network
        self._hooked = GradSampleModule(twin, loss_reduction="sum")
        self._samples = samples.requires_grad_()
        self._optimiser = torch.optim.SGD([samples], lr=0.1, momentum=0.5)

    def clipped_sums(self, x: Tensor, y: Tensor) -> list[Tensor]:
        """The sum of the records' clipped gradients, for each weight."""
        with warnings.catch_warnings(action="ignore"):
            F.cross_entropy(self._hooked(x), y, reduction="sum").backward()
        per_record = [weight.grad_sample for weight in self._hooked.parameters()]
        self._hooked.zero_grad(set_to_none=True)
        norms = torch.stack([rows.flatten(1).norm(dim=1) for rows in per_record]).norm(dim=0)
        factors = (PAPER_BOUND / norms).clamp(max=1)
        return [torch.tensordot(factors, rows, 1) for rows in per_record]

    def __call__(self, x: Tensor, y: Tensor, sigma: float) -> None:
        targets = [_noised(total, PAPER_BOUND * sigma) / PAPER_BATCH_SIZE for total in self.clipped_sums(x, y)]
        loss = F.cross_entropy(self._network(self._samples), LABELS.to(x.device))
        gradients = torch.autograd.grad(loss, list(self._network.parameters()), create_graph=True)
        distances = []
        for gradient, target in zip(gradients, targets, strict=True):
            if gradient.ndim > 1:
                distances.append(1 - F.cosine_similarity(gradient.flatten(1), target.flatten(1), eps=1e-12))
        [self._samples.grad] = torch.autograd.grad(torch.cat(distances).sum(), self._samples)
        self._optimiser.step()


def train_and_test(
    network: nn.Module, x: Tensor, test: Tensor, epochs: int, augment: Callable[[Tensor], Tensor]
) -> Tensor:
    """The evaluation protocol, for 10 normalised samples per class. Returns the test images' labels."""
    optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4)
    decay = torch.optim.lr_scheduler.StepLR(optimiser, epochs // 2)
    for _ in range(epochs):
        optimiser.zero_grad()
        F.cross_entropy(network(augment(x)), LABELS.to(x.device)).backward()
        optimiser.step()
        decay.step()
    with torch.no_grad():
        return torch.cat([network(part).argmax(1) for part in test.split(256)])


def opacus_epoch(network: nn.Module, x: Tensor, y: Tensor, batch_size: int, mode: str) -> Step:
    """An epoch of PrivacyEngine, without secure noise. Its batches are gathered at once, which is its best case."""
    from opacus import PrivacyEngine

    loss: Callable[[Tensor, Tensor], Tensor] = nn.CrossEntropyLoss()
    with warnings.catch_warnings(action="ignore"):
        module, optimiser, *ghost_loss, loader = PrivacyEngine().make_private(
            module=network,
            optimizer=torch.optim.Adam(network.parameters(), fused=True),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size),
            criterion=loss,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
    if ghost_loss:  # In this mode alone, Opacus also wraps the loss.
        [loss] = ghost_loss

    def epoch() -> None:
        for rows in map(torch.tensor, loader.batch_sampler):
            with warnings.catch_warnings(action="ignore"):
                optimiser.zero_grad()
                loss(module(x[rows]), y[rows]).backward()
                optimiser.step()

    return epoch


if __name__ == "__main__":
    whole_run(sys.argv[1])
