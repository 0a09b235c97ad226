"""Private counts and histograms, by the Laplace mechanism. They spend ε and no δ."""

import math
from dataclasses import replace
from functools import partial
from typing import Unpack

import torch

from privateset.datasets.reading import Data, read_labels
from privateset.jobs.keyword_types import CountKeywords
from privateset.jobs.run import Run, Work
from privateset.privacy.clipping import MARGIN
from privateset.privacy.size import histogram_query
from privateset.privacy.stages import Budget, Event
from privateset.system.options import refuse_unknown
from privateset.system.run_options import RunOptions

COUNT = "count"  # The command, and its only phase.
MICRO_BATCH_SIZE = 2**16


def _laplace_event(budget: Budget) -> Event:
    """The scale is rounded up, so that round-off cannot make the query cost more than ε."""
    scale = math.nextafter(1 / budget.epsilon, math.inf) if budget.private else 0.0
    return Event("laplace", scale, 1.0, 1)


def _noisy_counts(call: str, data: Data, eps: float, by_class: bool, options: CountKeywords) -> dict[str, float]:
    refuse_unknown(call, dict.fromkeys(options.keys() - CountKeywords.__annotations__.keys()))
    run = Run(COUNT, eps, RunOptions.of({**options, "device": "cpu"}), pure=True)
    # Copies count once for the guarantee's sake. An exact count has no guarantee, and gives the records as they are.
    records = run.read(data, partial(read_labels, needed=by_class), keep_copies=not run.budget.private)
    bins = records.classes if by_class else ("units",)
    labels_only = replace(records, x=torch.zeros(len(records.y), 1, 1, 1), texts=())
    with run.begin(Work(COUNT), labels_only, data) as spending:
        spending.private_data.plan(run.budget.epsilon, 0.0, {COUNT: _laplace_event(run.budget)})
        [sums] = spending.private_data.release(histogram_query(len(bins), MICRO_BATCH_SIZE), COUNT)
    counts = sums[:, 0] / MARGIN  # Clipping leaves each unit a weight of `MARGIN`, which is just under 1.
    return dict(zip(bins, counts.tolist(), strict=True))


def count(data: Data, eps: float, **options: Unpack[CountKeywords]) -> float:
    """The number of units, with Laplace noise of scale 1 / eps. It is unbiased, and so may be negative.

    `data` is as for `distill`. `options` are its keywords for the unit, for reading, and `ledger` and `total_eps`.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent.
    """
    return _noisy_counts("count", data, eps, by_class=False, options=options)["units"]


def histogram(data: Data, eps: float, **options: Unpack[CountKeywords]) -> dict[str, float]:
    """As `count`, for each class at once and for one eps in all. A person's 1 is shared among their records' classes.

    `data` may also be a list of labels, or a table with no column but `label_column`. Class names are public.
    """
    return _noisy_counts("histogram", data, eps, by_class=True, options=options)
