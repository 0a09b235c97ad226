"""Drawing lists of words from the classes' pools. `expand` and the code in a release's README both follow this."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate, cycle

from privateset.methods.text.word_pools import Pool

LIST_LENGTHS = (5, 10, 16)
LISTS_PER_CLASS = 200
MIN_DEFAULT_LISTS = 8000
MAX_DEFAULT_LISTS = 16_000


def default_count(classes: int) -> int:
    return min(max(LISTS_PER_CLASS * classes, MIN_DEFAULT_LISTS), MAX_DEFAULT_LISTS)


def word_lists(pools: Sequence[Pool], rng: random.Random) -> Iterator[str]:
    """Lists without end, from each pool in turn."""
    drawable = [(list(pool), list(accumulate(pool.values()))) for pool in pools if pool]
    for words, cumulative_weights in cycle(drawable):
        yield " ".join(rng.choices(words, cum_weights=cumulative_weights, k=rng.choice(LIST_LENGTHS)))
