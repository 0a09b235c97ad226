"""Scoring a release of text: which students are trained on it, and how far it lies from the real texts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_text
from privateset.evaluation.columns import LabelColumn, scored_columns
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.metrics import frechet
from privateset.evaluation.routes import Routes
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text_models import NEXT_WORD, PROBE, TEXT_STUDENTS, TEXTCNN
from privateset.evaluation.text_trials import EncoderTrial, NextWordTrial, TextSetup, UnseenTrial, has_embeddings
from privateset.evaluation.unseen_models import UnseenProbe
from privateset.models.encoders.text import READ_TOKENS, TextEncoder, made_with
from privateset.models.text_head import listed_sources
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.pictures import new_picture
from privateset.releases.release import GET_ANOTHER, Release
from privateset.system.command_options import SAMPLES, TEACHER
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.files import StrPath, staged, writing
from privateset.system.labelling import Modality
from privateset.system.options import TFIDF

# The most texts in each set that a distance is measured between, since every one must be encoded.
MAX_DISTANCE_TEXTS = 1000
# The first of these that a release was not made with stands for the receiver's own choice.
UNSEEN_ENCODERS = ("intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L12-v2")


def is_generated_text(release: Release) -> bool:
    """Whether the release holds texts that a language model wrote."""
    if not isinstance(release, Coreset) or release.modality != Modality.TEXT:
        return False
    return not has_embeddings(release) and not release.spec.is_transfer_set


def load_text_encoder(
    release: Coreset, source: StrPath | None, device: torch.device, flag: str = "--model"
) -> TextEncoder:
    """Load the encoder at `source`. By default it is the one that the release's embeddings are for, or the usual one.

    `flag` is what the user gave `source` with, for messages.
    """
    settings = release.recipe["settings"]
    if has_embeddings(release):
        source = made_with(settings, source)
    encoder = TextEncoder(source, device, flag)

    if has_embeddings(release) and encoder.is_like(settings):
        # The embeddings were optimised for the release's pooling, whatever the model declares now.
        if encoder.pooling != release.spec.settings.pooling:
            encoder = TextEncoder(source, device, flag, release.spec.settings.pooling)
        _, length, width = release.x.shape
        if width != encoder.table.shape[1] or length <= encoder.specials:
            raise InputError(f"The release's embeddings do not fit its encoder. {GET_ANOTHER}")
    encoder.check_room(READ_TOKENS + encoder.specials, f"Choose another {flag}.")
    return encoder


class TextEvaluator(Evaluator[Coreset]):
    """Gives a score for each label column, student and route. Text without labels gets one of next-word prediction.

    `options.model` is the pretrained model that is probed or trained, and the first of `options.encoder` is the one in
    whose features the distance of generated text is measured. The teacher takes those that are its own.
    """

    def scores(self, test_data: Data) -> list[Score]:
        self._refuse_image_options()
        lengths_picture = new_picture(self.options.lengths, "--lengths")
        archs = self._chosen_archs()
        columns, reading = scored_columns(labelling_of(self.release), self.reading)
        routes = Routes(self.release, self.options, self.features, self.teacher)
        routes.load_teacher(self.device)
        setup = self._read(test_data, reading, routes)

        scores = self._students_scores(setup, archs, columns) if routes.train_students else []
        if TEACHER in routes:
            scores += _teachers_scores(setup, columns)
        if lengths_picture is not None:
            _draw_lengths(setup, lengths_picture)
        return scores

    def _students_scores(self, setup: TextSetup, archs: Sequence[str], columns: Sequence[LabelColumn]) -> list[Score]:
        # TF-IDF alone needs no pretrained model, so then none is loaded, and no distance is measured.
        pretrained_archs = [arch for arch in archs if arch != TFIDF]
        # The default one is there for the samples, which may have been made with it.
        is_encoder_wanted = SAMPLES in setup.routes or self.options.arch is not None or self.options.model is not None
        encoder = None
        scores = []
        if not columns:
            scores.append(NextWordTrial(setup).score_with_baselines())
        elif pretrained_archs and is_encoder_wanted:
            encoder = load_text_encoder(self.release, self.options.model, self.device)
            trial = EncoderTrial(setup, encoder)
            for column in columns:
                scores += trial.scores(pretrained_archs, column)
        if columns:
            scores += self._scores_of_unseen_models(setup, archs, columns)

        if pretrained_archs and SAMPLES in setup.routes and is_generated_text(self.release):
            return self._with_distances(scores, setup, encoder)
        return scores

    @property
    def _has_labels(self) -> bool:
        return bool(labelling_of(self.release).columns)

    def _refuse_image_options(self) -> None:
        options = self.options
        if options.changes_scratch_training:
            raise InputError("The release is text, and --protocol, --augment and --normalise are for images.")
        if options.encoder_size is not None:
            raise InputError("The release is text, and --encoder-size is for images.")
        if options.confusion is not None and not self._has_labels:
            raise InputError("The release has no labels, and so no confusion matrix. Leave out --confusion.")

    def _chosen_archs(self) -> list[str]:
        """The students that `--arch` names, or the one that suits the release."""
        arch = self.options.arch
        if arch is None:
            return [self._default_arch()]

        known = [*TEXT_STUDENTS, TFIDF] if self._has_labels else [NEXT_WORD]
        names = _listed_names(arch)
        if not names or not set(names) <= {*known, "all"}:
            raise InputError(
                f"For this release of text, --arch must be among {', '.join(known)} and all, not {arch!r}."
            )
        if "all" in names:
            # TF-IDF is not among "all", and is scored only if it is named too.
            return [name for name in known if name != TFIDF or TFIDF in names]
        return names

    def _default_arch(self) -> str:
        if not self._has_labels:
            return NEXT_WORD
        if self.release.spec.settings.preset == "paper":
            return TEXTCNN  # The network that this preset distils for.
        return PROBE

    def _read(self, test_data: Data, reading: ReadOptions, routes: Routes) -> TextSetup:
        test = read_text(test_data, replace(reading, test=True))
        real = None if self.options.real is None else read_text(self.options.real, reading)
        test = without_overlap(real, test, "--real", "--test")
        return TextSetup(self.release, test, real, self.options, self.device, routes, routes.taught_sets(test, reading))

    def _scores_of_unseen_models(
        self, setup: TextSetup, archs: Sequence[str], columns: Sequence[LabelColumn]
    ) -> list[Score]:
        """Score TF-IDF if it was asked for. Without `--arch`, score it and a probe on an unseen encoder."""
        trials = []
        if self.options.arch is None or TFIDF in archs:
            trials.append(UnseenTrial(setup))
        if self.options.arch is None:
            encoder = self._load_unseen_encoder()
            if encoder is not None:
                trials.append(UnseenTrial(setup, UnseenProbe(encoder, setup.test.texts)))
        return [result for column in columns for trial in trials for result in trial.scores(column)]

    def _load_unseen_encoder(self) -> TextEncoder | None:
        """Load an encoder that the release was not made with. Offline, the other scores are still worth having."""
        used = {_short_name(label) for label in self.release.statement.public.get("models", ())}
        unused = [name for name in UNSEEN_ENCODERS if _short_name(name) not in used]
        name = unused[0] if unused else UNSEEN_ENCODERS[0]
        try:
            return TextEncoder(name, self.device)
        except InputError:
            holder_log.warning(f"{name} cannot be loaded, so no probe on an unseen encoder is scored.")
            return None

    def _with_distances(self, scores: list[Score], setup: TextSetup, encoder: TextEncoder | None) -> list[Score]:
        """Add the generated texts' distance from the test texts, in the students' `encoder` unless another is named.

        Small sets lie far from anything, so as many real texts are measured too, against the same other real ones.
        """
        if self.options.encoder or encoder is None:
            source = listed_sources(self.options.encoder)[0] if self.options.encoder else None
            encoder = load_text_encoder(self.release, source, self.device, "--encoder")

        size = min(len(setup.sample_texts), len(setup.test.texts) // 2, MAX_DISTANCE_TEXTS)
        if size < 2:
            return scores
        with seeded(self.device, self.options.seed, "distance"):
            real_features = _features_of_random_texts(encoder, setup.test.texts, size + MAX_DISTANCE_TEXTS)
            sample_features = _features_of_random_texts(encoder, setup.sample_texts, size)
        reference = real_features[size:]
        distance = frechet(sample_features, reference)
        real_distance = frechet(real_features[:size], reference)
        return [replace(result, distance=distance, real_distance=real_distance) for result in scores]


def _teachers_scores(setup: TextSetup, columns: Sequence[LabelColumn]) -> list[Score]:
    test = setup.test
    logits = setup.routes.teacher_logits(list(test.texts))
    scores = []
    for column in columns:
        result = score(TEACHER, TEACHER, [column.of_logits(logits)], column.labels_of(test), column.values, test.owner)
        scores.append(setup.routes.as_teachers(replace(result, column=column.name)))
    return scores


def _listed_names(arch: object) -> list[str]:
    """The names in `--arch`, which is a list or has them between commas."""
    if isinstance(arch, str):
        arch = arch.split(",")
    names = arch if isinstance(arch, list | tuple) else [arch]
    return [str(name).strip().lower() for name in names]


def _short_name(label: str) -> str:
    """A model's name without its owner or revision, which is all that a copy in a folder is known by."""
    name, _, _ = label.partition("@")
    return name.rpartition("/")[2]


def _features_of_random_texts(encoder: TextEncoder, texts: Sequence[str], count: int) -> Tensor:
    rows = torch.randperm(len(texts))[:count]
    return encoder.features([texts[row] for row in rows.tolist()])


def _draw_lengths(setup: TextSetup, path: Path) -> None:
    from privateset.rendering.pictures import draw_lengths  # matplotlib is slow to import.

    with writing(path), staged(path) as draft:
        draw_lengths({"The release": setup.sample_texts, "Real test data": setup.test.texts}, draft)
