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
MEAN, STD = 0.1307, 0.3081
LABELS = torch.arange(10).repeat_interleave(10)
Step = Callable[[], object]


def digits() -> tuple[Tensor, Tensor]:
    """Normalised training images, and their labels."""
    x, y = (
        torch.tensor(np.frombuffer(gzip.decompress((MNIST / f"train-{name}-ubyte.gz").read_bytes())[skip:], np.uint8))
        for name, skip in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return (x.view(-1, 1, 28, 28) / 255 - MEAN) / STD, y.long()


def _clipped(rows: Tensor, bound: float, norms: Tensor | None = None) -> Tensor:
    return rows / ((rows.norm(dim=1) if norms is None else norms) / bound).clamp(min=1)[:, None]


def _noised(total: Tensor, deviation: float) -> Tensor:
    return total + deviation * torch.randn_like(total)


def fast_step(
    samples: Tensor, x: Tensor, y: Tensor, batch: int, sigma: float, optimiser: torch.optim.Optimizer
) -> None:
    """A fresh ConvNet of widths 16, 32 and 64 in stock layers, a ridge head, and the two clipped sums."""
    network = nn.Sequential()
    for before, width in ((1, 16), (16, 32), (32, 64)):
        convolution = nn.Conv2d(before, width, 3, padding=3 if before == 1 else 1)
        network.extend([convolution, nn.GroupNorm(width, width), nn.ReLU(), nn.AvgPool2d(2)])
    network.append(nn.Flatten()).requires_grad_(False).to(memory_format=torch.channels_last)
    raw = network(samples)
    centre = raw.detach().mean(0)
    spread = (raw.detach() - centre).norm() / math.sqrt(len(raw))
    ours = F.pad((raw - centre) / spread, (0, 1), value=0.3)
    means = ours[:, :-1].unflatten(0, (10, -1)).mean(1)
    head = ours.T @ torch.linalg.solve(ours @ ours.T + torch.eye(len(ours)) / 100, F.one_hot(LABELS) - 0.1)
    with torch.no_grad():
        rows = (torch.rand(len(y)) < batch / len(y)).nonzero()[:, 0]
        features = (torch.cat([network(x[some]) for some in rows.split(128)]) - centre) / spread
        theirs, truth = F.pad(features, (0, 1), value=0.3), F.one_hot(y[rows], 10).float()
        error = (8 * theirs @ head).softmax(1) - truth
        slope = _noised(theirs.T @ _clipped(error, 0.5, error.norm(dim=1) * theirs.norm(dim=1)), 0.5 * sigma * 2**0.5)
        gap = _noised(truth.T @ _clipped(features - means[y[rows]], 1), sigma * 2**0.5)
    optimiser.zero_grad()
    ((8 * (slope * head).sum() - 40 * (gap * means).sum()) / batch).backward()
    optimiser.step()


def _centres(rows: Tensor, sigma: float) -> Tensor:
    """Ten noisy rounds of k-means on one class."""
    centres = torch.zeros(1, rows.shape[1])
    for turn in range(10):
        bound, nearest = 15 if turn else 30, torch.cdist(rows, centres).argmin(1)
        sums = torch.zeros_like(centres).index_add_(0, nearest, _clipped(rows - centres[nearest], bound))
        counts = _noised(nearest.bincount(minlength=len(centres)).float(), sigma / 0.05**0.5).clamp(min=1)[:, None]
        deviation = bound * sigma / 0.95**0.5
        centres += _noised(sums, deviation) / counts / (1 + 10 * (deviation / counts) ** 2)
        centres.clamp_(-MEAN / STD, (1 - MEAN) / STD)
        if turn % 2 == 0 and len(centres) < 10:
            large = counts[:, 0].topk(min(len(centres), 10 - len(centres))).indices
            apart = F.interpolate(torch.randn(len(large), 1, 7, 7), 28, mode="bilinear").flatten(1) / 20
            centres = torch.cat([centres.index_add(0, large, apart), centres[large] - apart])
    return centres


def whole_run(out: str, batch: int = 512, steps: int = 1500) -> None:
    x, y = digits()
    start = math.sqrt(10) * dpa.get_sigma_gaussian(3.5, 1e-5)

    def plan(sigma: float) -> dpa.DpEvent:
        rounds, step = dpa.GaussianDpEvent(start), dpa.PoissonSampledDpEvent(batch / len(y), dpa.GaussianDpEvent(sigma))
        return dpa.ComposedDpEvent([dpa.SelfComposedDpEvent(rounds, 10), dpa.SelfComposedDpEvent(step, steps)])

    sigma = dpa.calibrate_dp_mechanism(
        lambda: dpa.pld.PLDAccountant(value_discretization_interval=1e-3),
        *(plan, 10, 1e-5, dpa.ExplicitBracketInterval(0.2, 200)),
        tol=1e-3,
    )
    samples = torch.cat([_centres(x[y == label].flatten(1), start) for label in range(10)]).view(-1, 1, 28, 28)
    optimiser = torch.optim.Adam([samples.requires_grad_()], 0.03)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        fast_step(samples, x, y, batch, sigma, optimiser)
        decay.step()
        samples.data.clamp_(-MEAN / STD, (1 - MEAN) / STD)
    np.savez(out, x=(samples.detach() * STD + MEAN).clamp(0, 1).numpy())


class PaperStep:
    """The published step at a copy of a network, with the records' gradients from Opacus's GradSampleModule."""

    def __init__(self, network: nn.Module, twin: nn.Module, samples: Tensor) -> None:
        from opacus import GradSampleModule

        self._network, self._hooked = network, GradSampleModule(twin, loss_reduction="sum")
        self.samples = samples.requires_grad_()
        self._optimiser = torch.optim.SGD([samples], 0.1, 0.5)

    def clipped_sums(self, x: Tensor, y: Tensor) -> list[Tensor]:
        with warnings.catch_warnings(action="ignore"):
            F.cross_entropy(self._hooked(x), y, reduction="sum").backward()
        each = [weight.grad_sample for weight in self._hooked.parameters()]
        self._hooked.zero_grad(set_to_none=True)
        factors = (0.1 / torch.stack([rows.flatten(1).norm(dim=1) for rows in each]).norm(dim=0)).clamp(max=1)
        return [torch.tensordot(factors, rows, 1) for rows in each]

    def __call__(self, x: Tensor, y: Tensor, sigma: float) -> None:
        theirs = [_noised(total, 0.1 * sigma) / 256 for total in self.clipped_sums(x, y)]
        fit = F.cross_entropy(self._network(self.samples), LABELS.to(x.device))
        ours = torch.autograd.grad(fit, list(self._network.parameters()), create_graph=True)
        pairs = [(a.flatten(1), b.flatten(1)) for a, b in zip(ours, theirs, strict=True) if a.ndim > 1]
        distance = torch.cat([1 - F.cosine_similarity(a, b, eps=1e-12) for a, b in pairs]).sum()
        [self.samples.grad] = torch.autograd.grad(distance, self.samples)
        self._optimiser.step()


class PretrainedStep:
    """A step of synthesis through stock ResNet-18 and DINOv2-small, on crops of all the images at once, in float32."""

    ENCODERS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")

    def __init__(self, count: int, side: int) -> None:
        import timm
        import transformers

        self._resnet = timm.create_model(f"hf-hub:{self.ENCODERS[0]}", pretrained=True, num_classes=0)
        self._dino = transformers.AutoModel.from_pretrained(self.ENCODERS[1])
        for network in (self._resnet, self._dino):
            network.eval().requires_grad_(False)
        self._levels = [torch.rand(count, 1, side >> i, side >> i, requires_grad=True) for i in range(5)]
        self._optimiser = torch.optim.Adam(self._levels, 0.01)

    def _crops(self) -> Tensor:
        shape = list(self._levels[0].shape)
        images = torch.stack([F.interpolate(level, shape[2:], mode="bilinear") for level in self._levels]).mean(0)
        maps = torch.cat([0.9 * torch.eye(2).expand(shape[0], 2, 2), torch.rand(shape[0], 2, 1) / 10], dim=2)
        return F.grid_sample(images, F.affine_grid(maps, shape, align_corners=False), align_corners=False)

    def __call__(self) -> None:
        self._optimiser.zero_grad()
        for encode in (self._resnet, lambda x: self._dino(x).pooler_output):
            features = F.normalize(encode(self._crops().expand(-1, 3, -1, -1)))
            F.mse_loss(features, features.detach().roll(1, 0)).backward()
        self._optimiser.step()


def train_and_test(
    network: nn.Module, x: Tensor, test: Tensor, epochs: int, augment: Callable[[Tensor], Tensor]
) -> Tensor:
    """The evaluation protocol, for 10 normalised samples a class. Returns the test images' labels."""
    optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4)
    decay = torch.optim.lr_scheduler.StepLR(optimiser, epochs // 2)
    for _ in range(epochs):
        optimiser.zero_grad()
        F.cross_entropy(network(augment(x)), LABELS.to(x.device)).backward()
        optimiser.step()
        decay.step()
    with torch.no_grad():
        return torch.cat([network(part).argmax(1) for part in test.split(256)])


def opacus_epoch(network: nn.Module, x: Tensor, y: Tensor, batch: int, mode: str) -> Step:
    """An epoch of PrivacyEngine, without secure noise. Its batches are gathered at once, which is its best case."""
    from opacus import PrivacyEngine

    loss: Callable[[Tensor, Tensor], Tensor] = nn.CrossEntropyLoss()
    with warnings.catch_warnings(action="ignore"):
        module, optimiser, *rest, loader = PrivacyEngine().make_private(
            module=network,
            optimizer=torch.optim.Adam(network.parameters(), fused=True),
            data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch),
            criterion=loss,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            grad_sample_mode=mode,
        )
    loss = rest[0] if rest else loss

    def epoch() -> None:
        for rows in map(torch.tensor, loader.batch_sampler):
            with warnings.catch_warnings(action="ignore"):
                optimiser.zero_grad()
                loss(module(x[rows]), y[rows]).backward()
                optimiser.step()

    return epoch


if __name__ == "__main__":
    whole_run(sys.argv[1])
