"""Checkpoints as flat dictionaries of tensors, with a prefix for each thing that they hold."""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn

State = dict[str, Tensor]
_Plan = TypeVar("_Plan")
_JSON_TYPES: dict[object, tuple[type, ...]] = {int: (int,), float: (int, float), str: (str,), bool: (bool,)}


class Loop(Protocol):
    """A private computation that can be stopped after any query."""

    def run(self) -> Iterator[str]:
        """Take the plan's remaining queries, yielding each one's phase once it is done."""

    def state(self) -> State:
        """A checkpoint: functions of noised values, and no random state."""


def stepping(loop: Loop, state: State) -> Iterator[str]:
    """Run a loop, keeping its checkpoint in `state`."""
    for phase in loop.run():
        latest = loop.state()
        state.clear()
        state.update(latest)
        yield phase


def under(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def prefixed(prefix: str, state: Mapping[str, Tensor]) -> State:
    return {prefix + name: value for name, value in state.items()}


def snapshot(name: str, module: nn.Module, optimiser: torch.optim.Optimizer) -> dict[str, Tensor]:
    state = prefixed(f"{name}/", module.state_dict())
    for index, moments in optimiser.state_dict()["state"].items():
        state |= prefixed(f"optimiser/{index}/", moments)
    return state


def restore(name: str, module: nn.Module, optimiser: torch.optim.Optimizer, state: State) -> None:
    """Undo `snapshot`, if `state` holds one. Raises if a part is missing, which the optimiser would only find later."""
    if not (under(f"{name}/", state) or under("optimiser/", state)):
        return
    module.load_state_dict(under(f"{name}/", state))
    moments = {index: under(f"optimiser/{index}/", state) for index, _ in enumerate(module.parameters())}
    for index, weight in enumerate(module.parameters()):
        adam = {"step": (), "exp_avg": weight.shape, "exp_avg_sq": weight.shape}
        shapes = adam if isinstance(optimiser, torch.optim.Adam) else {"momentum_buffer": weight.shape}
        if weight.requires_grad and {key: value.shape for key, value in moments[index].items()} != shapes:
            raise ValueError(f"optimiser/{index} is not whole")
    optimiser.load_state_dict(optimiser.state_dict() | {"state": moments})


def recalled(kind: type[_Plan], facts: Mapping[str, Any]) -> _Plan:
    """A dataclass of settings from a journal. Raises for a damaged one, which would otherwise fail after a charge."""
    plan: Any = kind(**facts)
    for field in fields(plan):
        value = getattr(plan, field.name)
        allowed = _JSON_TYPES.get(field.type, (list, tuple))
        numbers = value if isinstance(value, list | tuple) else [] if isinstance(value, str) else [value]
        if type(value) not in allowed or not all(0 <= number <= 1e15 for number in numbers):
            raise ValueError(f"its {field.name} cannot be {value!r}")
    return plan
