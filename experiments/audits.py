"""The one-run audit of each method, sound and with planted faults: `python experiments/audits.py`."""

import math
from typing import Any

from harness.command import main
from harness.faults import FAULTS
from harness.tables import Cell, Entry, Release, Table

RUNS = 3


def bound(method: str, eps: float, **options: Any) -> Cell:
    return Cell(Release("audit", method, eps, tuple(options.items())), "one-run", "canaries", RUNS, figure="bound")


def row(method: str, clips: bool, **options: Any) -> list[Entry]:
    """A method's bounds. Unless it `clips`, its vectors never pass the bound, and it loses nothing without clipping."""
    faulty: list[Entry] = []
    for fault in FAULTS:
        if fault == "no clipping" and not clips:
            faulty.append(None)
        else:
            faulty.append(bound(method, 1, fault=fault, **options))
    name = " ".join([method, *(f"--{flag} {value}" for flag, value in options.items())])
    return [f"`{name}`", bound(method, 1, **options), *faulty, bound(method, math.inf, **options)]


TABLES = [
    Table(
        "audits",
        ["", "ε = 1", *(f"ε = 1, {fault}" for fault in FAULTS), "ε = ∞"],
        [
            row("distill", clips=True),
            row("distill", clips=True, preset="paper"),
            row("publish", clips=True),
            *(row(method, clips=False) for method in ("merf", "finetune", "evolve")),
        ],
    )
]

if __name__ == "__main__":
    main(TABLES)
