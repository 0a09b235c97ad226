"""`evaluate`: train classifiers on a release alone, and test them on real data. These figures are not private."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like
from privateset.evaluation.baselines import as_many
from privateset.evaluation.confusion import draw_confusion_matrices
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.published import PublishedEvaluator
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text import TextEvaluator
from privateset.evaluation.transfer import PROBE, TRANSFER_STUDENTS, TransferTrial, encoders_for
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.augment import parse_operations
from privateset.models.encoders.images import Sources, recorded_encoders
from privateset.models.training import Normaliser, Protocol, predict, protocol_for, train
from privateset.privacy.records import Records
from privateset.privacy.stages import is_number
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model, open_release
from privateset.releases.release import new_picture
from privateset.system.bar import bar
from privateset.system.command_options import EvaluationOptions
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, refuse_text_flags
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
    confusion: StrPath | None
    model: StrPath | None
    encoder: Sources | None
    encoder_size: int | None
    lengths: StrPath | None
    device: str | torch.device
    seed: int
    progress: bool


def evaluate(release: Coreset | Model | StrPath, test: Data, **keywords: Unpack[EvaluationKeywords]) -> list[Score]:
    """Train each architecture on the samples of `release`, `runs` times, and score it on `test`.

    A published model is scored as it is. The keywords are the flags of `privateset evaluate`, and classes are matched
    by name. By default `arch` is "probe" for text, for a release of the pretrained preset and with an `encoder`, and
    otherwise "convnet". Text with no `arch` is also scored by TF-IDF, and by a probe on an encoder that the release
    never saw.

    Returns:
        One `Score` for each architecture and image encoder. For text there is one for each label column, and for each
        of the embeddings and the texts. They are computed from real records without noise, and are not private.

    Raises:
        InputError: Bad input.
    """
    refuse_unknown("evaluate", keywords, EvaluationOptions, ReadingFlags)
    if not isinstance(release, Coreset | Model):
        release = open_release(release)
    options = EvaluationOptions.of(keywords)
    device = choose_device(options.device)
    confusion_picture = new_picture(options.confusion, "--confusion")
    reading = options_for(release, ReadingFlags.of(keywords))
    if confusion_picture is not None and release.multi_label:
        raise InputError("The release has several labels a sample, and so no confusion matrix. Leave out --confusion.")

    evaluator: Evaluator[Coreset | Model]
    if isinstance(release, Model):
        evaluator = PublishedEvaluator(release, options, reading, device)
    elif release.modality == Modality.TEXT:
        evaluator = TextEvaluator(release, options, reading, device)
    else:
        evaluator = ImageEvaluator(release, options, reading, device)
    scores = evaluator.scores(test)

    if confusion_picture is not None:
        draw_confusion_matrices(scores, release, confusion_picture)
    return scores


def options_for(release: Coreset | Model, flags: ReadingFlags) -> ReadOptions:
    """The options that read real records as the release's own were read, except where the user's `flags` differ."""
    is_text = release.modality == Modality.TEXT
    if not is_text:
        refuse_text_flags(text_column=flags.text_column or None)

    preprocessing = release.spec.preprocessing
    release_flags = preprocessing.model_dump(include={"size", "channels", "bands", "text_column"})
    if preprocessing.range and not (flags.range or flags.window):
        holder_log.warning("Real images are read with the release's --range %g,%g.", *preprocessing.range)
        release_flags["range"] = preprocessing.range
    user_flags = {name: getattr(flags, name) for name in flags.names() if flags.is_given(name)}

    options = ReadOptions.of(release_flags | user_flags)
    if options.multi_label and not release.multi_label:
        raise InputError("The release has one label a sample. Leave out --label-separator, or add --one-hot.")
    unit = release.statement.unit
    expected_unit = None if unit == RECORD else unit
    options = replace(options, multi_label=release.multi_label, scoring=True, expected_unit=expected_unit)
    if is_text:
        # The classes of text depend on which label columns are scored.
        return options
    return replace(options, classes=tuple(release.classes))


@dataclass(frozen=True)
class Trial:
    """Trains image networks from scratch under one protocol, and tests them on real records.

    Attributes:
        normaliser: How images are normalised. Without one, it is by each training set's own mean and deviation.
        runs: How many networks are trained on each training set, each from a seed of its own.
    """

    test: Records
    protocol: Protocol
    normaliser: Normaliser | None
    runs: int
    device: torch.device
    seed: int
    progress: bool

    def predictions(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> list[Tensor]:
        """Train on the images `x` with the labels `y`, and return each run's logits (N, classes) for the test set."""
        normaliser = self.normaliser or Normaliser.of(x)
        # Micro-batches are quicker on a CPU. They need a network in which no layer mixes images, as in ours.
        in_micro_batches = arch.factory is None and self.device.type == "cpu"
        class_count = len(self.test.classes)
        total_updates = self.runs * self.protocol.updates(len(y))

        logits_by_run = []
        with bar(title, total_updates, self.progress) as progress, arch.wrapping_errors():
            for run in range(self.runs):
                with seeded(self.device, self.seed, "evaluate", run), torch.enable_grad():
                    network = arch.build_to_train(self.test.shape, class_count, self.protocol.narrow, self.device)
                    train(network, x, y, self.protocol, normaliser, in_micro_batches, progress.update)
                    logits_by_run.append(predict(network, self.test.x, normaliser))
        return logits_by_run

    def score_with_baselines(self, arch: Architecture, x: Tensor, y: Tensor, real: Records | None) -> Score:
        """Score the samples. With `real` records, add the scores of all of those and of as many as the samples."""
        title = f"Training {arch.name}"
        result = self._score(arch, x, y, title)
        if real is None:
            return result

        with seeded(self.device, self.seed, "subset"):
            rows = as_many(real.y, y)
        on_subset = self._score(arch, real.x[rows], real.y[rows], f"{title} on as many real records")
        longer_trial = replace(self, protocol=self.protocol.for_real_data())
        on_all = longer_trial._score(arch, real.x, real.y, f"{title} on real data")
        return replace(result, real=on_all, real_subset=on_subset)

    def _score(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> Score:
        logits_by_run = self.predictions(arch, x, y, title)
        return score(arch.name, self.protocol.name, logits_by_run, self.test.y, self.test.classes, self.test.owner)


@dataclass(frozen=True)
class _ImageStudents:
    """The networks to train from scratch, and the names of the `TRANSFER_STUDENTS` to train on each encoder."""

    from_scratch: list[Architecture]
    transfer: list[str]


class ImageEvaluator(Evaluator[Coreset]):
    """Gives a score for each transfer student on each encoder, and then one for each network trained from scratch."""

    def scores(self, test_data: Data) -> list[Score]:
        options = self.options
        release = self.release
        recorded = recorded_encoders(release.recipe)

        # Whatever can be refused is refused before the real records are read, which may take long.
        refuse_text_flags(model=options.model, lengths=options.lengths)
        students = self._chosen_students(made_with_encoders=bool(recorded))
        self._refuse_unused_options(students)
        protocol = self._protocol()
        normaliser = self._normaliser()
        with seeded(self.device, "check"):
            for arch in students.from_scratch:
                arch.check(self._image_shape, len(release.classes))
        encoders = []
        if students.transfer:
            encoders = encoders_for(recorded, options.encoder, options.encoder_size, self.device)

        test, real = self._read(test_data)
        scores = []
        for encoder in encoders:
            transfer_trial = TransferTrial(encoder, test, real, options)
            is_matched = any(encoder.is_like(recorded_encoder) for recorded_encoder in recorded)
            for name in students.transfer:
                result = transfer_trial.score_with_baselines(name, release.x, release.y)
                scores.append(replace(result, matched=is_matched))

        scratch_trial = Trial(test, protocol, normaliser, options.runs, self.device, options.seed, options.progress)
        for arch in students.from_scratch:
            scores.append(scratch_trial.score_with_baselines(arch, release.x, release.y, real))
        return scores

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

        students = _ImageStudents(from_scratch=[], transfer=[])
        for item in _listed_archs(arch):
            if isinstance(item, str) and item.strip().lower() in TRANSFER_STUDENTS:
                students.transfer.append(item.strip().lower())
            else:
                students.from_scratch.extend(architectures(item))
        return students

    def _refuse_unused_options(self, students: _ImageStudents) -> None:
        options = self.options
        if students.from_scratch and self.release.multi_label:
            raise InputError("The release has several labels a sample. Score it with --arch probe or finetune.")
        if not students.transfer and (options.encoder is not None or options.encoder_size is not None):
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
