"""The main job: a few samples a class, optimised to stand in for the records."""

from pkgutil import resolve_name
from typing import Any, Unpack

from privateset.datasets.reading import Data, read_any
from privateset.jobs.keywords import DistillKeywords
from privateset.jobs.lines import with_lines
from privateset.jobs.run import Run, log, spend
from privateset.methods.method import Setup
from privateset.methods.text.embeddings import TextMatching
from privateset.releases.coreset import Coreset
from privateset.system.errors import refuse_text_flags
from privateset.system.labelling import TEXT, Schema
from privateset.system.options import PRESETS, DistillOptions, MatchingOptions, RunOptions, refuse_unknown

SMALL_SIDE = 32


def distiller(setup: Setup, options: DistillOptions) -> Any:
    if setup.schema.kind == TEXT:
        return TextMatching(setup, with_lines(options))
    refuse_text_flags(**options.pick("model", "tokens", "max_tokens", "block"))
    return resolve_name(PRESETS[options.preset])(setup, options)


def better_preset(schema: Schema, options: MatchingOptions) -> str | None:
    if schema.kind == TEXT or options.preset == "pretrained":
        return None
    if schema.several:
        return "These records may have several labels. publish takes those, and so does distill --preset pretrained."
    if max(schema.shape[1:]) <= SMALL_SIDE:
        return None
    return (
        f"These images are over {SMALL_SIDE} pixels, and the {options.preset} preset's samples suit only small "
        "networks trained from scratch. For a receiver who starts from a pretrained one, add --preset pretrained."
    )


def distill(data: Data, eps: float, **options: Unpack[DistillKeywords]) -> Coreset:
    """Optimise `spc` synthetic samples a class, (eps, delta)-differentially private for adding or removing one unit.

    `data` is a path, a benchmark's name, (x, y) arrays or a torch Dataset, of images or of texts. The keywords are the
    flags of `privateset distill`; `arch` may also be a function `build(shape, classes)`, and with arrays or a Dataset
    `unit` is a list with one id a record. Class names, shapes, models and settings are assumed public.

    With `out`, the release is written there and a stopped run can be resumed. Without it, only `ledger` is written.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("distill", options, RunOptions, DistillOptions)
    return distill_in(Run("distill", eps, RunOptions.of(options)), data, DistillOptions.of(options))


def distill_in(run: Run, data: Data, options: DistillOptions) -> Coreset:
    held = read_any(data, run.reading)
    method = distiller(run.setup(held), options)
    if better := better_preset(held.schema, options):
        log.warning(better)
    return spend(run, held, method)
