"""Scoring a release of images: which students are trained on it, and how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from privateset.datasets.copies import without_overlap
from privateset.datasets.reading import Data, read_like
from privateset.evaluation.evaluator import Evaluator
from privateset.evaluation.scoring import Score
from privateset.evaluation.scratch import Trial
from privateset.evaluation.transfer import PROBE, TRANSFER_STUDENTS, TransferTrial, encoders_for
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.augment import parse_operations
from privateset.models.encoders.images import recorded_encoders
from privateset.models.training import Normaliser, Protocol, protocol_for
from privateset.privacy.records import Records
from privateset.privacy.stages import is_number
from privateset.releases.coreset import Coreset
from privateset.system.devices import seeded
from privateset.system.errors import InputError, refuse_text_flags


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
