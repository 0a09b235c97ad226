"""Class-incremental learning with private replay."""
