"""Accuracy on a benchmark, or on a small part of it as PNG files. Each run is appended to results/accuracy.jsonl."""

import argparse
import json
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read

HERE = Path(__file__).parent
SHIRTS = {0: 3000, 6: 1000}  # Fashion-MNIST's T-shirts and shirts.


@dataclass(frozen=True)
class Task:
    """`first` keeps so many training images, and `only` so many of some classes. Both are given as PNG files."""

    protocol: str
    first: int | None = None
    only: dict[int, int] | None = None


TASKS = {
    "mnist": Task("paper"),
    "fashion": Task("paper"),
    "fashion-5000": Task("quick", first=5000),
    "shirts": Task("quick", only=SHIRTS),
}


def write_pngs(task: Task, source: str, folder: Path) -> None:
    """The task's part of `source`, as folder/train/CLASS/ and folder/test/CLASS/."""
    for split in ("train", "test"):
        records = read(source, ReadOptions(test=split == "test"))
        for label, name in enumerate(records.classes):
            if task.only and label not in task.only:
                continue
            rows = (records.y == label).nonzero().flatten().tolist()
            if split == "train" and task.only:
                rows = rows[: task.only[label]]
            elif split == "train" and task.first:
                rows = [row for row in rows if row < task.first]
            (folder / split / name).mkdir(parents=True)
            for row in rows:
                Image.fromarray(records.x[row, 0].numpy()).save(folder / split / name / f"{row}.png")


def measure(name: str, data: str, eps: float, seed: int) -> dict[str, object]:
    """Distil and score one release of the task with this name."""
    task = TASKS[name]
    began = time.perf_counter()
    coreset = privateset.distill(data, eps, seed=seed)
    seconds = time.perf_counter() - began
    coreset.save(f"runs/{name}-eps{eps:g}-seed{seed}", overwrite=True)
    runs = 3 if task.only else 1  # Two classes train quickly, and vary more.
    [score] = privateset.evaluate(coreset, data, protocol=task.protocol, runs=runs, seed=seed)
    return {
        "task": name,
        "eps": eps,
        "seed": seed,
        "threads": torch.get_num_threads(),
        "distill_seconds": round(seconds),
        "protocol": task.protocol,
        "runs": runs,
        "accuracy": round(score.accuracy, 2),
        "balanced_accuracy": round(score.balanced_accuracy, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--eps", type=float, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="one release for each")
    parser.add_argument("--fashion", default="fashion-mnist", help="the path of Fashion-MNIST, to save a download")
    args = parser.parse_args()
    task = TASKS[args.task]
    with tempfile.TemporaryDirectory() as folder:
        data = "mnist" if args.task == "mnist" else args.fashion
        if task.first or task.only:
            write_pngs(task, data, Path(folder))
            data = folder
        for seed in args.seeds:
            row = measure(args.task, data, args.eps, seed)
            print(json.dumps(row))
            with (HERE / "results" / "accuracy.jsonl").open("a") as file:
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
