"""A release's teacher: the private classifier that travels with its samples.

Whatever the teacher labels is post-processing, and costs no ε.
"""

from collections.abc import Mapping
from pathlib import Path

import torch

from privateset.methods.pretrained.teacher import teacher_weights
from privateset.methods.resynthesis import StatisticsMisfitError
from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources, load_recorded
from privateset.models.predictors import ImageHead, Predictor
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model
from privateset.releases.release import GET_ANOTHER, STATISTICS, TEACHER
from privateset.releases.sites import image_settings_of, image_statistics
from privateset.releases.text_teacher import has_text_teacher, text_teacher
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath


class Teacher(Model):
    """The classifier of a release of samples. `load_model` gives one, and saving it writes that whole release.

    Attributes:
        coreset: The release that it belongs to.
    """

    def __init__(self, coreset: Coreset, predictor: Predictor) -> None:
        super().__init__(predictor.weights(), coreset.statement, coreset.recipe, predictor)
        self.keep_spec(coreset.spec)
        self.coreset = coreset

    def __repr__(self) -> str:
        return f"<Teacher for {len(self.classes)} classes, ε = {self.epsilon:g}>"

    @property
    def classes(self) -> list[str]:
        return list(self.coreset.classes)

    @property
    def image_shape(self) -> list[int]:
        return [] if self.spec.is_text else list(self.coreset.x.shape[1:])

    def _loaded_predictor(
        self, arch: Arch | None, model: StrPath | None, encoders: Sources | None, device: torch.device
    ) -> Predictor:
        _refuse_arch(arch)
        return _predictor_of(self.coreset, model, encoders, device)

    def write_contents(self, folder: Path, warning: Mapping[str, str]) -> None:
        self.coreset.write_contents(folder, warning)

    def readme_header(self) -> str:
        return self.coreset.readme_header()

    def readme_opening(self) -> str:
        return self.coreset.readme_opening()

    def readme_instructions(self) -> str:
        return self.coreset.readme_instructions()


def has_teacher(coreset: Coreset) -> bool:
    """Whether the release stores a teacher, or the noised values that one follows from."""
    spec = coreset.spec
    if spec.is_text:
        return has_text_teacher(coreset)
    has_encoders = spec.settings.encoders or image_settings_of(coreset.recipe["settings"])
    return bool(has_encoders and (coreset.teacher_weights or coreset.statistics))


def teacher_of(
    coreset: Coreset,
    *,
    arch: Arch | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    device: str | torch.device | None = None,
) -> Teacher:
    """Load a release's teacher. The keywords are those of `load_model`.

    Raises:
        InputError: The release has no teacher, or the keywords do not fit it.
    """
    if not has_teacher(coreset):
        raise InputError(
            "The release holds samples and no model. A teacher comes with `distill --preset pretrained`, and with "
            "labelled text from `distill` or `generate --method keywords`. Train on the samples as its README.md shows."
        )
    _refuse_arch(arch)
    return Teacher(coreset, _predictor_of(coreset, model, encoder, choose_device(device or "auto")))


def _refuse_arch(arch: Arch | None) -> None:
    if arch is not None:
        raise InputError("A teacher is a linear head on its release's own encoders. Leave out --arch.")


def _predictor_of(coreset: Coreset, model: StrPath | None, encoders: Sources | None, device: torch.device) -> Predictor:
    try:
        with seeded(device, "load"):
            if coreset.spec.is_text:
                return text_teacher(coreset, model, encoders, device)
            return _image_teacher(coreset, model, encoders, device)
    except StatisticsMisfitError as misfit:
        raise InputError(f"The release's {STATISTICS} does not fit {misfit}. {GET_ANOTHER}") from None


def _image_teacher(
    coreset: Coreset, model: StrPath | None, encoders: Sources | None, device: torch.device
) -> Predictor:
    if model is not None:
        raise InputError("The release is for images, and --model is for text. Leave it out.")
    settings = coreset.spec.settings.to_json()
    common = image_settings_of(settings) or settings
    weights = coreset.teacher_weights
    if not weights:
        statistics = image_statistics(coreset.statistics, settings, coreset.classes)
        weights = teacher_weights(statistics, len(common["encoders"]))

    head = ImageHead(load_recorded(common, encoders, device), len(coreset.classes))
    try:
        head.load(weights)
    except RuntimeError as error:  # Torch raises this for a missing, surplus or misshapen weight.
        raise InputError(f"The release's {TEACHER} does not fit its encoders: {reason(error)}. {GET_ANOTHER}") from None
    return head
