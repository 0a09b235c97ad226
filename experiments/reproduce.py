"""Every table of docs/results.md. `scripts/reproduce` runs this."""

import architectures
import continual
import prior
import utility
from harness.command import main

TABLES = [*utility.TABLES, *architectures.TABLES, *prior.TABLES, *continual.TABLES]

if __name__ == "__main__":
    main(TABLES)
