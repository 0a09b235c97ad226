"""Scores as tables."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from privateset.cli.console import Report, paragraphs, table
from privateset.system.options import TFIDF

if TYPE_CHECKING:
    from privateset import Score

_MATCHED = (
    "The release was made with the matched encoders, which favours them. Expect of another what an unseen one gets."
)


def _on_encoders(scores: Sequence["Score"]) -> list[str]:
    """Encoders' names are long, so each gets a row, and a number that heads its column of classes."""
    baselines = ["As many real", "All real"] * bool(scores[0].real)
    summary = [["", "Accuracy", "Balanced", "95% interval", "AUC", *baselines]]
    for number, s in enumerate(scores, 1):
        name = f"{number}. {s.arch}" + f" on {s.encoder}, {'matched' if s.matched else 'unseen'}" * bool(s.encoder)
        row = [name, _accuracy(s), f"{s.balanced_accuracy:.1f}", _interval(s)]
        row.append("" if s.auc is None else f"{s.auc:.3f}")
        summary.append(row + [f"{real.balanced_accuracy:.1f}" for real in (s.real_subset, s.real) if real])
    first = scores[0]
    summary.append(
        ["majority class", f"{first.majority:.1f}", f"{100 / len(first.per_class) if first.confusion else 50:.1f}"]
    )
    summary[-1] += [""] * (len(summary[0]) - 3)
    by_class = [["Class", *(f"{number}." for number in range(1, len(scores) + 1))]]
    by_class += [[label, *(f"{s.per_class[label]:.1f}" for s in scores)] for label in first.per_class]
    if not first.confusion:
        by_class = [["AUC", *by_class[0][1:]]]
        by_class += [[label, *(f"{s.auc_by_class[label]:.3f}" for s in scores)] for label in first.per_class]
        by_class += [
            [f"Mean, {name.lower()}", *(f"{getattr(s, field).auc:.3f}" for s in scores)]
            for name, field in zip(baselines, ("real_subset", "real"), strict=False)
        ]
    notes = [_MATCHED] * any(s.matched for s in scores) + ["The real records' figures are balanced too."] * bool(
        baselines
    )
    return [table(summary), table(by_class), *[paragraphs(" ".join(notes))] * bool(notes)]


def _accuracy(s: "Score") -> str:
    return f"{s.accuracy:.1f}" + f" ± {s.std:.1f}" * (len(s.accuracies) > 1)


def _interval(s: "Score") -> str:
    return "{:.1f} to {:.1f}".format(*s.interval or (0, 100))


def _name(s: "Score") -> str:
    name = s.arch + f" on {s.trained_on}" * bool(s.trained_on)
    encoder = (s.encoder or "").rpartition("/")[2]
    return name + f" ({encoder}, {'matched' if s.matched else 'unseen'})" * bool(encoder and s.trained_on)


def _tables(scores: Sequence["Score"]) -> list[str]:
    """For scores on one set of labels. What a receiver's own model would get comes first."""
    first, shown = scores[0], dict[str, "Score"]()
    ordered = sorted(scores, key=lambda s: (s.arch != TFIDF, s.matched, s.without_data is not None))
    for ours in ordered:
        shown[_name(ours)] = ours
        for source, real in (("as many real", ours.real_subset), ("real data", ours.real)):
            shown |= {_name(replace(real, trained_on=source)): real} if real else {}
    if first.without_data:
        shown["class names alone" if first.per_class else "untuned model"] = first.without_data
    summary = [["", "Accuracy", "Balanced", "95% interval"]]
    summary += [[name, _accuracy(s), f"{s.balanced_accuracy:.1f}", _interval(s)] for name, s in shown.items()]
    if not first.per_class:
        return [table([[name, accuracy, interval] for name, accuracy, _, interval in summary])]
    summary.append(["majority class", f"{first.majority:.1f}", f"{100 / len(first.per_class):.1f}", ""])
    if first.trained_on:  # The names are long, so the columns are those of the release alone, by number.
        numbers = {_name(s): f"{number}." for number, s in enumerate(ordered, 1)}
        summary = [[f"{numbers.get(name, ''):2} {name}", *rest] for name, *rest in summary]
        shown = {number: shown[name] for name, number in numbers.items()}
    by_class = [[first.column or "Class", *shown]]
    by_class += [[label, *(f"{s.per_class[label]:.1f}" for s in shown.values())] for label in first.per_class]
    if first.trained_on:
        return [table(summary), table(by_class), *[paragraphs(_MATCHED)] * any(s.matched for s in scores)]
    return [table(by_class), table(summary)]


def scored(scores: Sequence["Score"]) -> Report:
    first, runs = scores[0], len(scores[0].accuracies)
    protocol = f"{first.protocol} protocol, " * (first.trained_on is None)
    how = "of the published model" if first.protocol == "published" else f"{protocol}{runs} run{'s' * (runs > 1)}"
    if first.protocol in ("probe", "finetune") or (first.per_class and not first.confusion):
        parts = ["Test accuracy in percent:", *_on_encoders(scores)]
    else:
        parts = [f"Test accuracy in percent, {how}:"]
        for column in dict.fromkeys(s.column for s in scores):
            parts += _tables([s for s in scores if s.column == column])
    data = {"results": [asdict(s) for s in scores], "protocol": first.protocol, "majority": first.majority}
    if first.distance is not None:
        data["distance"] = first.distance
        parts.append(
            paragraphs(
                f"The squared Fréchet distance from the real texts is {first.distance:.3f}. "
                f"As many other real texts have {first.real_distance:.3f}."
            )
        )
    parts.append("These figures come from real data without noise. They are not private.")
    return Report(data | {"private": False}, "\n\n".join(parts))
