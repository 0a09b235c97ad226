"""`ledger`: what the releases from one dataset have spent together. It reads no record, and changes nothing."""

from typing import Any

from privateset.privacy.ledger import summary
from privateset.system.files import StrPath, resolve


def ledger(file: StrPath) -> dict[str, Any]:
    """Read the `file` that runs with `ledger=` wrote, and return what `privateset ledger --json` prints.

    `epsilon` and `delta` are the sums over `releases`. `left` is what remains of `total_epsilon`, and both are None
    if no total was set.

    Raises:
        InputError: The file is missing or damaged.
    """
    return summary(resolve(file))
