"""Private counts and histograms, by the Laplace mechanism. They spend ε and no δ."""

import math
from functools import partial
from typing import Unpack

import torch

from privateset.datasets.reading import Data, read_labels
from privateset.jobs.keywords import CountKeywords
from privateset.jobs.run import Run
from privateset.privacy.clipping import MARGIN
from privateset.privacy.records import Records
from privateset.privacy.size import histogram_query
from privateset.privacy.stages import Event
from privateset.system.errors import InputError
from privateset.system.run_options import RunOptions


def _laplace(data: Data, eps: float, by_class: bool, options: CountKeywords) -> dict[str, float]:
    if unknown := sorted(options.keys() - (known := CountKeywords.__annotations__)):
        raise InputError(f"{unknown[0]} does not apply to a count. Use any of {', '.join(sorted(known))}.")
    run = Run("count", eps, RunOptions.of({**options, "device": "cpu"}), pure=True)
    held = run.read(data, partial(read_labels, needed=by_class))
    names = held.classes if by_class else ("units",)
    eps = run.budget.epsilon
    with run.begin(
        Records(torch.zeros(len(held.y), 1, 1, 1), held.y, held.classes, held.owner), {}, 0, None
    ) as private_data:
        private_data.plan(
            eps, 0.0, {"count": Event("laplace", math.nextafter(1 / eps, 9e9) * run.budget.private, 1.0, 1)}
        )
        [noised] = private_data.release(histogram_query(len(names), 2**16), "count")
    return dict(zip(names, (noised[:, 0] / MARGIN).tolist(), strict=True))


def count(data: Data, eps: float, **options: Unpack[CountKeywords]) -> float:
    """The number of units, with Laplace noise of scale 1 / eps. It is unbiased, and so may be negative.

    `data` is as for `distill`. `options` are its keywords for the unit, for reading, and `ledger` and `total_eps`.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent.
    """
    return _laplace(data, eps, False, options)["units"]


def histogram(data: Data, eps: float, **options: Unpack[CountKeywords]) -> dict[str, float]:
    """As `count`, for each class at once and for one eps in all. A person's 1 is shared among their records' classes.

    `data` may also be a list of labels, or a table with no column but `label_column`. Class names are public.
    """
    return _laplace(data, eps, True, options)
