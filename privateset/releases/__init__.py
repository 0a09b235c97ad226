"""What is sent: writing, checking, reading, exporting and joining releases."""
