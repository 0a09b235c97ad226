"""The routes by which a release can teach a model, and the training sets of those that go through its teacher."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import torch
from torch import Tensor

from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data
from privateset.datasets.unlabelled.reading import read_unlabelled
from privateset.evaluation.columns import LabelColumn
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.published import as_own_model
from privateset.evaluation.scoring import Score
from privateset.evaluation.teachers import find_teacher
from privateset.models.label_tasks import MultiLabel, SingleLabel
from privateset.models.targets import UNLABELLED_WEIGHT, Targets
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset
from privateset.releases.expansion import expanded
from privateset.releases.teacher import Teacher, has_teacher
from privateset.releases.transfer_set import TransferRequest
from privateset.system.command_options import ALL_ROUTES, SAMPLES, TEACHER, TRANSFER, UNLABELLED, EvaluationOptions
from privateset.system.errors import InputError
from privateset.system.labelling import Modality, folded

# Images (N, C, H, W) as bytes or on 0..1, or texts.
Inputs = Tensor | list[str]

_NO_TEACHER = (
    "The release has no teacher, so only its samples can be scored. Leave out {flag}. A teacher comes with "
    "`distill --preset pretrained`, and with labelled text from `distill` or `generate --method keywords`."
)


@dataclass(frozen=True)
class TaughtSet:
    """Inputs that the teacher has labelled, from which a student learns by one route.

    Attributes:
        route: `TRANSFER` or `UNLABELLED`.
        parts: Any unlabelled records, and then the transfer set. The `targets` are in that order.
    """

    route: str
    parts: Sequence[Inputs]
    targets: Targets

    @property
    def name(self) -> str:
        return "transfer set" if self.route == TRANSFER else "unlabelled records"

    @property
    def image_parts(self) -> list[Tensor]:
        return [part for part in self.parts if isinstance(part, Tensor)]

    @cached_property
    def images(self) -> Tensor:
        """All the images, as bytes."""
        return torch.cat([_as_bytes(part) for part in self.image_parts])

    @property
    def texts(self) -> list[str]:
        return [text for part in self.parts if isinstance(part, list) for text in part]

    def for_column(self, column: LabelColumn) -> "TaughtSet":
        """The same texts, with the targets of one label column."""
        return replace(self, targets=column.of_targets(self.targets))

    def score(self, train: Callable[[Targets], Score]) -> Score:
        """Score this route. Soft labels carry accuracy by themselves, so the same student also gets hard ones.

        `train` trains a student on the set's inputs towards the targets that it is given, and scores it.
        """
        size = len(self.parts[0])
        hard_labels = replace(train(self.targets.without_logits()), route=self.route, size=size)
        return replace(train(self.targets), route=self.route, size=size, hard_labels=hard_labels)


class Routes:
    """The routes that one call of `evaluate` scores, with the teacher that they need.

    A route that the user asked for is scored or refused. One that is there by default is left out, with a note, if the
    teacher cannot be had.

    Attributes:
        teacher: The release's teacher, once `load_teacher` has found it.
    """

    def __init__(
        self, release: Coreset, options: EvaluationOptions, features: FeatureCache, teacher: Teacher | None = None
    ) -> None:
        self._release = release
        self._options = options
        self._features = features
        self._names = _chosen_routes(release, options)
        self._were_asked_for = options.routes is not None or options.unlabelled is not None
        self.teacher = teacher

    def __contains__(self, route: str) -> bool:
        return route in self._names

    @property
    def teach_students(self) -> bool:
        """Whether any student learns from the teacher's logits."""
        return TRANSFER in self or UNLABELLED in self

    @property
    def train_students(self) -> bool:
        return SAMPLES in self or self.teach_students

    @property
    def need_teacher(self) -> bool:
        return not self._names <= _routes_without_teacher(self._release)

    def keep_to_samples_by_default(self) -> None:
        """Leave out the teacher's routes, unless they were asked for."""
        if self.need_teacher and not self._were_asked_for:
            self._names = _routes_without_teacher(self._release)
            holder_log.warning(f"The release also has a teacher. Add --routes {ALL_ROUTES} to score its routes.")

    def load_teacher(self, device: torch.device) -> None:
        """Load the teacher, if a route needs it."""
        if self.teacher is not None or not self.need_teacher:
            return
        with self._leaving_out(self._names - _routes_without_teacher(self._release), "The teacher is not scored."):
            self.teacher = find_teacher(self._release, self._options.model, self._options.encoder, device)

    @contextmanager
    def _leaving_out(self, routes: Collection[str], note: str) -> Iterator[None]:
        """If the block is refused, go on without these `routes`, unless they were asked for."""
        try:
            yield
        except InputError as error:
            if self._were_asked_for:
                raise
            holder_log.warning(f"{note} {error}")
            self._names = self._names - set(routes)

    def as_samples(self, score: Score) -> Score:
        """Mark a student's score as that of the samples."""
        return replace(score, route=SAMPLES, size=len(self._release))

    def as_teachers(self, score: Score) -> Score:
        """Mark a score as the loaded teacher's own."""
        assert self.teacher is not None
        return as_own_model(score, self.teacher.predictor(None, None, None))

    def teacher_logits(self, inputs: Inputs) -> Tensor:
        """The loaded teacher's logits (N, classes)."""
        assert self.teacher is not None
        predictor = self.teacher.predictor(None, None, None)
        return predictor.logits(self._features.converted(predictor, inputs))

    def taught_sets(self, test: Records, reading: ReadOptions) -> list[TaughtSet]:
        """The training set of each route that goes through the teacher. None holds a `test` record."""
        if not self.teach_students:
            return []
        records = None
        if UNLABELLED in self:
            records = _read_beside(test, self._options.unlabelled, reading)

        sets = []
        with self._leaving_out({TRANSFER}, "No transfer set is scored."):
            samples, logits = self._transfer_set()
            weights = torch.ones(len(logits))
            if TRANSFER in self:
                sets.append(TaughtSet(TRANSFER, [samples], self._targets(logits, weights)))
            if records is not None:
                logits = torch.cat([self.teacher_logits(records), logits])
                weights = torch.cat([torch.full((len(records),), UNLABELLED_WEIGHT), weights])
                sets.append(TaughtSet(UNLABELLED, [records, samples], self._targets(logits, weights)))
        return sets

    def _transfer_set(self) -> tuple[Inputs, Tensor]:
        """The samples and the logits of the set that `expand` writes by default, or of a release that is one."""
        transfer = self._release
        if not transfer.spec.is_transfer_set:
            assert self.teacher is not None
            transfer = expanded(self.teacher, TransferRequest(seed=self._options.seed, progress=self._options.progress))
        assert transfer.logits is not None
        samples = transfer.x if transfer.texts is None else transfer.texts
        return samples, transfer.logits

    def _targets(self, logits: Tensor, weights: Tensor) -> Targets:
        task = MultiLabel() if self._release.multi_label else SingleLabel()
        return Targets(task.predictions(logits).long(), logits, weights)


