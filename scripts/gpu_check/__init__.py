"""`scripts/gpu-check`: whether every method works on a device, keeps its guarantee there, and how fast it is."""
