"""Which route to use, from the scores of one call of `evaluate`. It imports no torch, for `--help`."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from privateset.system.command_options import SAMPLES, TEACHER, TRANSFER, UNLABELLED

if TYPE_CHECKING:
    from privateset.evaluation.scoring import Score

ROUTES_IN_WORDS = {
    SAMPLES: "the samples",
    TRANSFER: "the transfer set",
    UNLABELLED: "unlabelled records",
    TEACHER: "the teacher",
}


@dataclass(frozen=True)
class Advice:
    """Which route to use.

    Attributes:
        route: The route with the highest balanced accuracy, or None if that may be no better than guessing.
        reasons: What the intervals do and do not show.
        conclusion: One line that names the route, and any that cannot be told from it.
    """

    route: str | None
    reasons: str
    conclusion: str


@dataclass(frozen=True)
class _Standing:
    """One student's balanced accuracy by one route, with its interval. Each is a mean over the label columns."""

    route: str
    balanced_accuracy: float
    low: float
    high: float


def advise(scores: Sequence["Score"]) -> Advice:
    """Compare the routes. Two are told apart only if their 95% intervals do not overlap."""
    ranking = _ranking(scores)
    if ranking[0].low <= statistics.fmean(guessing(score) for score in scores):
        reasons = "Even the best route's interval reaches down to what guessing gives."
        return Advice(None, reasons, "Use no route yet: on this test set, none surely beats guessing.")

    leaders = _leaders(ranking)
    reasons = _comparison(leaders, "all the other routes")
    conclusion = f"Use {_listed(leaders, 'or')}."
    if leaders == [TEACHER] and len(ranking) > 1:
        # Not every receiver can use the teacher as it is.
        student_leaders = _leaders(ranking[1:])
        if len(ranking) > 2:
            reasons += " " + _comparison(student_leaders, "the rest")
        conclusion += f" For your own model, use {_listed(student_leaders, 'or')}."
    return Advice(leaders[0], reasons, conclusion)


def guessing(score: "Score") -> float:
    """The balanced accuracy of guessing. A multi-label score has no confusion matrix, and asks yes-or-no questions."""
    return 100 / len(score.per_class) if score.confusion else 50


def _ranking(scores: Sequence["Score"]) -> list[_Standing]:
    """Each route with its best student, from the best route down."""
    by_column: dict[tuple[str | None, ...], list[Score]] = defaultdict(list)
    for score in _comparable(scores):
        by_column[score.route, score.arch, score.encoder, score.trained_on].append(score)

    standings = sorted(map(_standing, by_column.values()), key=lambda standing: -standing.balanced_accuracy)
    best_by_route: dict[str, _Standing] = {}
    for standing in standings:
        best_by_route.setdefault(standing.route, standing)
    return list(best_by_route.values())


def _comparable(scores: Sequence["Score"]) -> list["Score"]:
    """The teacher's scores, and those of the students that stand for a receiver's. A matched encoder would flatter."""
    of_students = [score for score in scores if score.route != TEACHER]
    taught = [score for score in of_students if score.hard_labels is not None]
    unseen = [score for score in of_students if not score.matched]
    students = {(score.arch, score.encoder) for score in taught or unseen or of_students}
    return [score for score in scores if score.route == TEACHER or (score.arch, score.encoder) in students]


def _standing(of_columns: Sequence["Score"]) -> _Standing:
    lows, highs = zip(*(score.interval or (0, 100) for score in of_columns), strict=True)
    balanced_accuracy = statistics.fmean(score.balanced_accuracy for score in of_columns)
    return _Standing(str(of_columns[0].route), balanced_accuracy, statistics.fmean(lows), statistics.fmean(highs))


def _leaders(ranking: Sequence[_Standing]) -> list[str]:
    """The first route, and those whose intervals overlap its own."""
    return [standing.route for standing in ranking if standing.high >= ranking[0].low]


def _comparison(leaders: Sequence[str], others: str) -> str:
    if len(leaders) == 1:
        return f"The interval of {ROUTES_IN_WORDS[leaders[0]]} lies above those of {others}."
    return f"The intervals of {_listed(leaders, 'and')} overlap, so this test set does not surely rank them."


def _listed(routes: Sequence[str], conjunction: str) -> str:
    *earlier, last = (ROUTES_IN_WORDS[route] for route in routes)
    if not earlier:
        return last
    return f"{', '.join(earlier)} {conjunction} {last}"
