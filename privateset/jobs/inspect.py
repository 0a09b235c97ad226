"""What was read, and what a run would do. It spends nothing, so its output is as private as the data.

The summaries are the JSON objects that `privateset inspect --json` prints, so their values are of any type.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch

from privateset.datasets.copies import count_copies, count_overlap, label_entries, units_by_class
from privateset.datasets.near_copies import NearCopy, find_near_copies
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_any, read_beside
from privateset.datasets.records.identity import contents, names_of, owners, without_copies
from privateset.datasets.result import ReadRecords
from privateset.jobs.admission import Census, questions
from privateset.jobs.keyword_types import InspectKeywords
from privateset.jobs.settings_file import check_settings_path, settings_text, write_settings_file
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget
from privateset.releases.pictures import new_picture
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_choice, refuse_text_flags
from privateset.system.files import StrPath, staged, writing
from privateset.system.labelling import Modality
from privateset.system.method_options import METHOD_OPTIONS, DistillOptions, inspected_methods, options_of
from privateset.system.options import refuse_unknown
from privateset.system.people import RECORD
from privateset.system.processes import Team
from privateset.system.run_options import RunOptions

if TYPE_CHECKING:
    from privateset.methods.method import Setup

DEFAULT_EPSILONS = (0.5, 1.0, 2.0, 4.0, 8.0)
MAX_EPSILONS = 10
# So many pairs of near copies are shown, and a text is cut to so many characters.
MAX_PAIRS = 12
MAX_SHOWN_CHARACTERS = 200


class Inspection(dict[str, Any]):
    """What `inspect` returns. It is a dict, which a notebook shows as tables and a plot."""

    def _repr_html_(self) -> str:
        from privateset.rendering.forecasts import inspection_as_html  # Matplotlib is slow to import.

        return inspection_as_html(self)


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
    summary: dict[str, Any] = {"shape": list(records.shape), "mean": pixel_sum / records.x.numel() / 255}
    if records.slices > 1:
        summary["volumes"] = len(records.y) // records.slices
    return summary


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


def _shown(records: Records, row: int) -> str:
    """How the holder can tell which record this is."""
    if records.modality == Modality.TEXT:
        return " ".join(records.texts[row][:MAX_SHOWN_CHARACTERS].split())
    return os.fspath(records.files[row]) if records.files else f"record {row}"


def _near_copies(records: Records, picture: Path | None) -> dict[str, Any]:
    """The pairs that are shown range from the most alike to the least, so that the holder can judge the count."""
    found = find_near_copies(records)
    shown = found[:: max(1, len(found) // MAX_PAIRS)][:MAX_PAIRS]
    if picture is not None and shown:
        _draw_pairs(records, shown, picture)
    pairs = [
        {"first": _shown(records, pair.earlier_row), "second": _shown(records, pair.row), "likeness": pair.likeness}
        for pair in shown
    ]
    return {"near_copies": len(found), "near_copy_pairs": pairs}


def _draw_pairs(records: Records, pairs: Sequence[NearCopy], path: Path) -> None:
    from privateset.rendering.pictures import draw_pairs  # Matplotlib is slow to import.

    with writing(path), staged(path) as draft:
        draft.touch(0o600)
        draw_pairs(records.x[[pair.earlier_row for pair in pairs]], records.x[[pair.row for pair in pairs]], draft)


def _budgets(eps: float | Sequence[float] | None, delta: float, forecast: bool) -> list[Budget]:
    if eps is None:
        return []
    epsilons: list[Any] = list(eps) if isinstance(eps, Sequence) and not isinstance(eps, str) else [eps]
    if len(epsilons) > 1 and not forecast:
        raise InputError("Several values of --eps are for --forecast. Add that, or give one.")
    if not 1 <= len(epsilons) <= MAX_EPSILONS:
        raise InputError(f"--eps must be 1 to {MAX_EPSILONS} numbers, between commas.")
    return [Budget(epsilon, delta) for epsilon in epsilons]


def inspect(
    data: Data,
    eps: float | Sequence[float] | None = None,
    *,
    method: str | None = None,
    forecast: bool = False,
    test: Data | None = None,
    list_all: bool = False,
    write_settings: StrPath | None = None,
    plot: StrPath | None = None,
    pairs: StrPath | None = None,
    **options: Unpack[InspectKeywords],
) -> Inspection:
    """What `privateset inspect --json` prints. It spends nothing, and is as private as the data.

    The keywords are the flags of `privateset inspect`. `questions` are what a run would refuse for, each with its flag.
    With one `eps` or a `method`, the result has a `plan`, with `forecast` the teacher's scores, and with `test` an
    `overlap`.

    Raises:
        InputError: Bad input. With `list_all`, its message has every place.
    """
    refuse_unknown("inspect", options, RunOptions, *METHOD_OPTIONS)
    run_options = RunOptions.of(options)
    method_name = check_choice("--method", method or "distill", inspected_methods())
    method_keywords = {name: value for name, value in options.items() if name not in RunOptions.names()}
    method_options = options_of(method_name, method_keywords)
    budgets = _budgets(eps, run_options.delta, forecast)
    budget = budgets[0] if budgets else Budget(1, run_options.delta)  # Without an ε, its δ is still to be checked.
    device = choose_device(run_options.device)
    if plot is not None and not forecast:
        raise InputError("--plot draws the forecast. Add --forecast, or leave it out.")
    plot_path = new_picture(plot, "--plot")
    pairs_path = new_picture(pairs, "--pairs")
    settings_path = None if write_settings is None else check_settings_path(write_settings)

    records = read_any(data, ReadOptions.from_flags(run_options), list_all)
    reading = records.options
    if records.modality == Modality.TEXT and pairs is not None:
        raise InputError("--pairs draws images, and the data is text. Leave it out: the pairs are printed.")
    if records.modality != Modality.TEXT and isinstance(method_options, DistillOptions):
        refuse_text_flags(**method_options.for_text_only())

    counted = without_copies(records)
    census = Census.of(counted, Team())
    summary = Inspection(_summary(records) | _near_copies(records, pairs_path))
    summary["unit"] = reading.unit or RECORD
    summary["counted_units"] = census.units
    summary["questions"] = questions(counted, census, budget, run_options.records)
    summary["private"] = False
    if test is not None:
        test_reading = reading if reading.unit_ids is None else reading.without_units()
        summary |= count_overlap(records, read_beside(records, test, test_reading, "--test"))

    if forecast:
        setup = _setup(records, budget, device, run_options.seed)
        epsilons = [budget.epsilon for budget in budgets] or DEFAULT_EPSILONS
        summary |= _forecast(counted, setup, method_keywords, epsilons, run_options, plot_path)
    elif method is not None or (budgets and len(records.classes) > 1):
        from privateset.jobs.foresight import foreseen_plan  # The methods are slow to import.

        setup = _setup(records, budget, device, run_options.seed)
        summary["plan"] = foreseen_plan(method_name, method_options, counted, setup, run_options.records)

    if settings_path is not None:
        chosen_eps = budget.epsilon if len(budgets) == 1 else None
        write_settings_file(settings_path, settings_text(records, run_options, chosen_eps, method_name, method_options))
        summary["settings"] = str(write_settings)
    return summary


def _setup(records: ReadRecords, budget: Budget, device: torch.device, seed: int) -> "Setup":
    from privateset.methods.method import Setup  # The methods are slow to import.

    return Setup(records.schema, budget, device, seed, has_people=records.options.unit is not None)


def _forecast(
    records: Records,
    setup: "Setup",
    keywords: dict[str, Any],
    epsilons: Sequence[float],
    options: RunOptions,
    plot: Path | None,
) -> dict[str, Any]:
    from privateset.jobs.foresight import forecast_of  # The methods are slow to import.

    result = forecast_of(records, replace(setup, progress=options.progress), keywords, epsilons, options.records)
    if plot is not None:
        from privateset.rendering.forecasts import forecast_figure
        from privateset.rendering.plots import save

        save(forecast_figure(result | {"multi_label": records.schema.multi_label}), plot)
        result["plot"] = str(plot)
    return result