def _routes_without_teacher(release: Coreset) -> set[str]:
    """A transfer set carries the teacher's logits, and has no other samples."""
    return {TRANSFER} if release.spec.is_transfer_set else {SAMPLES}


def _chosen_routes(release: Coreset, options: EvaluationOptions) -> set[str]:
    """The routes that `--routes` names, or else all that the release and `--unlabelled` allow."""
    possible = _routes_without_teacher(release)
    if has_teacher(release):
        possible |= {TRANSFER, TEACHER}
    if options.unlabelled is not None:
        if TEACHER not in possible:
            raise InputError(_NO_TEACHER.format(flag="--unlabelled"))
        possible.add(UNLABELLED)
    if options.routes is None or ALL_ROUTES in options.routes:
        return possible

    named = set(options.routes)
    if SAMPLES in named - possible:
        raise InputError(f"The release is a transfer set, whose samples are the route {TRANSFER}. Give that one.")
    if named - possible and TEACHER not in possible:
        raise InputError(_NO_TEACHER.format(flag="--routes"))
    if (UNLABELLED in named) != (UNLABELLED in possible):
        raise InputError(f"The route {UNLABELLED} and --unlabelled DATA go together. Give both, or neither.")
    return named


def _read_beside(test: Records, data: Data, reading: ReadOptions) -> Inputs:
    """Read the unlabelled records, and leave out those that are in `test`: to train on them would flatter the score."""
    is_text = test.modality == Modality.TEXT
    records = read_unlabelled(data, reading, () if is_text else test.shape)
    tested = set(_contents(list(test.texts) if is_text else test.x))
    is_kept = [content not in tested for content in _contents(records)]
    kept = sum(is_kept)
    if not kept:
        raise InputError("Every record of --unlabelled is also in --test, which would flatter the score. Give others.")
    if kept == len(records):
        return records

    holder_log.warning(
        f"{len(records) - kept:,} records of --unlabelled are also in --test. Only the other {kept:,} are used."
    )
    if isinstance(records, Tensor):
        return records[torch.tensor(is_kept)]
    return list(compress(records, is_kept))


def _contents(inputs: Inputs) -> Iterator[bytes]:
    """What makes each input the same as another: its pixels, or its words in any letter case."""
    if isinstance(inputs, Tensor):
        return (image.tobytes() for image in _as_bytes(inputs).numpy())
    return (" ".join(folded(text).split()).encode() for text in inputs)


def _as_bytes(images: Tensor) -> Tensor:
    if images.dtype == torch.uint8:
        return images
    return images.clamp(0, 1).mul_(255).round_().byte()
