"""Measuring cells on text: releases, and the baselines that stand beside them."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_text
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text_models import Classifiers
from privateset.methods.text.author import Author
from privateset.methods.text.prompts import class_prompts
from privateset.methods.text.screen import Screen
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.language import LanguageModel
from privateset.privacy.records import Records
from privateset.system.devices import choose_device, seeded
from privateset.system.method_options import EvolutionOptions

from harness.tables import Release

# What the holder of each dataset would type.
READING: dict[str, dict[str, Any]] = {"yelp": {"label_column": ["category", "stars"]}}
TEMPLATES = {
    "imdb": "Generate a {label} movie review:",
    "yelp": "Write a {stars}-star customer review of a business in the category {category}.",
}
# Trainings of a network, or draws of random records, behind one figure.
RUNS = 5


def _some(texts: Records, rows: Sequence[int]) -> Records:
    return replace(texts, texts=[texts.texts[row] for row in rows], y=texts.y[list(rows)])


def _figures(scores: Sequence[Score], prefix: str = "") -> dict[str, float]:
    """For one kind of samples: each column's balanced accuracy, and the means over the columns."""
    figures = {}
    if len(scores) > 1:
        figures = {f"{result.column} balanced": result.balanced_accuracy for result in scores}
    figures["accuracy"] = statistics.fmean(result.accuracy for result in scores)
    figures["balanced"] = statistics.fmean(result.balanced_accuracy for result in scores)
    return {prefix + name: round(value, 2) for name, value in figures.items()}


def _random_rows(records: Records, per_class: int | None) -> Tensor:
    """So many random rows of each class, or all of them."""
    order = torch.randperm(len(records.y))
    return torch.cat([order[records.y[order] == label][:per_class] for label in range(len(records.classes))])


class TextBench:
    """`path` is a folder with a train and a test table. The option `first` keeps that many training records."""

    def __init__(self, release: Release, path: str, seed: int, device: str) -> None:
        self._release = release
        self._path = path
        self._seed = seed
        self._device = device
        self._reading = READING.get(release.data, {})
        self._options = dict(release.options)
        self._first = self._options.pop("first", None)

    def _read(self, test: bool) -> Records:
        records = read_text(self._path, replace(ReadOptions.of(self._reading), test=test))
        if test or self._first is None:
            return records
        order = random.Random(0).sample(range(len(records.texts)), len(records.texts))
        return _some(records, order[: self._first])

    def arguments(self) -> dict[str, Any]:
        """The keywords of `distill`, `generate` or `publish`."""
        keywords = {"data": self._path, **self._options, **self._reading}
        if self._first:
            records = self._read(test=False)
            keywords["data"] = (records.texts, [records.classes[label] for label in records.y])
        if "method" in self._options:
            keywords["template"] = TEMPLATES[self._release.data]
        return keywords

    def evaluate(self, coreset: privateset.Coreset | Path, arch: str) -> dict[str, float]:
        """The figures of a release's texts, of the class names alone, and of its embeddings or else its distances."""
        scores = privateset.evaluate(
            coreset, self._path, arch=arch, runs=RUNS, routes="samples", seed=self._seed, device=self._device
        )
        of_texts = [result for result in scores if result.trained_on == "text"]
        of_names = [result.without_data for result in of_texts if result.without_data]
        of_embeddings = [result for result in scores if result.trained_on == "embeddings"]
        figures = _figures(of_texts) | _figures(of_names, "names ")
        if of_embeddings:
            return figures | _figures(of_embeddings, "embeddings ")
        figures["distance"] = round(of_texts[0].distance or 0, 3)
        figures["real distance"] = round(of_texts[0].real_distance or 0, 3)
        return figures

    def varied(self) -> privateset.Coreset:
        """The random API's texts, varied for as many rounds as usual with no votes."""
        keywords = self.arguments()
        coreset = privateset.generate(**keywords, eps=self._release.eps, rounds=0, seed=self._seed, device=self._device)
        options = EvolutionOptions()
        model = LanguageModel(None, choose_device(self._device), chat=True)
        prompts = class_prompts(keywords["template"], self._read(test=False).labelling)
        author = Author(model, prompts, options, Screen(()))

        labelled_texts = list(zip(coreset.y.tolist(), coreset.texts or (), strict=True))
        with seeded(model.device, self._seed):
            for _ in range(options.rounds):
                variations = []
                for start in range(0, len(labelled_texts), model.batch):
                    variations += author.write(labelled_texts[start : start + model.batch])
                labelled_texts = variations
        coreset.texts = [text for _, text in labelled_texts]
        return coreset

    def real(self, arch: str) -> dict[str, float]:
        """The figures with no privacy, on all the records or on `spc` random ones per class."""
        train = self._read(test=False)
        test = self._read(test=True)
        encoder = TextEncoder(None, choose_device(self._device))
        learn = getattr(Classifiers(encoder, encoder.tokens(test.texts, READ_TOKENS)), arch)
        tokens = encoder.tokens(train.texts, READ_TOKENS)
        spc = self._options.get("spc")

        scores = []
        for place, (column, values) in enumerate(train.labelling.columns.items()):
            codes = torch.tensor(train.labelling.codes(column))
            logits_by_run = []
            for run in range(RUNS if spc else 1):
                with seeded(encoder.device, self._seed, place, run):
                    rows = _random_rows(train, spc)
                    logits_by_run.append(learn(tokens[rows], codes[train.y[rows]], len(values), lambda: None))
            scores.append(replace(score(arch, "text", logits_by_run, codes[test.y], values), column=column))
        return _figures(scores)
