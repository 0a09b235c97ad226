"""The result of `evaluate` for a release with a teacher: every route in one table."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from privateset.cli.console import table
from privateset.evaluation.advice import guessing
from privateset.system.command_options import SAMPLES, TEACHER, TRANSFER, UNLABELLED

if TYPE_CHECKING:
    from privateset import Score

HARD_LABELS_NOTE = "Hard labels: the same student's balanced accuracy from the teacher's labels, without its logits."

_HEADER = ["", "Balanced", "95% interval", "Hard labels", "Accuracy", "AUC"]
_ROW_NAMES = {
    SAMPLES: "{size:,} samples",
    TRANSFER: "transfer set of {size:,}",
    UNLABELLED: "{size:,} unlabelled records",
    TEACHER: "the teacher itself",
}

Row = list[str]


def in_table_order(scores: Sequence["Score"]) -> list["Score"]:
    """The scores by student. The teacher is first, and then what a receiver's own model would get."""
    scores_by_student = defaultdict(list)
    for score in scores:
        scores_by_student[_student(score)].append(score)
    groups = sorted(scores_by_student.values(), key=lambda group: (group[0].route != TEACHER, group[0].matched))
    return [score for group in groups for score in group]


def table_of_routes(scores: Sequence["Score"]) -> str:
    """One numbered row for each of the `scores`, which are `in_table_order`, under a heading for each student.

    Headings are long, so they stand on lines of their own and widen no column.
    """
    rows = [_HEADER]
    heading_by_row: dict[int, str] = {}
    for index, score in enumerate(scores):
        student = _student(score)
        if student not in heading_by_row.values() and score.route != TEACHER:
            heading_by_row[len(rows)] = student
        rows.append(_row(f"{index + 1:2}. {_row_name(score)}", score))
        is_students_last = index + 1 == len(scores) or _student(scores[index + 1]) != student
        if is_students_last:
            rows += _baseline_rows(score)
    heading_by_row[len(rows)] = "without any data"
    rows += _rows_without_data(scores)

    lines = []
    for index, line in enumerate(table(rows).splitlines()):
        if index in heading_by_row:
            lines.append(f"{heading_by_row[index]}:")
        lines.append(line)
    return "\n".join(lines)


def accuracy_cell(score: "Score") -> str:
    if len(score.accuracies) > 1:
        return f"{score.accuracy:.1f} ± {score.std:.1f}"
    return f"{score.accuracy:.1f}"


def interval_cell(score: "Score") -> str:
    low, high = score.interval or (0, 100)
    return f"{low:.1f} to {high:.1f}"


def _student(score: "Score") -> str:
    if score.encoder is None:
        return score.arch
    return f"{score.arch} on {score.encoder}, {'matched' if score.matched else 'unseen'}"


def _row_name(score: "Score") -> str:
    name = _ROW_NAMES[str(score.route)].format(size=score.size)
    if score.trained_on == "embeddings":
        name += " as embeddings"
    return name


def _row(name: str, score: "Score") -> Row:
    hard_labels = "" if score.hard_labels is None else f"{score.hard_labels.balanced_accuracy:.1f}"
    auc = "" if score.auc is None else f"{score.auc:.3f}"
    return [name, f"{score.balanced_accuracy:.1f}", interval_cell(score), hard_labels, accuracy_cell(score), auc]


def _baseline_rows(score: "Score") -> list[Row]:
    baselines = {"as many real as samples": score.real_subset, "all real records": score.real}
    return [_row(f"    {name}", baseline) for name, baseline in baselines.items() if baseline is not None]


def _rows_without_data(scores: Sequence["Score"]) -> list[Row]:
    """What costs no privacy: for text a probe on the class names, and always giving the commonest answer."""
    on_class_names = [score.without_data for score in scores if score.without_data is not None]
    rows = [_row("    class names alone", score) for score in on_class_names[:1]]
    first = scores[0]
    rows.append(["    majority class", f"{guessing(first):.1f}", "", "", f"{first.majority:.1f}", ""])
    return rows
