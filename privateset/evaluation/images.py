"""Scoring a release of images: which students are trained on it, and how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from privateset.datasets.copies import without_overlap
from privateset.datasets.reading import Data, read_like
from privateset.evaluation.encoder_students import (
    ENCODER_STUDENTS,
    PROBE,
    ImageEncoderTrial,
    RecordedEncoders,
    default_sources,
    unseen_sources,
)
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.routes import Routes, TaughtSet
from privateset.evaluation.scoring import Score, score_on
from privateset.evaluation.scratch import Trial
from privateset.evaluation.teachers import image_encoders_of
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.augment import parse_operations
from privateset.models.encoders.images import ImageEncoder, load_encoders, recorded_encoders
from privateset.models.training import Normaliser, Protocol, protocol_for
from privateset.privacy.records import Records
from privateset.privacy.stages import is_number
from privateset.releases.coreset import Coreset
from privateset.system.command_options import SAMPLES, TEACHER
from privateset.system.devices import seeded
from privateset.system.errors import InputError, refuse_text_flags


@dataclass(frozen=True)
class _ImageStudents:
    """The networks to train from scratch, and the names of the `ENCODER_STUDENTS` to train on each encoder."""

    from_scratch: list[Architecture]
    on_encoders: list[str]


@dataclass(frozen=True)
class _Material:
    """What the students are trained on, beside the release's samples, and what they are tested on."""

    routes: Routes
    taught_sets: Sequence[TaughtSet]
    real: Records | None
    test: Records


