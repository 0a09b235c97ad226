"""The teacher of a release of text."""

import torch
import torch.nn.functional as F

from privateset.models.encoders.images import Sources
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.hub import named_by_release
from privateset.models.predictors import EncoderHead, Predictor
from privateset.releases.coreset import Coreset
from privateset.system.files import StrPath


def has_text_teacher(coreset: Coreset) -> bool:
    return len(coreset.classes) > 1 and "features" in coreset.statistics


def text_teacher(coreset: Coreset, model: StrPath | None, encoders: Sources | None, device: torch.device) -> Predictor:
    """The teacher with its weights loaded. `model` and `encoders` say where its encoders are, if they are folders."""
    settings = coreset.spec.settings
    source = model or encoders or named_by_release(settings.encoder, settings.encoder_revision, "--encoder")
    head = EncoderHead(TextEncoder(str(source), device, "--encoder"), READ_TOKENS, len(coreset.classes))
    means = F.normalize(coreset.statistics["features"])
    head.load({"head.weight": means - means.mean(0), "head.bias": torch.zeros(len(means))})
    return head
