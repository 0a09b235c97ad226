"""Clipping, noise and accounting. Start at `private_data.py`. docs/privacy.md gives the claim."""
