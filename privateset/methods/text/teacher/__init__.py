"""The teacher of a release of text: a linear head on frozen encoders, trained on noised sums."""
