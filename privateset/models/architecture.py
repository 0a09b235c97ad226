"""From `--arch` to networks: a classifier's name, a Python file with `build`, or a factory."""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from privateset.models.classifiers import CLASSIFIERS, Shape, convnet
from privateset.models.fused.classifier import quickest
from privateset.system.devices import seeded
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import StrPath, resolve

Factory = Callable[[Shape, int], nn.Module]
Arch = StrPath | Factory | Sequence[StrPath | Factory]

_SIZED = re.compile(r"convnet-([1-9][0-9]{0,2})")
_CONTRACT = "build(shape, classes) must return a new torch.nn.Module that maps (N, C, H, W) images to (N, classes)."


@dataclass(frozen=True)
class _Logits:
    """A user's `forward`, giving the logits alone. It avoids torch's fused attention, which lacks derivatives."""

    forward: Callable[..., Any]

    def __call__(self, x: torch.Tensor) -> Any:
        fast = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                found = self.forward(x)
        finally:
            torch.backends.mha.set_fastpath_enabled(fast)
        if isinstance(found, Mapping):
            keys = list(found) if len(found) == 1 else [key for key in ("logits", "out", "output") if key in found]
            if not keys:
                raise ValueError(f"it returns {', '.join(map(str, found))}, and nothing named logits")
            return found[keys[0]]
        return getattr(found, "logits", found[0] if isinstance(found, tuple | list) else found)


@dataclass(frozen=True)
class Architecture:
    """A built-in classifier, or the user's `factory`. `fingerprint` changes when the user's file does."""

    name: str
    factory: Factory | None = None
    fingerprint: str = ""

    @property
    def label(self) -> str:
        return f"{self.name} {self.fingerprint[:12]}".strip()

    def build(self, shape: Shape, classes: int, narrow: bool = False) -> nn.Module:
        """A freshly initialised network. `narrow` applies to built-in ones only."""
        if self.factory is None and (sized := _SIZED.fullmatch(self.name)):
            return convnet(shape, classes, width=int(sized[1]))
        if self.factory is None:
            return CLASSIFIERS[self.name](shape, classes, 4 if narrow else 1)
        network = self.factory(shape, classes)
        if not isinstance(network, nn.Module):
            raise InputError(f"--arch {self.name} returned a {type(network).__name__}. {_CONTRACT}")
        stock = all(
            type(layer).__module__.startswith("torch.nn.") and not isinstance(layer, nn.MultiheadAttention)
            for layer in network.modules()
        )
        if not (stock or isinstance(network, torch.jit.ScriptModule) or isinstance(network.forward, _Logits)):
            network.forward = _Logits(network.forward)
        if any(isinstance(weight, nn.UninitializedParameter) for weight in network.parameters()):
            with torch.no_grad():  # Lazy layers take their sizes from a first batch.
                network(torch.zeros(2, *shape))
        return network

    def build_to_train(self, shape: Shape, classes: int, narrow: bool, device: torch.device) -> nn.Module:
        """As `build`, on `device` and in the form that trains quickest there."""
        return quickest(self.build(shape, classes, narrow).to(device))

    @contextmanager
    def wrapping_errors(self) -> Iterator[None]:
        """Report a failure in the user's network as bad input."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            if self.factory is None or is_out_of_memory(error):
                raise
            raise InputError(
                f"--arch {self.name} failed with {type(error).__name__}: {reason(error)}. {_CONTRACT}"
            ) from error

    def check(self, shape: Shape, classes: int) -> None:
        """Refuse a factory whose network cannot classify such images, or that hands out one network twice."""
        if self.factory is None:
            return
        with self.wrapping_errors():
            network, other = self.build(shape, classes), self.build(shape, classes)
            found = tuple(network.eval()(torch.rand(3, *shape)).shape)
        weights = {id(weight) for weight in network.parameters() if weight.requires_grad}
        if found != (3, classes):
            raise InputError(f"--arch {self.name} maps 3 images to the shape {found}, not (3, {classes}). {_CONTRACT}")
        if not weights:
            raise InputError(f"--arch {self.name} has no trainable weights. {_CONTRACT}")
        if weights & {id(weight) for weight in other.parameters()}:
            raise InputError(f"--arch {self.name} returns the same weights on every call. {_CONTRACT}")

    def check_varies(self, shape: Shape, classes: int) -> None:
        """Refuse a factory that sets the seed, as all its networks and all later draws would then be equal."""
        draws = set()
        for attempt in range(2 * (self.factory is not None)):
            with seeded(torch.device("cpu"), attempt):
                self.build(shape, classes)
                draws.add(int(torch.randint(2**62, ())))
        if len(draws) == 1:
            raise InputError(
                f"--arch {self.name} sets torch's seed, so every step would get the same network. Remove "
                "torch.manual_seed from it, and use --seed."
            )


CONVNET = Architecture("convnet")


def _from_file(path: Path) -> Architecture:
    if not path.is_file():
        raise InputError(f"--arch {path} does not exist. Give the path of a Python file that defines build().")
    try:
        source = path.read_bytes()
        fingerprint = hashlib.sha256(source).hexdigest()
        spec = importlib.util.spec_from_file_location(f"privateset_arch_{fingerprint[:12]}", path)
        assert spec is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.parent))  # As for a script, so that it can import the files beside it.
        try:
            exec(compile(source, path, "exec"), vars(module))
        finally:
            sys.path.remove(str(path.parent))
    except (Exception, SystemExit) as error:
        raise InputError(f"--arch {path} fails on import with {type(error).__name__}: {reason(error)}.") from error
    if not callable(getattr(module, "build", None)):
        raise InputError(f"--arch {path} defines no function build. {_CONTRACT}")
    return Architecture(path.name, module.build, fingerprint)


def architectures(arch: Arch) -> list[Architecture]:
    """Resolve a name, `all`, a file, a factory, or several of them in a list or between commas."""
    if isinstance(arch, nn.Module):
        raise InputError(f"arch must be a function that builds networks, not a network. {_CONTRACT}")
    if callable(arch):
        return [Architecture(getattr(arch, "__name__", "custom"), arch)]
    if isinstance(arch, list | tuple) and arch:
        return [found for item in arch for found in architectures(item)]
    text = os.fspath(arch).strip() if isinstance(arch, str | os.PathLike) else repr(arch)
    if "," in text and not Path(text).is_file():
        return architectures(text.split(","))
    if text.endswith(".py"):
        return [_from_file(resolve(text))]
    if _SIZED.fullmatch(text.lower()):
        return [Architecture(text.lower())]
    if text.lower() != "all" and text.lower() not in CLASSIFIERS:
        raise InputError(
            f"--arch {text!r} is unknown. Use {', '.join(CLASSIFIERS)}, all, convnet-WIDTH for a width under 1,000, "
            "or a file ending in .py."
        )
    return [Architecture(name) for name in CLASSIFIERS if text.lower() in (name, "all")]


def one_architecture(arch: Arch) -> Architecture:
    first, *others = architectures(arch)
    if others:
        raise InputError(f"A model is one network, and --arch names {1 + len(others)}. Choose one.")
    return first
