"""Runs the command line as `python -m privateset`."""

import sys

from privateset.cli.main import main

sys.exit(main())
