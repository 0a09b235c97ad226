"""Six networks trained on one release at ε = 10, and on DP-MERF's samples: `python experiments/architectures.py`."""

from harness.command import main
from harness.tables import GREY, NAMES, Cell, Release, Table, distilled

NETWORKS = ("ConvNet", "LeNet", "AlexNet", "VGG11", "ResNet18", "MLP")
# Chen, Kerkouche and Fritz (2022): their method at 10 per class, and DP-MERF.
PUBLISHED = {
    "mnist": [(94.9, 91.3, 90.3, 93.6, 94.3, 86.1), (85.7, 87.2, 84.4, 81.7, 81.3, 85.0)],
    "fashion-mnist": [(75.6, 68.0, 66.2, 74.7, 72.1, 62.8), (72.4, 67.9, 64.9, 70.1, 66.7, 73.1)],
}


def table(data: str) -> Table:
    merf = Release("generate", data, 10, (("method", "merf"),))
    names = [name.lower() for name in NETWORKS]
    their_method, their_merf = PUBLISHED[data]
    return Table(
        f"architectures: {data}",
        [NAMES[data], *NETWORKS],
        [
            ["Ours", *(Cell(distilled(data), arch=name) for name in names)],
            ["Chen and others", *their_method],
            ["Our DP-MERF", *(Cell(merf, arch=name) for name in names)],
            ["DP-MERF, in Chen and others", *their_merf],
        ],
    )


TABLES = [table(data) for data in GREY]

if __name__ == "__main__":
    main(TABLES)
