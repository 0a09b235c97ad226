"""The instructions in the README of a release of text. Its code reads the models' names from `recipe.json`."""

from typing import TYPE_CHECKING

from privateset.methods.text import word_lists
from privateset.models.encoders.pooling import MEAN, POOLINGS
from privateset.models.probe import RIDGE_PENALTY
from privateset.models.targets import UNLABELLED_WEIGHT
from privateset.releases.schema import Recipe
from privateset.releases.text_encoders import recorded_encoders
from privateset.rendering import readme

if TYPE_CHECKING:
    from privateset.releases.coreset import Coreset


def text_instructions(coreset: "Coreset") -> str:
    """How to use the release by each route that it has, with nothing of this package."""
    spec = coreset.spec
    return readme.text_instructions(
        preset=spec.settings.preset if spec.has_embeddings else None,
        pooling_code=POOLINGS[spec.settings.pooling].source,
        has_statistics=bool(coreset.statistics),
        has_labels=len(coreset.classes) > 1,
        multi_label=spec.multi_label,
        is_transfer_set=spec.is_transfer_set,
        teacher=_teacher_code(spec) if coreset.teacher_weights else None,
    )


def _places_in_recipe(spec: Recipe, index: int) -> tuple[str, str]:
    """Expressions for the name and the revision of one of the teacher's encoders."""
    if spec.settings.teacher_encoders:
        entry = f'settings["teacher_encoders"][{index}]'
        return f'{entry}["model"]', f'{entry}["revision"]'
    if spec.traits.tied_to_text_encoder:
        return 'settings["model"]', 'settings.get("revision")'
    return 'settings["encoder"]', 'settings.get("encoder_revision")'


def _teacher_code(spec: Recipe) -> readme.TextTeacherCode:
    recorded = recorded_encoders(spec)
    encoders = []
    for index, entry in enumerate(recorded):
        name, revision = _places_in_recipe(spec, index)
        pooling = POOLINGS[entry["pooling"] or MEAN].source
        encoders.append(readme.TextEncoderCode(name, revision, entry["window"], entry["max_tokens"], pooling))
    return readme.TextTeacherCode(
        encoders=encoders,
        has_folder=any(entry["model_is_folder"] for entry in recorded),
        lists=word_lists.default_count(len(spec.settings.word_pools)),
        list_lengths=word_lists.LIST_LENGTHS,
        ridge_penalty=RIDGE_PENALTY,
        unlabelled_weight=UNLABELLED_WEIGHT,
    )
