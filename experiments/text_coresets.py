"""Token-embedding coresets: `python experiments/text_coresets.py --data sst2=FOLDER --data banking77=FOLDER`."""

import math

from harness.command import main
from harness.tables import NAMES, Entry, Release, Table, distilled, figure, published

PAPER_STEPS = 7000


def row(data: str, eps: float, spc: int, releases: int) -> list[Entry]:
    ours = distilled(data, eps, spc=spc)
    return [
        f"{NAMES[data]}, {spc} per class, ε = {eps:g}",
        *(figure(ours, name, releases=releases) for name in ("embeddings accuracy", "accuracy", "names accuracy")),
        figure(Release("real", data, math.inf, (("spc", spc),)), "accuracy"),
        published(Release("publish", data, eps)),
        figure(Release("real", data, math.inf), "accuracy"),
    ]


PAPER = distilled("sst2", 8, preset="paper", steps=PAPER_STEPS)
TABLES = [
    Table(
        "text_coresets: fast",
        ["", "Embeddings", "Decoded text", "Class names", "As many real records", "`publish`", "All real data"],
        [
            row("sst2", 8, spc=10, releases=2),
            row("sst2", 1, spc=10, releases=2),
            row("banking77", 8, spc=1, releases=1),
        ],
    ),
    Table(
        "text_coresets: paper",
        ["", "Embeddings", "Decoded text", "As many real records", "All real data", "Seconds"],
        [
            [
                f"SST-2, 10 per class, ε = 8, {PAPER_STEPS:,} steps",
                *(figure(PAPER, name, "textcnn") for name in ("embeddings accuracy", "accuracy")),
                figure(Release("real", "sst2", math.inf, (("spc", 10),)), "accuracy", "textcnn"),
                figure(Release("real", "sst2", math.inf), "accuracy", "textcnn"),
                figure(PAPER, "seconds", "textcnn"),
            ]
        ],
    ),
]

if __name__ == "__main__":
    main(TABLES)
