"""The command line. It parses flags, makes the Python call of the same name, and prints the result."""
