"""Every table of docs/results.md. `scripts/reproduce` runs this."""

import audits
import publishing
import schedules
import studies
import teachers

import architectures
import continual
import evolution
import finetune
import prior
import text_coresets
import utility
from harness.command import main

TABLES = [*teachers.TABLES, *studies.TABLES]
TABLES += [*utility.TABLES, *architectures.TABLES, *prior.TABLES, *continual.TABLES]
TABLES += [*text_coresets.TABLES, *finetune.TABLES, *evolution.TABLES]
TABLES += [*publishing.TABLES, *schedules.TABLES, *audits.TABLES]

if __name__ == "__main__":
    main(TABLES)
