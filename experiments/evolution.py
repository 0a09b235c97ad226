"""What each part of private evolution adds, and costs: `python experiments/evolution.py --data yelp=FOLDER`."""

import math
from typing import Any

from harness.command import main
from harness.tables import Entry, Release, Table, figure

BUDGETS = (1, math.inf)
ACCURACIES = ("category balanced", "stars balanced", "balanced")
FIGURES = (*ACCURACIES, "distance", "seconds")


def evolved(eps: float, call: str = "generate", **options: Any) -> Release:
    return Release(call, "yelp", eps, (("method", "evolve"), *options.items()))


def row(name: str, release: Release) -> list[Entry]:
    return [name, f"{release.eps:g}".replace("inf", "∞"), *(figure(release, kind) for kind in FIGURES)]


REAL = Release("real", "yelp", math.inf)
ROWS: list[list[Entry]] = [
    row("Random API", evolved(1, rounds=0)),
    row("Random and variation APIs", evolved(1, "varied")),
    *(row("One round", evolved(eps, rounds=1)) for eps in BUDGETS),
    *(row("All 5 rounds", evolved(eps)) for eps in BUDGETS),
    *(row("The older PE", evolved(eps, selection="resample")) for eps in BUDGETS),
    ["All 5,000 real records", "∞", *(figure(REAL, kind) for kind in ACCURACIES), None, None],
]
TABLES = [Table("evolution", ["", "ε", "Category", "Stars", "Mean", "Distance", "Seconds"], ROWS)]

if __name__ == "__main__":
    main(TABLES)
