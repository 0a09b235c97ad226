"""Keeping records apart inside a network that we did not write.

Clipping bounds what a unit adds only if no other unit's vector depends on it. `RecordByRecord` ensures that within a
batch. `check_network` tries the network on invented images before anything is spent, and refuses one that is seen to
mix records, remember them or draw randomness. That trial is evidence, and not a proof.
"""

import hashlib
import numbers
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import torch
from torch import Tensor, nn

from privateset.models.architecture import Architecture
from privateset.models.classifiers import Shape
from privateset.system.devices import generators_kept, seed_all
from privateset.system.errors import InputError

# Two outputs count as equal if they differ by at most this fraction of their norm, which allows for round-off.
_TOLERANCE = 1e-4
# `vmap` is tried on this many records. With only one, a view can succeed that would fail on a real batch.
_TRIAL_RECORDS = 2
_USE_GROUP_NORM = "Normalise each record on its own: use torch.nn.GroupNorm(channels, channels) for BatchNorm."


class RecordByRecord:
    """Applies a function to each record of a batch on its own, so that no layer can see two, whatever the data.

    `torch.func.vmap` does that quickly, but it lacks some layers and cannot run code that branches on its input. A loop
    serves for those. The choice is made once, on invented records, so it never depends on a real one, and an error on
    real records is raised as it is.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._use_vmap: bool | None = None

    def __call__(self, *batch: Tensor) -> Tensor:
        """Stack the function's results. Each tensor of `batch` has one row per record, and gives one argument."""
        if self._use_vmap is None:
            self._use_vmap = self._vmap_can_run(batch)
        if self._use_vmap:
            return torch.func.vmap(self._function)(*batch)
        return torch.stack([self._function(*record) for record in zip(*batch, strict=True)])

    def _vmap_can_run(self, batch: tuple[Tensor, ...]) -> bool:
        """Try `vmap` on zeros of the records' public shapes and types. Torch offers no other way to ask."""
        invented = [
            tensor.new_zeros(_TRIAL_RECORDS, *tensor.shape[1:], requires_grad=tensor.requires_grad) for tensor in batch
        ]
        try:
            torch.func.vmap(self._function)(*invented)
        except RuntimeError:  # If the function itself is at fault, the loop raises the error again.
            return False
        return True


def _members(container: object) -> list[tuple[object, object]]:
    """The items of a collection or the attributes of any other object, each with its index or name."""
    if isinstance(container, list | tuple | set | deque):
        return list(enumerate(container))
    if isinstance(container, Mapping):
        return list(container.items())
    return list(getattr(container, "__dict__", {}).items())


def _digests(value: object, path: str, visited: set[int]) -> Iterator[tuple[str, str]]:
    """Yield the path and a digest of every array, number and text that can be reached from `value`."""
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        yield path, hashlib.blake2b(value.tobytes()).hexdigest()
        return
    if value is None or isinstance(value, numbers.Number | str | bytes | np.generic):
        yield path, repr(value)
        return

    is_code = isinstance(value, ModuleType) or (callable(value) and not isinstance(value, nn.Module))
    if is_code or id(value) in visited:
        return
    visited.add(id(value))
    for name, member in _members(value):
        yield from _digests(member, f"{path}.{name}", visited)


def _state_of(network: nn.Module) -> dict[str, str]:
    """A digest of all that a network stores, by its path: weights, buffers and plain attributes alike."""
    return dict(_digests(network, "", set()))


def _changed_paths(before: Mapping[str, str], after: Mapping[str, str]) -> set[str]:
    return {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}


@dataclass(frozen=True)
class _Trial:
    """A new network, its state after a first batch, and its output for a second batch."""

    network: nn.Module
    state: dict[str, str]
    output: Tensor


def _run_trial(build: Callable[[], nn.Module], first: Tensor, second: Tensor) -> _Trial:
    seed_all(0)
    network = build().eval()
    network(first.clone())
    state = _state_of(network)
    return _Trial(network, state, network(second.clone()).detach())


def _remembers(build: Callable[[], nn.Module], x: Tensor, other: Tensor) -> bool:
    """Whether what a network stores or outputs depends on its first input, or changes with a later one."""
    with generators_kept(), torch.enable_grad():
        reference = _run_trial(build, x, x)
        repeat = _run_trial(build, x, x)
        other_start = _run_trial(build, other, x)
        reference.network(other.clone())

    # Only what two equal trials agree on counts, as a network may draw its weights from a generator of its own.
    unrepeatable_paths = _changed_paths(reference.state, repeat.state)
    if _changed_paths(reference.state, other_start.state) - unrepeatable_paths:
        return True
    is_repeatable = torch.equal(reference.output, repeat.output)
    if is_repeatable and (reference.output - other_start.output).norm() > _TOLERANCE * reference.output.norm():
        return True
    return bool(_changed_paths(reference.state, _state_of(reference.network)))


def _refusal(name: str, cause: str, fix: str) -> InputError:
    return InputError(f"--arch {name} cannot be shown private records: {cause}. {fix} It can still be evaluated.")


def _check_norm_layers(network: nn.Module, name: str) -> None:
    """Refuse every BatchNorm, and any other norm that Opacus's validator refuses."""
    from opacus.validators import ModuleValidator  # Slow to import.

    for layer in network.modules():
        class_name = type(layer).__name__
        # Torch has no public base class for its batch norms, and other libraries' derive from this one too.
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm)
        # The validator refuses any layer that is not in training mode.
        if is_batch_norm or ("Norm" in class_name and ModuleValidator.validate(layer.train())):
            raise _refusal(name, f"its {class_name} mixes the records of a batch", _USE_GROUP_NORM)


def check_isolated(build: Callable[[], nn.Module], shape: Shape, name: str) -> None:
    """Refuse a network that mixes records, remembers them or draws randomness in evaluation mode.

    Opacus's validator passes frozen and non-affine BatchNorm, so the network is also tried on invented images.
    """
    network = build()
    _check_norm_layers(network, name)
    network.eval()

    # The two batches share their first two images. The other two are far larger in the second batch.
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, *shape, generator=generator)
    other = torch.cat([x[:2], 5 + 10 * torch.randn(2, *shape, generator=generator)])
    with torch.no_grad():
        output = network(x.clone())
        repeated = network(x.clone())
        beside_others = network(other.clone())
        alone = network(x[:1].clone())

    if not output.isfinite().all():
        raise _refusal(name, "its output is not finite on random images", "Check its initialisation.")
    if _remembers(build, x, other.flip(0)):
        fix = "Remove running statistics, calibration on a first batch, and other values that forward stores."
        raise _refusal(name, "a forward pass changes its state", fix)
    tolerance = _TOLERANCE * output.norm()
    if (output - repeated).norm() > tolerance:
        raise _refusal(name, "it gives two outputs for one image", "Turn randomness off when self.training is False.")
    # A NaN fails these two comparisons, and so is refused.
    ignores_other_images = (output[:2] - beside_others[:2]).norm() <= tolerance
    ignores_batch_size = (output[:1] - alone).norm() <= tolerance
    if not (ignores_other_images and ignores_batch_size):
        cause = "it mixes records, as one image's output depends on the others in its batch"
        raise _refusal(name, cause, _USE_GROUP_NORM)


def check_network(arch: Architecture, shape: Shape, classes: int) -> None:
    """Refuse a user's network that cannot be shown records. This reads no record and spends nothing."""
    if arch.factory is None:
        return
    arch.check(shape, classes)
    check_isolated(lambda: arch.build(shape, classes), shape, arch.name)
