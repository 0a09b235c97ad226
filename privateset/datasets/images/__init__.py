"""Images from files and arrays, as bytes of one shape."""
