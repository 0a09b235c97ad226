"""Gradient matching: the loop, the presets' recipes and objectives, and the priors."""
