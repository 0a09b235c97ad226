"""What the success of the one-run attack says about ε (Steinke, Nasr and Jagielski, 2023)."""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

CONFIDENCE = 0.95
MAX_EPSILON = 50  # The search ends here, far above what any number of canaries could show.


def _p_value(planted: int, guesses: int, correct: int, eps: float, delta: float) -> float:
    """At most how likely so many right guesses are, if the method is (eps, delta)-differentially private."""
    # Under pure ε, no attacker beats randomised response, whose guesses are each right with this chance.
    right_guesses = binom(guesses, expit(eps))
    shortfalls = np.arange(1, correct + 1)
    near_misses = right_guesses.pmf(correct - shortfalls).cumsum() / shortfalls
    return float(right_guesses.sf(correct - 1) + 2 * planted * delta * near_misses.max(initial=0))


def lower_bound(planted: int, guesses: int, correct: int, delta: float) -> float:
    """The largest ε that so many right guesses among so many `planted` canaries rule out, at `CONFIDENCE`."""

    def margin_of_rejection(eps: float) -> float:
        return 1 - CONFIDENCE - _p_value(planted, guesses, correct, eps, delta)

    if margin_of_rejection(0) <= 0:
        return 0.0
    return float(brentq(margin_of_rejection, 0, MAX_EPSILON))
