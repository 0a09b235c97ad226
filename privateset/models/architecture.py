"""From `--arch` to networks. An architecture is a built-in classifier's name, a Python file or a function."""

import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from privateset.models.classifiers import CLASSIFIERS, Shape, convnet
from privateset.models.fused.classifier import quickest
from privateset.system.devices import seeded
from privateset.system.errors import InputError, is_out_of_memory, reason
from privateset.system.files import StrPath, resolve

# A user's `build(shape, classes)`.
Factory = Callable[[Shape, int], nn.Module]
# What `--arch`, or the keyword `arch`, may be.
Arch = StrPath | Factory | Sequence[StrPath | Factory]

# The narrow form of a built-in classifier has a quarter of the channels.
NARROW_WIDTH_DIVISOR = 4
_CONVNET_OF_WIDTH = re.compile(r"convnet-([1-9][0-9]{0,2})")
# Where a network returns a dict of several outputs, the first of these keys holds the logits.
_LOGITS_KEYS = ("logits", "out", "output")
# This many characters of a file's hash tell its versions apart.
_SHORT_HASH_LENGTH = 12
_CONTRACT = "build(shape, classes) must return a new torch.nn.Module that maps (N, C, H, W) images to (N, classes)."


@dataclass(frozen=True)
class Architecture:
    """A built-in classifier, or a user's network if there is a `factory`.

    `fingerprint` is the hash of the user's file, so it changes when the file does.
    """

    name: str
    factory: Factory | None = None
    fingerprint: str = ""

    @property
    def label(self) -> str:
        """The name, with the start of the fingerprint if there is one."""
        return f"{self.name} {self.fingerprint[:_SHORT_HASH_LENGTH]}".strip()

    def build(self, shape: Shape, classes: int, narrow: bool = False) -> nn.Module:
        """Return a freshly initialised network. `narrow` applies only to built-in classifiers of no stated width."""
        if self.factory is not None:
            return self._build_from_factory(self.factory, shape, classes)
        stated_width = _CONVNET_OF_WIDTH.fullmatch(self.name)
        if stated_width:
            return convnet(shape, classes, width=int(stated_width[1]))
        width_divisor = NARROW_WIDTH_DIVISOR if narrow else 1
        return CLASSIFIERS[self.name](shape, classes, width_divisor)

    def _build_from_factory(self, factory: Factory, shape: Shape, classes: int) -> nn.Module:
        network = factory(shape, classes)
        if not isinstance(network, nn.Module):
            raise InputError(f"--arch {self.name} returned a {type(network).__name__}. {_CONTRACT}")
        if _needs_wrapping(network):
            network.forward = _LogitsForward(network.forward)
        if any(isinstance(weight, nn.UninitializedParameter) for weight in network.parameters()):
            # Lazy layers take their sizes from a first batch.
            with torch.no_grad():
                network(torch.zeros(2, *shape))
        return network

    def build_to_train(self, shape: Shape, classes: int, narrow: bool, device: torch.device) -> nn.Module:
        """Return a freshly initialised network on `device`, in the form that trains fastest there."""
        return quickest(self.build(shape, classes, narrow).to(device))

    @contextmanager
    def wrapping_errors(self) -> Iterator[None]:
        """Report any failure of a user's network in the block as bad input. A built-in network's errors pass."""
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
            network = self.build(shape, classes)
            second_network = self.build(shape, classes)
            output_shape = tuple(network.eval()(torch.rand(3, *shape)).shape)
        if output_shape != (3, classes):
            raise InputError(
                f"--arch {self.name} maps 3 images to the shape {output_shape}, not (3, {classes}). {_CONTRACT}"
            )

        trainable = {id(weight) for weight in network.parameters() if weight.requires_grad}
        if not trainable:
            raise InputError(f"--arch {self.name} has no trainable weights. {_CONTRACT}")
        if any(id(weight) in trainable for weight in second_network.parameters()):
            raise InputError(f"--arch {self.name} returns the same weights on every call. {_CONTRACT}")

    def check_varies(self, shape: Shape, classes: int) -> None:
        """Refuse a factory that sets the seed, as all its networks and all later draws would then be equal."""
        if self.factory is None:
            return
        if self._draw_after_building(shape, classes, seed=0) == self._draw_after_building(shape, classes, seed=1):
            raise InputError(
                f"--arch {self.name} sets torch's seed, so every step would get the same network. Remove "
                "torch.manual_seed from it, and use --seed."
            )

    def _draw_after_building(self, shape: Shape, classes: int, seed: int) -> int:
        with seeded(torch.device("cpu"), seed):
            self.build(shape, classes)
            return int(torch.randint(2**62, ()))


