"""Other samples from the noised statistics that a release keeps. It reads no record, and spends nothing."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from privateset.methods.method import sample_labels
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import STEPS, Order, Synthesis, seconds_for
from privateset.methods.state import under
from privateset.models.encoders.images import Sources, load_recorded
from privateset.releases.coreset import Coreset, load
from privateset.releases.release import GET_ANOTHER, STATISTICS, check_destination, check_outside_releases
from privateset.system.bar import bar, in_words
from privateset.system.devices import choose_device
from privateset.system.errors import InputError, check_whole, reason
from privateset.system.files import StrPath, check_room, resolve, writing
from privateset.system.memory import needing_memory
from privateset.system.options import MatchingOptions
from privateset.system.version import VERSION

_log = logging.getLogger("privateset")


def _tasks(source: Coreset) -> list[tuple[Mapping[str, Any], Statistics]]:
    """The settings and the statistics of each task of `continual`, or else of the one run."""
    if not source._statistics:
        joined = source.recipe["method"] == "combine"
        fix = "Synthesise from each of its parts, and combine those" if joined else "Use it as it is"
        raise InputError(f"The release keeps no statistics: only a run with --preset pretrained does. {fix}.")
    settings = source.recipe["settings"]
    try:
        if "tasks" not in settings:
            return [
                (
                    {"classes": source.classes, **settings},
                    Statistics.of(source._statistics, settings, len(source.classes)),
                )
            ]
        return [
            (task, Statistics.of(under(f"{index}/", source._statistics), task, len(task["classes"])))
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
) -> Coreset:
    """Make `spc` samples a class from a release of the pretrained preset, under that release's unchanged statement.

    The keywords are the flags of `privateset synthesise`. `encoder` says where the release's encoders are, if they
    cannot be downloaded. With `out`, the new release is written there.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    source = release if isinstance(release, Coreset) else load(release)
    tasks, seed, device = _tasks(source), check_whole("--seed", seed, 0, 2**64), choose_device(device)
    first = tasks[0][0]
    options = MatchingOptions.of({"spc": spc, "steps": steps, "prior": prior or first["prior"]})
    labels = sample_labels(len(source.classes), options.spc)
    channels, *sides = source.x.shape[1:]
    sides = sides if size is None else list(size) if isinstance(size, list | tuple) and len(size) == 2 else [size, size]
    height, width = (check_whole("--size", side, 8, 1024) for side in sides)
    given = options.spc, options.steps or STEPS, options.prior, seed
    order = Order((channels, height, width), tuple(first["thumbnail"]), *given)
    if out is not None:
        if not isinstance(release, Coreset) and resolve(out) == resolve(release):
            raise InputError(f"--out {out} is the release itself. Choose another.")
        with writing(resolve(out)):
            check_destination(resolve(out), overwrite)
            check_outside_releases(resolve(out), "--out")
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
    recipe = source.recipe | {"settings": old | new | {"seed": seed}, "version": VERSION}
    if size is not None:  # Real images are then read at the samples' size.
        recipe["preprocessing"] = source.recipe["preprocessing"] | {"size": [height, width]}
    x = torch.cat([made[name] for name in source.classes])
    coreset = Coreset(x, labels, source.classes, source._statement, recipe)
    coreset._statistics = source._statistics
    if out is not None:
        coreset.save(out, overwrite=overwrite)
    return coreset
