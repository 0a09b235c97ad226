"""The main job: a few samples a class, optimised to stand in for the records."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, TypeVar, Unpack

from privateset.datasets.reading import Data
from privateset.jobs.keywords import DistillKeywords
from privateset.jobs.lines import with_lines
from privateset.jobs.run import Run, spend
from privateset.methods.method import Setup
from privateset.methods.text.embeddings import TextMatching
from privateset.releases.coreset import Coreset
from privateset.system.errors import refuse_text_flags
from privateset.system.labelling import Modality, Schema
from privateset.system.method_options import PRESETS, DistillOptions, MatchingOptions
from privateset.system.options import refuse_unknown
from privateset.system.run_options import RunOptions

TEXT_FLAGS = ("model", "tokens", "max_tokens", "block", "allow")
_Matching = TypeVar("_Matching", bound=MatchingOptions)


def with_preset(options: _Matching, schema: Schema, resumed: str | None = None) -> _Matching:
    """With the preset that was given, or that the `resumed` run had, or that suits the data."""
    if options.preset is None and resumed is not None:
        return replace(options, preset=resumed)
    return replace(options, preset=options.preset_for(schema))


def distiller(setup: Setup, options: DistillOptions) -> Any:
    if setup.schema.modality == Modality.TEXT:
        return TextMatching(setup, with_lines(options))
    refuse_text_flags(**options.pick(*TEXT_FLAGS))
    return resolve_name(PRESETS[options.preset_for(setup.schema)])(setup, options)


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
    held = run.read(data)
    options = with_preset(options, held.schema, run.resumed_setting("--preset"))
    return spend(run, held, distiller(run.setup(held), options))
