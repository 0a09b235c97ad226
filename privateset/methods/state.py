"""Checkpoints as flat dictionaries of tensors, with a prefix for each thing that they hold."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn

State = Mapping[str, Tensor]


class Method(Protocol):
    """A private computation that can be stopped after any query."""

    def run(self) -> Iterator[str]:
        """Take the plan's remaining queries, yielding each one's phase once it is done."""

    def state(self) -> State:
        """A checkpoint: functions of noised values, and no random state."""


def under(prefix: str, state: State) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def prefixed(prefix: str, state: State) -> dict[str, Tensor]:
    return {prefix + name: value for name, value in state.items()}


def snapshot(name: str, module: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = prefixed(f"{name}/", module.state_dict())
    for index, moments in optimiser.state_dict()["state"].items():
        state |= prefixed(f"optimiser/{index}/", moments)
    return state


def restore(name: str, module: nn.Module, optimiser: torch.optim.Optimizer, state: State) -> None:
    """Undo `snapshot`, if `state` holds one."""
    if saved := under(f"{name}/", state):
        module.load_state_dict(saved)
        moments = {index: under(f"optimiser/{index}/", state) for index, _ in enumerate(module.parameters())}
        optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})
