"""The commands as Python calls: each reads the data, runs a method on it, and writes the release."""
