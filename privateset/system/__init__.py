"""What every layer uses: options, errors, files, devices and processes."""
