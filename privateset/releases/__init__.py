"""Releases, which are what a holder sends: writing, verifying, loading, exporting and combining them."""
