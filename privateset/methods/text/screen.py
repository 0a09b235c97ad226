"""What no released text may hold: people's names, offensive words, the holder's own list, and placeholders."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import torch.nn.functional as F

from privateset.methods.text.terms import FILLERS, words_of
from privateset.models.encoders.text import TextEncoder
from privateset.models.names import name_spans, plain_word
from privateset.models.pretrained import library
from privateset.system.errors import InputError

# Brackets that hold a number or a unit, as in [3.5] and [mg/dL], are text. So are the signs in "<5 and >2".
_PLACEHOLDER = re.compile(
    r"\[(?![^\]]*\d|\w{1,4}/\w{1,3}\])|[{}]|</?[A-Za-z][A-Za-z_ '/-]*(?<! )>|__|\*\*|(?<!\d,)\b[Xx]{3,}\b|\bXYZ\b"
    r"|(?i:\((?:insert|your|name)\b|lorem ipsum)"
)
# Entries in the list of offensive words that a clinic, a factory or a support desk uses in earnest.
_TERMS_OF_WORK = (
    *("anal", "anus", "clitoris", "ejaculation", "fecal", "genitals", "intercourse", "nipple", "nipples", "orgasm"),
    *("penis", "pubes", "rectum", "semen", "sex", "vagina", "vulva", "rape", "incest", "undressing", "xx", "xxx"),
    *("bs", "mf", "butt", "escort", "hoe", "snatch", "vibrator", "retard", "retarded", "scissoring", "pegging"),
    *("domination", "bastardized", "hard core", "hardcore", "tied up", "strap on", "girl on", "suck", "nude"),
)
# Stands where a name was, so that the words on its two sides make no phrase.
_GAP = " 0 "
BLOCKED, NAME, PLACEHOLDER, OFFENSIVE = "a word of --block", "a name", "a placeholder", "an offensive word"
MAX_EXAMPLES = 10
# A vocabulary lists its words by how common they are.
_COMMONEST, _LEFT_OUT = 7000, 0.4
_DELICATE = """
    religion muslim christian jewish hindu church god priest gay lesbian sexual naked pregnant lover disease cancer
    illness patient surgery therapy injury disabled blind insane suicide death funeral murder kill rape abuse slave
    terrorist bomb gun prison crime drugs drunk racist ethnic black immigrant refugee nazi communist democrat republican
    divorce poverty stupid ugly fat hell breast john mary smith maria ali david sarah jones lee williams london germany
    china african texas indian russian israel iraq mexican
"""


def _plain_words(text: str) -> list[str]:
    return [plain_word(word).removesuffix("'s") for word in words_of(text)]


def _words_to_block(entry: str) -> list[str]:
    """Each word of a name could be released alone, so each is blocked. Only initials and words like "of" are not."""
    words = _plain_words(entry)
    telling = [word for word in words if word not in FILLERS and not (len(word) == 1 and word.isascii())]
    return telling or [" ".join(words)]


class Screen:
    """Judges texts and terms. Words match in any letter case, with or without accents, and with 's too.

    `blocked` wins over `allowed`. `public` are texts that are published anyway, such as the class names.
    """

    def __init__(self, blocked: Iterable[str] = (), allowed: Iterable[str] = (), public: Sequence[str] = ()) -> None:
        blocked = [entry for entry in blocked if _plain_words(entry)]
        allowed = list(allowed)
        _refuse_blocked_in_public(blocked, public)
        self._blocked = {word for entry in blocked for word in _words_to_block(entry)}
        self._allowed = {word for text in (*allowed, *public) for word in _plain_words(text)}
        not_offensive = [*_TERMS_OF_WORK, *self._allowed, *allowed]
        self._offensive = library("glin_profanity").Filter({"languages": ["english"], "ignore_words": not_offensive})
        self._dropped: dict[str, str] = {}

    def fault(self, text: str) -> str | None:
        """What keeps a text from being released, if anything does."""
        if self._blocked:
            plain = f" {' '.join(_plain_words(text))} "
            if any(f" {word} " in plain for word in self._blocked):
                return BLOCKED
        if _PLACEHOLDER.search(text):
            return PLACEHOLDER
        if name_spans(text, self._allowed):
            return NAME
        return OFFENSIVE if self._offensive.is_profane(text) else None

    def passes(self, text: str) -> bool:
        """Whether a text or a term can be released. One that cannot is remembered for `summary`."""
        fault = self.fault(text)
        if fault:
            self._dropped[text] = fault
        return fault is None

    def names_in(self, text: str) -> list[str]:
        return [text[start:end] for start, end in name_spans(text, self._allowed)]

    def without_names(self, text: str) -> str:
        """A record with its names taken out. A term has no capitals or neighbours left to show that it is one."""
        for start, end in reversed(name_spans(text, self._allowed)):
            text = text[:start] + _GAP + text[end:]
        return text

    def cleaned(self, words: str) -> str:
        """A string of words that each pass, without those that complete a phrase that does not."""
        kept = ""
        for word in words.split():
            longer = f"{kept} {word}".lstrip()
            if not self.fault(longer):
                kept = longer
        return kept

    def summary(self) -> str | None:
        """What was dropped, for the holder alone."""
        if not self._dropped:
            return None
        lines = ["These terms and texts were left out of the release. --allow FILE lets a word through."]
        for fault, count in Counter(self._dropped.values()).most_common():
            examples = [repr(text[:60]) for text, found in self._dropped.items() if found == fault]
            shown = "" if fault == BLOCKED else f", such as {', '.join(examples[:MAX_EXAMPLES])}"
            lines.append(f"- {count:,} with {fault}{shown}")
        return "\n".join(lines)


def _refuse_blocked_in_public(blocked: Sequence[str], public: Sequence[str]) -> None:
    for text in public:
        plain = f" {' '.join(_plain_words(text))} "
        for entry in blocked:
            if f" {' '.join(_plain_words(entry))} " in plain:
                raise InputError(
                    f"--block has {entry!r}, and {text[:80]!r} would publish it. Class names, --about, --template and "
                    "--examples are published as they are, so change that one, or take the entry out of --block."
                )


def screen_for(options: object, classes: Sequence[str], also_allowed: Iterable[str] = ()) -> Screen:
    """For any text method's options, whose lists have been read from their files."""
    steering = [getattr(options, name, None) for name in ("about", "template")]
    public = [*classes, *filter(None, steering), *(getattr(options, "examples", None) or ())]
    allowed = [*(getattr(options, "allow", None) or ()), *also_allowed]
    return Screen(getattr(options, "block", None) or (), allowed, public)


def ordinary_words(encoder: TextEncoder, screen: Screen) -> list[str]:
    """The encoder's commonest whole words, less those nearest to a name or to a subject that a reader would mind."""
    ids, words = encoder.words[0][:_COMMONEST], encoder.words[1][:_COMMONEST]
    features = encoder.of_tokens(ids[:, None], quick=True)
    centre = features.mean(0)
    nearness = (F.normalize(features - centre) @ F.normalize(encoder.features(_DELICATE.split()) - centre).T).amax(1)
    far = (nearness < nearness.quantile(1 - _LEFT_OUT)).tolist()
    candidates = [word for word, ok in zip(words, far, strict=True) if ok and word.islower()]
    return [word for word in candidates if word not in _TERMS_OF_WORK and not screen.fault(word)]
