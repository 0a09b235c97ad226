"""A method's state: all that it has learnt so far, as named tensors. The state is also the run's checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

from privateset.system.errors import InputError

# A name has a prefix for each thing that holds the tensor, as in "optimiser/0/exp_avg".
Tensors = dict[str, Tensor]


class State(Tensors):
    """Functions of noised values. It must hold no record and no random state, since it is written to disk.

    `on_save` writes the checkpoint. A rehearsal has none, and neither has a run without an output folder.
    """

    def __init__(
        self, tensors: Mapping[str, Tensor] | None = None, on_save: Callable[[Tensors], None] | None = None
    ) -> None:
        super().__init__(tensors or {})
        self._on_save = on_save

    @property
    def is_resumable(self) -> bool:
        """Whether `save` writes a checkpoint that a stopped run can go on from."""
        return self._on_save is not None

    def save(self) -> None:
        """Write the checkpoint. The run does this between queries, and a long `finish` does it as it goes."""
        if self._on_save is not None:
            self._on_save(self)


class AnswersLostError(InputError):
    """Every query of a resumed run was paid for, and the checkpoint holds none of their answers."""

    def __init__(self) -> None:
        super().__init__("This run's answers are all lost, and its budget is spent. Begin another with a new --out.")


class Loop(Protocol):
    """A private computation that can be stopped after any query."""

    def run(self) -> Iterator[str]:
        """Ask the plan's remaining queries, and yield each one's phase once its answer is used."""

    def state(self) -> Tensors:
        """All that the loop needs to go on from here."""


def run_loop(loop: Loop, state: Tensors, keep: Mapping[str, Tensor] | None = None) -> Iterator[str]:
    """Run `loop` to its end. After each query and at the end, `state` is the loop's state with what is to `keep`."""

    def copy_state() -> None:
        latest = loop.state()
        state.clear()
        state.update(latest)
        state.update(keep or {})

    for phase in loop.run():
        copy_state()
        yield phase
    copy_state()


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names start with `prefix`, under the rest of their names."""
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def outside(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """The tensors whose names do not start with `prefix`."""
    return {name: value for name, value in tensors.items() if not name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    return {prefix + name: value for name, value in tensors.items()}


def snapshot(name: str, module: nn.Module, optimiser: torch.optim.Optimizer) -> Tensors:
    """The module's weights under `name`, and the optimiser's moments. The tensors are not copied."""
    tensors = prefixed(f"{name}/", module.state_dict())
    for index, moments in optimiser.state_dict()["state"].items():
        tensors |= prefixed(f"optimiser/{index}/", moments)
    return tensors


def restore_weights(name: str, module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Give the module the weights of a `snapshot`."""
    module.load_state_dict(under(f"{name}/", tensors))


def _moment_shapes(optimiser: torch.optim.Optimizer, weight: Tensor) -> dict[str, tuple[int, ...]]:
    if isinstance(optimiser, torch.optim.Adam):
        return {"step": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
    return {"momentum_buffer": weight.shape}


def restore(name: str, module: nn.Module, optimiser: torch.optim.Optimizer, tensors: Mapping[str, Tensor]) -> None:
    """Undo `snapshot`, if `tensors` holds one.

    Raises:
        ValueError: A moment is missing. The optimiser itself would find that only after the next query was paid for.
    """
    if not under(f"{name}/", tensors) and not under("optimiser/", tensors):
        return
    restore_weights(name, module, tensors)
    moments = {}
    for index, weight in enumerate(module.parameters()):
        moments[index] = under(f"optimiser/{index}/", tensors)
        shapes = {key: value.shape for key, value in moments[index].items()}
        if weight.requires_grad and shapes != _moment_shapes(optimiser, weight):
            raise ValueError(f"optimiser/{index} is not whole")
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
