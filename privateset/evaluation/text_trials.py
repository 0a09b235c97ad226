"""Training students on a release of text, and scoring them beside their baselines. There is a trial for each family."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from privateset.datasets.findings import holder_log
from privateset.evaluation.baselines import SUBSET_DRAWS, Baselines, as_many
from privateset.evaluation.columns import LabelColumn
from privateset.evaluation.routes import Routes, TaughtSet
from privateset.evaluation.scoring import Score, interval_of, sample_deviation, score
from privateset.evaluation.text_models import (
    MAX_NEXT_WORD_TEXTS,
    NEXT_WORD,
    PROBE,
    TEXT_STUDENTS,
    Classifiers,
    NextWordModel,
    count_updates,
)
from privateset.evaluation.unseen_models import UnseenProbe, tfidf_logits
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.language import LanguageModel
from privateset.models.targets import Targets
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset
from privateset.system.bar import bar
from privateset.system.command_options import SAMPLES, EvaluationOptions
from privateset.system.devices import seeded
from privateset.system.labelling import as_words
from privateset.system.options import TFIDF

# The `protocol` of every score of text.
TEXT_PROTOCOL = "text"
# What a student was trained on, as `Score.trained_on` names it.
ON_TEXT = "text"
ON_EMBEDDINGS = "embeddings"
ON_CLASS_NAMES = "class names"
ON_NOTHING = "nothing"
ON_REAL_SUBSET = "as many real"
ON_REAL_DATA = "real data"

DEFAULT_LANGUAGE_MODEL = "distilbert/distilgpt2"


def has_embeddings(release: Coreset) -> bool:
    """Whether a release of text was distilled as token embeddings. Generated text has none."""
    return release.x.numel() > 0


@dataclass(frozen=True)
class TextSetup:
    """What every trial is given: the release, the real records to test on, and what else is trained on.

    Attributes:
        real: Any real records for the baselines.
        taught_sets: The training set of each of the `routes` that goes through the teacher.
    """

    release: Coreset
    test: Records
    real: Records | None
    options: EvaluationOptions
    device: torch.device
    routes: Routes
    taught_sets: Sequence[TaughtSet]

    @property
    def sample_texts(self) -> Sequence[str]:
        return self.release.texts or ()

    def targets(self, y: Tensor) -> Targets:
        """What a student learns from true labels. Ordered classes have only one label column."""
        return Targets.of_labels(y, len(self.release.classes), self.release.spec.ordered)

    def score_column(self, arch: str, column: LabelColumn, trained_on: str, logits_by_run: Sequence[Tensor]) -> Score:
        truth = column.labels_of(self.test)
        result = score(arch, TEXT_PROTOCOL, logits_by_run, truth, column.values, self.test.owner)
        return replace(result, column=column.name, trained_on=trained_on)


class EncoderTrial:
    """Scores the students of `TEXT_STUDENTS` on one encoder, which may be the one that the release was made with."""

    def __init__(self, setup: TextSetup, encoder: TextEncoder) -> None:
        self._setup = setup
        self._encoder = encoder
        self._classifiers = Classifiers(encoder, self._tokens(setup.test.texts))
        self._sample_forms = self._forms_of_samples() if SAMPLES in setup.routes else {}
        self._real_tokens = self._tokens(() if setup.real is None else setup.real.texts)
        # Without --arch, the teacher teaches only models that the release never saw.
        is_taught = setup.options.arch is not None or not self._is_matched()
        self._taught_tokens = [(taught, self._tokens(taught.texts)) for taught in setup.taught_sets if is_taught]

    def scores(self, archs: Sequence[str], column: LabelColumn) -> list[Score]:
        """The scores of each of `archs` by each route. A probe on the class names is their baseline."""
        if not self._sample_forms and not self._taught_tokens:
            return []
        setup = self._setup
        on_class_names = self._score_class_names(column)
        sample_targets = setup.targets(column.of_labels(setup.release.y))

        scores = []
        for arch in archs:
            results = []
            for form, samples in self._sample_forms.items():
                results.append(setup.routes.as_samples(self._score(arch, column, form, samples, sample_targets)))
            for taught, tokens in self._taught_tokens:
                results.append(taught.for_column(column).score(partial(self._score, arch, column, taught.name, tokens)))

            on_real_data = None
            if setup.real is not None:
                real_targets = setup.targets(column.labels_of(setup.real))
                on_real_data = self._score(arch, column, ON_REAL_DATA, self._real_tokens, real_targets)
            scores += [replace(result, real=on_real_data, without_data=on_class_names) for result in results]
        return scores

    def _score_class_names(self, column: LabelColumn) -> Score:
        tokens = self._tokens([as_words(value) for value in column.values])
        count = len(column.values)
        y = torch.eye(count, dtype=torch.int64) if self._setup.release.multi_label else torch.arange(count)
        return self._score(PROBE, column, ON_CLASS_NAMES, tokens, Targets(y))

    def _tokens(self, texts: Sequence[str]) -> Tensor:
        return self._encoder.tokens(texts, READ_TOKENS)

    def _forms_of_samples(self) -> dict[str, Tensor]:
        """The release's embeddings, if they were made for this encoder, and the tokens of its texts."""
        release = self._setup.release
        forms = {}
        if has_embeddings(release):
            if self._encoder.is_like(release.recipe["settings"]):
                forms[ON_EMBEDDINGS] = self._encoder.unframed(release.x)
            else:
                name = self._encoder.name
                holder_log.warning(f"The embeddings were not made for {name}, so only the texts are scored.")
        forms[ON_TEXT] = self._tokens(self._setup.sample_texts)
        return forms

    def _is_matched(self) -> bool:
        """Whether the release was distilled for this encoder, or its generated texts were chosen with it."""
        release = self._setup.release
        settings = release.recipe["settings"]
        return (
            self._encoder.is_like(settings)
            or self._encoder.is_like(settings, "encoder_")
            or self._encoder.name == release.spec.settings.encoder
        )

    def _score(self, arch: str, column: LabelColumn, trained_on: str, samples: Tensor, targets: Targets) -> Score:
        options = self._setup.options
        student = TEXT_STUDENTS[arch]
        runs = 1 if student.has_one_solution else options.runs

        logits_by_run = []
        total_updates = runs * count_updates(arch, len(targets))
        with bar(f"Training {arch} on {trained_on}", total_updates, options.progress) as progress:
            for run in range(runs):
                with seeded(self._setup.device, options.seed, "evaluate", run), torch.enable_grad():
                    logits = student.train(self._classifiers, samples, targets, len(column.values), progress.update)
                logits_by_run.append(logits)
        if student.has_one_solution:
            # Its one result stands for every run, so that all the scores have as many.
            logits_by_run *= options.runs

        result = self._setup.score_column(arch, column, trained_on, logits_by_run)
        return replace(result, encoder=self._encoder.name, matched=self._is_matched())


