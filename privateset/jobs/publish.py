"""Training a classifier with DP-SGD, and releasing it."""

from typing import Unpack

from privateset.datasets.reading import Data
from privateset.jobs.keyword_types import PublishKeywords
from privateset.jobs.pipeline import run_method
from privateset.jobs.run import Run
from privateset.jobs.validation import check_other_source, read_validation
from privateset.methods.dpsgd.publication import Publication
from privateset.releases.model import Model
from privateset.system.method_options import PublishOptions
from privateset.system.options import refuse_unknown
from privateset.system.run_options import RunOptions


def run_publish(run: Run, data: Data, options: PublishOptions) -> Model:
    public_data = options.public_validation
    if public_data is not None:
        check_other_source(public_data, data)
    records = run.read(data)
    validation = None if public_data is None else read_validation(public_data, records)
    return run_method(run, data, records, Publication(run.setup(records), options, validation), Model)


def publish(data: Data, eps: float, **options: Unpack[PublishKeywords]) -> Model:
    """Train a classifier with DP-SGD, (eps, delta)-differentially private for adding or removing one unit.

    The keywords are the flags of `privateset publish`. By default `arch` is "scattering" for images and "probe" for
    text.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("publish", options, RunOptions, PublishOptions)
    run = Run("publish", eps, RunOptions.of(options))
    return run_publish(run, data, PublishOptions.of(options))
