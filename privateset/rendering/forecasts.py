"""A forecast as a table, as sentences and as a plot. Each takes what `inspect --json` prints."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Result = Mapping[str, Any]

# With more classes than this, the plot has no line for each.
_MAX_CLASS_LINES = 10
_MAX_NAME_LENGTH = 24
_MAX_FAILING_NAMED = 12

IS_PRIVATE = (
    "The forecast spent nothing, and is as private as the data: keep it there. If you choose ε from it, that choice "
    "itself is not covered by the guarantee."
)


def _epsilon(entry: Result) -> str:
    return f"{math.inf if entry['epsilon'] is None else entry['epsilon']:g}"


def _percent(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}"


def _guessing(result: Result) -> float:
    return 50 if result["multi_label"] else 100 / len(result["all_real_per_class"])


def forecast_caption(result: Result) -> str:
    return (
        f"Forecast for the teacher of `{result['forecast_of']}`, in percent. Each figure is the mean of "
        f"{result['forecast_trials']} trials on held-out units, and ± is how far one trial lies from that mean. "
        "Balanced accuracy counts every class alike."
    )


def forecast_rows(result: Result) -> list[list[str]]:
    """A heading row, the overall scores, and a row for each class."""
    entries = result["forecast"]
    balanced = [f"{entry['teacher']:.1f} ± {entry['spread']:.1f}" for entry in entries]
    accuracies = [_percent(entry["accuracy"]) for entry in entries]
    rows = [
        ["", *(f"ε = {_epsilon(entry)}" for entry in entries), "All real, no noise", "Majority class"],
        ["Balanced accuracy", *balanced, _percent(result["all_real"]), _percent(_guessing(result))],
        ["Accuracy", *accuracies, _percent(result["all_real_accuracy"]), _percent(result["majority"])],
    ]
    for name in result["classes"]:
        scores = [*(entry["per_class"] for entry in entries), result["all_real_per_class"]]
        rows.append([f"  {name}", *(_percent(per_class.get(name)) for per_class in scores), ""])
    return rows


def _remedy_in_words(remedy: Result, units: int) -> str:
    if remedy["units"] is None:
        return "No ε that was tried mends that: collect more records of it, or merge it with a class like it."
    more_units = f"about {remedy['units']:,} units in place of {units:,}"
    if remedy["epsilon"] is None:
        return f"It would take {more_units}."
    return f"It would take ε = {remedy['epsilon']:g}, or {more_units}."


def failing_in_words(result: Result) -> list[str]:
    """For each ε, a sentence for each group of failing classes that have one remedy."""
    sentences = []
    for entry in result["forecast"]:
        names_by_remedy: dict[str, list[str]] = {}
        for remedy in entry["failing"]:
            names_by_remedy.setdefault(_remedy_in_words(remedy, result["counted_units"]), []).append(remedy["class"])
        for words, names in names_by_remedy.items():
            named = ", ".join(names[:_MAX_FAILING_NAMED])
            if len(names) > _MAX_FAILING_NAMED:
                named += f" and {len(names) - _MAX_FAILING_NAMED:,} more"
            sentences.append(f"At ε = {_epsilon(entry)}, {named} will be missed too often. {words}")
    return sentences or ["No class fails at these ε."]


def forecast_figure(result: Result) -> "Figure":
    from matplotlib.figure import Figure  # It is slow to import, and the table does without it.

    entries = result["forecast"]
    places = range(len(entries))
    figure = Figure(figsize=(8, 4.4), layout="constrained")
    axes = figure.add_subplot(xlabel="ε (smaller is safer)", ylabel="Balanced accuracy (%)", ylim=(0, 101))
    if len(result["all_real_per_class"]) <= _MAX_CLASS_LINES:
        for name in result["all_real_per_class"]:
            scores = [entry["per_class"].get(name, math.nan) for entry in entries]
            # A label that starts with an underscore would be left out of the legend.
            axes.plot(places, scores, ".-", linewidth=1, alpha=0.7, label=f" {name[:_MAX_NAME_LENGTH]}")
    teacher = [entry["teacher"] for entry in entries]
    spreads = [entry["spread"] for entry in entries]
    axes.errorbar(places, teacher, spreads, fmt="o-", color="black", linewidth=2.5, capsize=4, label="The teacher")
    axes.axhline(result["all_real"], color="black", linestyle="--", label="All real, no noise")
    axes.axhline(_guessing(result), color="grey", linestyle=":", label="Majority class")
    axes.set_xticks(places, [_epsilon(entry) for entry in entries])
    axes.set_title("Forecast. From real data: keep it with the data.", fontsize=10)
    axes.grid(alpha=0.3)
    for text in figure.legend(loc="outside right center", fontsize=9).get_texts():
        text.set_parse_math(False)  # Class names are the user's text.
    return figure


def inspection_as_html(result: Result) -> str:
    from privateset.rendering.pages import render

    values: dict[str, object] = {"result": result, "forecast": None}
    if "forecast" in result:
        values["forecast"] = {
            "caption": forecast_caption(result),
            "rows": forecast_rows(result),
            "sentences": [*failing_in_words(result), IS_PRIVATE],
            "figure": forecast_figure(result),
        }
    return render("inspection.html", values)
