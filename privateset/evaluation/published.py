"""Scoring a published model on real data. These figures are not private."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text import codes_of, scored_columns
from privateset.models.predictors import Predictor
from privateset.releases.coreset import labelling_of
from privateset.releases.model import Model
from privateset.system.labelling import TEXT

PROTOCOL = "published"


def examine(model: Model, predictor: Predictor, test: Data, options: ReadOptions) -> list[Score]:
    """One score, or for text one for each label column."""
    name, options = model.recipe["settings"]["arch"], replace(options, test=True)
    if model.kind != TEXT:
        images = read_like(model.recipe["shape"], test, options, "--test")
        return [
            score(name, PROTOCOL, [predictor.logits(predictor.convert(images.x)).argmax(1)], images.y, model.classes)
        ]
    ours = labelling_of(model)
    columns, options = scored_columns(ours, options)
    texts = read_text(test, options)
    chances = predictor.logits(predictor.convert(texts.texts)).softmax(1)

    def likeliest(column: str) -> Tensor:
        return (chances @ F.one_hot(torch.tensor(ours.codes(column))).float()).argmax(1)

    return [
        replace(score(name, PROTOCOL, [likeliest(column)], codes_of(texts, place), ours.columns[column]), column=column)
        for place, column in enumerate(columns)
    ]
