"""The result of `inspect`, in words."""

import math

from privateset.cli.console import Json, paragraphs, table, warning_paragraphs
from privateset.datasets.copies import copies_in_words, overlap_in_words
from privateset.rendering import forecasts
from privateset.system.bar import in_words
from privateset.system.memory import in_bytes
from privateset.system.people import RECORD

_PAIRS_PRINTED = 4


def describe_inspection(result: Json) -> str:
    """Describe what `privateset.inspect` returned."""
    plan = result.get("plan")
    parts = []
    if plan:
        parts += warning_paragraphs(plan["warnings"])
    parts.append(_describe_records(result))
    parts.append(_describe_classes(result))
    parts.append(paragraphs(copies_in_words(result, result["unit"] == RECORD)))
    parts += _describe_near_copies(result)
    if "overlap" in result:
        overlap = overlap_in_words(result, "the data", "--test")
        parts.append(paragraphs(overlap or "--test has no overlap with the data."))
    if plan:
        parts.append(_describe_plan(plan))
    if "forecast" in result:
        parts += _describe_forecast(result)
    if "settings" in result:
        parts.append(f"Wrote {result['settings']}. Give it to every command with --settings.")
    if result["questions"]:
        parts.append("A run will spend nothing until this is settled:")
        parts += [f"- {question}" for question in result["questions"]]
    parts.append("Nothing was spent. These figures are exact, and so not private: keep them with the data.")
    return "\n\n".join(parts)


def _units_have_several_records(result: Json) -> bool:
    return result["units"] < result["records"]


def _describe_records(result: Json) -> str:
    if "words" in result:
        words = result["words"]
        contents = f"texts with a median of {words['median']:g} words, and at most {words['most']:,}"
    else:
        shape = " × ".join(str(side) for side in result["shape"])
        contents = f"images of {shape}, with a mean pixel of {result['mean']:.3f}"

    if "volumes" in result:
        contents += f". They are the slices of {result['volumes']:,} volumes"
    text = f"{result['records']:,} records in {result['units']:,} units: {contents}."
    if _units_have_several_records(result):
        sizes = result["records_a_unit"]
        text += (
            f"\nThe unit is {result['unit']}. Each has {sizes['least']:,} to {sizes['most']:,} records, "
            f"with a median of {sizes['median']:g}."
        )
    return text


def _describe_classes(result: Json) -> str:
    if len(result["classes"]) == 1:
        return "They have no labels, so they suit generate and not distill."
    rows = [["Label" if result["multi_label"] else "Class", "Records", "Units"]]
    for name, records in result["classes"].items():
        rows.append([name, f"{records:,}", f"{result['units_by_class'][name]:,}"])
    if not _units_have_several_records(result):
        # The column of units would repeat the column of records.
        rows = [row[:2] for row in rows]
    return table(rows)


def _describe_near_copies(result: Json) -> list[str]:
    if not result["near_copies"]:
        return []
    text = (
        f"Near copies: {result['near_copies']:,}. These are records that are nearly the same as one of another unit. "
        "If such a pair is one person's, that person is protected less than ε says: give their id with --unit."
    )
    if "shape" in result:
        text += " --pairs FILE.png draws some pairs."
    pairs = result["near_copy_pairs"]
    shown = pairs[:: max(1, len(pairs) // _PAIRS_PRINTED)][:_PAIRS_PRINTED]
    return [paragraphs(text), "\n".join(f"- {pair['first']}\n  {pair['second']}" for pair in shown)]


def _describe_forecast(result: Json) -> list[str]:
    failing = "\n".join(paragraphs(sentence) for sentence in forecasts.failing_in_words(result))
    closing = forecasts.IS_PRIVATE
    if "plot" in result:
        closing += f" Its plot is {result['plot']}."
    return [
        paragraphs(forecasts.forecast_caption(result)),
        table(forecasts.forecast_rows(result)),
        failing,
        paragraphs(closing),
    ]


def _describe_plan(plan: Json) -> str:
    epsilon = math.inf if plan["epsilon"] is None else plan["epsilon"]
    method = plan["method"]
    if "preset" in plan:
        method = f"the {plan['preset']} preset and {plan['samples']:,} samples"
    text = f"Plan for ε = {epsilon:g}, δ = {plan['delta']:g}, with {method}: {plan['description']}."
    if "noise_multiplier" in plan and "noise multiplier" not in plan["description"]:
        text += f" The last of its queries have a noise multiplier of {plan['noise_multiplier']:.3g}."
    text += " A run plans from a noisy size, so its figures will differ a little."

    downloads = [f"{model['model']} ({in_bytes(model['bytes'])})" for model in plan["downloads"]]
    needs = (
        f"Estimated time: {in_words(plan['seconds'])} on {plan['device']}, with {in_bytes(plan['memory_bytes'])} of "
        f"memory. Downloads, which this machine now has: {', '.join(downloads) or 'none'}."
    )
    return paragraphs(f"{text}\n\n{needs}")
