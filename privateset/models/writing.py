"""What is asked of a model that writes, whether local or on a server, and how its replies become texts."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

# A model is given up on after this many tries in a row that give no whole text.
TRIES = 3
# That holds only while more than this share of the texts is missing. Among many texts, a few may fail by chance.
_MAX_SHARE_MISSING_BY_CHANCE = 0.25
# No text is asked for more often than this.
MAX_TRIES = 10

# The marks that can end a sentence, in several scripts.
STOPS = ".!?…。！？।؟"
_SENTENCE_END = re.compile(
    # A full stop, unless it follows a title, an initial or a list's number, and then perhaps a closing mark.
    r"(?<!\b(?:Mr|Ms|Dr|St|vs))(?<!\bMrs)(?<!\b[^\W\d])(?<!^\d)(?<!\s\d)\.[\"”')]?(?= |$)"
    # Or the last of a run of other marks.
    r"|[!?。！？।؟][\"”')]?(?![!?])"
)
# A model's refusal to write. It must not match a customer's "I'm sorry, but I can't log in", which is a text.
_REFUSAL = re.compile(
    r"(?i)\bas an ai\b|\bI(?: can(?:no|['’])t| can not| won['’]t| will not|(?:['’]m| am) (?:unable|not able) to) "
    r"(?:assist|comply|help (?:you )?with (?:that|this)|fulfil+ (?:that|this|the|your) request"
    r"|(?:provide|generate|create|write|produce) (?:that\W*$|(?:\w+ ){0,4}(?:content|texts?|examples?)\b))"
)

# Whatever a text is written from, such as a prompt or a class number.
_Request = TypeVar("_Request")


@dataclass(frozen=True)
class Prompt:
    """A request for one text.

    Attributes:
        text: The instruction.
        tokens: The most tokens to write.
        opening: The words that the text must start with, if any.
        pattern: The same request as a list of examples, for a small local model to continue with one line.
        words: Words that a local model is nudged to use.
    """

    text: str
    tokens: int
    opening: str = ""
    pattern: str = ""
    words: tuple[str, ...] = ()


class Line(str):
    """A text that continued a pattern.

    Attributes:
        negative_log_likelihood: In nats per token, by the model's unadjusted logits.
    """

    negative_log_likelihood = 0.0


class Fragment(str):
    """A text that was cut off before its first sentence ended."""


class Writer(Protocol):
    """A model that writes texts.

    Attributes:
        batch: How many prompts `write` should be given at once.
    """

    batch: int

    def write(self, prompts: Sequence[Prompt], temperature: float) -> list[str]:
        """Return one tidy text for each prompt, with its opening. A text is empty if the model wrote nothing."""


def is_whole(text: str) -> bool:
    """Whether a text is neither empty nor a fragment."""
    return bool(text) and not isinstance(text, Fragment)


def retry(
    write: Callable[[Sequence[_Request]], list[str]], asks: Sequence[_Request], fit: Callable[[str], bool]
) -> list[str]:
    """Return a text for each of `asks`, calling `write` again for those that are not whole or that `fit` rejects.

    When the tries run out, a text may still be a fragment or empty. It is never one that `fit` rejected.
    """
    texts = [""] * len(asks)
    failures_in_a_row = 0
    for _ in range(MAX_TRIES):
        missing = [index for index, text in enumerate(texts) if not is_whole(text)]
        if not missing:
            break
        if failures_in_a_row >= TRIES and len(missing) > _MAX_SHARE_MISSING_BY_CHANCE * len(asks):
            break

        replies = write([asks[index] for index in missing])
        for index, reply in zip(missing, replies, strict=True):
            if reply and fit(reply):
                texts[index] = reply
        if any(is_whole(texts[index]) for index in missing):
            failures_in_a_row = 0
        else:
            failures_in_a_row += 1
    return texts


def without_reasoning(reply: str) -> str:
    """Remove what a reasoning model thought aloud between <think> tags.

    Either tag may be missing: the model's template may have opened it, or the limit on tokens may have come first.
    """
    after_reasoning = reply.rpartition("</think>")[2]
    return after_reasoning.partition("<think>")[0]


def tidy(reply: str, cut: bool) -> str:
    """Turn a reply into one line of printable text. A refusal, or a reply without a letter or digit, gives "".

    A reply that was `cut` off loses its broken sentence. If it has no other sentence, it loses only its broken word,
    and becomes a `Fragment`.
    """
    text = _unquoted(_as_one_line(reply))
    if not _has_letter_or_digit(text) or _REFUSAL.search(text):
        return ""
    if not cut:
        return text

    last_sentence_end = max((match.end() for match in _SENTENCE_END.finditer(text)), default=0)
    whole_sentences = text[:last_sentence_end]
    if _has_letter_or_digit(whole_sentences):
        return whole_sentences
    whole_words = text.rpartition(" ")[0]
    return Fragment(whole_words or text)


def _as_one_line(reply: str) -> str:
    printable = "".join(character for character in reply if character.isspace() or _is_printable(character))
    without_breaks = re.sub(r"<br ?/?>", " ", printable)
    return " ".join(without_breaks.split())


def _is_printable(character: str) -> bool:
    """Whether a character is no control character, no lone surrogate and no mark of a failed decoding."""
    return unicodedata.category(character) not in ("Cc", "Cs") and character != "\N{REPLACEMENT CHARACTER}"


def _unquoted(text: str) -> str:
    """Remove quotation marks that enclose the whole text, or an opening one that is never closed."""
    if not text.startswith('"'):
        return text
    inside = text[1:].removesuffix('"')
    if '"' not in inside:
        return inside.strip()
    if text.count('"') % 2 == 1:
        return text[1:].lstrip()
    return text


def _has_letter_or_digit(text: str) -> bool:
    return any(character.isalnum() for character in text)
