"""Showing and clearing the cache of features."""

from typing import Any

from privateset.system.feature_cache import cache_folder, cached_bytes, clear_cache


def cache(*, clear: bool = False) -> dict[str, Any]:
    """What `privateset cache --json` prints: where the records' features are kept, and their size.

    With `clear`, they are deleted first.
    """
    folder = cache_folder()
    before = cached_bytes()
    if clear:
        clear_cache()
    after = cached_bytes()
    return {"folder": None if folder is None else str(folder), "bytes": after, "cleared_bytes": before - after}
