"""Readers, one a container. `reading.read` is the way in. All that they report is for the data's holder only."""
