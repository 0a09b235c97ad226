"""What is asked of a model that writes, and how its replies become texts."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

# A model is given up on after `TRIES` tries in a row that give nothing, or after `MOST_TRIES` in all.
TRIES, MAX_TRIES = 3, 10
STOPS = ".!?…。！？।؟"
_SENTENCE_END = re.compile(
    r"(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\b[^\W\d])(?<!^\d)(?<!\s\d)\.[\"”')]?(?= |$)|[!?。！？।؟][\"”')]?(?![!?])"
)
# A model's refusal to write. A customer's "I'm sorry, but I can't log in" is a text.
_REFUSAL = re.compile(
    r"(?i)\bas an ai\b|\bI(?: can(?:no|['’])t| can not| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:assist|comply|help (?:you )?with (?:that|this)|fulfil+ (?:that|this|the|your) request"
    r"|(?:provide|generate|create|write|produce) (?:that\W*$|(?:\w+ ){0,4}(?:content|texts?|examples?)\b))"
)
_Ask = TypeVar("_Ask")


@dataclass(frozen=True)
class Prompt:
    """An instruction, the most tokens to write, and perhaps the words that the text must open with.

    A `pattern` says the same by examples, for a small model to continue with one line. It is nudged to use `words`.
    """

    text: str
    tokens: int
    opening: str = ""
    pattern: str = ""
    words: tuple[str, ...] = ()


class Line(str):
    """A text that followed a pattern. `surprise` is the model's own, in nats a token, without the nudges."""

    surprise = 0.0


class Fragment(str):
    """A text that was cut off before its first sentence ended."""


class Writer(Protocol):
    # How many prompts `write` should be given at once.
    batch: int

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        """One tidy text a prompt, with its opening. It is empty if the model wrote nothing."""


def is_whole(text: str) -> bool:
    return bool(text) and not isinstance(text, Fragment)


def retry(write: Callable[[Sequence[_Ask]], list[str]], asks: Sequence[_Ask], fit: Callable[[str], bool]) -> list[str]:
    """`write`'s texts, asking again for those that are not whole and `fit`. One may stay a fragment, or empty."""
    texts, failures = [""] * len(asks), 0
    for _ in range(MAX_TRIES):
        rows = [row for row, text in enumerate(texts) if not is_whole(text)]
        # Among several, a few may fail by chance.
        if not rows or (failures >= TRIES and len(rows) * 4 > len(asks)):
            break
        for row, text in zip(rows, write([asks[row] for row in rows]), strict=True):
            texts[row] = text if text and fit(text) else texts[row]
        failures = 0 if any(is_whole(texts[row]) for row in rows) else failures + 1
    return texts


def without_reasoning(reply: str) -> str:
    """A reasoning model thinks aloud first. Its template may have opened the tag, and its limit may cut it short."""
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def tidy(reply: str, cut: bool) -> str:
    """One line of printable text. A `cut` reply loses its broken sentence or, if it has no other, its broken word."""
    kept = (c for c in reply if c.isspace() or (unicodedata.category(c) not in ("Cc", "Cs") and c != "\ufffd"))
    text = " ".join(re.sub(r"<br ?/?>", " ", "".join(kept)).split())
    if text.startswith('"') and text.count('"') == 1 + text[1:].endswith('"'):
        text = text.strip('" ')
    elif text.startswith('"') and text.count('"') % 2:
        text = text[1:].lstrip()
    if not any(map(str.isalnum, text)) or _REFUSAL.search(text):
        return ""
    if not cut:
        return text
    end = max((found.end() for found in _SENTENCE_END.finditer(text)), default=0)
    return text[:end] if any(map(str.isalnum, text[:end])) else Fragment(text.rpartition(" ")[0] or text)
