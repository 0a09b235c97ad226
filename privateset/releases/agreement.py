"""Checking that a release's recipe and README say the same as its manifest. Each check yields its faults."""

from collections.abc import Collection, Iterator

from privateset.privacy.stages import Event, Stage
from privateset.privacy.statement import Statement
from privateset.releases.release import MANIFEST, README, RECIPE
from privateset.releases.schema import Assumptions, Recipe
from privateset.system.grades import bin_names
from privateset.system.labelling import Labelling

_GUARANTEE_HEADING = "The guarantee\n\n"
# A model's name in a message is a stranger's text, and is cut to this length.
_MAX_NAME_SHOWN = 200


def stage_faults(statement: Statement, recipe: Recipe) -> Iterator[str]:
    """Check that the statement pays for what the method must have done, and claims no branches that it cannot have."""
    events_by_stage = [_events_that_ran(stage) for stage in statement.stages]

    gaussian_stages = sum(any(event.mechanism == "gaussian" for event in events) for events in events_by_stage)
    if gaussian_stages < _min_gaussian_stages(recipe):
        yield f"The ledger lists no event for the method in {RECIPE}, so nothing supports the claim."

    has_thresholded_histogram = any(event.most_keys for events in events_by_stage for event in events)
    if recipe.settings.terms and not has_thresholded_histogram:
        yield f"{RECIPE} lists terms from the records, and the ledger has no histogram with a threshold for them."

    max_branches = _max_branches(recipe)
    for number, stage in enumerate(statement.stages, 1):
        if len(stage.branches) > max_branches:
            yield f"Stage {number} has {len(stage.branches)} branches, more than the method in {RECIPE} can have."


def _events_that_ran(stage: Stage) -> list[Event]:
    return [event for branch in stage.branches for event in branch if event.count and event.sample_rate]


def _min_gaussian_stages(recipe: Recipe) -> int:
    """How many stages must have Gaussian events. Text from a public model that is left as it is needs none."""
    settings = recipe.settings
    if settings.parts:
        # Disjoint releases share their stages, as branches. Other releases keep their own.
        by_part = [_min_gaussian_stages(part) for part in settings.parts]
        return max(by_part) if settings.disjoint else sum(by_part)
    length_setting = recipe.traits.length_setting
    if length_setting and settings.has(length_setting) and getattr(settings, length_setting) == 0:
        return 0
    return 1


def _max_branches(recipe: Recipe) -> int:
    """How many branches a stage may have. Only tasks, and releases declared disjoint, cover separate records."""
    settings = recipe.settings
    if settings.parts:
        by_part = [_max_branches(part) for part in settings.parts]
        return sum(by_part) if settings.disjoint else max(by_part)
    if settings.tasks:
        return len(settings.tasks)
    return 1


def model_faults(public: Assumptions, recipe: Recipe, excused: Collection[str]) -> Iterator[str]:
    """Check that the statement lists each pretrained model that the recipe names, apart from the `excused` ones."""
    unlisted = _named_models(recipe).difference(public.all_models, excused)
    if unlisted:
        yield f"{RECIPE} names the model {min(unlisted)[:_MAX_NAME_SHOWN]}, which {MANIFEST} does not list."


def _named_models(recipe: Recipe) -> set[str]:
    """The models that a recipe names, spelt as a statement lists them."""
    settings = recipe.settings
    models = set()
    for run_or_task in (settings, *settings.tasks):
        for encoder in run_or_task.encoders:
            models.add(_model_label(encoder.name, encoder.revision or encoder.fingerprint))
    if settings.model:
        models.add(_model_label(settings.model, settings.revision))
    if settings.encoder:
        models.add(_model_label(settings.encoder, settings.encoder_revision))
    for text_encoder in settings.teacher_encoders:
        models.add(_model_label(text_encoder.model, text_encoder.revision))
    for part in settings.parts:
        models |= _named_models(part)
    return models


def _model_label(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def class_faults(public: Assumptions, recipe: Recipe) -> Iterator[str]:
    """Check that the statement's classes are distinct, and that the recipe has the same ones wherever it has any."""
    if len(set(public.classes)) < len(public.classes):
        yield f"{MANIFEST} lists a class twice."
    if not _has_classes(recipe, public.classes):
        yield f"The classes in {RECIPE} are not those in {MANIFEST}."


def _has_classes(recipe: Recipe, classes: list[str]) -> bool:
    if recipe.classes and recipe.classes != classes:
        return False
    if recipe.bins and list(bin_names(recipe.bins)) != classes:
        return False
    if recipe.is_text and list(Labelling(recipe.labels).classes) != classes:
        return False
    classes_of_tasks = [name for task in recipe.settings.tasks for name in task.classes]
    return not classes_of_tasks or sorted(classes_of_tasks) == sorted(classes)


def readme_faults(statement: Statement, readme: str) -> Iterator[str]:
    """Check that the README has one section on the guarantee, and that it is the statement's, word for word."""
    sections = f"\n{readme}".split("\n## ")[1:]
    guarantees = [
        section.removeprefix(_GUARANTEE_HEADING).rstrip("\n")
        for section in sections
        if section.startswith(_GUARANTEE_HEADING)
    ]
    if guarantees != ["\n\n".join(statement.in_words())]:
        yield f"The guarantee in {README} is not the one that {MANIFEST} states, so one of them was changed."
