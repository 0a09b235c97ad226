"""The main job: a few samples per class, which are optimised to stand in for the records."""

from dataclasses import replace
from typing import Unpack

from privateset.datasets.reading import Data
from privateset.jobs.catalogue import preset_class
from privateset.jobs.keyword_types import DistillKeywords
from privateset.jobs.lines import with_lines
from privateset.jobs.pipeline import run_method
from privateset.jobs.run import Run
from privateset.methods.distillation import MatchingOptionsT
from privateset.methods.method import AnyMethod, Setup
from privateset.methods.text.embeddings import FastTextMatching, PaperTextMatching
from privateset.releases.coreset import Coreset
from privateset.system.errors import refuse_text_flags
from privateset.system.labelling import Modality, Schema
from privateset.system.method_options import DistillOptions
from privateset.system.options import refuse_unknown
from privateset.system.run_options import RunOptions


def with_preset(options: MatchingOptionsT, schema: Schema, stopped_preset: str | None = None) -> MatchingOptionsT:
    """The options with the preset that was given, or else that of the stopped run, or else one that suits the data."""
    if options.preset is None and stopped_preset is not None:
        return replace(options, preset=stopped_preset)
    return replace(options, preset=options.preset_for(schema))


def distiller_for(setup: Setup, options: DistillOptions) -> AnyMethod:
    """The method for this kind of data and this preset."""
    if setup.schema.modality == Modality.IMAGE:
        refuse_text_flags(**options.for_text_only())
        return preset_class(options.preset_for(setup.schema))(setup, options)
    if options.preset == "paper":
        return PaperTextMatching(setup, with_lines(options))
    return FastTextMatching(setup, with_lines(options))


def run_distill(run: Run, data: Data, options: DistillOptions, teacher_only: bool = False) -> Coreset:
    records = run.read(data)
    options = with_preset(options, records.schema, run.stopped_setting("--preset"))
    method = distiller_for(run.setup(records, teacher_only), options)
    return run_method(run, data, records, method, Coreset)


def distill(data: Data, eps: float, *, teacher_only: bool = False, **options: Unpack[DistillKeywords]) -> Coreset:
    """Optimise `spc` synthetic samples per class, (eps, delta)-differentially private for adding or removing one unit.

    `data` is a path, a benchmark's name, (x, y) arrays or a torch Dataset, of images or of texts. The keywords are the
    flags of `privateset distill`. `arch` may also be a function `build(shape, classes)`, and with arrays or a Dataset
    `unit` is a list with one id per record. Class names, shapes, models and settings are assumed public.

    With `out`, the release is written there and a stopped run can be resumed. Without it, only `ledger` is written.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("distill", options, RunOptions, DistillOptions)
    run = Run("distill", eps, RunOptions.of(options))
    return run_distill(run, data, DistillOptions.of(options), teacher_only)
