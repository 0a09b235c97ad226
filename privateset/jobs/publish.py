"""Training a classifier with DP-SGD, and releasing it."""

from typing import Unpack

from privateset.datasets.reading import Data
from privateset.jobs.keywords import PublishKeywords
from privateset.jobs.run import Run, spend
from privateset.jobs.validation import check_other_path, read_validation
from privateset.methods.dpsgd.publication import Publication
from privateset.releases.model import Model
from privateset.system.method_options import PublishOptions
from privateset.system.options import refuse_unknown
from privateset.system.run_options import RunOptions


def publish(data: Data, eps: float, **options: Unpack[PublishKeywords]) -> Model:
    """Train a classifier with DP-SGD, (eps, delta)-differentially private for adding or removing one unit.

    The keywords are the flags of `privateset publish`. By default `arch` is "scattering" for images and "probe" for
    text.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("publish", options, RunOptions, PublishOptions)
    return publish_in(Run("publish", eps, RunOptions.of(options)), data, PublishOptions.of(options))


def publish_in(run: Run, data: Data, options: PublishOptions) -> Model:
    if (validation := options.public_validation) is not None:
        check_other_path(validation, data)
    held = run.read(data)
    public = None if validation is None else read_validation(validation, held)
    method = Publication(run.setup(held), options)
    if public is not None:
        rows, y = method.encode(public.raw), public.y

        def accuracy() -> float:
            """All go by the leader's figure, as round-off must not give two processes two schedules."""
            logits = method.predictor.logits(rows)
            return run.team.gather(float(((logits > 0 if y.ndim == 2 else logits.argmax(1)) == y).float().mean()))[0]

        method.validate = accuracy
    return spend(run, held, method)
