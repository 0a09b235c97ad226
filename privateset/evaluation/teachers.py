"""Loading a release's teacher for a command whose `--encoder` and `--model` may also name other models."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from privateset.models.encoders.images import (
    ImageEncoder,
    Sources,
    load_encoders,
    recorded_encoders,
    recorded_sources,
    split_sources,
)
from privateset.models.predictors import ImageHead
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.releases.teacher import Teacher, has_teacher, teacher_of
from privateset.system.errors import InputError
from privateset.system.files import StrPath


@dataclass(frozen=True)
class ReleaseAndTeacher:
    """A release, with its teacher if it has one that could be loaded.

    Attributes:
        why_no_teacher: Why the release's teacher could not be loaded, if it has one.
    """

    release: Coreset | Model
    teacher: Teacher | None = None
    why_no_teacher: str | None = None


def with_teacher(
    release: Coreset | Model, model: StrPath | None, encoder: Sources | None, device: torch.device
) -> ReleaseAndTeacher:
    """Load a release's teacher if that can be done. A teacher that is loaded already stands for its whole release."""
    if isinstance(release, Teacher):
        return ReleaseAndTeacher(release.coreset, release)
    if isinstance(release, Model) or not has_teacher(release):
        return ReleaseAndTeacher(release)
    try:
        return ReleaseAndTeacher(release, find_teacher(release, model, encoder, device))
    except InputError as error:
        return ReleaseAndTeacher(release, why_no_teacher=str(error))


def find_teacher(release: Coreset, model: StrPath | None, encoder: Sources | None, device: torch.device) -> Teacher:
    """Load the teacher with those of the given models that are its own, and with the rest from the hub.

    Raises:
        InputError: One of its encoders is neither given nor on the hub, or the teacher is damaged.
    """
    if release.spec.is_text:
        return _text_teacher(release, model, encoder, device)
    return teacher_of(release, encoder=_image_sources(release, encoder), device=device)


def image_encoders_of(teacher: Teacher | None) -> Sequence[ImageEncoder]:
    """The image encoders that a teacher has loaded, in the release's order."""
    predictor = None if teacher is None else teacher.predictor(None, None, None)
    return predictor.encoders if isinstance(predictor, ImageHead) else ()


def _text_teacher(release: Coreset, model: StrPath | None, encoder: Sources | None, device: torch.device) -> Teacher:
    """Either flag may name the teacher's encoder, or a model that has nothing to do with it."""
    for given_model, given_encoder in ((model, encoder), (None, encoder), (model, None)):
        if given_model is not None or given_encoder is not None:
            with suppress(InputError):
                return teacher_of(release, model=given_model, encoder=given_encoder, device=device)
    return teacher_of(release, device=device)


def _image_sources(release: Coreset, given: Sources | None) -> list[StrPath] | None:
    """Where each of the teacher's encoders is: at a `given` source if it is that encoder, and otherwise on the hub."""
    if given is None:
        return None
    own_encoders = recorded_encoders(release.recipe)
    given_encoders = load_encoders(given, own_encoders[0]["side"], torch.device("cpu"))
    candidates = list(zip(split_sources(given), given_encoders, strict=True))

    sources: list[StrPath] = []
    for recorded in own_encoders:
        matches = [source for source, encoder in candidates if encoder.is_like(recorded)]
        sources += matches[:1] or recorded_sources([recorded])
    return sources
