"""Encoders: frozen public functions that map each record, alone, to a row of features.

Features are as private as the records that they come from.
"""

# The features of one input, which have length 1, may differ by this much between two batches. That allows for
# round-off, and an encoder whose features differ by more is refused.
ISOLATION_TOLERANCE = 1e-4
