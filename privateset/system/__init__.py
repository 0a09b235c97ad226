"""What every layer uses: options, errors, files, devices, memory and the link between processes."""
