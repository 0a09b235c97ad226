"""The statement that covers several releases at once. Combining them reads no record and spends nothing."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from privateset.privacy import accounting
from privateset.privacy.stages import Stage, Stages, total
from privateset.privacy.statement import DISJOINT, PARTS, Statement
from privateset.system.errors import InputError
from privateset.system.people import RECORD

# An accountant's name, and its Rényi order if it has one. Only stages that agree on both can be merged.
_Accountant = tuple[str, float | None]


def _as_branches(stages: Sequence[Stage]) -> Stage:
    """One stage with all the branches of stages over disjoint units. Its budget is about the largest of theirs."""
    merged = replace(
        stages[0],
        epsilon=max(stage.epsilon for stage in stages),
        delta=max(stage.delta for stage in stages),
        branches=tuple(branch for stage in stages for branch in stage.branches),
    )
    # Another ε means another grid, which can be a little more pessimistic.
    while not accounting.within_budget(merged):
        merged = replace(merged, epsilon=merged.epsilon * 1.001)
    return merged


def _in_parallel(statements: Sequence[Statement]) -> Stages:
    """The stages of releases over disjoint units: each release's n-th stage under one accountant joins the others'."""
    corresponding: dict[tuple[_Accountant, int], list[Stage]] = defaultdict(list)
    for statement in statements:
        seen: Counter[_Accountant] = Counter()
        for stage in statement.stages:
            accountant = (stage.accountant, stage.order)
            corresponding[accountant, seen[accountant]].append(stage)
            seen[accountant] += 1
    return tuple(_as_branches(stages) for stages in corresponding.values())


def _in_sequence(statements: Sequence[Statement]) -> Stages:
    """The stages of releases that may share units, whose budgets add up."""
    return tuple(stage for statement in statements for stage in statement.stages)


def _tidied(amount: float) -> float:
    """A sum without the round-off in its last digits. `verify` allows for this rounding."""
    return float(f"{amount:.12g}")


def together(statements: Sequence[Statement], disjoint: bool, public: Mapping[str, object]) -> Statement:
    """The statement of several releases, whose own statements must be sound and name the same unit.

    `disjoint` is the holder's word that no unit is in two of the releases. It cannot be checked, so the new statement
    lists it among its assumptions, beside `public` and those of each release.
    """
    stages = _in_parallel(statements) if disjoint else _in_sequence(statements)
    epsilon, delta = map(_tidied, total(stages))
    if not all(statement.private for statement in statements):
        epsilon = math.inf
    if delta >= 1:
        raise InputError(f"These releases' δ add up to {delta:g}, which guarantees nothing. Combine fewer.")

    assumptions = dict(public)
    assumptions[PARTS] = [dict(statement.public) for statement in statements]
    if disjoint or any(DISJOINT in statement.public for statement in statements):
        unit = "record" if statements[0].unit == RECORD else "person"
        assumptions[DISJOINT] = f"no {unit} went into two of the releases that are branches of one stage"
    return Statement(epsilon, delta, statements[0].unit, stages, assumptions)
