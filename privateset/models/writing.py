"""What is asked of a model that writes, and how its replies become texts."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

TRIES = 3
_Ask = TypeVar("_Ask")


@dataclass(frozen=True)
class Prompt:
    """An instruction, the most tokens to write, and perhaps the words that the text must open with."""

    text: str
    tokens: int
    opening: str = ""


class Writer(Protocol):
    # How many prompts `write` should be given at once.
    batch: int

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        """One tidy text a prompt, with its opening. It is empty if the model wrote nothing."""


def insist(write: Callable[[Sequence[_Ask]], list[str]], asks: Sequence[_Ask]) -> list[str]:
    """`write`'s texts, asking again for those that come back empty, up to `TRIES` times in all."""
    texts = [""] * len(asks)
    for _ in range(TRIES):
        if rows := [row for row, text in enumerate(texts) if not text]:
            for row, text in zip(rows, write([asks[row] for row in rows]), strict=True):
                texts[row] = text
    return texts


def without_reasoning(reply: str) -> str:
    """A reasoning model thinks aloud first. Its template may have opened the tag, and its limit may cut it short."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def tidy(reply: str, cut: bool) -> str:
    """One line of printable text. A `cut` reply loses its broken word, or its broken sentence if that is short."""
    kept = (c for c in reply if c.isspace() or (unicodedata.category(c) not in ("Cc", "Cs") and c != "\ufffd"))
    text = " ".join(re.sub(r"<br ?/?>", " ", "".join(kept)).split())
    if text.startswith('"') and text.count('"') == 1 + text[1:].endswith('"'):
        text = text.strip('" ')
    elif text.startswith('"') and text.count('"') % 2:
        text = text[1:].lstrip()
    if cut and not text.endswith((".", "!", "?")):
        end = max(text.rfind(f"{stop} ") for stop in ".!?") + 1
        text = text[:end] if end >= 0.75 * len(text) else text.rpartition(" ")[0] or text
    return text if any(map(str.isalnum, text)) else ""
