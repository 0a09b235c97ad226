"""Five tasks of two classes at ε = 10, with both baselines: `python experiments/continual.py`."""

from privateset.system.options import STRATEGIES

from harness.command import main
from harness.plots import panels
from harness.tables import GREY, NAMES, Cell, Release, Table

TASKS = (1, 2, 3, 4, 5)


def curve(data: str, learner: str) -> list[tuple[int, Cell]]:
    release = Release("continual", data, 10, (("baselines", "dpsgd,merf"),))
    return [(task, Cell(release, learner=learner, task=task - 1)) for task in TASKS]


LINES = {NAMES[data]: {name: curve(data, learner) for learner, name in STRATEGIES.items()} for data in GREY}
TABLES = [
    Table(
        "continual",
        ["", "After task", *map(str, TASKS)],
        [[data, name, *(cell for _, cell in line)] for data, lines in LINES.items() for name, line in lines.items()],
        plot=panels(LINES, "After task", "Mean accuracy (%)"),
    )
]

if __name__ == "__main__":
    main(TABLES)
