"""What an attack's success says about ε."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

CONFIDENCE = 0.95


def _chance(planted: int, guesses: int, correct: int, eps: float, delta: float) -> float:
    """At most how likely so many right guesses are under (eps, delta): Steinke, Nasr and Jagielski (2023)."""
    law = binom(guesses, expit(eps))
    shortfalls = np.arange(1, correct + 1)
    nearby = law.pmf(correct - shortfalls).cumsum() / shortfalls
    return float(law.sf(correct - 1) + 2 * planted * delta * nearby.max(initial=0))


def lower_bound(planted: int, guesses: int, correct: int, delta: float) -> float:
    """The largest ε that so many right guesses rule out, at `CONFIDENCE`."""

    def room(eps: float) -> float:
        return 1 - CONFIDENCE - _chance(planted, guesses, correct, eps, delta)

    return float(brentq(room, 0, 50)) if room(0) > 0 else 0.0
