"""Records from a torch Dataset or from lists."""
