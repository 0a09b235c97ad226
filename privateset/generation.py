"""Sampling a synthetic set of any size from a generator that was fitted under the guarantee."""

import logging
import math
from typing import Any

from privateset.choices import GENERATORS
from privateset.coreset import Coreset
from privateset.datasets.reading import Data, read
from privateset.errors import check_choice, check_whole
from privateset.methods import merf
from privateset.progress import bar
from privateset.spending import Job

SAMPLES = 5000

_log = logging.getLogger("privateset")


def generate(data: Data, eps: float, *, method: str, samples: int | None = None, **shared: Any) -> Coreset:
    """Draw `samples` images (5,000 by default) in the classes' noisy proportions, (eps, delta)-differentially private.

    `method` is "merf". `shared` are the keywords of `distill` for the guarantee, reading, the release and the machine.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: A write failed after spending began. `resume=True` goes on from there.
    """
    check_choice("--method", method, GENERATORS)
    job = Job("generate", eps, **shared)
    samples = SAMPLES if samples is None else check_whole("--samples", samples)
    held = read(data, job.options)
    merf.check_samples(samples, held.shape, len(held.classes))

    # The samples are written once and never checkpointed, so they need a quarter of the room of learnt values.
    values = merf.values(len(held.classes)) + samples * math.prod(held.shape) // 4
    with job.begin(held, {"method": method, "samples": samples}, values) as run:
        if coreset := run.written():
            return coreset
        door, size = run.data, run.measure(by_class=True)
        if not door.planned(merf.EMBEDDING):
            left = door.left_of(job.budget.epsilon)
            door.plan(left, job.budget.delta, merf.events(left, job.budget.delta))
        _log.info(f"Plan for about {size.units:,.0f} units in {len(door.classes)} classes: one noised mean a class.")
        fitted = merf.Merf(door, job.seed, run.state)
        run.drive(fitted, door, {merf.EMBEDDING: "Embedding"})
        labels = merf.apportion(samples, size.by_class)
        with bar("Fitting the generator", merf.UPDATES, job.progress) as progress:
            x = fitted.sample(labels, size.by_class, progress.update)
        return run.release(x, labels, method, merf.settings() | {"samples": samples}, door.journal.ledger())
