"""Six schedules of noise on MNIST at one budget, with shuffled batches: `python experiments/schedules.py`."""

import statistics
from pathlib import Path

from privateset.privacy.schedules import PUBLISHED
from privateset.system.options import SCHEDULES

from harness.command import main
from harness.tables import Cell, Release, Results, Table, published

# The exact ε of ρ = 0.78125 at δ = 1e-5, rounded up.
EPSILON = 5.68
RUNS = 3
FIGURES = ("accuracy", "epochs", "seconds")


def run(schedule: str, name: str) -> Cell:
    """The last 5,000 training images are the public validation set, and no schedule trains on them."""
    options = {"arch": "mlp", "batching": "shuffle", "schedule": schedule, "sigma": PUBLISHED[schedule](0)}
    return published(Release("publish", "mnist", EPSILON, (*options.items(), ("public", 5000))), name, RUNS)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9.6, 3.8), layout="constrained")
    noise = figure.add_subplot(1, 2, 1, xlabel="Epoch", ylabel="Noise multiplier σ", title="Until ρ = 0.78125 is spent")
    scores = figure.add_subplot(1, 2, 2, ylabel="Test accuracy (%)", title="Each run, and their mean")
    for place, schedule in enumerate(SCHEDULES):
        cell = run(schedule, "accuracy")
        accuracies = cell.values(results)
        if accuracies:
            sigmas = [sigma for sigma, epochs in results[cell.key][0]["noise"] for _ in range(epochs)]
            noise.stairs(sigmas, baseline=None, color=f"C{place}", label=schedule, linewidth=1.5)
            scores.plot([place] * len(accuracies), accuracies, "o", color=f"C{place}", alpha=0.7)
            scores.hlines(statistics.fmean(accuracies), place - 0.3, place + 0.3, f"C{place}")
    scores.set_xticks(range(len(SCHEDULES)), SCHEDULES, fontsize=8)
    noise.legend(fontsize=8)
    for axes in (noise, scores):
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100, metadata={"Software": None})


TABLES = [
    Table(
        "schedules",
        ["`--schedule`", "Accuracy", "Epochs", "Seconds"],
        [[f"`{schedule}`", *(run(schedule, name) for name in FIGURES)] for schedule in SCHEDULES],
        plot=plot,
    )
]

if __name__ == "__main__":
    main(TABLES)
