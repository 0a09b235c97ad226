"""Private counts and histograms, by the Laplace mechanism. They spend ε and no δ."""

import math
from typing import Any

import torch

from privateset.datasets.reading import Data, read_labels
from privateset.jobs.run import Job, log
from privateset.privacy.clipping import MARGIN
from privateset.privacy.ledger import Event
from privateset.privacy.records import Records
from privateset.privacy.size import histogram_query
from privateset.privacy.statement import NOT_PRIVATE
from privateset.system.errors import InputError

_KEYWORDS = {"unit", "classes", "label_column", "text_column", "size", "channels", "range", "skip_bad"}
_KEYWORDS |= {"ledger", "total_eps"}


def _laplace(data: Data, eps: float, by_class: bool, options: dict[str, Any]) -> dict[str, float]:
    if unknown := sorted(options.keys() - _KEYWORDS):
        raise InputError(f"{unknown[0]} does not apply to a count. Use any of {', '.join(sorted(_KEYWORDS))}.")
    job = Job("count", eps, 1, True, device="cpu", **options)
    y, classes, owner = read_labels(data, job.options, needed=by_class)
    names, eps = classes if by_class else ("units",), job.budget.epsilon
    if not job.budget.private:
        log.warning(NOT_PRIVATE)
    with job.begin(Records(torch.zeros(len(y), 1), y, classes, owner), {}, 0, lambda: None) as run:
        run.data.plan(eps, 0.0, {"count": Event("laplace", math.nextafter(1 / eps, 9e9) * job.budget.private, 1.0, 1)})
        [noised] = run.data.release(histogram_query(len(names), 2**16), "count")
    return dict(zip(names, (noised[:, 0] / MARGIN).tolist(), strict=True))


def count(data: Data, eps: float, **options: Any) -> float:
    """The number of units, with Laplace noise of scale 1 / eps. It is unbiased, and so may be negative.

    `data` is as for `distill`. `options` are its keywords for the unit, for reading, and `ledger` and `total_eps`.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent.
    """
    return _laplace(data, eps, False, options)["units"]


def histogram(data: Data, eps: float, **options: Any) -> dict[str, float]:
    """As `count`, for each class at once and for one eps in all. A person's 1 is shared among their records' classes.

    `data` may also be a list of labels, or a table with no column but `label_column`. Class names are public.
    """
    return _laplace(data, eps, True, options)
