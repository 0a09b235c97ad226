"""Sampling a synthetic set of any size from a generator that was fitted under the guarantee."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Unpack

from privateset.datasets.reading import Data, read, read_text
from privateset.jobs.catalogue import generator_class
from privateset.jobs.keyword_types import GenerateKeywords
from privateset.jobs.lines import refuse_private_examples, with_lines
from privateset.jobs.pipeline import run_method
from privateset.jobs.run import Run
from privateset.models.encoders.text import ENCODER
from privateset.releases.coreset import Coreset
from privateset.system.errors import InputError, check_choice
from privateset.system.labelling import Modality
from privateset.system.method_options import GENERATORS, GeneratorOptions, KeywordOptions
from privateset.system.options import flag_of, refuse_unknown
from privateset.system.run_options import RunOptions


def _refuse_options_of_other_methods(method: str, options: Mapping[str, object]) -> None:
    usable = {*RunOptions.names(), *GENERATORS[method].options_type.names()}
    for name, value in options.items():
        if value is not None and name not in usable:
            raise InputError(f"{flag_of(name)} does not apply to --method {method}. Leave it out.")


def _with_stopped_encoders(run: Run, options: GeneratorOptions) -> GeneratorOptions:
    """A stopped run of `keywords` that had the usual first encoder alone goes on without a second."""
    had_one_encoder = run.stopped_setting("--encoder") == ENCODER and run.stopped_setting("--second-encoder") is None
    if isinstance(options, KeywordOptions) and options.encoder is None and had_one_encoder:
        return replace(options, encoder=ENCODER)
    return options


def run_generate(run: Run, data: Data, method: str, options: GeneratorOptions, teacher_only: bool = False) -> Coreset:
    method_class = generator_class(method)
    options = _with_stopped_encoders(run, with_lines(options))
    records = run.read(data, read_text if method_class.modality == Modality.TEXT else read)
    refuse_private_examples(options, records)
    return run_method(run, data, records, method_class(run.setup(records, teacher_only), options), Coreset)


def generate(
    data: Data, eps: float, *, method: str, teacher_only: bool = False, **options: Unpack[GenerateKeywords]
) -> Coreset:
    """Draw `samples` synthetic records, (eps, delta)-differentially private for adding or removing one unit.

    `method` and the keywords are the flags of `privateset generate`. By default there are 5,000 images or 200 texts.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    check_choice("--method", method, GENERATORS)
    refuse_unknown("generate", options, RunOptions, *(generator.options_type for generator in GENERATORS.values()))
    _refuse_options_of_other_methods(method, options)
    run = Run("generate", eps, RunOptions.of(options))
    return run_generate(run, data, method, GENERATORS[method].options_type.of(options), teacher_only)
