"""The statement that covers several releases at once."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from privateset.privacy import accounting
from privateset.privacy.stages import Stage, Stages, total
from privateset.privacy.statement import DISJOINT, PARTS, Statement
from privateset.system.errors import InputError


def _as_branches(stages: Sequence[Stage]) -> Stage:
    epsilon, delta = max(stage.epsilon for stage in stages), max(stage.delta for stage in stages)
    branches = tuple(branch for stage in stages for branch in stage.branches)
    merged = replace(stages[0], epsilon=epsilon, delta=delta, branches=branches)
    while not accounting.within_budget(merged):  # Another ε means another grid, which can be a little more pessimistic.
        merged = replace(merged, epsilon=merged.epsilon * 1.001)
    return merged


def _side_by_side(ledgers: Sequence[Stages]) -> Stages:
    """For disjoint records: each ledger's n-th stage under one accountant becomes a branch of one stage."""
    layers: dict[object, list[Stage]] = defaultdict(list)
    for ledger in ledgers:
        seen: Counter[object] = Counter()
        for stage in ledger:
            kind = stage.accountant, stage.order
            layers[kind, seen[kind]].append(stage)
            seen[kind] += 1
    return tuple(map(_as_branches, layers.values()))


def together(statements: Sequence[Statement], disjoint: bool, public: Mapping[str, Any]) -> Statement:
    """Sound statements about one unit. With `disjoint`, no unit is in two of them."""
    ledgers = [statement.stages for statement in statements]
    stages = _side_by_side(ledgers) if disjoint else sum(ledgers, ())
    epsilon, delta = (float(f"{value:.12g}") for value in total(stages))  # `verify` allows for this rounding.
    if not all(statement.private for statement in statements):
        epsilon = math.inf
    if delta >= 1:
        raise InputError(f"These releases' δ add up to {delta:g}, which guarantees nothing. Combine fewer.")
    public = {**public, PARTS: [dict(statement.public) for statement in statements]}
    if disjoint or any(DISJOINT in statement.public for statement in statements):
        public[DISJOINT] = "no record went into two of the releases that are branches of one stage"
    return Statement(epsilon, delta, statements[0].unit, stages, public)
