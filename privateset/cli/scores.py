"""The result of `evaluate`, as tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from privateset.cli.console import Json, Output, counted, paragraphs, table
from privateset.cli.routes import HARD_LABELS_NOTE, accuracy_cell, in_table_order, interval_cell, table_of_routes
from privateset.evaluation.advice import advise, guessing
from privateset.system.command_options import TEACHER, TRANSFER, UNLABELLED
from privateset.system.options import TFIDF

if TYPE_CHECKING:
    from privateset import Score
    from privateset.system.files import StrPath

_MATCHED_NOTE = (
    "The release was made with the matched encoders, which favours them. Expect of another what an unseen one gets."
)
_ORDER_NOTE = "Kappa has quadratic weights: 1 is perfect, and 0 is guessing. MAE is the mean error, in grades."
_SUMMARY_HEADER = ("", "Accuracy", "Balanced", "95% interval")

Row = list[str]


def scored(scores: Sequence["Score"], lengths: "StrPath | None" = None) -> Output:
    """The output for the scores of one call of `evaluate`, and for the plot of `lengths` if it drew one."""
    first = scores[0]
    data: Json = {
        "results": [asdict(score) for score in scores],
        "protocol": first.protocol,
        "majority": first.majority,
    }

    routes = {score.route for score in scores}
    if len(routes) > 1 or first.hard_labels is not None:
        parts = _tables_of_routes(scores)
    elif first.protocol in ("probe", "finetune") or _is_multi_label(first):
        parts = ["Test accuracy in percent:", *_tables_with_auc(scores)]
    else:
        parts = [f"Test accuracy in percent, {_how_trained(first)}:"]
        for column in dict.fromkeys(score.column for score in scores):
            parts += _tables_of_column([score for score in scores if score.column == column])

    if first.kappa is not None:
        parts += [table(_rows_of_order(scores)), paragraphs(_ORDER_NOTE)]
    if first.distance is not None:
        data["distance"] = first.distance
        distances = (
            f"The squared Fréchet distance from the real texts is {first.distance:.3f}. "
            f"As many other real texts have {first.real_distance:.3f}."
        )
        parts.append(paragraphs(distances))
    data["private"] = False
    privacy_note = "These figures come from real data without noise. They are not private."
    if lengths is not None:
        data["lengths"] = str(lengths)
        privacy_note += f" Nor is the plot of lengths, {lengths}."
    parts.append(privacy_note)

    if len(routes) > 1:
        advice = advise(scores)
        data["best_route"] = advice.route
        data["advice"] = advice.conclusion
        reasons = advice.reasons
        if TRANSFER in routes and UNLABELLED not in routes:
            reasons += " A receiver's own records may teach more: --unlabelled DATA scores those."
        parts += [paragraphs(reasons), advice.conclusion]
    return Output(data, "\n\n".join(parts))


def _rows_of_order(scores: Sequence["Score"]) -> list[Row]:
    score_by_name = {}
    for score in in_table_order(scores):
        student = score.arch if score.encoder is None or score.route == TEACHER else f"{score.arch} on {score.encoder}"
        route = "" if score.route == TEACHER else f", {score.trained_on or score.route}"
        score_by_name[student + route] = score
        score_by_name |= {f"{student}, {name.lower()}": real for name, real in _real_baselines(score).items()}
    rows = [[name, f"{score.kappa:.3f}", f"{score.mae:.3f}"] for name, score in score_by_name.items()]
    return [["By the order of the classes", "Kappa", "MAE"], *rows]


def _tables_of_routes(scores: Sequence["Score"]) -> list[str]:
    """For each label column, the table of routes and then that of classes, whose columns have the routes' numbers."""
    columns = list(dict.fromkeys(score.column for score in scores))
    parts = []
    for column in columns:
        ordered = in_table_order([score for score in scores if score.column == column])
        score_by_number = {f"{number}.": score for number, score in enumerate(ordered, 1)}
        of_column = f" for {column}" if len(columns) > 1 else ""
        parts += [f"Test accuracy{of_column} in percent, by route:", table_of_routes(ordered)]
        if _is_multi_label(ordered[0]):
            parts.append(table(_rows_of_auc_by_label(score_by_number)))
        else:
            parts.append(_table_by_class(column or "Class", score_by_number))

    notes = []
    if any(score.hard_labels is not None for score in scores):
        notes.append(HARD_LABELS_NOTE)
    if any(score.matched and score.size is not None for score in scores):
        notes.append(_MATCHED_NOTE)
    if notes:
        parts.append(paragraphs(" ".join(notes)))
    return parts


def _is_multi_label(score: "Score") -> bool:
    """Only a multi-label score has classes and yet no confusion matrix."""
    return bool(score.per_class) and not score.confusion


def _is_trained_on_text(score: "Score") -> bool:
    return score.trained_on is not None


def _how_trained(score: "Score") -> str:
    if score.protocol == "published":
        return "of the published model"
    if score.protocol == "teacher":
        return "of the teacher"
    runs = counted(len(score.accuracies), "run")
    if _is_trained_on_text(score):
        return runs
    return f"{score.protocol} protocol, {runs}"


def _matched_or_unseen(score: "Score") -> str:
    return "matched" if score.matched else "unseen"


def _summary_row(name: str, score: "Score") -> Row:
    return [name, accuracy_cell(score), f"{score.balanced_accuracy:.1f}", interval_cell(score)]


def _majority_row(score: "Score", width: int) -> Row:
    """What always giving the commonest answer scores, in a row of `width` cells."""
    row = ["majority class", f"{score.majority:.1f}", f"{guessing(score):.1f}"]
    return row + [""] * (width - len(row))


