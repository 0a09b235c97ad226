"""Scoring a published model as it is. Nothing is trained."""

from dataclasses import replace

import torch
from torch import Tensor

from privateset.datasets.reading import Data, read_like, read_text
from privateset.evaluation.columns import scored_columns
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.scoring import Score, score, score_on
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.models.predictors import Predictor
from privateset.privacy.records import Records
from privateset.releases.coreset import labelling_of
from privateset.releases.model import Model
from privateset.system.command_options import ALL_ROUTES, DEFAULT_PROTOCOL, TEACHER
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Modality

# The `protocol` of a published model's score.
PUBLISHED = "published"


def load_predictor(
    release: Model,
    arch: Arch | None,
    text_encoder: StrPath | None,
    device: torch.device,
    image_encoders: Sources | None = None,
) -> Predictor:
    """The release's classifier with its weights. The arguments locate the parts that a release cannot hold."""
    return release.predictor(arch, text_encoder, device, image_encoders)


def as_own_model(result: Score, predictor: Predictor) -> Score:
    """Mark a score as that of a release's own model, and name the encoders that the model stands on."""
    # A model's label is its name, then its revision after an @.
    encoder_names = ",".join(label.rsplit("@", 1)[0] for label in predictor.models)
    return replace(result, route=TEACHER, encoder=encoder_names or None, matched=bool(encoder_names))


class PublishedEvaluator(Evaluator[Model]):
    """Gives one score, or for text one for each label column."""

    def scores(self, test_data: Data) -> list[Score]:
        self._refuse_training_options()
        options = self.options
        predictor = load_predictor(self.release, options.arch, options.model, self.device, options.encoder)
        if self.release.modality == Modality.TEXT and not self.release.multi_label:
            scores = self._score_each_column(predictor, test_data)
        else:
            scores = [self._score_all_classes(predictor, test_data)]
        return [as_own_model(result, predictor) for result in scores]

    def _refuse_training_options(self) -> None:
        options = self.options
        is_given_by_flag = {
            "--runs": options.runs > 1,
            "--protocol": options.protocol != DEFAULT_PROTOCOL,
            "--real": options.real is not None,
            "--unlabelled": options.unlabelled is not None,
            "--routes": not set(options.routes or ()) <= {TEACHER, ALL_ROUTES},
            "--augment": bool(options.augment),
            "--normalise": bool(options.normalise),
            "--encoder-size": bool(options.encoder_size),
            "--lengths": bool(options.lengths),
        }
        for flag, is_given in is_given_by_flag.items():
            if is_given:
                raise InputError(f"The release is a trained model, and {flag} is for samples. Leave it out.")

    @property
    def _arch_name(self) -> str:
        return str(self.release.spec.settings.arch)

    def _score_all_classes(self, predictor: Predictor, test_data: Data) -> Score:
        classes = self.release.classes
        reading = replace(self.reading, test=True)
        if self.release.modality == Modality.TEXT:
            test = read_text(test_data, replace(reading, classes=tuple(classes)))
        else:
            test = read_like(self.release.spec.shape, test_data, reading, "--test")
        return score_on(test, self._arch_name, PUBLISHED, [_logits(predictor, test)])

    def _score_each_column(self, predictor: Predictor, test_data: Data) -> list[Score]:
        columns, reading = scored_columns(labelling_of(self.release), replace(self.reading, test=True))
        test = read_text(test_data, reading)
        logits = _logits(predictor, test)

        scores = []
        for column in columns:
            truth = column.labels_of(test)
            result = score(self._arch_name, PUBLISHED, [column.of_logits(logits)], truth, column.values, test.owner)
            scores.append(replace(result, column=column.name))
        return scores


def _logits(predictor: Predictor, records: Records) -> Tensor:
    return predictor.logits(predictor.convert(records.raw))
