"""Class-incremental learning: the `continual` command."""
