"""What a report says from the release alone. Nothing here can read a record."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from privateset.privacy.limits import FALSE_ALARMS, in_percent, most_found, most_found_if_gaussian
from privateset.privacy.stages import Event, Stage
from privateset.privacy.statement import (
    DECLARED_SIZE,
    DISJOINT,
    MODELS,
    PARTS,
    SHAPE,
    SHARED_WORDS,
    WORDING,
    Statement,
)
from privateset.releases.coreset import Coreset
from privateset.releases.history import questions_for_maker
from privateset.releases.model import Model
from privateset.releases.schema import Recipe
from privateset.releases.teacher import has_teacher
from privateset.rendering.plots import limits_figure
from privateset.review.contents import ContentLine, describe_contents
from privateset.review.disclosures import Disclosure, disclosures_of
from privateset.review.protection import Band, Protected, band_of, odds_of, protected_by

_MAX_SAMPLES_PER_CLASS = 10
# With many classes, fewer samples of each are shown, so that there are about this many in all.
_MAX_SAMPLES = 400
_MAX_EVENTS_PER_STAGE = 6

# The heading of each public assumption. Any other is headed by its own key.
_ASSUMPTION_HEADINGS = {
    "classes": "Class names",
    "labels": "Label columns",
    SHAPE: "Image shape",
    MODELS: "Pretrained models",
    DECLARED_SIZE: "Number of units",
    DISJOINT: "The holder's word",
}


@dataclass(frozen=True)
class AttackLimits:
    """The most members that any test of membership can find in a private release.

    Attributes:
        general: At 1% of false positives, by ε and δ alone. It is a percentage, or "nearly all".
        worst_case: The same, or the lower percentage that follows from unsampled Gaussian noise if there is one.
        most_found: That limit on 0..1, at any rates of false positives.
        figure: A plot of it.
    """

    general: str
    worst_case: str
    most_found: Callable[[ArrayLike], NDArray[np.float64]]
    figure: Figure


@dataclass(frozen=True)
class StageSummary:
    """One row of the table of where the budget went. `lines` describe the stage's events."""

    name: str
    epsilon: float
    delta: float
    lines: list[str]


@dataclass(frozen=True)
class ReleaseSummary:
    """Everything that a report shows of the release itself.

    Attributes:
        has_teacher: Whether a classifier travels with the samples.
        contents: What the release's folder holds.
        disclosures: What it tells of the data as a whole.
        protected: Who is protected, in plain words.
        band: How strongly, on the page's scale.
        unit_in_words: One unit, such as "one person".
        units: The noisy or declared number of units, if the release has one.
        questions: What to ask the maker about known faults of the version that read the records.
        provenance: Who the release is from and for, and why.
        by_class: The first samples of each class. A model has none.
        guarantee: The guarantee's paragraphs.
        limits: The limits on attacks. A release that is not private has none.
        public: What is assumed public, by heading.
        terms: The words of the records that the release holds.
        instructions: How to use the release, in Markdown.
    """

    title: str
    fingerprint: str
    method: str
    version: str
    is_text: bool
    is_transfer_set: bool
    has_teacher: bool
    contents: list[ContentLine]
    disclosures: list[Disclosure]
    protected: Protected
    band: Band
    epsilon: float
    delta: float
    unit: str
    unit_in_words: str
    protects_people: bool
    units: int | None
    questions: list[str]
    provenance: Collection[tuple[str, str]]
    by_class: Mapping[str, list[Tensor | str]]
    guarantee: list[str]
    limits: AttackLimits | None
    stages: list[StageSummary]
    public: Mapping[str, list[str]]
    terms: list[str]
    warnings: list[str]
    instructions: str

    @property
    def private(self) -> bool:
        return self.limits is not None

    @property
    def delta_as_odds(self) -> str:
        return odds_of(self.delta)

    @property
    def sends_model(self) -> bool:
        """Whether the release has a teacher, or is a published model and so has no samples."""
        return self.has_teacher or not self.by_class

    @property
    def uses_pretrained_models(self) -> bool:
        return _ASSUMPTION_HEADINGS[MODELS] in self.public


def summarise(released: Coreset | Model, fingerprint: str, files: Collection[str]) -> ReleaseSummary:
    """Describe a release that has passed verification. `files` are those that its manifest lists."""
    recipe = released.spec
    # A report is written now, so it uses the present wording, whichever the release's README has.
    statement = replace(released.statement, wording=WORDING)
    protected = protected_by(statement, recipe.is_text)
    return ReleaseSummary(
        title=_title(released),
        fingerprint=fingerprint,
        method=recipe.method,
        version=recipe.version,
        is_text=recipe.is_text,
        is_transfer_set=recipe.is_transfer_set,
        has_teacher=isinstance(released, Coreset) and has_teacher(released),
        contents=describe_contents(files, recipe.is_transfer_set),
        disclosures=list(disclosures_of(released, protected.plural)),
        protected=protected,
        band=band_of(statement.epsilon),
        epsilon=statement.epsilon,
        delta=statement.delta,
        unit=statement.unit,
        unit_in_words="one person" if statement.protects_people else statement.unit_in_words,
        protects_people=statement.protects_people,
        units=recipe.units if recipe.has("units") else None,
        questions=questions_for_maker(recipe, statement),
        provenance=recipe.provenance.items(),
        by_class=_samples_to_show(released),
        guarantee=statement.in_words(),
        limits=_attack_limits(statement, recipe) if statement.private else None,
        stages=[_summarise_stage(stage) for stage in statement.stages],
        public=_assumptions_in_words(statement.public),
        terms=recipe.settings.terms,
        warnings=released.warnings,
        instructions=released.readme_instructions(),
    )


