"""What was read, and what a run would do. It spends nothing, so its output is as private as the data."""

import hashlib
import time
from functools import cache
from typing import Any, Unpack

import numpy as np

from privateset.datasets.copies import contents, count_copies, count_overlap, names_of, owners, without_copies
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any, read_beside
from privateset.jobs.admission import Census, questions
from privateset.jobs.distill import TEXT_FLAGS, distiller, with_preset
from privateset.jobs.keywords import DistillKeywords
from privateset.methods.method import Setup
from privateset.methods.signal import small_classes
from privateset.models.label_tasks import multi_hot
from privateset.privacy.records import Records
from privateset.privacy.size import PublicSize, size_share
from privateset.privacy.stages import Budget, epsilon_to_json
from privateset.system.devices import choose_device
from privateset.system.errors import refuse_text_flags
from privateset.system.labelling import Modality
from privateset.system.memory import needing_memory
from privateset.system.method_options import DistillOptions
from privateset.system.options import refuse_unknown
from privateset.system.people import RECORD
from privateset.system.processes import Team
from privateset.system.run_options import RunOptions


def digest(records: Records) -> str:
    """A hash of the converted records and their class names. Adding the records' hashes makes it ignore their order."""
    kind, total = "text" if records.modality == Modality.TEXT else records.shape, 0

    @cache
    def start(names: str | tuple[str, ...]) -> bytes:
        return hashlib.sha256(f"{kind} {names!r}".encode()).digest()

    for content, names in zip(contents(records), names_of(records), strict=True):
        total += int.from_bytes(hashlib.sha256(start(names) + content).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()


def _people(records: Records) -> dict[str, Any]:
    marks, owner = multi_hot(records.y, len(records.classes)), owners(records)
    each = owner.bincount().numpy()
    return {
        "units_by_class": {name: len(owner[has].unique()) for name, has in zip(records.classes, marks.T, strict=True)},
        "records_a_unit": {"least": int(each.min()), "median": float(np.median(each)), "most": int(each.max())},
    }


def summarise(records: Records) -> dict[str, Any]:
    own: dict[str, Any]
    if records.modality == Modality.TEXT:
        words = [len(text.split()) for text in records.texts]
        own = {"labels": records.labelling.columns, "words": {"median": float(np.median(words)), "most": max(words)}}
    else:
        total = int(records.x.numpy().sum(dtype=np.uint64))
        own = {"shape": list(records.shape), "mean": total / records.x.numel() / 255}
    counts = dict(zip(records.classes, multi_hot(records.y, len(records.classes)).sum(0).tolist(), strict=True))
    found = {"records": len(records.y), "units": records.units, "classes": counts, **own, "digest": digest(records)}
    return found | {"multi_label": records.schema.multi_label} | _people(records) | count_copies(records)


def foresee(records: Records, setup: Setup, options: DistillOptions) -> dict[str, Any]:
    """The plan that `distill` would fix if its noisy size were the exact one, with the time that it would take here."""
    method, budget, classes = distiller(setup, options), setup.budget, len(records.classes)
    marks, owner = multi_hot(records.y, classes), owners(records)
    weight = 1 / owner.bincount(marks.sum(1).double()).clamp(min=1)[owner]
    by_class = [max(1.0, float(weight[has].sum())) for has in marks.T] if method.by_class else []
    size = PublicSize(setup.records or records.units, tuple(by_class))
    eps = budget.epsilon * (1 - size_share(setup.records, method.by_class))
    method.adopt(method.choose(size, eps))
    some, began = records.raw[:: len(records.y) // 64 + 1], time.perf_counter()
    method.encode(some)
    seconds = (time.perf_counter() - began) * len(records.y) / len(some)
    least = 16 * method.values * (setup.device.type == "cpu")
    with needing_memory("This plan", "Use a smaller --spc or --size, or a machine with more memory.", least):
        seconds += method.duration(len(records.y) / size.units)
    warning = small_classes(Census.of(records, Team()).by_class, method.units_needed(), budget)
    *_, event = method.plan(size, eps, budget.delta).values()
    return {
        "epsilon": epsilon_to_json(budget.epsilon),
        "delta": budget.delta,
        "preset": options.preset,
        "samples": options.spc * classes,
        "steps": event.count,
        "expected_batch_size": event.sample_rate * size.units,
        "sample_rate": event.sample_rate,
        "noise_multiplier": event.noise_multiplier,
        "seconds": seconds,
        "device": str(setup.device),
        "warnings": [warning] if warning else [],
    }


def inspect(
    data: Data,
    eps: float | None = None,
    *,
    test: Data | None = None,
    list_all: bool = False,
    **options: Unpack[DistillKeywords],
) -> dict[str, Any]:
    """What `privateset inspect --json` prints. It spends nothing, and its figures are exact and so not private.

    The keywords are those of `distill`. `questions` are what a run would refuse for, each with its flag.
    With `eps` and labels, the result has a `plan`, and with `test` an `overlap`.

    Raises:
        InputError: Bad input. With `list_all`, its message has every place.
    """
    refuse_unknown("inspect", options, RunOptions, DistillOptions)
    shared, own = RunOptions.of(options), DistillOptions.of(options)
    budget, device = None if eps is None else Budget(eps, shared.delta), choose_device(shared.device)
    records = read_any(data, ReadOptions.from_flags(shared), list_all)
    reading = records.options
    if records.modality != Modality.TEXT:
        refuse_text_flags(**own.pick(*TEXT_FLAGS))
    counted = without_copies(records)
    census = Census.of(counted, Team())
    found = summarise(records) | {
        "unit": reading.unit or RECORD,
        "counted_units": census.units,
        "questions": questions(counted, census, budget or Budget(1, shared.delta), shared.records),
        "private": False,
    }
    if test is not None:
        of_test = reading if reading.unit_ids is None else reading.without_units()
        found |= count_overlap(records, read_beside(records, test, of_test, "--test"))
    if budget and len(records.classes) > 1:
        setup = Setup(records.schema, budget, device, shared.seed, shared.records, reading.unit is not None)
        found["plan"] = foresee(counted, setup, with_preset(own, records.schema))
    return found
