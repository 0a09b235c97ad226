"""How many units a class needs for a budget, and what to say when it has fewer."""

import math
from collections.abc import Mapping

from privateset.privacy.accounting import gaussian_signal
from privateset.privacy.stages import Budget
from privateset.system.errors import listed

# A class's units over the noise of the whole budget. Under these, noise dominates what is learnt of it.
WEAK_SIGNAL = 100
WEAK_PRETRAINED_SIGNAL = 70
WEAK_TEXT_SIGNAL = 25
_USUAL_EPSILONS = (1, 2, 4, 8, 10)


def units_needed(budget: Budget, text: bool, pretrained: bool) -> float:
    """`pretrained` says that images go through encoders."""
    if text:
        weak = WEAK_TEXT_SIGNAL
    elif pretrained:
        weak = WEAK_PRETRAINED_SIGNAL
    else:
        weak = WEAK_SIGNAL
    return weak / gaussian_signal(budget.epsilon, budget.delta)


def what_would_help(units: float, needed: float, budget: Budget) -> str:
    """For a class of so many `units`."""
    shortfall = needed / max(1, units)
    wanted_signal = shortfall * gaussian_signal(budget.epsilon, budget.delta)
    enough = [eps for eps in _USUAL_EPSILONS if gaussian_signal(eps, budget.delta) >= wanted_signal]
    example = f", such as {enough[0]}" if enough else ""
    return (
        f"What would help: about {math.ceil(shortfall):,} times as many units; fewer classes; or a larger "
        f"--eps{example}."
    )


def small_classes(units: Mapping[str, float], needed: float, budget: Budget) -> str | None:
    """A warning that names the classes with fewer `units` than are `needed`, if there are any."""
    small = sorted((count, name) for name, count in units.items() if count < needed)
    if not small:
        return None
    names = listed([f"{name} ({count:,.0f})" for count, name in small])
    return (
        f"There is too little signal: at ε = {budget.epsilon:g} a class needs about {math.ceil(needed):,} units, and "
        f"noise will dominate these: {names}. {what_would_help(small[0][0], needed, budget)}"
    )
