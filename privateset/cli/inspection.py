"""What `inspect` found, in words."""

import math
from typing import Any

from privateset.cli.console import paragraphs, table
from privateset.datasets.copies import copies_in_words, overlap_in_words
from privateset.system.bar import in_words
from privateset.system.people import RECORD


def in_text(data: dict[str, Any]) -> list[str]:
    if "words" in data:
        kind = f"texts with a median of {data['words']['median']:g} words, and at most {data['words']['most']:,}"
    else:
        kind = f"images of {' × '.join(map(str, data['shape']))}, with a mean pixel of {data['mean']:.3f}"
    parts, people = (
        [f"{data['records']:,} records in {data['units']:,} units: {kind}."],
        data["units"] < data["records"],
    )
    if people:
        sizes = "{least:,} to {most:,} records, with a median of {median:g}".format(**data["records_a_unit"])
        parts[0] += f"\nThe unit is {data['unit']}. Each has {sizes}."
    if len(data["classes"]) == 1:
        parts.append("They have no labels, so they suit generate and not distill.")
    else:
        rows = [["Label" if data["multi_label"] else "Class", "Records", "Units"]]
        rows += [[name, f"{n:,}", f"{data['units_by_class'][name]:,}"] for name, n in data["classes"].items()]
        parts.append(table([row[: 2 + people] for row in rows]))
    parts.append(paragraphs(copies_in_words(data, data["unit"] == RECORD)))
    if "overlap" in data:
        parts.append(paragraphs(overlap_in_words(data, "the data", "--test") or "--test has no overlap with the data."))
    if plan := data.get("plan"):
        summary = (
            f"Plan for ε = {plan['epsilon'] or math.inf:g}, δ = {plan['delta']:g}, with the {plan['preset']} preset: "
            f"{plan['samples']:,} samples from {plan['steps']:,} steps on batches of "
            f"{plan['expected_batch_size']:,.0f} units, with a noise multiplier of {plan['noise_multiplier']:.3g}. "
            f"Estimated time: {in_words(plan['seconds'])} on {plan['device']}. "
            "A run plans from a noisy size, so its figures will differ a little."
        )
        parts.append(paragraphs(summary))
    if data["questions"]:
        parts.append("A run will spend nothing until this is settled:")
        parts += [f"- {question}" for question in data["questions"]]
    return [*parts, "Nothing was spent. These figures are exact, and so not private: keep them with the data."]