@dataclass(frozen=True)
class _LabelledTexts:
    texts: Sequence[str]
    targets: Targets


@dataclass(frozen=True)
class UnseenTrial:
    """Scores a model that the release never saw: `probe`, or without one TF-IDF."""

    setup: TextSetup
    probe: UnseenProbe | None = None

    def scores(self, column: LabelColumn) -> list[Score]:
        """One score for each route, beside the baselines."""
        setup = self.setup
        sample_y = column.of_labels(setup.release.y)
        results = []
        if SAMPLES in setup.routes:
            result = self._score_one_set(column, ON_TEXT, setup.sample_texts, setup.targets(sample_y))
            results.append(setup.routes.as_samples(result))
        for taught in setup.taught_sets:
            train = partial(self._score_one_set, column, taught.name, taught.texts)
            results.append(taught.for_column(column).score(train))
        baselines = self._baselines(column, sample_y)
        return [baselines.beside(result) for result in results]

    def _baselines(self, column: LabelColumn, sample_y: Tensor) -> Baselines:
        real = self.setup.real
        if real is None:
            return Baselines()
        real_y = column.labels_of(real)
        subsets = []
        with seeded(self.setup.device, self.setup.options.seed, "subset"):
            for _ in range(SUBSET_DRAWS):
                rows = as_many(real_y, sample_y)
                subsets.append(
                    _LabelledTexts([real.texts[row] for row in rows.tolist()], self.setup.targets(real_y[rows]))
                )
        on_subsets = self._score(column, ON_REAL_SUBSET, subsets)
        return Baselines(self._score_one_set(column, ON_REAL_DATA, real.texts, self.setup.targets(real_y)), on_subsets)

    def _score_one_set(self, column: LabelColumn, trained_on: str, texts: Sequence[str], targets: Targets) -> Score:
        return self._score(column, trained_on, [_LabelledTexts(texts, targets)])

    def _score(self, column: LabelColumn, trained_on: str, training_sets: Sequence[_LabelledTexts]) -> Score:
        """Each of the `training_sets` is one run."""
        arch = TFIDF if self.probe is None else PROBE
        logits_by_run = []
        with bar(f"Training {arch} on {trained_on}", len(training_sets), self.setup.options.progress) as progress:
            for train in training_sets:
                logits_by_run.append(self._logits(train, len(column.values), trained_on))
                progress.update()

        result = self.setup.score_column(arch, column, trained_on, logits_by_run)
        if self.probe is None:
            return result
        return replace(result, encoder=self.probe.encoder.name)

    def _logits(self, train: _LabelledTexts, classes: int, trained_on: str) -> Tensor:
        if self.probe is None:
            return tfidf_logits(train.texts, train.targets, classes, self.setup.test.texts)
        return self.probe.logits(train.texts, train.targets, classes, cross_validate=trained_on == ON_REAL_DATA)


