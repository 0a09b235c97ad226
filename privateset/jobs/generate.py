"""Sampling a synthetic set of any size from a generator that was fitted under the guarantee."""

import math
from typing import Any

from privateset.datasets.reading import Data, read
from privateset.jobs.progress import announce, bar
from privateset.jobs.run import Job
from privateset.jobs.writing import evolve, finetune
from privateset.methods import merf
from privateset.methods.rehearsal import rehearse_merf
from privateset.releases.coreset import Coreset
from privateset.system.errors import InputError, check_choice, check_whole
from privateset.system.options import GENERATORS

SAMPLES = 5000


def generate(data: Data, eps: float, *, method: str, samples: int | None = None, **options: Any) -> Coreset:
    """Draw `samples` in the classes' noisy proportions, (eps, delta)-differentially private.

    `method` is "merf" for images (5,000 by default), and "finetune" or "evolve" for text (200). `options` are the
    method's flags in `privateset generate`, and the keywords of `distill` for the guarantee, reading, the release and
    the machine.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run or its endpoint failed after spending began. `resume=True` goes on from there.
    """
    check_choice("--method", method, tuple(GENERATORS))
    own = {name: options.pop(name) for name in list(options) if any(name in names for names in GENERATORS.values())}
    given = {name: value for name, value in own.items() if value is not None}
    if foreign := [name for name in given if name not in GENERATORS[method]]:
        raise InputError(f"--{foreign[0].replace('_', '-')} does not apply to --method {method}. Leave it out.")
    return generate_job(Job("generate", eps, **options), data, method, samples, given)


def generate_job(job: Job, data: Data, method: str, samples: int | None, given: dict[str, Any]) -> Coreset:
    """`given` are the method's own keywords that the user set."""
    if method == "merf":
        return _merf(job, data, samples)
    return (finetune if method == "finetune" else evolve)(job, data, samples, given)


def _merf(job: Job, data: Data, samples: int | None) -> Coreset:
    samples = SAMPLES if samples is None else check_whole("--samples", samples)
    held = read(data, job.options)
    merf.check_samples(samples, held.shape, len(held.classes))

    # The samples are written once and never checkpointed, so they need a quarter of the room of learnt values.
    values = merf.values(len(held.classes)) + samples * math.prod(held.shape) // 4

    def rehearsal() -> None:
        announce(rehearse_merf(held.shape, held.classes, job.device, samples), f"the generator on {job.device}")

    with job.begin(held, {"method": "merf", "samples": samples}, values, rehearsal) as run:
        if coreset := run.written():
            return coreset
        door, size = run.data, run.measure(by_class=True)
        run.plan(merf.EMBEDDING, merf.events, size)
        fitted = merf.Merf(door, job.seed, run.state)
        run.drive(fitted, door, {merf.EMBEDDING: "Embedding"})
        labels = merf.apportion(samples, size.by_class)
        with bar("Fitting the generator", merf.UPDATES, job.progress) as progress:
            x = fitted.sample(labels, size.by_class, progress.update)
        return run.release(x, labels, "merf", merf.settings() | {"samples": samples})
