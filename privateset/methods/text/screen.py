"""What no released text may hold: people's names, offensive words, the holder's own list, and placeholders."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from privateset.methods.text.terms import FILLERS, words_of
from privateset.models.names import name_spans, plain_word
from privateset.models.pretrained import library
from privateset.system.errors import InputError

# The faults that a text can have, in the words of the summary.
BLOCKED = "a word of --block"
NAME = "a name"
PLACEHOLDER = "a placeholder"
OFFENSIVE = "an offensive word"
MAX_EXAMPLES_SHOWN = 10

# Entries in the list of offensive words that a clinic, a factory or a support desk uses in earnest.
TERMS_OF_WORK = (
    *("anal", "anus", "clitoris", "ejaculation", "fecal", "genitals", "intercourse", "nipple", "nipples", "orgasm"),
    *("penis", "pubes", "rectum", "semen", "sex", "vagina", "vulva", "rape", "incest", "undressing", "xx", "xxx"),
    *("bs", "mf", "butt", "escort", "hoe", "snatch", "vibrator", "retard", "retarded", "scissoring", "pegging"),
    *("domination", "bastardized", "hard core", "hardcore", "tied up", "strap on", "girl on", "suck", "nude"),
)
_PLACEHOLDER = re.compile(
    r"""
    \[(?![^\]]*\d|\w{1,4}/\w{1,3}\])          # [Name], but not a number or a unit, as in [3.5] and [mg/dL]
    | [{}]                                    # {email}
    | </?[A-Za-z][A-Za-z_ '/-]*(?<![ ])>      # <phone>, but not the signs in "<5 and >2"
    | __ | \*\*                               # a blank to fill in, or Markdown
    | (?<!\d,)\b[Xx]{3,}\b | \bXYZ\b          # XXXX, but not the karyotype 47,XXX
    | (?i:\((?:insert|your|name)\b|lorem[ ]ipsum)
    """,
    re.VERBOSE,
)
_GAP = " 0 "  # Stands where a name was, so that the words on its two sides make no phrase.


def _plain_words(text: str) -> list[str]:
    return [plain_word(word).removesuffix("'s") for word in words_of(text)]


def _padded(text: str) -> str:
    """The plain words with a space round each, so that `in` matches only whole words."""
    return f" {' '.join(_plain_words(text))} "


def _words_to_block(entry: str) -> list[str]:
    """Each word of a name could be released alone, so each is blocked. Only initials and words like "of" are not."""
    words = _plain_words(entry)
    telling = [word for word in words if word not in FILLERS and not (len(word) == 1 and word.isascii())]
    return telling or [" ".join(words)]


def _refuse_blocked_in_public(blocked: Sequence[str], public: Sequence[str]) -> None:
    padded_entries = {entry: _padded(entry) for entry in blocked}
    for text in public:
        padded_text = _padded(text)
        for entry, padded_entry in padded_entries.items():
            if padded_entry in padded_text:
                raise InputError(
                    f"--block has {entry!r}, and {text[:80]!r} would publish it. Class names, --about, --template, "
                    "--describe and --examples are published as they are, so change that one, or take the entry out of "
                    "--block."
                )


class Screen:
    """Judges texts and terms. Words match in any letter case, with or without accents, and with 's too.

    `blocked` wins over `allowed`. `public` are texts that are published anyway, such as the class names, and whose
    words are therefore allowed.
    """

    def __init__(self, blocked: Iterable[str] = (), allowed: Iterable[str] = (), public: Sequence[str] = ()) -> None:
        blocked = [entry for entry in blocked if _plain_words(entry)]
        allowed = list(allowed)
        _refuse_blocked_in_public(blocked, public)
        self._blocked_words = {word for entry in blocked for word in _words_to_block(entry)}
        self._allowed_words = {word for text in (*allowed, *public) for word in _plain_words(text)}
        inoffensive = [*TERMS_OF_WORK, *self._allowed_words, *allowed]
        self._profanity = library("glin_profanity").Filter({"languages": ["english"], "ignore_words": inoffensive})
        self._fault_of_dropped: dict[str, str] = {}

    def _has_blocked_word(self, text: str) -> bool:
        if not self._blocked_words:
            return False
        padded = _padded(text)
        return any(f" {word} " in padded for word in self._blocked_words)

    def fault(self, text: str) -> str | None:
        """What keeps a text from being released, if anything does."""
        if self._has_blocked_word(text):
            return BLOCKED
        if _PLACEHOLDER.search(text):
            return PLACEHOLDER
        if name_spans(text, self._allowed_words):
            return NAME
        if self._profanity.is_profane(text):
            return OFFENSIVE
        return None

    def passes(self, text: str) -> bool:
        """Whether a text or a term can be released. One that cannot is remembered for `summary`."""
        fault = self.fault(text)
        if fault is not None:
            self._fault_of_dropped[text] = fault
        return fault is None

    def names_in(self, text: str) -> list[str]:
        """The words of the text that look like people's names."""
        return [text[start:end] for start, end in name_spans(text, self._allowed_words)]

    def without_names(self, text: str) -> str:
        """A record with its names taken out. It keeps nothing of the record, so a query may call it.

        This must come before the record is cut into terms, as a term has no capitals or neighbours to show a name by.
        """
        for start, end in reversed(name_spans(text, self._allowed_words)):
            text = text[:start] + _GAP + text[end:]
        return text

    def cleaned(self, words: str) -> str:
        """A string of words that each pass, without those that would complete a phrase that does not."""
        kept = ""
        for word in words.split():
            longer = f"{kept} {word}".lstrip()
            if self.fault(longer) is None:
                kept = longer
        return kept

    def summary(self) -> str | None:
        """What was dropped, for the holder alone. The blocked words may be names, and so are never shown."""
        if not self._fault_of_dropped:
            return None
        lines = ["These terms and texts were left out of the release. --allow FILE lets a word through."]
        for fault, count in Counter(self._fault_of_dropped.values()).most_common():
            line = f"- {count:,} with {fault}"
            if fault != BLOCKED:
                texts = [text for text, its_fault in self._fault_of_dropped.items() if its_fault == fault]
                line += ", such as " + ", ".join(repr(text[:60]) for text in texts[:MAX_EXAMPLES_SHOWN])
            lines.append(line)
        return "\n".join(lines)
