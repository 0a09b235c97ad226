"""Other samples from the noised statistics that a release keeps. It reads no record, and spends nothing."""

import logging
from collections.abc import Mapping
from typing import Any, Unpack

import torch

from privateset.jobs.keywords import RewritingKeywords
from privateset.jobs.rewriting import rewrite
from privateset.methods.method import sample_labels
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import STEPS, Synthesis, SynthesisConfig, seconds_for
from privateset.methods.state import under
from privateset.models.encoders.images import Sources, load_recorded
from privateset.releases.coreset import Coreset, load
from privateset.releases.history import remade
from privateset.releases.release import GET_ANOTHER, STATISTICS, check_destination, check_outside_releases
from privateset.system.bar import bar, in_words
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole, reason, refuse_text_flags
from privateset.system.files import StrPath, check_room, check_writable, resolve, writing
from privateset.system.memory import needing_memory
from privateset.system.method_options import KeywordOptions, MatchingOptions
from privateset.system.options import MAX_SIDE, MIN_SIDE, refuse_unknown
from privateset.system.workspaces import recover

_log = logging.getLogger("privateset")


def _tasks(source: Coreset) -> list[tuple[Mapping[str, Any], Statistics]]:
    """The settings and the statistics of each task of `continual`, or else of the one run."""
    if not source.statistics:
        joined = source.recipe["method"] == "combine"
        fix = "Synthesise from each of its parts, and combine those" if joined else "Use it as it is"
        raise InputError(f"The release keeps no statistics: only --preset pretrained and --method keywords do. {fix}.")
    settings = source.recipe["settings"]
    try:
        if "tasks" not in settings:
            return [
                (
                    {"classes": source.classes, **settings},
                    Statistics.of(source.statistics, settings, len(source.classes)),
                )
            ]
        return [
            (task, Statistics.of(under(f"{index}/", source.statistics), task, len(task["classes"])))
            for index, task in enumerate(settings["tasks"])
        ]
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(
            f"The release's {STATISTICS} does not fit its recipe: {reason(error)}. {GET_ANOTHER}"
        ) from None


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
    """Make `spc` samples a class from the statistics that a release keeps, under that release's unchanged statement.

    The keywords are the flags of `privateset synthesise`. `encoder` says where the release's encoders are, if they
    cannot be downloaded. With `out`, the new release is written there.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    source = release if isinstance(release, Coreset) else load(release)
    refuse_unknown("synthesise", writing_options, KeywordOptions)
    seed, device = check_whole("--seed", seed, 0, 2**64), choose_device(device)
    if out is not None:
        if not isinstance(release, Coreset) and resolve(out) == resolve(release):
            raise InputError(f"--out {out} is the release itself. Choose another.")
        recover(resolve(out))
        with writing(resolve(out)):
            check_destination(resolve(out), overwrite)
            check_outside_releases(resolve(out), "--out")
            check_writable(resolve(out))
    for_images: dict[str, Any] = {"steps": steps, "size": size, "prior": prior}
    if source.recipe["method"] == "keywords":
        if given := [name for name, value in for_images.items() if value is not None]:
            raise InputError(f"The release is text, and --{given[0]} is for images. Leave it out.")
        coreset = rewrite(source, spc, {**writing_options, "encoder": encoder}, device, seed, progress)
    else:
        tasks = _tasks(source)
        refuse_text_flags(**writing_options)
        coreset = _images(source, tasks, spc, encoder, out, device, seed, progress, **for_images)
    if out is not None:
        coreset.save(out, overwrite=overwrite)
    return coreset


def _images(
    source: Coreset,
    tasks: list[tuple[Mapping[str, Any], Statistics]],
    spc: int,
    encoder: Sources | None,
    out: StrPath | None,
    device: torch.device,
    seed: int,
    progress: bool,
    steps: int | None,
    size: Any,
    prior: str | None,
) -> Coreset:
    first = tasks[0][0]
    options = MatchingOptions.of({"spc": spc, "steps": steps, "prior": prior or first["prior"]})
    labels = sample_labels(len(source.classes), options.spc)
    channels, *sides = source.x.shape[1:]
    if size is not None:
        sides = list(size) if isinstance(size, list | tuple) and len(size) == 2 else [size, size]
    height, width = (check_whole("--size", side, MIN_SIDE, MAX_SIDE) for side in sides)
    given = options.spc, options.steps or STEPS, options.prior, seed
    order = SynthesisConfig((channels, height, width), tuple(first["thumbnail"]), *given)
    if out is not None:
        check_room(resolve(out), 8 * len(labels) * channels * height * width)
    encoders, made = load_recorded(first, encoder, device), dict[str, torch.Tensor]()

    with needing_memory("This synthesis", "Use a smaller --spc or --size.", 16 * order.values(len(source.classes))):
        seconds = len(tasks) * seconds_for(tasks[0][1], encoders, order)
        _log.info(f"Estimated time: {in_words(seconds)} for {order.steps:,} steps on {device}. It spends nothing.")
        with bar("Synthesising", len(tasks) * order.steps, progress) as shown:
            for task, statistics in tasks:
                synthesis = Synthesis(statistics, encoders, order, {})
                for _ in synthesis.run():
                    shown.update()
                made |= dict(zip(task["classes"], synthesis.samples().split(order.spc), strict=True))
                labels = labels if statistics.rates is None else synthesis.labels

    old = source.recipe["settings"]
    new = {"tasks": [{**task, **order.settings()} for task, _ in tasks]} if "tasks" in old else order.settings()
    recipe = remade(source.recipe) | {"settings": old | new | {"seed": seed}}
    if size is not None:  # Real images are then read at the samples' size.
        recipe["preprocessing"] = source.recipe["preprocessing"] | {"size": [height, width]}
    x = torch.cat([made[name] for name in source.classes])
    coreset = Coreset(x, labels, source.classes, source.statement, recipe)
    coreset.statistics = source.statistics
    return coreset
