"""Pixels against the generator prior at ε = 10, in both presets: `python experiments/prior.py`."""

from harness.command import main
from harness.tables import GREY, NAMES, Cell, Entry, Table, distilled

SPCS = (1, 10, 20)
# Chen, Kerkouche and Fritz (2022).
PUBLISHED = {
    "mnist": {"pixels": (81.4, 94.9, 95.6), "generator": (88.2, 92.2, 90.6)},
    "fashion-mnist": {"pixels": (66.7, 75.6, 77.7), "generator": (63.0, 70.2, 70.7)},
}


def table(data: str) -> Table:
    rows: list[list[Entry]] = []
    for prior, published in PUBLISHED[data].items():
        paper = [distilled(data, spc=spc, preset="paper", prior=prior) for spc in SPCS]
        rows += [
            [prior.title(), "`fast` preset", *(Cell(distilled(data, spc=spc, prior=prior)) for spc in SPCS)],
            [None, "`paper` preset", *(Cell(release, "paper", heavy=True) for release in paper)],
            [None, "Paper", *published],
        ]
    return Table(f"prior: {data}", [NAMES[data], "Samples a class", *map(str, SPCS)], rows)


NARROW = Cell(distilled("mnist", spc=1, preset="paper", arch="convnet-16"), "paper")
TABLES = [
    *map(table, GREY),
    Table("prior: narrow", ["Matched on", "ConvNet of width 128"], [["Width 16", NARROW], ["Paper, width 128", 81.4]]),
]

if __name__ == "__main__":
    main(TABLES)
