"""Going through the images of files and arrays, each of which `convert/` turns into bytes of one shape."""
