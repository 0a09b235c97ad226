"""The teacher of a release of text. One that stores none gets it from its classes' means, or from its embeddings."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.resynthesis import StatisticsMisfitError
from privateset.models.encoders.images import Sources
from privateset.models.encoders.text import TextEncoder
from privateset.models.hub import named_by_release
from privateset.models.predictors import Predictor
from privateset.models.probe import Probe
from privateset.models.text_head import TextHead, TextReader, listed_sources, probe_layer
from privateset.releases.coreset import Coreset
from privateset.releases.release import GET_ANOTHER, TEACHER
from privateset.releases.text_encoders import Recorded, recorded_encoders
from privateset.system.errors import InputError, reason
from privateset.system.files import StrPath

# What the cosine with a class's mean is multiplied by, so that the probabilities are about as sure as a trained head's.
MEAN_SHARPNESS = 15.0


def has_text_teacher(coreset: Coreset) -> bool:
    spec = coreset.spec
    if len(coreset.classes) < 2 or not recorded_encoders(spec):
        return False
    return bool(coreset.teacher_weights) or "features" in coreset.statistics or spec.has_embeddings


def text_teacher(coreset: Coreset, model: StrPath | None, encoders: Sources | None, device: torch.device) -> Predictor:
    """The teacher with its weights loaded. `model` and `encoders` say where its encoders are, if they are folders."""
    flag = "--model" if coreset.spec.traits.tied_to_text_encoder else "--encoder"
    given = [] if encoders is None else listed_sources(encoders)
    if model is not None:
        given.append(model)
    readers = _readers(recorded_encoders(coreset.spec), given, flag, device)

    head = TextHead(readers, len(coreset.classes))
    try:
        head.load(coreset.teacher_weights or _derived_weights(coreset, readers[0].encoder))
    except RuntimeError as error:  # Torch raises this for a missing, surplus or misshapen weight.
        raise InputError(f"The release's {TEACHER} does not fit its encoders: {reason(error)}. {GET_ANOTHER}") from None
    if not all(weight.isfinite().all() for weight in head.weights().values()):
        raise InputError(f"The release's teacher has weights that are too large. {GET_ANOTHER}")
    return head


def _readers(
    recorded: Sequence[Recorded], given: Sequence[StrPath], flag: str, device: torch.device
) -> list[TextReader]:
    """The very encoders that the release records: those that are `given`, and the others from the hub."""
    names = ",".join(entry["model"] for entry in recorded)
    misfit = InputError(f"The release was made with another encoder. Give {names} with {flag}.")
    loaded = [TextEncoder(source, device, flag) for source in given]
    if not all(any(encoder.is_like(entry) for entry in recorded) for encoder in loaded):
        raise misfit

    readers = []
    for entry in recorded:
        encoder = next((encoder for encoder in loaded if encoder.is_like(entry)), None) or _fetched(entry, flag, device)
        if not encoder.is_like(entry):
            raise misfit
        # The teacher was trained on the release's pooling, whatever the model declares now.
        encoder.pooling = entry["pooling"] or encoder.pooling
        encoder.check_room(min(entry["window"], entry["max_tokens"]) + encoder.specials, GET_ANOTHER)
        readers.append(TextReader(encoder, entry["max_tokens"], entry["window"]))
    return readers


def _fetched(entry: Recorded, flag: str, device: torch.device) -> TextEncoder:
    """A release can name a model on the hub, and can never have a folder read."""
    if entry["model_is_folder"]:
        raise InputError(f"The release was made with an encoder in a folder, {entry['model']}. Give it with {flag}.")
    return TextEncoder(named_by_release(entry["model"], entry["revision"], flag), device, flag)


def _derived_weights(coreset: Coreset, encoder: TextEncoder) -> dict[str, Tensor]:
    if coreset.spec.has_embeddings:
        weight, bias = _probe_on_embeddings(coreset, encoder)
    else:
        weight, bias = _nearest_mean(coreset.statistics["features"], len(coreset.classes), encoder.width)
    return {"head.weight": weight, "head.bias": bias}


def _probe_on_embeddings(coreset: Coreset, encoder: TextEncoder) -> tuple[Tensor, Tensor]:
    _, length, width = coreset.x.shape
    if width != encoder.table.shape[1] or length <= encoder.specials:
        raise InputError(f"The release's embeddings do not fit its encoder. {GET_ANOTHER}")
    encoder.check_room(length, GET_ANOTHER)
    features = encoder.of_embeddings(encoder.unframed(coreset.x))
    return probe_layer(Probe.fitted(features, coreset.y, len(coreset.classes)))


def _nearest_mean(sums: Tensor, classes: int, width: int) -> tuple[Tensor, Tensor]:
    """The classifier by the direction of each class's noised sum, which does not depend on the class's size."""
    if sums.shape != (classes, width):
        raise StatisticsMisfitError("its encoder")
    means = F.normalize(sums)
    middle = means.mean(0)
    weight = MEAN_SHARPNESS * F.normalize(means - middle)
    return weight, -weight @ middle
