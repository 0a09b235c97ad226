"""Samples per class, and pixels against the generator prior, at ε = 10: `python experiments/prior.py`."""

from harness.command import main
from harness.tables import GREY, NAMES, Cell, Entry, Table, distilled

SPCS = (1, 10, 20)
MAX_SPC = 50
# Chen, Kerkouche and Fritz (2022).
PUBLISHED = {
    "mnist": {"pixels": (81.4, 94.9, 95.6), "generator": (88.2, 92.2, 90.6)},
    "fashion-mnist": {"pixels": (66.7, 75.6, 77.7), "generator": (63.0, 70.2, 70.7)},
}


def table(data: str) -> Table:
    rows: list[list[Entry]] = []
    for prior, published in PUBLISHED[data].items():
        paper = [distilled(data, spc=spc, preset="paper", prior=prior) for spc in SPCS]
        largest = Cell(distilled(data, spc=MAX_SPC)) if prior == "pixels" else None
        rows += [
            [prior.title(), "`fast` preset", *(Cell(distilled(data, spc=spc, prior=prior)) for spc in SPCS), largest],
            [None, "`paper` preset", *(Cell(release, "paper", heavy=True) for release in paper), None],
            [None, "Chen and others", *published, None],
        ]
    return Table(f"prior: {data}", [NAMES[data], "Samples per class", *map(str, (*SPCS, MAX_SPC))], rows)


NARROW = Cell(distilled("mnist", spc=1, preset="paper", arch="convnet-16"), "paper")
TABLES = [
    *map(table, GREY),
    Table(
        "prior: narrow",
        ["Matched on", "ConvNet of width 128"],
        [["Width 16, ours", NARROW], ["Width 128, in Chen and others", 81.4]],
    ),
]

if __name__ == "__main__":
    main(TABLES)
