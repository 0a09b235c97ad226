"""From a method's output to a release, with its privacy statement and its recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from privateset.datasets.options import ReadOptions
from privateset.methods.method import MethodOutput, Setup
from privateset.methods.shares import without_shares
from privateset.models import training
from privateset.models.label_tasks import multi_hot
from privateset.privacy.stages import Stages
from privateset.privacy.statement import DECLARED_SIZE, SPELLING, Statement
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.releases.release import MULTI_LABEL, READ_BY
from privateset.system.labelling import Modality, Schema
from privateset.system.people import RECORD
from privateset.system.version import VERSION


@dataclass(frozen=True)
class RunFacts:
    """What a release says of the run that made it. All of it is public or noised.

    Attributes:
        units: The noisy or declared number.
        version_that_read: The version that began the run, which for a resumed run may be an earlier one.
        warnings: The run's own, from the noisy size.
    """

    method: str
    setup: Setup
    reading: ReadOptions
    stages: Stages
    units: float
    version_that_read: str
    provenance: Mapping[str, str]
    warnings: Sequence[str]


def _label_columns(schema: Schema) -> dict[str, list[str]]:
    return {column: list(values) for column, values in schema.labelling.columns.items()}


def _statement(output: MethodOutput, facts: RunFacts) -> Statement:
    """The claim, with everything that it assumes to be public."""
    setup = facts.setup
    schema = setup.schema
    public: dict[str, Any] = {"classes": list(schema.classes)}
    if len(schema.classes) > 1 and not facts.reading.declares_classes:
        public[SPELLING] = "how the labels are usually spelt in the data, which is how the class names are published"
    if schema.modality == Modality.TEXT:
        public["labels"] = _label_columns(schema)
    else:
        public["shape"] = list(schema.shape)
    if output.models:
        public["models"] = list(output.models)
    public |= output.public
    public["settings"] = "those in recipe.json, and the networks that it names"
    if output.settings.get("describe"):
        public["settings"] += ". Among them are the classes' descriptions"
    public["layout"] = "the input's container, layout and encoding, and that it passes the input checks"
    if setup.declared_units is not None:
        public[DECLARED_SIZE] = setup.declared_units
    return Statement(setup.budget.epsilon, setup.budget.delta, facts.reading.unit or RECORD, facts.stages, public)


def _training_advice(output: MethodOutput, schema: Schema) -> Mapping[str, Any]:
    if output.advice or schema.modality == Modality.TEXT:
        return {"advice": output.advice}
    return training.advice(schema.shape[0])


def _recipe(output: MethodOutput, facts: RunFacts) -> dict[str, Any]:
    """The content of `recipe.json`."""
    schema = facts.setup.schema
    is_model = output.predictor is not None
    settings = {**output.settings, "seed": facts.setup.seed}
    recipe: dict[str, Any] = {"version": VERSION, "method": facts.method, "settings": settings}
    if facts.setup.hides_shares:
        recipe |= {"settings": without_shares(settings), "shares_hidden": True}
    if schema.modality == Modality.TEXT:
        recipe["labels"] = _label_columns(schema)
        recipe["preprocessing"] = {"text_column": facts.reading.stored_text_column, "max_tokens": output.max_tokens}
    else:
        if is_model:
            recipe["shape"] = list(schema.shape)
        recipe["preprocessing"] = facts.reading.preprocessing()
    if not is_model:
        recipe["training"] = _training_advice(output, schema)
    if schema.multi_label:
        recipe[MULTI_LABEL] = True
    if schema.ordered:
        recipe["ordered"] = True
    if facts.reading.bins:
        recipe["bins"] = list(facts.reading.bins)
    if facts.warnings or output.warnings:
        recipe["warnings"] = [*facts.warnings, *output.warnings]
    if is_model:
        recipe["classes"] = list(schema.classes)
    recipe["units"] = round(facts.units)
    if facts.provenance:
        recipe["trail"] = dict(facts.provenance)
    if facts.version_that_read != VERSION:
        recipe[READ_BY] = facts.version_that_read
    return recipe


def coreset_of(
    output: MethodOutput, classes: Sequence[str], statement: Statement, recipe: Mapping[str, Any]
) -> Coreset:
    """The output's samples and statistics as a release. Texts that were written have no embeddings.

    A text is written for one class, which in a release of several labels is its only label.
    """
    assert output.y is not None
    x: Tensor = torch.zeros(len(output.y), 0, 0) if output.x is None else output.x.cpu()
    y = multi_hot(output.y, len(classes)).long() if recipe.get(MULTI_LABEL) else output.y
    coreset = Coreset(x, y, classes, statement, recipe, output.texts)
    coreset.statistics = output.statistics
    coreset.teacher_weights = output.teacher
    return coreset


def release_of(output: MethodOutput, facts: RunFacts) -> Coreset | Model:
    statement = _statement(output, facts)
    recipe = _recipe(output, facts)
    if output.predictor is None:
        return coreset_of(output, facts.setup.schema.classes, statement, recipe)
    return Model(output.predictor.weights(), statement, recipe, output.predictor)
