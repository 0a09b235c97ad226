"""What was read, and what a run would do. It spends nothing, so its output is as private as the data.

The summaries are the JSON objects that `privateset inspect --json` prints, so their values are of any type.
"""

import hashlib
import time
from functools import cache
from typing import Any, Unpack

import numpy as np

from privateset.datasets.copies import (
    contents,
    count_copies,
    count_overlap,
    label_entries,
    names_of,
    owners,
    units_by_class,
    without_copies,
)
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any, read_beside
from privateset.jobs.admission import Census, questions
from privateset.jobs.distill import distiller_for, with_preset
from privateset.jobs.keyword_types import DistillKeywords
from privateset.jobs.run import CPU_MEMORY_PER_VALUE
from privateset.methods.method import AnyMethod, Setup
from privateset.methods.signal import small_classes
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

TIMED_RECORDS = 64  # The encoder is timed on about this many.


def digest(records: Records) -> str:
    """A hash of the converted records and their class names. Adding the records' hashes makes it ignore their order."""
    kind = "text" if records.modality == Modality.TEXT else records.shape

    @cache
    def hash_of_labels(names: str | tuple[str, ...]) -> bytes:
        return hashlib.sha256(f"{kind} {names!r}".encode()).digest()

    total = 0
    for content, names in zip(contents(records), names_of(records), strict=True):
        total += int.from_bytes(hashlib.sha256(hash_of_labels(names) + content).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()


def _content_summary(records: Records) -> dict[str, Any]:
    if records.modality == Modality.TEXT:
        words = [len(text.split()) for text in records.texts]
        return {"labels": records.labelling.columns, "words": {"median": float(np.median(words)), "most": max(words)}}
    pixel_sum = int(records.x.numpy().sum(dtype=np.uint64))
    return {"shape": list(records.shape), "mean": pixel_sum / records.x.numel() / 255}


def _summary(records: Records) -> dict[str, Any]:
    _, labels = label_entries(records.y)
    records_by_class = labels.bincount(minlength=len(records.classes)).tolist()
    records_per_unit = owners(records).bincount().numpy()
    return {
        "records": len(records.y),
        "units": records.units,
        "classes": dict(zip(records.classes, records_by_class, strict=True)),
        **_content_summary(records),
        "digest": digest(records),
        "multi_label": records.schema.multi_label,
        "units_by_class": dict(zip(records.classes, units_by_class(records), strict=True)),
        "records_a_unit": {
            "least": int(records_per_unit.min()),
            "median": float(np.median(records_per_unit)),
            "most": int(records_per_unit.max()),
        },
        **count_copies(records),
    }


def _exact_class_sizes(records: Records) -> tuple[float, ...]:
    """What the noisy histogram estimates: each unit's weight of 1 is shared among the labels of its records."""
    rows, labels = label_entries(records.y)
    units = owners(records)[rows]
    weights = 1 / units.bincount().double()[units]
    return tuple(labels.bincount(weights, minlength=len(records.classes)).clamp(min=1).tolist())


def _encoding_seconds(method: AnyMethod, records: Records) -> float:
    if method.encoder is None:
        return 0.0
    some_records = records.raw[:: len(records.y) // TIMED_RECORDS + 1]
    began = time.perf_counter()
    method.encoder(some_records)
    return (time.perf_counter() - began) * len(records.y) / len(some_records)


def _foreseen_plan(
    records: Records, setup: Setup, options: DistillOptions, declared_units: int | None
) -> dict[str, Any]:
    """The plan that `distill` would fix if its noisy size were the exact one, with the time that it would take here.

    `setup` must declare no size. A rehearsal would then guess the time of the encoding, which is measured here.
    """
    method = distiller_for(setup, options)
    budget = setup.budget
    size = PublicSize(declared_units or records.units, _exact_class_sizes(records) if method.needs_class_sizes else ())
    eps = budget.epsilon * (1 - size_share(declared_units, method.needs_class_sizes))
    events = method.plan(size, eps, budget.delta).events(eps, budget.delta)
    last_event = list(events.values())[-1]

    seconds = _encoding_seconds(method, records)
    memory = CPU_MEMORY_PER_VALUE * method.learnt_values if setup.device.type == "cpu" else 0
    with needing_memory("This plan", "Use a smaller --spc or --size, or a machine with more memory.", memory):
        seconds += method.rehearse(size, records_per_unit=len(records.y) / size.units).seconds
    warning = small_classes(Census.of(records, Team()).by_class, method.units_needed().per_class, budget)
    return {
        "epsilon": epsilon_to_json(budget.epsilon),
        "delta": budget.delta,
        "preset": options.preset,
        "samples": options.spc * len(records.classes),
        "steps": last_event.count,
        "expected_batch_size": last_event.sample_rate * size.units,
        "sample_rate": last_event.sample_rate,
        "noise_multiplier": last_event.noise_multiplier,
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
    run_options = RunOptions.of(options)
    distill_options = DistillOptions.of(options)
    budget = Budget(1 if eps is None else eps, run_options.delta)  # Without an ε, its δ is still to be checked.
    device = choose_device(run_options.device)
    records = read_any(data, ReadOptions.from_flags(run_options), list_all)
    reading = records.options
    if records.modality != Modality.TEXT:
        refuse_text_flags(**distill_options.for_text_only())

    counted = without_copies(records)
    census = Census.of(counted, Team())
    summary = _summary(records) | {
        "unit": reading.unit or RECORD,
        "counted_units": census.units,
        "questions": questions(counted, census, budget, run_options.records),
        "private": False,
    }
    if test is not None:
        test_reading = reading if reading.unit_ids is None else reading.without_units()
        summary |= count_overlap(records, read_beside(records, test, test_reading, "--test"))
    if eps is not None and len(records.classes) > 1:
        setup = Setup(records.schema, budget, device, run_options.seed, has_people=reading.unit is not None)
        distill_options = with_preset(distill_options, records.schema)
        summary["plan"] = _foreseen_plan(counted, setup, distill_options, run_options.records)
    return summary
