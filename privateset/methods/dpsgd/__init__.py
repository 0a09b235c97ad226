"""Training a network with DP-SGD."""
