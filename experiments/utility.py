"""Utility beside published figures, and by ε: `python experiments/utility.py`."""

from harness.command import main
from harness.plots import Lines, panels
from harness.tables import GREY, NAMES, Cell, Entry, Table, distilled

EPSILONS = (1, 2, 4, 10)
IMAGES = (*GREY, "cifar10")
# Chen, Kerkouche and Fritz (2022), for ε = 1 and 10.
PUBLISHED = {
    "mnist": {"Chen and others, 20 per class": (80.9, 95.6), "DP-MERF, in Chen and others": (72.7, 85.7)},
    "fashion-mnist": {"Chen and others, 20 per class": (70.2, 77.7), "DP-MERF, in Chen and others": (61.2, 72.4)},
}


def headline() -> Table:
    rows: list[list[Entry]] = [
        ["Ours, ε = 10", *(Cell(distilled(data), "paper", releases=3) for data in GREY), None],
        ["Chen and others, ε = 10", 94.9, 75.6, None],
        ["Ours, ε = 1", *(Cell(distilled(data, 1), "dsa", releases=3) for data in IMAGES)],
        ["NDPDC, ε = 1", 93.1, 77.7, 39.4],
        ["Dosser, ε = 1, with auxiliary images", 95.3, 81.6, 44.2],
    ]
    return Table("utility: headline", ["", *(NAMES[data] for data in IMAGES)], rows)


def many_samples() -> Table:
    rows: list[list[Entry]] = [
        ["Ours, ε = 10", Cell(distilled("fashion-mnist", spc=50), "paper"), None],
        ["Ours, ε = 1", *(Cell(distilled(data, 1, spc=50), "dsa") for data in IMAGES[1:])],
        ["NDPDC, ε = 1", 78.8, 42.3],
        ["Dosser, ε = 1, with auxiliary images", 81.8, 49.1],
    ]
    return Table("utility: 50 per class", ["50 per class", *(NAMES[data] for data in IMAGES[1:])], rows)


def by_epsilon() -> Table:
    rows: list[list[Entry]] = []
    lines: dict[str, Lines] = {}
    for data, published in PUBLISHED.items():
        cells = [Cell(distilled(data, eps)) for eps in EPSILONS]
        rows.append([NAMES[data], *cells])
        rows += [[name, low, None, None, high] for name, (low, high) in published.items()]
        marks = {name: [(1, low), (10, high)] for name, (low, high) in published.items()}
        lines[NAMES[data]] = {"Ours, 10 per class, quick protocol": list(zip(EPSILONS, cells, strict=True)), **marks}
    plot = panels(lines, "ε", "Test accuracy (%)")
    return Table("utility: by ε", ["ε", *map(str, EPSILONS)], rows, prefer_full=False, plot=plot)


TABLES = [headline(), many_samples(), by_epsilon()]

if __name__ == "__main__":
    main(TABLES)
