"""The `report` job: one page about a release, for whoever must sign for it and whoever receives it."""