class NextWordTrial:
    """Scores text without labels, by how well a language model that is tuned on it predicts the real texts' words."""

    def __init__(self, setup: TextSetup) -> None:
        self._setup = setup
        with seeded(setup.device, setup.options.seed, "evaluate"):
            language_model = LanguageModel(setup.options.model or DEFAULT_LANGUAGE_MODEL, setup.device)
            self._student = NextWordModel(language_model, setup.test.texts)

    def score_with_baselines(self) -> Score:
        result = self._score(ON_TEXT, self._setup.sample_texts)
        result = replace(self._setup.routes.as_samples(result), without_data=self._score(ON_NOTHING, ()))
        if self._setup.real is None:
            return result
        return replace(result, real=self._score(ON_REAL_DATA, self._setup.real.texts))

    def _score(self, trained_on: str, texts: Sequence[str]) -> Score:
        accuracies = self._accuracies(trained_on, texts)
        accuracy = statistics.fmean(accuracies)
        # A text's words go together, and so do a unit's texts. So the interval counts each unit as one answer.
        units = min(self._setup.test.units, MAX_NEXT_WORD_TEXTS)
        interval = interval_of(torch.tensor([accuracy / 100], dtype=torch.float64), torch.tensor([units]))
        return Score(
            arch=NEXT_WORD,
            protocol=TEXT_PROTOCOL,
            accuracy=accuracy,
            balanced_accuracy=accuracy,
            std=sample_deviation(accuracies),
            accuracies=accuracies,
            majority=0.0,
            per_class={},
            confusion=[],
            trained_on=trained_on,
            interval=interval,
            accuracy_interval=interval,
        )

    def _accuracies(self, trained_on: str, texts: Sequence[str]) -> list[float]:
        """Each run's accuracy. Without texts there is no training, and so one run and no progress bar."""
        options = self._setup.options
        runs = options.runs if texts else 1
        shows_bar = options.progress and bool(texts)
        total_updates = runs * count_updates(NEXT_WORD, len(texts))

        accuracies = []
        with bar(f"Training {NEXT_WORD} on {trained_on}", total_updates, shows_bar) as progress:
            for run in range(runs):
                with seeded(self._setup.device, options.seed, "evaluate", run), torch.enable_grad():
                    self._student.train(texts, progress.update)
                    accuracies.append(self._student.accuracy())
        return accuracies
