"""What a run would do and what it would buy, for `inspect`. The results are JSON objects, with values of any type."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from privateset.datasets.copies import class_sizes
from privateset.evaluation.forecast import Forecast, TeacherMethod
from privateset.jobs.admission import Census
from privateset.jobs.catalogue import generator_class
from privateset.jobs.distill import distiller_for, with_preset
from privateset.jobs.encoding import encoded, row_shape
from privateset.jobs.lines import with_lines
from privateset.jobs.run import CPU_MEMORY_PER_VALUE
from privateset.methods.dpsgd.publication import Publication
from privateset.methods.method import AnyMethod, Setup
from privateset.methods.pretrained.preset import PretrainedMatching
from privateset.methods.signal import small_classes
from privateset.methods.text.descriptions import used_descriptions
from privateset.methods.text.keywords.measuring import ENCODERS, KeywordMeasuring
from privateset.methods.text.writer import screen_for
from privateset.models.encoders.text import TextEncoder
from privateset.models.hub import fetched_models, noting_fetches
from privateset.models.text_head import listed_sources
from privateset.privacy.records import Encoder, Records
from privateset.privacy.size import PublicSize, size_share
from privateset.privacy.stages import epsilon_to_json
from privateset.system.errors import InputError
from privateset.system.feature_cache import caching_features
from privateset.system.labelling import Modality
from privateset.system.memory import needing_memory, peak_memory
from privateset.system.method_options import (
    DistillOptions,
    KeywordOptions,
    MatchingOptions,
    PublishOptions,
)
from privateset.system.options import Options
from privateset.system.processes import Team

TIMED_RECORDS = 64  # The encoder is timed on about this many.
BYTES_PER_VALUE = 4
# About the time that a command takes to start, and to write its release.
OVERHEAD_SECONDS = 5


def _method_for(name: str, setup: Setup, options: Options, records: Records) -> AnyMethod:
    if isinstance(options, DistillOptions):
        return distiller_for(setup, with_preset(options, setup.schema))
    if isinstance(options, PublishOptions):
        # Its rehearsal is for the declared number of records.
        return Publication(replace(setup, declared_units=len(records.y)), options)
    method_class = generator_class(name)
    if method_class.modality != setup.schema.modality:
        raise InputError(f"--method {name} is not for {setup.schema.modality} data. Choose another.")
    return method_class(setup, with_lines(options))


def _encoding_seconds(encoder: Encoder, records: Records) -> float:
    some_records = records.raw[:: len(records.y) // TIMED_RECORDS + 1]
    began = time.perf_counter()
    encoder(some_records)
    return (time.perf_counter() - began) * len(records.y) / len(some_records)


def foreseen_plan(
    name: str, options: Options, records: Records, setup: Setup, declared_units: int | None
) -> dict[str, Any]:
    """The plan that the method would fix if its noisy size were the exact one, with what it would need here.

    `setup` must declare no size. A rehearsal would then guess the time of the encoding, which is measured here.
    """
    began = time.perf_counter()
    with noting_fetches():
        method = _method_for(name, setup, options, records)
        downloads = fetched_models()
    seconds = OVERHEAD_SECONDS + time.perf_counter() - began

    budget = setup.budget
    size = PublicSize(declared_units or records.units, class_sizes(records) if method.needs_class_sizes else ())
    eps = budget.epsilon * (1 - size_share(declared_units, method.needs_class_sizes))
    plan = method.plan(size, eps, budget.delta)
    events = plan.events(eps, budget.delta)

    learnt_bytes = CPU_MEMORY_PER_VALUE * method.learnt_values if setup.device.type == "cpu" else 0
    with needing_memory("This plan", "Use a smaller --spc or --size, or a machine with more memory.", learnt_bytes):
        estimate = method.rehearse(size, records_per_unit=len(records.y) / size.units)
    seconds += estimate.seconds
    row_bytes = 0
    if method.encoder is not None:
        row_bytes = BYTES_PER_VALUE * len(records.y) * row_shape(records, method.encoder)[0]
        if not estimate.includes_encoding:
            seconds += _encoding_seconds(method.encoder, records)

    warning = small_classes(Census.of(records, Team()).by_class, method.units_needed().per_class, budget)
    foreseen = {
        "method": method.name,
        "epsilon": epsilon_to_json(budget.epsilon),
        "delta": budget.delta,
        "description": plan.describe(events, size) if events else "no query",
        "noise": [{"phase": phase, **event.to_json()} for phase, event in events.items()],
        "downloads": [{"model": model, "bytes": size} for model, size in downloads.items()],
        "seconds": seconds,
        "memory_bytes": peak_memory() + row_bytes + learnt_bytes,
        "device": str(setup.device),
        "warnings": [warning] if warning else [],
    }
    if events:
        last_event = list(events.values())[-1]
        foreseen["steps"] = last_event.count
        foreseen["expected_batch_size"] = last_event.sample_rate * size.units
        foreseen["sample_rate"] = last_event.sample_rate
        foreseen["noise_multiplier"] = last_event.noise_multiplier
    if isinstance(method.options, MatchingOptions):
        foreseen["preset"] = method.options.preset
        foreseen["samples"] = method.options.spc * len(records.classes)
    return foreseen


def _teacher_method(setup: Setup, keywords: Mapping[str, Any]) -> tuple[TeacherMethod, Encoder]:
    """The method with the best teacher for this kind of data, and its encoder. No writer is loaded."""
    if setup.schema.modality == Modality.IMAGE:
        names = ("encoder", "encoder_size")
        preset = PretrainedMatching(setup, MatchingOptions.of({name: keywords.get(name) for name in names}))
        assert preset.encoder is not None
        return preset, preset.encoder
    names_for_text = ("encoder", "describe", "block", "allow")
    options = with_lines(KeywordOptions.of({name: keywords.get(name) for name in names_for_text}))
    first, *others = listed_sources(options.encoder or ENCODERS)
    measuring = KeywordMeasuring(
        setup,
        TextEncoder(first, setup.device, "--encoder"),
        others,
        screen_for(options, setup.schema.classes),
        used_descriptions(options.describe, setup.schema.labelling),
    )
    return measuring, measuring.rows_of


def forecast_of(
    records: Records, setup: Setup, keywords: Mapping[str, Any], epsilons: Sequence[float], declared_units: int | None
) -> dict[str, Any]:
    """The teacher's scores at these ε. `keywords` are the methods' own, of which it takes those about encoders."""
    if len(records.classes) < 2:
        raise InputError("A forecast is of a classifier, and needs labels. Name their column with --label-column.")
    method, encoder = _teacher_method(setup, keywords)
    rows = encoded(records, encoder, setup.progress, rows_are_needed=True)
    command = "distill --preset pretrained" if records.modality == Modality.IMAGE else "generate --method keywords"
    with caching_features():  # Each trial encodes much the same words.
        return Forecast(method, rows, declared_units).at(epsilons) | {"forecast_of": command}
