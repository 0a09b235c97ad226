"""The commands that read private data, and the one run that they share."""
