"""How a text encoder's last layer becomes one vector. A sentence-transformers model declares it in its folder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

MEAN = "mean"
CONFIG = "1_Pooling/config.json"


@dataclass(frozen=True)
class Pooling:
    """`apply` maps (N, L, D) to (N, D), up to a scale. `source` does the same to `hidden` in a release's README."""

    keys: tuple[str, ...]
    apply: Callable[[Tensor], Tensor]
    source: str


POOLINGS = {
    MEAN: Pooling(("mean_tokens", "mean_sqrt_len_tokens"), lambda hidden: hidden.mean(1), "hidden.mean(1)"),
    "cls": Pooling(("cls_token",), lambda hidden: hidden[:, 0], "hidden[:, 0]"),
    "max": Pooling(("max_tokens",), lambda hidden: hidden.amax(1), "hidden.amax(1)"),
    "lasttoken": Pooling((), lambda hidden: hidden[:, -1], "hidden[:, -1]"),
    "weightedmean": Pooling(
        ("weightedmean_tokens",),
        lambda hidden: torch.arange(1.0, hidden.shape[1] + 1, device=hidden.device) @ hidden,
        "torch.arange(1.0, hidden.shape[1] + 1) @ hidden",
    ),
}


def declared_pooling(config: Mapping[str, Any]) -> str:
    """From the content of `CONFIG`, which has a `pooling_mode` or a switch for each mode."""
    named = config.get("pooling_mode") or []
    modes = [named] if isinstance(named, str) else list(named)
    modes += [key.removeprefix("pooling_mode_") for key, on in config.items() if on is True and "pooling_mode_" in key]
    names = {key: name for name, pooling in POOLINGS.items() for key in (name, *pooling.keys)}
    if len(found := {names.get(mode, "") for mode in modes} or {MEAN}) > 1 or "" in found:
        raise ValueError(f"it pools by {' and '.join(modes)}, and only one of {', '.join(POOLINGS)} can be used")
    return found.pop()


def pooling_of(settings: Mapping[str, Any]) -> str:
    """What a release was made with. One that names no pooling used the mean."""
    return settings.get("pooling", MEAN)


def resumed_pooling(stopped: Mapping[str, Any] | None) -> str | None:
    """A stopped run keeps its pooling, whatever the model declares."""
    return None if stopped is None else stopped.get("--pooling", MEAN)
