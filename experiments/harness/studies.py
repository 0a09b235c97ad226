"""Studies that need only teachers: of several sites, of grades, of tasks, and of the forecast."""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import privateset
from privateset import Coreset, Score
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from privateset.evaluation.scoring import with_order
from privateset.system.labelling import Modality

from harness.routes import Pair, pair_of, read_side
from harness.tables import Release

Figures = dict[str, float]

FORECAST_EPSILONS = (0.5, 1, 4)
SMALL_SITE_RECORDS = 200
SMALL_SITE_EPSILON = 1


class Study:
    """`path` has a train and a test part. The option `intents` keeps so many classes, and `tested` test records."""

    def __init__(self, release: Release, path: str, seed: int, device: str) -> None:
        self._eps = release.eps
        self._options = dict(release.options)
        self._seed = seed
        self._machine: dict[str, Any] = {"seed": seed, "device": device, "progress": False}
        if "label" in self._options:
            reading = ReadOptions.of({"label_column": self._options["label"]})
            self._train, test = (read_any(path, replace(reading, test=side)) for side in (False, True))
        else:
            classes = self._options.get("intents")
            self._train, test = (read_side(release.data, path, side, classes) for side in (False, True))
        tested = self._options.get("tested", len(test.y))
        self._test = pair_of(test, random.Random(0).sample(range(len(test.y)), tested))
        self._rows = random.Random(seed).sample(range(len(self._train.y)), len(self._train.y))

    def _teacher(self, rows: Sequence[int], eps: float, ordered: bool = False) -> Coreset:
        data: Pair = pair_of(self._train, rows)
        keywords = {"classes": sorted(set(data[1])), "ordered": ordered, "teacher_only": True, **self._machine}
        if self._train.modality == Modality.TEXT:
            return privateset.generate(data, eps, method="keywords", about="texts", **keywords)
        return privateset.distill(data, eps, **keywords)

    def _score(self, release: Coreset) -> Score:
        [score] = privateset.evaluate(release, self._test, routes="teacher", **self._machine)
        return score

    def _accuracy(self, release: Coreset) -> float:
        return round(self._score(release).balanced_accuracy, 2)

    def _without_one_class_each(self, rows: Sequence[int], sites: int) -> list[list[int]]:
        """Site k gets no record of class k."""
        chance = random.Random(self._seed)
        by_site: list[list[int]] = [[] for _ in range(sites)]
        for row in rows:
            by_site[chance.choice([site for site in range(sites) if site != self._train.y[row]])].append(row)
        return by_site

    def sites(self) -> Figures:
        """The small site is joined to the first one, and has other records of the same pool."""
        count = self._options["sites"]
        rows = self._rows[: self._options.get("records")]
        at_random = [self._teacher(rows[site::count], self._eps) for site in range(count)]
        lacking = [self._teacher(own, self._eps) for own in self._without_one_class_each(rows, count)]
        small = self._teacher(rows[1::count][:SMALL_SITE_RECORDS], SMALL_SITE_EPSILON)
        return {
            "one": self._accuracy(at_random[0]),
            "with small": self._accuracy(privateset.combine([at_random[0], small], disjoint=True)),
            "joined": self._accuracy(privateset.combine(at_random, disjoint=True)),
            "lacking": self._accuracy(privateset.combine(lacking, disjoint=True)),
            "pooled": self._accuracy(self._teacher(rows, self._eps)),
        }

    def tasks(self) -> Figures:
        """The classes arrive two at a time."""
        labels = self._train.y.tolist()
        tasks = [[row for row in self._rows if labels[row] // 2 == task] for task in range(max(labels) // 2 + 1)]
        joined = privateset.combine([self._teacher(rows, self._eps) for rows in tasks], disjoint=True)
        return {"joined": self._accuracy(joined), "pooled": self._accuracy(self._teacher(self._rows, self._eps))}

    def grades(self) -> Figures:
        figures = {}
        for name, ordered in (("ordered", True), ("unordered", False)):
            score = with_order(self._score(self._teacher(self._rows, self._eps, ordered)))
            assert score.kappa is not None
            assert score.mae is not None
            figures[f"{name} kappa"] = round(score.kappa, 4)
            figures[f"{name} error"] = round(score.mae, 4)
        return figures

    def forecast(self) -> Figures:
        """The real runs are scored on the test set, and the forecast on records that it holds out."""
        data = pair_of(self._train, self._rows)
        found = privateset.inspect(data, FORECAST_EPSILONS, forecast=True, **self._machine)
        figures = {"real all": round(found["all_real"], 2)}
        for entry in found["forecast"]:
            eps = entry["epsilon"]
            runs = [self._accuracy(self._teacher(self._rows, eps)) for _ in range(self._options["runs"])]
            figures[f"forecast {eps:g}"] = round(entry["teacher"], 2)
            figures[f"real {eps:g}"] = round(statistics.fmean(runs), 2)
        return figures


STUDIES: dict[str, Callable[[Study], Figures]] = {
    "sites": Study.sites,
    "tasks": Study.tasks,
    "grades": Study.grades,
    "forecast": Study.forecast,
}