def _table_by_class(heading: str, score_by_name: Mapping[str, "Score"]) -> str:
    """Each class's share of right answers, with one column for each score."""
    scores = list(score_by_name.values())
    rows = [[heading, *score_by_name]]
    for label in scores[0].per_class:
        rows.append([label, *(f"{score.per_class[label]:.1f}" for score in scores)])
    return table(rows)


def _tables_with_auc(scores: Sequence["Score"]) -> list[str]:
    """The tables for image encoders, and for multi-label scores.

    Encoders' names are long, so each score gets a row, and a number that heads its column of classes.
    """
    score_by_number = {f"{number}.": score for number, score in enumerate(scores, 1)}
    parts = [_summary_with_auc(score_by_number)]
    if _is_multi_label(scores[0]):
        parts.append(_table_of_auc_by_label(score_by_number))
    else:
        parts.append(_table_by_class("Class", score_by_number))

    notes = []
    if any(score.matched for score in scores):
        notes.append(_MATCHED_NOTE)
    if scores[0].real is not None:
        notes.append("The real records' figures are balanced too.")
    if notes:
        parts.append(paragraphs(" ".join(notes)))
    return parts


def _real_baselines(score: "Score") -> dict[str, "Score"]:
    """A score's baselines on real records, by the headings of their columns."""
    baselines = {"As many real": score.real_subset, "All real": score.real}
    return {heading: baseline for heading, baseline in baselines.items() if baseline is not None}


def _summary_with_auc(score_by_number: Mapping[str, "Score"]) -> str:
    first = next(iter(score_by_number.values()))
    header = [*_SUMMARY_HEADER, "AUC", *_real_baselines(first)]
    rows = [header]
    for number, score in score_by_number.items():
        name = f"{number} {score.arch}"
        if score.encoder:
            name += f" on {score.encoder}, {_matched_or_unseen(score)}"
        row = _summary_row(name, score)
        row.append("" if score.auc is None else f"{score.auc:.3f}")
        row += [f"{baseline.balanced_accuracy:.1f}" for baseline in _real_baselines(score).values()]
        rows.append(row)
    rows.append(_majority_row(first, len(header)))
    return table(rows)


def _rows_of_auc_by_label(score_by_number: Mapping[str, "Score"]) -> list[Row]:
    scores = list(score_by_number.values())
    rows = [["AUC", *score_by_number]]
    for label in scores[0].per_class:
        rows.append([label, *(f"{score.auc_by_class[label]:.3f}" for score in scores)])
    return rows


def _table_of_auc_by_label(score_by_number: Mapping[str, "Score"]) -> str:
    scores = list(score_by_number.values())
    rows = _rows_of_auc_by_label(score_by_number)
    for heading in _real_baselines(scores[0]):
        means = [f"{_real_baselines(score)[heading].auc:.3f}" for score in scores]
        rows.append([f"Mean, {heading.lower()}", *means])
    return table(rows)


def _tables_of_column(scores: Sequence["Score"]) -> list[str]:
    """The tables for networks trained from scratch or a published model, or for one label column of text."""
    first = scores[0]
    # What a receiver's own model would get comes first.
    ordered = sorted(scores, key=lambda score: (score.arch != TFIDF, score.matched, score.without_data is not None))
    score_by_name = _with_baselines(ordered, first)

    if not first.per_class:
        # Next-word prediction has no classes, and so no balanced accuracy.
        rows = [["", "Accuracy", "95% interval"]]
        rows += [[name, accuracy_cell(score), interval_cell(score)] for name, score in score_by_name.items()]
        return [table(rows)]

    summary = [list(_SUMMARY_HEADER)]
    summary += [_summary_row(name, score) for name, score in score_by_name.items()]
    summary.append(_majority_row(first, len(_SUMMARY_HEADER)))
    heading = first.column or "Class"
    if not _is_trained_on_text(first):
        return [_table_by_class(heading, score_by_name), table(summary)]

    # The names for text are long, so only the release's own scores get a column of classes, under a number.
    number_by_name = {_name(score, score.trained_on): f"{number}." for number, score in enumerate(ordered, 1)}
    for row in summary:
        row[0] = f"{number_by_name.get(row[0], ''):2} {row[0]}"
    score_by_number = {number: score_by_name[name] for name, number in number_by_name.items()}
    parts = [table(summary), _table_by_class(heading, score_by_number)]
    if any(score.matched for score in scores):
        parts.append(paragraphs(_MATCHED_NOTE))
    return parts


def _with_baselines(ordered: Sequence["Score"], first: "Score") -> dict[str, "Score"]:
    """Each score followed by its baselines, by their rows' names. A baseline that scores share is listed once."""
    score_by_name = {}
    for score in ordered:
        score_by_name[_name(score, score.trained_on)] = score
        if score.real_subset is not None:
            score_by_name[_name(score.real_subset, "as many real")] = score.real_subset
        if score.real is not None:
            score_by_name[_name(score.real, "real data")] = score.real
    if first.without_data is not None:
        name = "class names alone" if first.per_class else "untuned model"
        score_by_name[name] = first.without_data
    return score_by_name


def _name(score: "Score", trained_on: str | None) -> str:
    if trained_on is None:
        return score.arch
    name = f"{score.arch} on {trained_on}"
    if score.encoder:
        encoder_without_owner = score.encoder.rpartition("/")[2]
        name += f" ({encoder_without_owner}, {_matched_or_unseen(score)})"
    return name
