"""Records without labels, for a model to label. Start at `reading.py`.

They are converted as labelled records are, by the same code. Nothing that is read here reaches a release, so the
guarantee does not rest on this package.
"""