CONVNET = Architecture("convnet")


@dataclass(frozen=True)
class _LogitsForward:
    """Stands in for a user's `forward`, and returns the logits alone.

    It also turns off torch's fused attention, which lacks the derivatives that matching needs.
    """

    forward: Callable[[Tensor], object]

    def __call__(self, x: Tensor) -> object:
        fastpath_was_enabled = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                output = self.forward(x)
        finally:
            torch.backends.mha.set_fastpath_enabled(fastpath_was_enabled)
        return _logits_in(output)


def _logits_in(output: object) -> object:
    """Pick the logits from what a network returned: a dict, an object with `logits`, a tuple or the logits alone."""
    if isinstance(output, Mapping):
        if len(output) == 1:
            return next(iter(output.values()))
        for key in _LOGITS_KEYS:
            if key in output:
                return output[key]
        raise ValueError(f"it returns {', '.join(map(str, output))}, and nothing named logits")
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list):
        return output[0]
    return output


def _needs_wrapping(network: nn.Module) -> bool:
    """Whether a user's network may use attention or return more than logits, and its `forward` can be replaced."""
    if isinstance(network, torch.jit.ScriptModule) or isinstance(network.forward, _LogitsForward):
        return False
    for layer in network.modules():
        is_stock = type(layer).__module__.startswith("torch.nn.")
        if not is_stock or isinstance(layer, nn.MultiheadAttention):
            return True
    return False


def architectures(arch: Arch) -> list[Architecture]:
    """Resolve a name, `all`, a file, a factory, or several of them in a list or between commas."""
    if isinstance(arch, nn.Module):
        raise InputError(f"arch must be a function that builds networks, not a network. {_CONTRACT}")
    if callable(arch):
        return [Architecture(getattr(arch, "__name__", "custom"), arch)]
    if isinstance(arch, list | tuple) and arch:
        return [architecture for item in arch for architecture in architectures(item)]
    if isinstance(arch, str | os.PathLike):
        return _from_text(os.fspath(arch).strip())
    raise _unknown(repr(arch))


def one_architecture(arch: Arch) -> Architecture:
    """Resolve `arch` as `architectures` does, and refuse it if it names several."""
    resolved = architectures(arch)
    if len(resolved) > 1:
        raise InputError(f"A model is one network, and --arch names {len(resolved)}. Choose one.")
    return resolved[0]


def _from_text(text: str) -> list[Architecture]:
    if "," in text and not Path(text).is_file():
        return architectures(text.split(","))
    if text.endswith(".py"):
        return [_from_file(resolve(text))]
    name = text.lower()
    if name == "all":
        return [Architecture(built_in) for built_in in CLASSIFIERS]
    if name in CLASSIFIERS or _CONVNET_OF_WIDTH.fullmatch(name):
        return [Architecture(name)]
    raise _unknown(text)


def _unknown(text: str) -> InputError:
    return InputError(
        f"--arch {text!r} is unknown. Use {', '.join(CLASSIFIERS)}, all, convnet-WIDTH for a width under 1,000, "
        "or a file ending in .py."
    )


def _from_file(path: Path) -> Architecture:
    if not path.is_file():
        raise InputError(f"--arch {path} does not exist. Give the path of a Python file that defines build().")
    try:
        source = path.read_bytes()
        fingerprint = hashlib.sha256(source).hexdigest()
        module = _run_as_module(source, path, name=f"privateset_arch_{fingerprint[:_SHORT_HASH_LENGTH]}")
    except (Exception, SystemExit) as error:  # A user's code can raise anything.
        raise InputError(f"--arch {path} fails on import with {type(error).__name__}: {reason(error)}.") from error
    if not callable(getattr(module, "build", None)):
        raise InputError(f"--arch {path} defines no function build. {_CONTRACT}")
    return Architecture(path.name, module.build, fingerprint)


def _run_as_module(source: bytes, path: Path, name: str) -> ModuleType:
    """Run the very bytes that were hashed. Like a script, they can import the files beside `path`."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    sys.path.insert(0, str(path.parent))
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(str(path.parent))
    return module
