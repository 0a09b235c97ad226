"""Scoring a release on real data. The scores are computed without noise, so they are not private."""
