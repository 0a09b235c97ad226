"""Measuring cells on text: releases, and the baselines that stand beside them."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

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
    found = {f"{s.column} balanced": s.balanced_accuracy for s in scores if len(scores) > 1}
    found["accuracy"] = statistics.fmean(s.accuracy for s in scores)
    found["balanced"] = statistics.fmean(s.balanced_accuracy for s in scores)
    return {prefix + name: round(value, 2) for name, value in found.items()}


class TextBench:
    """`path` is a folder with a train and a test table. The option `first` keeps that many training records."""

    def __init__(self, release: Release, path: str, seed: int, device: str) -> None:
        self._release, self._path, self._seed, self._device = release, path, seed, device
        self._options, self._reading = dict(release.options), READING.get(release.data, {})
        self._first = self._options.pop("first", None)

    def _read(self, test: bool) -> Records:
        texts = read_text(self._path, replace(ReadOptions.of(self._reading), test=test))
        order = random.Random(0).sample(range(len(texts.texts)), len(texts.texts))
        return texts if test or self._first is None else _some(texts, order[: self._first])

    def arguments(self) -> dict[str, Any]:
        """For `distill`, `generate` or `publish`."""
        data: Any = self._path
        if self._first:
            texts = self._read(test=False)
            data = texts.texts, [texts.classes[label] for label in texts.y]
        prompt = {"template": TEMPLATES[self._release.data]} if "method" in self._options else {}
        return {"data": data, **self._options, **self._reading, **prompt}

    def evaluate(self, coreset: privateset.Coreset | Path, arch: str) -> dict[str, float]:
        scores = privateset.evaluate(coreset, self._path, arch=arch, runs=RUNS, seed=self._seed, device=self._device)
        texts = [s for s in scores if s.trained_on == "text"]
        found = _figures(texts) | _figures([s.without_data for s in texts if s.without_data], "names ")
        if embeddings := [s for s in scores if s.trained_on == "embeddings"]:
            return found | _figures(embeddings, "embeddings ")
        return found | {
            "distance": round(texts[0].distance or 0, 3),
            "real distance": round(texts[0].real_distance or 0, 3),
        }

    def varied(self) -> privateset.Coreset:
        """The random API's texts, varied for as many rounds as usual with no votes."""
        given, options = self.arguments(), EvolutionOptions()
        coreset = privateset.generate(**given, eps=self._release.eps, rounds=0, seed=self._seed, device=self._device)
        model = LanguageModel(None, choose_device(self._device), chat=True)
        author = Author(model, class_prompts(given["template"], self._read(test=False).labelling), options, Screen(()))
        texts = list(zip(coreset.y.tolist(), coreset.texts or (), strict=True))
        with seeded(model.device, self._seed):
            for _ in range(options.rounds):
                texts = [
                    new for i in range(0, len(texts), model.batch) for new in author.write(texts[i : i + model.batch])
                ]
        coreset.texts = [text for _, text in texts]
        return coreset

    def real(self, arch: str) -> dict[str, float]:
        """With no privacy, on all the records or on `spc` random ones a class."""
        encoder, train, test = TextEncoder(None, choose_device(self._device)), self._read(False), self._read(True)
        learn = getattr(Classifiers(encoder, encoder.tokens(test.texts, READ_TOKENS)), arch)
        tokens, spc, scores = encoder.tokens(train.texts, READ_TOKENS), self._options.get("spc"), []
        for place, (column, values) in enumerate(train.labelling.columns.items()):
            codes, predictions = torch.tensor(train.labelling.codes(column)), []
            for run in range(RUNS if spc else 1):
                with seeded(encoder.device, self._seed, place, run):
                    order = torch.randperm(len(tokens))
                    rows = torch.cat([order[train.y[order] == label][:spc] for label in range(len(train.classes))])
                    predictions.append(learn(tokens[rows], codes[train.y[rows]], len(values), lambda: None))
            scores.append(replace(score(arch, "text", predictions, codes[test.y], values), column=column))
        return _figures(scores)
