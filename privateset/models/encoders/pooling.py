"""How a text encoder's last layer becomes one vector. A sentence-transformers model declares this among its files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

# The pooling of a model that declares none.
MEAN = "mean"
# The file in which a model declares its pooling.
POOLING_FILE = "1_Pooling/config.json"
# That file may have a switch for each mode, whose key is this and then the mode.
_SWITCH_PREFIX = "pooling_mode_"


@dataclass(frozen=True)
class Pooling:
    """One way to pool. Features are scaled to length 1 afterwards, so it need only be right up to a factor.

    Attributes:
        aliases: The other names that sentence-transformers has for it.
        apply: Maps a last layer (N, L, D) with no padding to (N, D).
        source: A Python expression that does the same to `hidden`, for a release's README.
    """

    aliases: tuple[str, ...]
    apply: Callable[[Tensor], Tensor]
    source: str


POOLINGS = {
    MEAN: Pooling(
        aliases=("mean_tokens", "mean_sqrt_len_tokens"),
        apply=lambda hidden: hidden.mean(1),
        source="hidden.mean(1)",
    ),
    "cls": Pooling(
        aliases=("cls_token",),
        apply=lambda hidden: hidden[:, 0],
        source="hidden[:, 0]",
    ),
    "max": Pooling(
        aliases=("max_tokens",),
        apply=lambda hidden: hidden.amax(1),
        source="hidden.amax(1)",
    ),
    "lasttoken": Pooling(
        aliases=(),
        apply=lambda hidden: hidden[:, -1],
        source="hidden[:, -1]",
    ),
    "weightedmean": Pooling(
        aliases=("weightedmean_tokens",),
        apply=lambda hidden: torch.arange(1.0, hidden.shape[1] + 1, device=hidden.device) @ hidden,
        source="torch.arange(1.0, hidden.shape[1] + 1) @ hidden",
    ),
}


def declared_pooling(config: object) -> str:
    """Return the key in `POOLINGS` that the content of a `POOLING_FILE` declares.

    Raises `ValueError` if the content is malformed, or declares an unknown pooling or several.
    """
    modes = _declared_modes(config)
    if not modes:
        return MEAN
    for name, pooling in POOLINGS.items():
        if all(mode == name or mode in pooling.aliases for mode in modes):
            return name
    raise ValueError(f"it pools by {' and '.join(modes)}, and only one of {', '.join(POOLINGS)} can be used")


def _declared_modes(config: object) -> list[str]:
    """Return the modes that a config names under `pooling_mode`, and those whose switches it turns on."""
    if not isinstance(config, Mapping):
        raise ValueError("it is not a JSON object")
    named = config.get("pooling_mode") or []
    if not isinstance(named, list):
        named = [named]
    switched_on = [key for key, value in config.items() if value is True and _SWITCH_PREFIX in key]
    return [str(mode) for mode in named] + [key.removeprefix(_SWITCH_PREFIX) for key in switched_on]
