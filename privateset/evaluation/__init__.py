"""Scoring a release on real data. These figures are not private."""