class ImageEvaluator(Evaluator[Coreset]):
    """Scores the students on each encoder, then the networks from scratch, and last the teacher."""

    def scores(self, test_data: Data) -> list[Score]:
        options = self.options
        release = self.release
        recorded = recorded_encoders(release.recipe)

        # Whatever can be refused is refused before the real records are read, which may take long.
        refuse_text_flags(model=options.model, lengths=options.lengths)
        routes = Routes(release, options, self.features, self.teacher)
        students = self._chosen_students(made_with_encoders=bool(recorded))
        if not students.on_encoders:
            # A network from scratch takes minutes on each route.
            routes.keep_to_samples_by_default()
        self._refuse_unused_options(students, routes)
        protocol = self._protocol()
        normaliser = self._normaliser()
        with seeded(self.device, "check"):
            for arch in students.from_scratch:
                arch.check(self._image_shape, len(release.classes))
        routes.load_teacher(self.device)
        encoders = self._encoders(recorded, routes) if students.on_encoders and routes.train_students else []

        test, real = self._read(test_data)
        material = _Material(routes, routes.taught_sets(test, self.reading), real, test)
        scores = self._scores_on_encoders(students.on_encoders, encoders, recorded, material)
        if routes.train_students:
            trial = Trial(test, protocol, normaliser, options.runs, self.device, options.seed, options.progress)
            for arch in students.from_scratch:
                scores += self._scores_from_scratch(arch, trial, material)
        if TEACHER in routes:
            result = score_on(test, TEACHER, TEACHER, [routes.teacher_logits(test.x)])
            scores.append(routes.as_teachers(result))
        return scores

    def _encoders(self, recorded: RecordedEncoders, routes: Routes) -> list[ImageEncoder]:
        """Load the students' encoders. Unless a side is given, they see images as the release's own encoders did."""
        side = self.options.encoder_size
        if side is None and recorded:
            side = recorded[0]["side"]
        if self.options.encoder is not None:
            return load_encoders(self.options.encoder, side, self.device)

        unseen = unseen_sources(recorded)
        if SAMPLES not in routes and unseen:
            return load_encoders(unseen, side, self.device)
        loaded = image_encoders_of(routes.teacher)
        if unseen and len(loaded) == len(recorded) and all(encoder.side == side for encoder in loaded):
            return [*loaded, *load_encoders(unseen, side, self.device)]
        return load_encoders(default_sources(recorded), side, self.device)

    def _scores_on_encoders(
        self, archs: Sequence[str], encoders: Sequence[ImageEncoder], recorded: RecordedEncoders, material: _Material
    ) -> list[Score]:
        """The teacher teaches the students on unseen encoders, and those on its own only if there are no others."""
        are_matched = [any(encoder.is_like(entry) for entry in recorded) for encoder in encoders]
        scores = []
        for encoder, is_matched in zip(encoders, are_matched, strict=True):
            trial = ImageEncoderTrial(encoder, material.test, self.options, self.features)
            taught_sets = material.taught_sets if not is_matched or all(are_matched) else ()
            for arch in archs:
                results = []
                if SAMPLES in material.routes:
                    on_samples = trial.score_samples(arch, self.release.x, self.release.y)
                    results.append(material.routes.as_samples(on_samples))
                results += [trial.score_taught(arch, taught) for taught in taught_sets]
                if results:
                    baselines = trial.baselines(arch, material.real, self.release.y)
                    scores += [replace(baselines.beside(result), matched=is_matched) for result in results]
        return scores

    def _scores_from_scratch(self, arch: Architecture, trial: Trial, material: _Material) -> list[Score]:
        results = []
        if SAMPLES in material.routes:
            results.append(material.routes.as_samples(trial.score(arch, self.release.x, self.release.y, "the samples")))
        taught_trial = replace(trial, protocol=trial.protocol.for_taught_set())
        for taught in material.taught_sets:
            train = partial(taught_trial.score, arch, taught.images, trained_on=f"the {taught.name}")
            results.append(taught.score(train))
        baselines = trial.baselines(arch, material.real, self.release.y)
        return [baselines.beside(result) for result in results]

    @property
    def _image_shape(self) -> tuple[int, int, int]:
        _, channels, height, width = self.release.x.shape
        return channels, height, width

    def _chosen_students(self, made_with_encoders: bool) -> _ImageStudents:
        """The students that `--arch` names. By default it is a probe if any encoder is in play, and else a ConvNet."""
        arch = self.options.arch
        if arch is None:
            has_encoders = made_with_encoders or self.options.encoder or self.options.encoder_size
            arch = PROBE if has_encoders else "convnet"

        students = _ImageStudents(from_scratch=[], on_encoders=[])
        for item in _listed_archs(arch):
            if isinstance(item, str) and item.strip().lower() in ENCODER_STUDENTS:
                students.on_encoders.append(item.strip().lower())
            else:
                students.from_scratch.extend(architectures(item))
        return students

    def _refuse_unused_options(self, students: _ImageStudents, routes: Routes) -> None:
        options = self.options
        if students.from_scratch and self.release.multi_label:
            raise InputError("The release has several labels a sample. Score it with --arch probe or finetune.")
        # --encoder may also say where the teacher's own encoders are.
        has_unused_encoder = options.encoder is not None and not routes.need_teacher
        if not students.on_encoders and (has_unused_encoder or options.encoder_size is not None):
            raise InputError(
                "--encoder and --encoder-size are for --arch probe or finetune. Add one, or leave them out."
            )
        if not students.from_scratch and options.changes_scratch_training:
            raise InputError(
                "--protocol, --augment and --normalise are for networks trained from scratch. Add --arch convnet, or "
                "leave them out."
            )

    def _protocol(self) -> Protocol:
        channels, _, _ = self._image_shape
        protocol = protocol_for(self.options.protocol, channels)
        if self.options.augment is None:
            return protocol
        augmentation = replace(protocol.augmentation, operations=parse_operations(self.options.augment))
        return replace(protocol, augmentation=augmentation)

    def _normaliser(self) -> Normaliser | None:
        values = self.options.normalise
        if values is None:
            return None
        channels, _, _ = self._image_shape
        if not _are_means_and_deviations(values, channels):
            raise InputError(
                "--normalise must be MEAN,STD with STD above 0, or each channel's mean and then each one's deviation, "
                f"not {values!r}."
            )
        half = len(values) // 2
        return Normaliser(tuple(values[:half]), tuple(values[half:]))

    def _read(self, test_data: Data) -> tuple[Records, Records | None]:
        """Read the test records and any real ones for the baselines. What is in both is not tested on."""
        test = read_like(self._image_shape, test_data, replace(self.reading, test=True), "--test")
        real = None
        if self.options.real is not None:
            real = read_like(self._image_shape, self.options.real, self.reading, "--real")
        return without_overlap(real, test, "--real", "--test"), real


def _listed_archs(arch: Arch) -> list[Arch]:
    """The items of `--arch`, which may be a list or have them between commas. A file's name may hold a comma too."""
    if isinstance(arch, str) and "," in arch and not Path(arch).is_file():
        return list(arch.split(","))
    if isinstance(arch, list | tuple) and arch:
        return [item for part in arch for item in _listed_archs(part)]
    return [arch]


def _are_means_and_deviations(values: Sequence[float], channels: int) -> bool:
    """Whether `values` are one mean and one deviation, or each channel's mean and then each channel's deviation."""
    if not isinstance(values, list | tuple) or len(values) not in (2, 2 * channels):
        return False
    if not all(is_number(value) and math.isfinite(value) for value in values):
        return False
    deviations = values[len(values) // 2 :]
    return min(deviations) > 0
