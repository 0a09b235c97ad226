"""What a page says from the release alone. Nothing here can read a record."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from privateset.privacy.limits import FALSE_ALARMS, in_percent, most_found, most_found_if_gaussian
from privateset.privacy.stages import Event, Stage
from privateset.privacy.statement import DECLARED_SIZE, SHARED_WORDS, WORDING
from privateset.releases.coreset import Coreset
from privateset.releases.history import questions_for_maker
from privateset.releases.model import Model
from privateset.rendering.plots import limits_figure
from privateset.system.labelling import Modality

# At most so many samples are shown of each class, and about so many in all.
_EACH, _ALL, _MAX_LINES = 10, 400, 6
_NAMES = {"classes": "Class names", "shape": "Image shape", "labels": "Label columns", "models": "Pretrained models"}
_NAMES |= {"records": "Number of units", "disjoint": "The holder's word"}


@dataclass(frozen=True)
class Described:
    """`one` is the unit in words. Without a guarantee there are no `limits`.

    `units` is the noisy or declared number of them, if it is known. `questions` are for the maker of an old release.
    """

    title: str
    fingerprint: str
    method: str
    version: str
    text: bool
    epsilon: float
    delta: float
    unit: str
    one: str
    protects_people: bool
    units: float | None
    questions: list[str]
    provenance: Mapping[str, str]
    by_class: Mapping[str, list[Any]]
    guarantee: list[str]
    limit: str
    gaussian_limit: str | None
    limits: Figure | None
    stages: list[dict[str, Any]]
    public: Mapping[str, str]
    terms: list[str]
    warnings: list[str]
    instructions: str


def _event_in_words(event: Event) -> str:
    who = "everyone" if event.sample_rate == 1 else f"a random {100 * event.sample_rate:.2g}% of the units"
    what = "count" if event.mechanism == "laplace" else "search for shared words" if event.most_keys else "sum"
    noise = f"with noise {event.noise_multiplier:.3g} times the most that one unit can add"
    return f"{event.count:,} {what}{'s' * (event.count > 1)} over {who}, {noise}"


def _stage(stage: Stage) -> dict[str, Any]:
    lines = [_event_in_words(event) for event in stage.branches[0] if event.count]
    lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES:,} more kinds"] * (len(lines) > _MAX_LINES)
    lines += [f"The like for {len(stage.branches) - 1} other parts, with no record in common"] * (
        len(stage.branches) > 1
    )
    name = "Finding the size" if stage.accountant == "pure" else "Learning from the data"
    return {"name": name, "epsilon": stage.epsilon, "delta": stage.delta, "lines": lines}


def _in_words(value: Any) -> str:
    if isinstance(value, Mapping):
        return "; ".join(f"{name}: {_in_words(part)}" for name, part in value.items())
    return ", ".join(map(_in_words, value)) if isinstance(value, list) else str(value)


def _assumptions(public: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Those of a combination's parts come first, so that its own replace them."""
    models = list(public.get("models", ()))
    for part in public.get("parts", ()):
        found = dict(_assumptions(part))
        models += filter(None, [found.pop(_NAMES["models"], None)])
        yield from found.items()
    for name, value in {**public, **({"models": list(dict.fromkeys(models))} if models else {})}.items():
        if name not in ("parts", SHARED_WORDS) and value:
            text = " × ".join(map(str, value)) if name == "shape" else _in_words(value)
            yield _NAMES.get(name, name.capitalize()), text


def _never_samples(released: Coreset | Model) -> bool:
    """Whether all its Gaussian sums take every unit, and would have on any other data."""
    recipe, (*pure, last) = released.recipe, released.statement.stages
    fixed = recipe["method"] in ("keywords", "evolve") or recipe["settings"].get("preset") == "pretrained"
    plain = all(event.mechanism == "gaussian" and event.sample_rate == 1 for b in last.branches for event in b)
    return fixed and plain and len(last.branches) == 1 and all(stage.accountant == "pure" for stage in pure)


def _units(released: Coreset | Model) -> float | None:
    """The size that its run planned for. Before format 2 it is known only where it was declared."""
    return released.recipe.get("units", released.statement.public.get(DECLARED_SIZE))


def describe(released: Coreset | Model, fingerprint: str) -> Described:
    statement, recipe, classes = replace(released.statement, wording=WORDING), released.recipe, len(released.classes)
    rates, limits, gaussian = np.geomspace(0.001, 1, 200), None, None
    if statement.private:
        curves = {f"Any method with ε = {statement.epsilon:g}": most_found(rates, statement.epsilon, statement.delta)}
        if statement.stages and _never_samples(released):
            curves["This method's noise"] = most_found_if_gaussian(rates, statement.stages)
            gaussian = in_percent(float(most_found_if_gaussian(FALSE_ALARMS, statement.stages)))
        lines = {name: (100 * curve).tolist() for name, curve in curves.items()}
        limits = limits_figure((100 * rates).tolist(), lines, 100 * FALSE_ALARMS)
    text, in_classes = released.modality == Modality.TEXT, f" {classes:,} classes" * (classes > 1)
    if isinstance(released, Model):
        title, by_class = f"A classifier for{in_classes}", {}
    else:
        title = f"{len(released):,} synthetic {'texts' if text else 'images'}{' in' * (classes > 1)}{in_classes}"
        by_class = released._by_class(max(1, min(_EACH, _ALL // classes)))
    return Described(
        title=title,
        fingerprint=fingerprint,
        method=recipe["method"],
        version=recipe["version"],
        text=text,
        epsilon=statement.epsilon,
        delta=statement.delta,
        unit=statement.unit,
        one="one person" if statement.protects_people else statement.unit_in_words,
        protects_people=statement.protects_people,
        units=_units(released),
        questions=questions_for_maker(recipe, released.statement),
        provenance=recipe.get("trail", {}),
        by_class=by_class,
        guarantee=statement.in_words(),
        limit=in_percent(float(most_found(FALSE_ALARMS, statement.epsilon, statement.delta))),
        gaussian_limit=gaussian if gaussian and "%" in gaussian else None,
        limits=limits,
        stages=list(map(_stage, statement.stages)),
        public=dict(_assumptions(statement.public)),
        terms=recipe["settings"].get("terms", []),
        warnings=released.warnings,
        instructions=released._readme()[1],
    )
