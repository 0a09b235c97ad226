"""Gradient matching: the loop, the plans and objectives of the `fast` and `paper` presets, and the priors."""
