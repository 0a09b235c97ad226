"""`evaluate`: train classifiers on a release alone, and test them on real data. These figures are not private."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import torch

from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.evaluation.confusion import draw_confusion_matrices
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.images import ImageEvaluator
from privateset.evaluation.notebook import Scores
from privateset.evaluation.published import PublishedEvaluator
from privateset.evaluation.scoring import Score, with_order
from privateset.evaluation.text import TextEvaluator
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.releases.coreset import Coreset
from privateset.releases.loading import open_release
from privateset.releases.model import Model
from privateset.releases.pictures import new_picture
from privateset.releases.teacher import Teacher
from privateset.system.command_options import ROUTES, TEACHER, EvaluationOptions
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, refuse_text_flags
from privateset.system.feature_cache import caching_features
from privateset.system.files import StrPath
from privateset.system.labelling import Modality
from privateset.system.options import refuse_unknown
from privateset.system.people import RECORD
from privateset.system.reading_flags import ReadingFlags, ReadingKeywords


class EvaluationKeywords(ReadingKeywords, total=False):
    """For type checkers: the keywords of `evaluate`. A test holds them to `EvaluationOptions`."""

    arch: Arch | None
    runs: int
    protocol: str
    augment: str | Sequence[str] | None
    normalise: Sequence[float] | None
    real: Data | None
    unlabelled: Data | None
    routes: str | Sequence[str] | None
    confusion: StrPath | None
    model: StrPath | None
    encoder: Sources | None
    encoder_size: int | None
    lengths: StrPath | None
    device: str | torch.device
    seed: int
    progress: bool


def evaluate(release: Coreset | Model | StrPath, test: Data, **keywords: Unpack[EvaluationKeywords]) -> list[Score]:
    """Train each architecture by each route of `release`, `runs` times, and score it on `test`.

    The routes are the samples and, if the release has a teacher, its transfer set, any `unlabelled` records that it
    labels, and the teacher itself. A model from `load_model` is scored as it is.

    The keywords are the flags of `privateset evaluate`, and classes are matched by name. By default `arch` is "probe"
    for text, for a release of the pretrained preset and with an `encoder`, and otherwise "convnet". Text with no `arch`
    is also scored by TF-IDF, and by a probe on an encoder that the release never saw.

    Returns:
        The scores by route, with the samples' first. Each route has one for each architecture and image encoder. For
        text there is one for each label column, and for each of the embeddings and the texts. They are computed from
        real records without noise, and are not private.

    Raises:
        InputError: Bad input.
    """
    refuse_unknown("evaluate", keywords, EvaluationOptions, ReadingFlags)
    if not isinstance(release, Coreset | Model):
        release = open_release(release)
    options = EvaluationOptions.of(keywords)
    confusion_picture = new_picture(options.confusion, "--confusion")
    reading = options_for(release, ReadingFlags.of(keywords))
    if confusion_picture is not None and release.multi_label:
        raise InputError("The release has several labels a sample, and so no confusion matrix. Leave out --confusion.")

    teacher = None
    if isinstance(release, Teacher):
        teacher = release
        release = teacher.coreset
        if options.routes is None and options.unlabelled is None:
            options = replace(options, routes=TEACHER)
    scores = scores_of(release, test, options, reading, FeatureCache(options.progress), teacher)

    if confusion_picture is not None:
        draw_confusion_matrices(scores, release, confusion_picture)
    return Scores(scores)


def scores_of(
    release: Coreset | Model,
    test: Data,
    options: EvaluationOptions,
    reading: ReadOptions,
    features: FeatureCache,
    teacher: Teacher | None,
) -> list[Score]:
    """The scores of `evaluate`, for a caller that has further use for the `features` or has loaded the `teacher`."""
    device = choose_device(options.device)
    evaluator: Evaluator[Coreset | Model]
    if isinstance(release, Model):
        evaluator = PublishedEvaluator(release, options, reading, device, features)
    elif release.modality == Modality.TEXT:
        evaluator = TextEvaluator(release, options, reading, device, features, teacher)
    else:
        evaluator = ImageEvaluator(release, options, reading, device, features, teacher)
    with caching_features():
        scores = evaluator.scores(test)
    if reading.ordered:
        scores = [with_order(score) for score in scores]
    return sorted(scores, key=lambda score: ROUTES.index(str(score.route)))


def options_for(release: Coreset | Model, flags: ReadingFlags) -> ReadOptions:
    """The options that read real records as the release's own were read, except where the user's `flags` differ."""
    is_text = release.modality == Modality.TEXT
    if not is_text:
        refuse_text_flags(text_column=flags.text_column or None)

    preprocessing = release.spec.preprocessing
    release_flags = preprocessing.model_dump(include={"size", "channels", "bands", "slices", "axis", "text_column"})
    release_flags["bins"] = release.spec.bins or None
    if preprocessing.range and not (flags.range or flags.window):
        holder_log.warning("Real images are read with the release's --range %g,%g.", *preprocessing.range)
        release_flags["range"] = preprocessing.range
    user_flags = {name: getattr(flags, name) for name in flags.names() if flags.is_given(name)}

    options = ReadOptions.of(release_flags | user_flags)
    if options.multi_label and not release.multi_label:
        raise InputError("The release has one label a sample. Leave out --label-separator, or add --one-hot.")
    unit = release.statement.unit
    expected_unit = None if unit == RECORD else unit
    if options.bins != tuple(release.spec.bins) or (options.ordered and not release.spec.ordered):
        raise InputError("The release settles its classes and their order. Leave out --bins and --ordered.")
    options = replace(
        options,
        ordered=release.spec.ordered,
        multi_label=release.multi_label,
        scoring=True,
        expected_unit=expected_unit,
    )
    if is_text:
        # The classes of text depend on which label columns are scored.
        return options
    return replace(options, classes=tuple(release.classes))
