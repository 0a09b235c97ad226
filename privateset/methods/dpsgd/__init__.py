"""Training with DP-SGD: the one trainer, `publish`, and the baseline of `continual`."""
