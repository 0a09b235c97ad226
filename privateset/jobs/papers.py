"""What a release of text says about itself."""

from collections.abc import Mapping
from typing import Any

from privateset.jobs.run import Contents, Job
from privateset.system.labelling import Labelling


def contents(job: Job, labelling: Labelling, models: Mapping[str, Any], read: int, training: str) -> Contents:
    """`models` are the public models' names, and `read` is how many tokens of each record were read."""
    labels = {column: list(values) for column, values in labelling.columns.items()}
    return Contents(
        public={"labels": labels, "models": list(models.values())},
        recipe={
            "labels": labels,
            "preprocessing": {"text_column": job.options.text_column, "max_tokens": read},
            "training": {"advice": training},
        },
    )
