"""Text from a fine-tuned model, by ε and number of records: `python experiments/finetune.py --data imdb=FOLDER`."""

import math
from typing import Any

from harness.command import main
from harness.tables import Entry, Release, Table, figure, published

BUDGETS = (2, 8, 10, math.inf)
RECORDS = (100, 500, 1000)


def tuned(eps: float, records: int, **options: Any) -> Release:
    return Release("generate", "imdb", eps, (("method", "finetune"), ("first", records), *options.items()))


def grid_rows(records: int) -> list[list[Entry]]:
    """For so many records, the accuracy of a probe on synthetic texts and that of a published model."""
    synthetic = [figure(tuned(eps, records), "accuracy", heavy=(eps, records) != (8, 1000)) for eps in BUDGETS]
    direct = [published(Release("publish", "imdb", eps, (("first", records),))) for eps in BUDGETS]
    return [[f"{records:,}", "Probe on 200 synthetic texts", *synthetic], [None, "`publish`, on the records", *direct]]


GRID = [row for records in RECORDS for row in grid_rows(records)]

VARIANTS = {
    "Default: λ = 0.2": tuned(8, 1000),
    "λ = 0": tuned(8, 1000, prompt_variance=0),
    "The untuned model": tuned(8, 1000, epochs=0),
}
KINDS = ("accuracy", "distance", "real distance", "seconds")
# One release from the command line, on 1,000 other records.
OTHER_DRAW_ACCURACY = 61.7
ROWS: list[list[Entry]] = [[name, *(figure(release, kind) for kind in KINDS)] for name, release in VARIANTS.items()]
TABLES = [
    Table("finetune: grid", ["Records", "Classifier", *(f"ε = {eps:g}".replace("inf", "∞") for eps in BUDGETS)], GRID),
    Table(
        "finetune: variants",
        ["1,000 records, ε = 8", "Accuracy", "Distance", "Distance of real texts", "Seconds"],
        [*ROWS, ["The default, on another draw of records", OTHER_DRAW_ACCURACY, None, None, None]],
    ),
]

if __name__ == "__main__":
    main(TABLES)
