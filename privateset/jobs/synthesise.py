"""Other samples from the noised statistics that a release keeps. It reads no record, and spends nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Unpack

import torch

from privateset.jobs.catalogue import generator_class, preset_class
from privateset.jobs.continual.tasks import joined_samples
from privateset.jobs.destination import check_out
from privateset.jobs.keyword_types import RewritingKeywords
from privateset.jobs.lines import Descriptions, with_lines
from privateset.jobs.metadata import coreset_of
from privateset.methods.method import UNFINISHED_SAMPLES, AnyMethod, MethodOutput
from privateset.methods.resynthesis import KeepsStatistics, StatisticsMisfitError, StoredRun, SynthesisRequest
from privateset.methods.state import under
from privateset.migrations.releases import withheld_names
from privateset.models.encoders.images import Sources
from privateset.releases.coreset import Coreset, load
from privateset.releases.history import remade
from privateset.releases.release import GET_ANOTHER, STATISTICS
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole, refuse_text_flags
from privateset.system.files import StrPath, check_room, resolve
from privateset.system.labelling import Modality
from privateset.system.method_options import GENERATORS, PRESETS
from privateset.system.options import refuse_unknown


@dataclass(frozen=True)
class _Request(SynthesisRequest):
    """`describe` replaces the descriptions in the release's settings."""

    describe: Descriptions | None = None


def _refusal_for_no_statistics(source: Coreset) -> InputError:
    flags = [f"--preset {name}" for name in PRESETS if issubclass(preset_class(name), KeepsStatistics)]
    flags += [f"--method {name}" for name in GENERATORS if issubclass(generator_class(name), KeepsStatistics)]
    fix = "Synthesise from each of its parts, and combine those" if source.spec.settings.parts else "Use it as it is"
    return InputError(f"The release keeps no statistics: only {' and '.join(flags)} do. {fix}.")


def _method_of(source: Coreset) -> type[KeepsStatistics]:
    """The method that made the release, or a refusal if it cannot make other samples."""
    spec = source.spec
    if spec.is_transfer_set:
        raise InputError("The release is a transfer set. Synthesise from the release that it was made from.")
    method: type[AnyMethod]
    if spec.method in GENERATORS:
        method = generator_class(spec.method)
    elif spec.traits.has_parts and spec.is_text:
        method = generator_class("keywords")
    else:
        first_run = spec.settings.tasks[0] if spec.settings.tasks else spec.settings
        method = preset_class(first_run.preset)
    if source.statistics and method.modality == source.modality and issubclass(method, KeepsStatistics):
        return method
    raise _refusal_for_no_statistics(source)


def _stored_runs(source: Coreset, request: _Request) -> list[StoredRun]:
    """Each task of `continual`, or else the one run. A method gets its settings whole, as it wrote them."""
    settings = source.recipe["settings"]
    if source.spec.is_text:
        descriptions = request.describe or source.spec.settings.describe
        settings = {**settings, "labels": source.spec.labels, "describe": descriptions}
    whole = StoredRun(
        classes=source.classes,
        settings=settings,
        statistics=source.statistics,
        sample_shape=tuple(source.x.shape[1:]),
        warnings=source.spec.warnings,
        screened_names=withheld_names(source.spec.reader_version),
    )
    tasks = source.spec.settings.tasks
    if not tasks:
        return [whole]
    if sorted(name for task in tasks for name in task.classes) != sorted(source.classes):
        raise StatisticsMisfitError("its recipe: its tasks have other classes")
    runs = []
    for index, task in enumerate(tasks):
        statistics = under(f"{index}/", source.statistics)
        runs.append(replace(whole, classes=task.classes, settings=settings["tasks"][index], statistics=statistics))
    return runs


def _text_release(source: Coreset, output: MethodOutput, request: SynthesisRequest) -> Coreset:
    recipe = remade(source.recipe)
    recipe["settings"] = {**recipe["settings"], **output.settings, "seed": request.seed}
    recipe["warnings"] = list(output.warnings)
    recipe["training"] = {"advice": output.advice}
    output = replace(output, teacher=output.teacher or source.teacher_weights)
    statement = replace(source.statement, public={**source.statement.public, "models": list(output.models)})
    return coreset_of(output, source.classes, statement, recipe)


def _image_release(
    source: Coreset, runs: Sequence[StoredRun], outputs: Sequence[MethodOutput], request: SynthesisRequest
) -> Coreset:
    if source.spec.settings.tasks:
        tasks = [[source.classes.index(name) for name in run.classes] for run in runs]
        x, y = joined_samples(outputs, tasks)
        task_settings = [{**run.settings, **output.settings} for run, output in zip(runs, outputs, strict=True)]
        output = MethodOutput({"tasks": task_settings}, x, y, teacher=source.teacher_weights)
    else:
        [output] = outputs
    assert output.x is not None

    recipe = remade(source.recipe)
    recipe["settings"] = {**recipe["settings"], **output.settings, "seed": request.seed}
    if "warnings" in recipe:
        recipe["warnings"] = [warning for warning in recipe["warnings"] if not warning.endswith(UNFINISHED_SAMPLES)]
    if request.size is not None:  # Real images are then read at the samples' size.
        recipe["preprocessing"] = {**recipe["preprocessing"], "size": list(output.x.shape[2:])}
    return coreset_of(replace(output, statistics=source.statistics), source.classes, source.statement, recipe)


def _refuse_image_flags(request: SynthesisRequest) -> None:
    for name, value in request.pick("steps", "size", "prior").items():
        if value is not None:
            raise InputError(f"The release is text, and --{name} is for images. Leave it out.")


def _remade_release(source: Coreset, method: type[KeepsStatistics], request: _Request, out: StrPath | None) -> Coreset:
    runs = _stored_runs(source, request)
    if out is not None and (size := method.output_bytes(runs, request)):
        check_room(resolve(out), size)
    outputs = method.synthesise(runs, request)
    if source.modality == Modality.TEXT:
        return _text_release(source, outputs[0], request)
    return _image_release(source, runs, outputs, request)


def synthesise(
    release: Coreset | StrPath,
    spc: int = 10,
    *,
    steps: int | None = None,
    size: int | tuple[int, int] | None = None,
    prior: str | None = None,
    encoder: Sources | None = None,
    out: StrPath | None = None,
    overwrite: bool = False,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
    **writing_options: Unpack[RewritingKeywords],
) -> Coreset:
    """Make `spc` samples per class from the statistics that a release keeps, under that release's unchanged statement.

    The keywords are the flags of `privateset synthesise`. `encoder` says where the release's encoders are, if they
    cannot be downloaded. With `out`, the new release is written there.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    source = release if isinstance(release, Coreset) else load(release)
    refuse_unknown("synthesise", writing_options, _Request)
    request = _Request(
        seed=check_whole("--seed", seed, 0, 2**64),
        device=choose_device(device),
        progress=progress,
        spc=spc,
        encoder=encoder,
        steps=steps,
        size=size,
        prior=prior,
        **writing_options,
    )
    if out is not None:
        check_out(out, release, overwrite)

    method = _method_of(source)
    if source.modality == Modality.TEXT:
        _refuse_image_flags(request)
    else:
        refuse_text_flags(**writing_options)
    try:
        coreset = _remade_release(source, method, with_lines(request), out)
    except StatisticsMisfitError as misfit:
        raise InputError(f"The release's {STATISTICS} does not fit {misfit}. {GET_ANOTHER}") from None
    if out is not None:
        coreset.save(out, overwrite=overwrite)
    return coreset
