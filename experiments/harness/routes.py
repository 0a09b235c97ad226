"""Measuring every route of a release: its teacher, its samples, its transfer set and unlabelled records."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import privateset
from privateset import Score
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_any
from privateset.datasets.result import ReadRecords
from privateset.system.labelling import Modality

from harness.tables import Release

# What the holder of each dataset would type.
READING: dict[str, dict[str, Any]] = {
    "brain": {"size": 112, "channels": 1},
    "yelp": {"label_column": "category"},
}
ABOUT = {
    "banking77": "customers' messages to their bank",
    "sst2": "sentences from film reviews",
    "yelp": "customers' reviews of local businesses",
}
# These many of the training images are held out, to stand for the receiver's unlabelled ones.
HELD_OUT = 1000
FEW_HELD_OUT = 200
# The students that the release never saw, by `Score.arch` or by their encoders.
STUDENTS = {
    "tfidf": "tfidf",
    "convnet": "convnet",
    "intfloat/e5-small-v2": "e5",
    "timm/resnet50.a1_in1k": "resnet50",
    "timm/mobilenetv3_large_100.ra_in1k": "mobilenet",
}
# The keywords of `evaluate` for each cell's `arch`.
ARCHS: dict[str, dict[str, Any]] = {
    "probe": {"encoder": "timm/resnet50.a1_in1k"},
    "finetune": {"arch": "finetune", "encoder": "timm/mobilenetv3_large_100.ra_in1k", "routes": "unlabelled"},
    "convnet": {"arch": "convnet", "routes": "unlabelled"},
}

# Images or texts, with their labels.
Pair = tuple[Any, list[str]]


def pair_of(records: ReadRecords, rows: Sequence[int]) -> Pair:
    labels = [records.classes[label] for label in records.y[list(rows)].tolist()]
    if records.modality == Modality.TEXT:
        return [records.texts[row] for row in rows], labels
    return records.x[list(rows)], labels


def read_side(data: str, path: str, test: bool, classes: int | None = None) -> ReadRecords:
    """The training or the test records. With `classes`, only so many are kept, and their names become codes."""
    records = read_any(path, replace(ReadOptions.of(READING.get(data, {})), test=test))
    if classes is None:
        return records
    kept = random.Random(0).sample(sorted(records.classes), classes)
    texts, labels = pair_of(records, [row for row, y in enumerate(records.y.tolist()) if records.classes[y] in kept])
    return read_any((texts, [f"C{kept.index(label):02}" for label in labels]), ReadOptions(scoring=test))


def _figures(scores: Sequence[Score], unlabelled: str = "unlabelled") -> dict[str, float]:
    """The balanced accuracies, under names such as "teacher", "e5 transfer" and "e5 transfer hard"."""
    by_name: dict[str, Score | None] = {}
    for score in scores:
        student = STUDENTS.get(score.encoder or score.arch)
        if score.route == "teacher":
            by_name["teacher"] = score
        elif student:
            route = unlabelled if score.route == "unlabelled" else score.route
            by_name[f"{student} {route}"] = score
            by_name[f"{student} {route} hard"] = score.hard_labels
            by_name[f"{student} as many"] = score.real_subset
            by_name[f"{student} all"] = score.real
    return {name: round(score.balanced_accuracy, 2) for name, score in by_name.items() if score}


class RouteBench:
    """`path` is a folder with a train and a test part. The option `intents` keeps that many classes."""

    def __init__(self, release: Release, path: str, seed: int, device: str) -> None:
        self._release = release
        self._options = dict(release.options)
        self._machine: dict[str, Any] = {"seed": seed, "device": device}
        classes = self._options.pop("intents", None)
        train = read_side(release.data, path, test=False, classes=classes)
        test = read_side(release.data, path, test=True, classes=classes)

        self._is_text = train.modality == Modality.TEXT
        held_out = 0 if self._is_text else HELD_OUT
        order = random.Random(0).sample(range(len(train.y)), len(train.y))
        self._classes = train.classes
        self._train = pair_of(train, order[held_out:])
        self._unlabelled, _ = pair_of(train, order[:held_out])
        self._test = pair_of(test, range(len(test.y)))

    def make(self, out: Path, resume: bool) -> None:
        keywords = {**self._options, **self._machine, "classes": self._classes, "out": out, "resume": resume}
        if self._is_text:
            about = ABOUT[self._release.data]
            privateset.generate(self._train, eps=self._release.eps, method="keywords", about=about, **keywords)
        else:
            privateset.distill(self._train, self._release.eps, **keywords)

    def figures(self, out: Path, arch: str) -> dict[str, float]:
        if self._is_text:
            return _figures(privateset.evaluate(out, self._test, real=self._train, **self._machine))
        keywords = ARCHS[arch] | self._machine
        figures = _figures(
            privateset.evaluate(out, self._test, real=self._train, unlabelled=self._unlabelled, **keywords)
        )
        if arch == "probe":
            few = self._unlabelled[:FEW_HELD_OUT]
            figures |= _figures(
                privateset.evaluate(out, self._test, unlabelled=few, routes="unlabelled", **keywords), "few"
            )
        return figures
