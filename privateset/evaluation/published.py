"""Scoring a published model on real data. These figures are not private."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text import codes_of, scored_columns
from privateset.models.predictors import Predictor
from privateset.releases.coreset import labelling_of
from privateset.releases.model import Model
from privateset.system.labelling import Modality

PROTOCOL = "published"


def examine(model: Model, predictor: Predictor, test: Data, options: ReadOptions) -> list[Score]:
    """One score, or for text one for each label column."""
    name, options = model.recipe["settings"]["arch"], replace(options, test=True)
    names = ",".join(label.rsplit("@", 1)[0] for label in predictor.models)
    made_with: dict[str, Any] = {"encoder": names or None, "matched": bool(names)}
    if model.modality != Modality.TEXT:
        images = read_like(model.recipe["shape"], test, options, "--test")
        logits = predictor.logits(predictor.convert(images.x))
        return [replace(score(name, PROTOCOL, [logits], images.y, model.classes, images.owner), **made_with)]
    if model.multi_label:
        texts = read_text(test, replace(options, classes=tuple(model.classes)))
        logits = predictor.logits(predictor.convert(texts.texts))
        return [replace(score(name, PROTOCOL, [logits], texts.y, model.classes, texts.owner), **made_with)]
    ours = labelling_of(model)
    columns, options = scored_columns(ours, options)
    texts = read_text(test, options)
    chances = predictor.logits(predictor.convert(texts.texts)).softmax(1)

    def scored(place: int, column: str) -> Score:
        logits = (chances @ F.one_hot(torch.tensor(ours.codes(column))).float()).log()
        found = score(name, PROTOCOL, [logits], codes_of(texts, place), ours.columns[column], texts.owner)
        return replace(found, column=column, **made_with)

    return [scored(place, column) for place, column in enumerate(columns)]
