"""Ledger files, from earlier formats to today's.

An entry is the holder's record of what was spent, so no upgrade adds to it or changes it. A file of today's format can
therefore still hold entries that an earlier version made.
"""

from collections.abc import Mapping
from typing import Any

# The format in which ledgers are written today.
FORMAT = 2


def upgrade_ledger(stored: Mapping[str, Any]) -> dict[str, Any]:
    """A stored ledger of any format up to `FORMAT`, in today's form.

    Format 2 added two optional keys to an entry, `data` and `token`, so every entry of format 1 is valid as it stands.
    """
    return {**stored, "format": FORMAT}


def is_stale_without_token(entry: Mapping[str, Any], journal_facts: Mapping[str, Any]) -> bool:
    """Whether a stopped run is a stale copy, if its entry in the ledger was made before there were tokens.

    Such an entry cannot tell one copy from another until the run has finished, when it gets its release's fingerprint.
    From then on, only the copy that was stopped while it wrote that release may go on.
    """
    return "fingerprint" in entry and not journal_facts.get("writing")
