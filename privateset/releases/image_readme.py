"""The instructions in the README of a release of images. Their code gets the package's own constants."""

from typing import TYPE_CHECKING

from privateset.models import views
from privateset.models.encoders.images import recorded_encoders
from privateset.models.probe import RIDGE_PENALTY
from privateset.models.targets import UNLABELLED_WEIGHT
from privateset.releases.sample_files import picture_stride
from privateset.releases.transfer_size import VIEWS_AT_ONCE, default_images
from privateset.rendering import readme

if TYPE_CHECKING:
    from privateset.releases.coreset import Coreset


def image_instructions(coreset: "Coreset") -> str:
    spec = coreset.spec
    encoders = recorded_encoders(coreset.recipe)
    encoder_side = encoders[0]["side"] if encoders else None
    _, channels, height, width = coreset.x.shape
    facts = readme.ImageFacts(
        channels=channels,
        height=height,
        width=width,
        encoder_side=encoder_side,
        multi_label=spec.multi_label,
        has_statistics=bool(coreset.statistics),
        teacher=bool(encoders and coreset.teacher_weights),
        is_transfer_set=spec.is_transfer_set,
        has_own_scale=bool(spec.preprocessing.range or spec.preprocessing.bands),
        picture_stride=picture_stride(len(coreset)),
    )
    code = readme.TransferCode(
        views={name: value for name, value in vars(views).items() if isinstance(value, int | float)},
        transfer_images=default_images(coreset.x, encoder_side or 0),
        views_at_once=VIEWS_AT_ONCE,
        ridge_penalty=RIDGE_PENALTY,
        unlabelled_weight=UNLABELLED_WEIGHT,
    )
    return readme.image_instructions(facts, code)
