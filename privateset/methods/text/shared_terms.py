"""Finding the terms that many units share, by thresholded histograms (Gopi and others, 2020).

No public list holds these terms, so each histogram costs δ as well as ε.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor

from privateset.methods.state import State
from privateset.methods.text.screen import Screen
from privateset.methods.text.terms import READ_CHARACTERS, first_words, is_content_word
from privateset.privacy.accounting import thresholded
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import KeyQuery, packed, unpacked
from privateset.privacy.stages import Event
from privateset.privacy.statement import SHARED_WORDS

# The phases, in order. A plan may have any of them.
COMMON_WORDS = "common words"
WORDS = "words"
PHRASES = "phrases"

TERMS = "terms"  # The name in the state of the terms so far.
MAX_TERMS_PER_UNIT = 24  # A unit counts towards at most this many terms in one histogram: those it repeats most.
# What a statement says if its release has such terms.
TERMS_ARE_RELEASED = {SHARED_WORDS: "the terms in recipe.json are from the records, by a threshold whose δ is counted"}


def histogram_events(shares: Mapping[str, float], signal: float, delta: float) -> dict[str, Event]:
    """An event for each phase, from its share of `signal`². Together their thresholds cost `delta`."""
    return {
        phase: thresholded(1 / signal / math.sqrt(share), MAX_TERMS_PER_UNIT, delta / len(shares))
        for phase, share in shares.items()
    }


def terms_of(state: Mapping[str, Tensor]) -> list[str]:
    """The terms that `find_terms` has left in the state, in alphabetical order."""
    return unpacked(state[TERMS]) if TERMS in state else []


def words_read(screen: Screen, text: str) -> list[str]:
    """The words of a record that can be found, in order and with repeats. People's names are not among them."""
    return first_words(screen.without_names(text[:READ_CHARACTERS]))


def _new_words(screen: Screen, known: frozenset[str], text: str) -> list[str]:
    return [word for word in words_read(screen, text) if word not in known and is_content_word(word)]


def _phrases_of_known_words(screen: Screen, known: frozenset[str], text: str) -> list[str]:
    return [" ".join(pair) for pair in pairwise(words_read(screen, text)) if known.issuperset(pair)]


def find_terms(private_data: PrivateData, state: State, screen: Screen, public: Sequence[str] = ()) -> Iterator[str]:
    """Ask the histograms that are planned, each over all the classes together.

    A round leaves out the words that are found already, so that rarer ones get more weight (Swanberg and others, 2023).
    It also leaves out the `public` words, which need no threshold. Names are taken out of each record alone.
    """
    for phase in (COMMON_WORDS, WORDS, PHRASES):
        if not (private_data.planned(phase) and private_data.remaining(phase)):
            continue
        found = terms_of(state)
        known = frozenset([*found, *public])
        keys_of_text = _phrases_of_known_words if phase == PHRASES else _new_words
        keys, _ = private_data.release(KeyQuery(partial(keys_of_text, screen, known)), phase)
        new_terms = [term for term in unpacked(keys) if screen.passes(term)]
        state[TERMS] = packed(sorted([*found, *new_terms]))
        yield phase
