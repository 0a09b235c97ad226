"""Checks on the records that were read. They may refuse a run, and never change a record."""
