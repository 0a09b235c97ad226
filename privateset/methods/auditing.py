"""What the one-run audit offers a method, and what the method declares so that it can be audited."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from privateset.system.options import MAX_CLASSES

# The attack does not weaken with fewer steps, since the same ε is spread over them.
AUDIT_STEPS = 4
# The attack gains most when every canary is in every batch, and there are never this many canaries.
AUDIT_BATCH_SIZE = 2 * MAX_CLASSES
CANARY_WORDS = 6  # The length of a canary that is a text.
CANARY_TEMPLATE = "w0 {label}"  # A prompt that the audit's invented language model can read.


class AuditKit(Protocol):
    """The number of canaries, each in a class of its own, and small models with random weights that can read them."""

    @property
    def canaries(self) -> int: ...

    def text_models(self) -> tuple[Path, Path]:
        """The folders of a language model and of a text encoder."""

    def image_encoder(self) -> Path:
        """The folder of an image encoder."""


@dataclass(frozen=True)
class AuditCase:
    """The options that a method is audited with.

    A method that `releases_words` from the records gets canaries with a word that all share, which it should find,
    and a word of their own, which it must never find.
    """

    options: Mapping[str, object]
    releases_words: bool = False
