"""Faults planted in `PrivateData`, to show that the audit can fail. The product has no way to switch them on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from privateset.privacy.noise import add_noise


def _scaled(share: float) -> tuple[str, Any]:
    return "private_data.add_noise", lambda exact, mechanism, scale, source: add_noise(
        exact, mechanism, share * scale, source
    )


FAULTS = {
    "no noise": _scaled(0),
    "no clipping": ("clipping._factor", lambda norms, bound: torch.ones_like(norms)),
    "a quarter of the noise": _scaled(0.25),
}


@contextmanager
def planted(fault: str | None) -> Iterator[None]:
    if fault is None:
        yield
        return
    name, replacement = FAULTS[fault]
    with patch(f"privateset.privacy.{name}", replacement):
        yield
