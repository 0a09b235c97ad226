"""The classifier that a release of text carries as its teacher: a linear head on one or more frozen encoders."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privateset.models.encoders.images import Sources, split_sources
from privateset.models.encoders.text import WINDOW_TOKENS, TextEncoder
from privateset.models.predictors import PROBE, Predictor
from privateset.models.probe import Probe
from privateset.system.errors import InputError
from privateset.system.files import StrPath

MAX_TEXT_ENCODERS = 2


def listed_sources(sources: Sources) -> list[StrPath]:
    """Return the one or two text encoders that `--encoder` names."""
    names = split_sources(sources)
    if len(names) > MAX_TEXT_ENCODERS:
        raise InputError(f"For text, --encoder must be one name or folder, or two between commas, not {sources!r}.")
    return names


@dataclass(frozen=True)
class TextReader:
    """An `encoder` that reads a text's first `max_tokens` tokens, a `window` of them at a time."""

    encoder: TextEncoder
    max_tokens: int
    window: int = WINDOW_TOKENS

    def features(self, texts: Sequence[str]) -> Tensor:
        """Return the features (N, width) of length 1, on the CPU."""
        return self.encoder.windowed_features(texts, self.max_tokens, self.window)

    def settings(self) -> dict[str, Any]:
        """Return what `recipe.json` records of this reader."""
        return {**self.encoder.settings(), "max_tokens": self.max_tokens, "window": self.window}


def joined_features(readers: Sequence[TextReader], texts: Sequence[str]) -> Tensor:
    """Return each text's features under every reader, end to end."""
    return torch.cat([reader.features(texts) for reader in readers], dim=1)


def probe_layer(probe: Probe) -> tuple[Tensor, Tensor]:
    """Return the weight (classes, D) and the bias of the linear layer that gives a probe's logits."""
    return probe.head[:-1].T.contiguous(), probe(torch.zeros_like(probe.centre)[None])[0]


class TextHead(Predictor):
    """A linear head on the `joined_features` of its `readers`."""

    name = PROBE

    def __init__(self, readers: Sequence[TextReader], classes: int) -> None:
        width = sum(reader.encoder.width for reader in readers)
        self.readers = readers
        self.read = max(reader.max_tokens for reader in readers)
        self.models = [reader.encoder.label for reader in readers]
        self.layout = (width,)
        # The weights are always loaded, so none is drawn.
        self.network = nn.utils.skip_init(nn.Linear, width, classes, device=readers[0].encoder.device)

    def convert(self, records: Sequence[str]) -> Tensor:
        return joined_features(self.readers, records)