def _title(released: Coreset | Model) -> str:
    classes = len(released.classes)
    if isinstance(released, Model):
        return f"A classifier for {classes:,} classes" if classes > 1 else "A classifier"
    title = f"{len(released):,} synthetic {'texts' if released.spec.is_text else 'images'}"
    if released.spec.is_transfer_set:
        title = f"A transfer set of {title}"
    if classes > 1:
        title += f" in {classes:,} classes"
    if has_teacher(released):
        title += ", and a model"
    return title


def _samples_to_show(released: Coreset | Model) -> dict[str, list[Tensor | str]]:
    if isinstance(released, Model):
        return {}
    per_class = min(_MAX_SAMPLES_PER_CLASS, _MAX_SAMPLES // len(released.classes))
    return released.first_samples(max(1, per_class))


def _attack_limits(statement: Statement, recipe: Recipe) -> AttackLimits:
    def limit(false_positives: ArrayLike) -> NDArray[np.float64]:
        general = most_found(false_positives, statement.epsilon, statement.delta)
        if recipe.never_subsamples and _is_unsampled_gaussian(statement):
            return np.minimum(general, most_found_if_gaussian(false_positives, statement.stages))
        return general

    rates = np.geomspace(0.001, 1, 200)
    curves = {"The worst case": (100 * limit(rates)).tolist()}
    figure = limits_figure((100 * rates).tolist(), curves, marked=100 * FALSE_ALARMS)
    return AttackLimits(statement.attack_limit, in_percent(float(limit(FALSE_ALARMS))), limit, figure)


def _is_unsampled_gaussian(statement: Statement) -> bool:
    """Whether the stages are Laplace counts and then one branch of Gaussian sums over every unit."""
    if not statement.stages:
        return False
    *counts, last = statement.stages
    if len(last.branches) != 1 or any(stage.accountant != "pure" for stage in counts):
        return False
    return all(event.mechanism == "gaussian" and event.sample_rate == 1 for event in last.branches[0])


def _summarise_stage(stage: Stage) -> StageSummary:
    first_branch, *other_branches = stage.branches
    events = [event for event in first_branch if event.count]
    lines = [_event_in_words(event) for event in events[:_MAX_EVENTS_PER_STAGE]]
    if len(events) > _MAX_EVENTS_PER_STAGE:
        lines.append(f"and {len(events) - _MAX_EVENTS_PER_STAGE:,} more kinds")
    if other_branches:
        lines.append(f"The like for {len(other_branches)} other parts, with no unit in common")
    name = "Finding the size" if stage.accountant == "pure" else "Learning from the data"
    return StageSummary(name, stage.epsilon, stage.delta, lines)


def _event_in_words(event: Event) -> str:
    if event.most_keys:
        query = "searches for shared words" if event.count > 1 else "search for shared words"
    else:
        query = "count" if event.mechanism == "laplace" else "sum"
        if event.count > 1:
            query += "s"
    sample = "everyone" if event.sample_rate == 1 else f"a random {100 * event.sample_rate:.3g}% of the units"
    noise = f"with noise {event.noise_multiplier:.3g} times the most that one unit can add"
    return f"{event.count:,} {query} over {sample}, {noise}"


def _assumptions_in_words(public: Mapping[str, Any]) -> dict[str, list[str]]:
    """Every entry of a statement's `public`, whether or not the schema knows it, as items under a heading.

    A combination's own entries replace those of its parts, except that all their models are listed.
    """
    rows = {}
    models = list(public.get(MODELS, ()))
    for part in public.get(PARTS, ()):
        part_rows = _assumptions_in_words(part)
        models += part_rows.pop(_ASSUMPTION_HEADINGS[MODELS], [])
        rows.update(part_rows)

    entries = {**public, MODELS: list(dict.fromkeys(models))}
    for key, value in entries.items():
        # The shared words are not assumed public, and have a section of their own.
        if key in (PARTS, SHARED_WORDS) or not value:
            continue
        heading = _ASSUMPTION_HEADINGS.get(key, key.capitalize())
        if key == SHAPE:
            rows[heading] = [" × ".join(map(str, value))]
        elif key == "labels" or isinstance(value, list):  # A label column's values are in the class names.
            rows[heading] = [str(item) for item in value]
        else:
            rows[heading] = [str(value)]
    return rows
