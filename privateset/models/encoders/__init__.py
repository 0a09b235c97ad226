"""Frozen public functions from one record to one row."""
