"""From a method's result to a release, with its statement and its recipe."""

from collections.abc import Sequence
from typing import Any

import torch

from privateset.datasets.options import ReadOptions
from privateset.methods.method import Result, Setup
from privateset.models import training
from privateset.privacy.stages import Stages
from privateset.privacy.statement import DECLARED_SIZE, SPELLING, Statement
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.releases.release import MULTI_LABEL
from privateset.system.labelling import Modality
from privateset.system.people import RECORD
from privateset.system.version import VERSION

_SPELLING = "how the labels are usually spelt in the data, which is how the class names are published"


def _about(result: Result, setup: Setup, reading: ReadOptions) -> tuple[dict[str, Any], dict[str, Any]]:
    """What the statement takes as public of the kind of data, and what the recipe says of it."""
    schema = setup.schema
    if schema.modality == Modality.TEXT:
        labels = {"labels": {column: list(values) for column, values in schema.labelling.columns.items()}}
        read = {"text_column": reading.stored_text_column, "max_tokens": result.max_tokens}
        return labels, labels | {"preprocessing": read, "training": {"advice": result.advice}}
    shape = {"shape": list(schema.shape)}
    advice = {"advice": result.advice} if result.advice else training.advice(schema.shape[0])
    recipe = {"preprocessing": reading.preprocessing(), "training": advice}
    return shape, shape | recipe if result.predictor else recipe


def release_of(
    method: str, result: Result, setup: Setup, reading: ReadOptions, stages: Stages, warnings: Sequence[str]
) -> Coreset | Model:
    classes, (given, about) = list(setup.schema.classes), _about(result, setup, reading)
    public = {
        "classes": classes,
        **({} if reading.declares_classes or len(classes) < 2 else {SPELLING: _SPELLING}),
        **given,
        **({"models": list(result.models)} if result.models else {}),
        **result.public,
        "settings": "those in recipe.json, and the networks that it names",
        "layout": "the input's container, layout and encoding, and that it passes the input checks",
        **({} if setup.records is None else {DECLARED_SIZE: setup.records}),
    }
    statement = Statement(setup.budget.epsilon, setup.budget.delta, reading.unit or RECORD, stages, public)
    recipe = {"version": VERSION, "method": method, "settings": {**result.settings, "seed": setup.seed}, **about}
    recipe |= {MULTI_LABEL: True} if setup.schema.multi_label else {}
    recipe |= {"warnings": [*warnings, *result.warnings]} if warnings or result.warnings else {}
    if result.predictor:
        del recipe["training"]
        model = Model(result.predictor.weights(), statement, recipe | {"classes": classes})
        model._kept = result.predictor
        return model
    assert result.y is not None
    x = torch.zeros(len(result.y), 0, 0) if result.x is None else result.x.cpu()
    coreset = Coreset(x, result.y, classes, statement, recipe, result.texts)
    coreset.statistics = result.statistics
    return coreset
