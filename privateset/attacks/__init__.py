"""Attacks that test the guarantee: on a run with planted records, and on a release."""
