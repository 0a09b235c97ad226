"""Attacks that test the guarantee: the one-run audit of a method, and membership inference on a release."""
