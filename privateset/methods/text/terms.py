"""A text's words and phrases, and finding those that many units share."""

import math
import unicodedata
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from itertools import pairwise

import regex

from privateset.methods.state import State
from privateset.privacy.accounting import thresholded
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import KeyQuery, packed, unpacked
from privateset.privacy.stages import Event
from privateset.privacy.statement import SHARED_WORDS

COMMON_WORDS, WORDS, PHRASES = "common words", "words", "phrases"
TERMS = "terms"
# So many of a text's characters are read, and a unit counts towards so many terms in one histogram.
READ_CHARACTERS, MAX_TERMS, LONGEST_WORD = 1000, 24, 30
OF_THE_RECORDS = {SHARED_WORDS: "the terms in recipe.json are from the records, by a threshold whose δ is counted"}
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
# In scripts that have no spaces, each character stands for a word.
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[^\W_{_UNSPACED}]+(?:'[^\W_{_UNSPACED}]+)?")
# English words that tell nothing of a text's subject. Other languages' are found in the first round.
_ENGLISH = """
    a an the i me my you your we our us he she his her him they them their it its is are was were be been being am do
    does did have has had can could will would should to of in on at for with by from as and or but if so that this
    these those there please i'm i've i'd i'll it's that's there's s t n't
"""
FILLERS = frozenset(_ENGLISH.split())


def words_of(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower().replace("’", "'"))


def _read(text: str) -> list[str]:
    return words_of(text[:READ_CHARACTERS])


def content_words(text: str) -> list[str]:
    """Each once, in order. Numbers are left out."""
    words = dict.fromkeys(_read(text))
    return [w for w in words if w not in FILLERS and len(w) <= LONGEST_WORD and any(map(str.isalpha, w))]


def terms_in(text: str, terms: Container[str]) -> list[str]:
    """Each once. Phrases are not counted: they would split their words' counts, and so hide them in the noise."""
    return [word for word in dict.fromkeys(_read(text)) if word in terms]


def is_phrase(term: str) -> bool:
    return " " in term


def as_written(term: str) -> str:
    return regex.sub(rf"(?<=[{_UNSPACED}]\p{{M}}*) (?=[{_UNSPACED}])", "", term)


def joined(words: Sequence[str], phrases: Sequence[str]) -> list[str]:
    """The words, each once, with those that make phrases put together."""
    runs = [[word] for word in dict.fromkeys(words)]
    for first, second in map(str.split, phrases):
        left = next((run for run in runs if run[-1] == first), None)
        if left and (right := next((run for run in runs if run[0] == second and run is not left), None)):
            runs.remove(right)
            left += right
    return list(map(" ".join, runs))


def partners(phrases: Sequence[str], shares: Mapping[str, float]) -> dict[str, str]:
    """In scripts that have no spaces, each character's neighbour with the largest share. One alone is seldom a word."""
    pairs = [phrase.split() for phrase in phrases if " " not in as_written(phrase)]
    ranked = sorted((shares.get(other, 0), one, other) for pair in pairs for one, other in (pair, pair[::-1]))
    return {one: other for share, one, other in ranked if share}


def histograms(shares: Mapping[str, float], signal: float, delta: float) -> dict[str, Event]:
    """An event for each phase, from its share of `signal`². Together their thresholds cost `delta`."""
    return {
        phase: thresholded(1 / signal / math.sqrt(share), MAX_TERMS, delta / len(shares))
        for phase, share in shares.items()
    }


def found_terms(state: State) -> list[str]:
    return unpacked(state[TERMS]) if TERMS in state else []


def find_terms(
    private_data: PrivateData, state: State, without_names: Callable[[str], str], allowed: Callable[[str], bool]
) -> Iterator[str]:
    """The rounds that are planned, over all the classes together. `without_names` must see each text alone.

    A round leaves out the words that are found already, so that rarer ones get more weight (Swanberg and others, 2023).
    """
    for phase in (COMMON_WORDS, WORDS, PHRASES):
        if not (private_data.planned(phase) and private_data.remaining(phase)):
            continue
        known = frozenset(found_terms(state))

        def new_words(text: str, known: frozenset[str] = known) -> list[str]:
            return [word for word in content_words(without_names(text[:READ_CHARACTERS])) if word not in known]

        def phrases(text: str, known: frozenset[str] = known) -> list[str]:
            pairs = pairwise(_read(without_names(text[:READ_CHARACTERS])))
            return list(dict.fromkeys(" ".join(pair) for pair in pairs if known.issuperset(pair)))

        keys, _ = private_data.release(KeyQuery(phrases if phase == PHRASES else new_words), phase)
        state[TERMS] = packed(sorted(known.union(filter(allowed, unpacked(keys)))))
        yield phase
