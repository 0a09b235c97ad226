"""3 × (convolution, instance norm, ReLU, average pool) as one compiled function, for a CPU."""
