"""The journals of stopped runs, from earlier formats to today's. The facts of each method are not upgraded here."""

from collections.abc import Mapping
from typing import Any

# The format in which journals are written today.
FORMAT = 3


def upgrade_journal(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored journal of any format up to `FORMAT`, in today's form. The stages and the charges never change."""
    journal = dict(stored)
    if journal["format"] == 1:
        facts = journal["facts"]
        journal["facts"] = {**facts, "version": _version_of_format_1(facts)}
    # Format 3 added the teacher to the plans for text. `migrations.runs` knows a plan without one by its form.
    journal["format"] = FORMAT
    return journal


def _version_of_format_1(facts: Mapping[str, Any]) -> str:
    """Format 1 did not name the version that began the run. Version 0.2.0 was the first with `--unit-pattern`."""
    settings = facts.get("settings")
    if isinstance(settings, dict) and "--unit-pattern" in settings:
        return "0.2.0"
    return "0.1.0"
