"""Faults planted in `PrivateData`, to show that the audit can fail. The product has no way to switch them on."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor

from privateset.privacy.noise import Source, add_noise


def _scaled_noise(share: float) -> tuple[str, object]:
    def add_less_noise(exact: Tensor, mechanism: str, scale: float, source: Source) -> Tensor:
        return add_noise(exact, mechanism, share * scale, source)

    return "private_data.add_noise", add_less_noise


# For each fault, the function of `privateset.privacy` that is replaced, and its replacement.
FAULTS = {
    "no noise": _scaled_noise(0),
    "no clipping": ("clipping._factor", lambda norms, bound: torch.ones_like(norms)),
    "a quarter of the noise": _scaled_noise(0.25),
}


@contextmanager
def planted(fault: str | None) -> Iterator[None]:
    if fault is None:
        yield
        return
    name, replacement = FAULTS[fault]
    with patch(f"privateset.privacy.{name}", replacement):
        yield
