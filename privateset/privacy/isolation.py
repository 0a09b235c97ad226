"""Keeping records apart inside a network that we did not write."""

import hashlib
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.system.devices import generators_kept, seed_all
from privateset.system.errors import InputError


def each_record(function: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """Stack `function` of each record on its own, so that no layer can see two records, whatever the data."""
    try:
        return torch.func.vmap(function)(*batch)
    except (RuntimeError, NotImplementedError):  # Layers that vmap lacks, or that branch on their input.
        return torch.stack([function(*record) for record in zip(*batch, strict=True)])


def _stored(value: Any, path: str, met: set[int]) -> Iterator[tuple[str, str]]:
    """Every number that can be reached from `value`, by its path: weights, buffers and plain attributes alike."""
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        yield path, hashlib.blake2b(value.tobytes()).hexdigest()
    elif value is None or isinstance(value, numbers.Number | str | bytes | np.generic):
        yield path, repr(value)
    elif id(value) not in met and (isinstance(value, nn.Module) or not callable(value)):
        met.add(id(value))
        parts = dict(enumerate(value)) if isinstance(value, list | tuple | set | deque) else value
        parts = parts if isinstance(parts, Mapping) else getattr(value, "__dict__", {})
        for name, part in list(parts.items()):
            if not isinstance(part, type(np)):  # An imported module is not the network's.
                yield from _stored(part, f"{path}.{name}", met)


def _changed(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}


def _remembers(build: Callable[[], nn.Module], x: Tensor, other: Tensor) -> bool:
    """Whether what a network stores, or gives, depends on its first input or changes with a later one."""

    def after(first: Tensor) -> tuple[nn.Module, dict[str, str], Tensor]:
        seed_all(0)
        network = build().eval()
        network(first.clone())
        return network, dict(_stored(network, "", set())), network(x.clone()).detach()

    with generators_kept(), torch.enable_grad():
        (network, state, output), (_, same, again), (_, another, shifted) = after(x), after(x), after(other)
        network(other.clone())
    # Only what two equal starts agree on counts, as a network may draw its weights from a generator of its own.
    by_first = _changed(state, another) - _changed(state, same)
    by_output = torch.equal(output, again) and (output - shifted).norm() > 1e-4 * output.norm()
    return bool(by_first or by_output or _changed(state, dict(_stored(network, "", set()))))


def check_isolated(build: Callable[[], nn.Module], shape: tuple[int, int, int], name: str) -> None:
    """Refuse a network that mixes records, remembers them or draws randomness in evaluation mode.

    Opacus's validator passes frozen and non-affine BatchNorm, so the network is also probed on invented images.
    """
    from opacus.validators import ModuleValidator

    def refuse(cause: str, fix: str) -> InputError:
        return InputError(f"--arch {name} cannot be shown private records: {cause}. {fix} It can still be evaluated.")

    network = build()
    use_group_norm = "Normalise each record on its own: use torch.nn.GroupNorm(channels, channels) for BatchNorm."
    for layer in network.modules():
        is_norm = "Norm" in type(layer).__name__
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or (is_norm and ModuleValidator.validate(layer.train())):
            raise refuse(f"its {type(layer).__name__} mixes the records of a batch", use_group_norm)

    network.eval()
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, *shape, generator=generator)
    other = torch.cat([x[:2], 5 + 10 * torch.randn(2, *shape, generator=generator)])
    with torch.no_grad():
        first, again, beside_others = network(x.clone()), network(x.clone()), network(other.clone())
        alone = network(x[:1].clone())
    if not first.isfinite().all():
        raise refuse("its output is not finite on random images", "Check its initialisation.")
    if _remembers(build, x, other.flip(0)):
        fix = "Remove running statistics, calibration on a first batch, and other values that forward stores."
        raise refuse("a forward pass changes its state", fix)
    tolerance = 1e-4 * first.norm()
    if (first - again).norm() > tolerance:
        raise refuse("it gives two outputs for one image", "Turn randomness off when self.training is False.")
    if not ((first[:2] - beside_others[:2]).norm() <= tolerance and (first[:1] - alone).norm() <= tolerance):
        raise refuse("it mixes records, as one image's output depends on the others in its batch", use_group_norm)


def check_network(arch: Architecture, shape: Shape, classes: int) -> None:
    """Refuse a user's network that cannot be shown records."""
    if arch.factory is not None:
        arch.check(shape, classes)
        check_isolated(lambda: arch.build(shape, classes), shape, arch.name)
