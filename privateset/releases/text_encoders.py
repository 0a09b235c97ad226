"""What a recipe records of the encoders under a teacher of text."""

from collections.abc import Mapping
from typing import Any

from privateset.models.encoders.text import READ_TOKENS
from privateset.releases.schema import Recipe

# An entry of `teacher_encoders` in `recipe.json`, whose values are JSON of several types.
Recorded = Mapping[str, Any]


def recorded_encoders(spec: Recipe) -> list[Recorded]:
    """The teacher's encoders. Unless the recipe lists them, it has the one that the samples were made with.

    The pooling is None where the recipe leaves it to the model.
    """
    settings = spec.settings.to_json()
    if "teacher_encoders" in settings:
        return settings["teacher_encoders"]
    if spec.traits.tied_to_text_encoder:
        tokens = spec.preprocessing.max_tokens or READ_TOKENS
        return [
            {"revision": None, **settings, "pooling": spec.settings.pooling, "max_tokens": tokens, "window": tokens}
        ]
    if "encoder" not in settings:
        return []
    recorded = {
        "model": spec.settings.encoder,
        "model_is_folder": spec.settings.encoder_is_folder,
        "revision": spec.settings.encoder_revision,
        "fingerprint": spec.settings.encoder_fingerprint,
        "pooling": None,
        "max_tokens": READ_TOKENS,
        "window": READ_TOKENS,
    }
    if "encoder_weights" in settings:
        recorded["weights"] = spec.settings.encoder_weights
    return [recorded]
