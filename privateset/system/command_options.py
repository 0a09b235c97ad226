"""The options of `evaluate`, `budget` and `audit`, which spend nothing. It imports no torch, for `--help`.

A field is `Any` where its Python form (data, a network or a device) has a type that needs torch.
"""

# The helpers of options.py return dataclass fields.
# ruff: noqa: RUF009

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.method_options import PRESETS, PublishOptions, audited_methods
from privateset.system.options import ENCODER_SIZES, PROTOCOLS, SCHEDULES, Options, choice, option, whole
from privateset.system.reading_flags import numbers
from privateset.system.run_options import RunOptions

DEFAULT_PROTOCOL = "quick"

# The routes by which a release can teach, as `--routes` and `Score.route` name them, in the order of their scores.
SAMPLES = "samples"
TRANSFER = "transfer"
UNLABELLED = "unlabelled"
TEACHER = "teacher"
ROUTES = (SAMPLES, TRANSFER, UNLABELLED, TEACHER)
ALL_ROUTES = "all"


def _same_as(kind: type[Options], name: str) -> Any:
    """A field with the default, check and help that the option `name` has in `kind`."""
    [original] = [declared for declared in fields(kind) if declared.name == name]
    return field(default=original.default, metadata=original.metadata)


def _check_real(flag: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise InputError(f"{flag} must be a number, not {value!r}.")
    return float(value)


def _check_routes(flag: str, value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    names = tuple(str(item).strip().lower() for item in items)
    if not names or not set(names) <= {*ROUTES, ALL_ROUTES}:
        raise InputError(f"{flag} must be {ALL_ROUTES} or a list from {','.join(ROUTES)}, not {value!r}.")
    return names


def _real(help: str, metavar: str | None = None) -> Any:
    """A field for a number whose range the command itself checks, with advice of its own."""
    return option(help, check=_check_real, type=float, metavar=metavar)


@dataclass(frozen=True)
class MachineOptions(Options):
    """Where the work is done, how it is seeded, and whether it shows progress bars."""

    device: Any = _same_as(RunOptions, "device")
    seed: int = _same_as(RunOptions, "seed")
    progress: bool = True


@dataclass(frozen=True)
class EvaluationOptions(MachineOptions):
    """The options of `evaluate`. Each evaluator refuses those that do not apply to its kind of release."""

    arch: Any = option(
        "between commas: convnet (the default), lenet, alexnet, vgg11, resnet18, mlp, all or FILE.py from "
        "scratch, or probe (the default for the pretrained preset) and finetune on each --encoder; "
        "for text, tfidf, probe, textcnn, transformer or all (default: tfidf, and probes on two encoders)"
    )
    runs: int = whole("networks to train for each architecture", 1)
    protocol: str = choice("how to train", DEFAULT_PROTOCOL, PROTOCOLS)
    augment: str | Sequence[str] | None = option(
        "in place of the protocol's: colour,shift,cutout,scale,rotate,flip", metavar="none|LIST"
    )
    normalise: Sequence[float] | None = option("in place of the release's own", type=numbers, metavar="MEAN,STD")
    real: Any = option(
        "baselines: also train on this real data, and on as few of its records as there are samples", metavar="DATA"
    )
    unlabelled: Any = option(
        "records without labels, for the teacher to label and the students to learn from", metavar="DATA"
    )
    routes: str | Sequence[str] | None = option(
        f"some of {','.join(ROUTES)} (default: all that the release has; for an --arch from scratch, samples)",
        check=_check_routes,
        metavar="all|LIST",
    )
    confusion: StrPath | None = option("draw the confusion matrices", metavar="FILE.png")
    model: StrPath | None = option("text: the pretrained model that is probed or trained", metavar="NAME_OR_FOLDER")
    encoder: StrPath | Sequence[StrPath] | None = option(
        "images: encoders by name or folder (default: the release's own, and one that it never saw); "
        "generated text: the model that its distance is measured in; the teacher takes any that is its own",
        metavar="A,B",
    )
    encoder_size: int | None = whole("the side that they see (default: the release's, or 112)", None, *ENCODER_SIZES)
    lengths: StrPath | None = option(
        "text: plot its lengths (for generated text: RELEASE.lengths.png)", metavar="FILE.png"
    )

    @property
    def changes_scratch_training(self) -> bool:
        """Whether any option is given that applies only to image networks trained from scratch."""
        return self.protocol != DEFAULT_PROTOCOL or self.augment is not None or self.normalise is not None


@dataclass(frozen=True)
class BudgetOptions(Options):
    """The options of `budget`: two of the noise, the budget and the length of a run, and how its batches are drawn."""

    sigma: float | None = _real("the noise multiplier, or the first epoch's (with --schedule: as published)")
    eps: float | None = _real("the ε to reach")
    rho: float | None = _real("shuffle: the zCDP ρ to reach, in place of --eps")
    delta: float = _same_as(RunOptions, "delta")
    batching: str = _same_as(PublishOptions, "batching")
    schedule: str | None = choice("how the noise falls", None, SCHEDULES)
    sample_rate: float | None = _real("a unit's chance of being in a batch; for shuffle, to compare", metavar="Q")
    steps: int | None = option("poisson: the number of batches", type=int, metavar="T")
    epochs: int | None = option("the number of passes over the data", type=int, metavar="N")
    plot: StrPath | None = option("draw ε against epochs, for shuffled and for Poisson batches", metavar="FILE.png")

    @property
    def shuffled(self) -> bool:
        return self.batching == "shuffle"


@dataclass(frozen=True)
class MethodAuditOptions(Options):
    """The options of `audit` for the one-run audit of a method. `method` and `eps` are needed."""

    method: str | None = choice("the method to run on planted records", None, audited_methods())
    eps: float | None = option("the claim to test; inf is the control", type=float)
    delta: float = _same_as(RunOptions, "delta")
    preset: str | None = choice("of distill (default: fast)", None, PRESETS)
    canaries: int | None = option("how many records are planted (default and limit: 1000)", type=int, metavar="N")


@dataclass(frozen=True)
class ReleaseAuditOptions(Options):
    """The options of `audit` for membership inference on a release. `members` and `non_members` are needed."""

    members: Any = option("records that the release was made from", metavar="DATA")
    non_members: Any = option("others from the same source", metavar="DATA")
    control: Any = option("the same release made with --eps inf, to attack beside it", metavar="RELEASE")
    plot: StrPath | None = option(
        "the ROC curves, which are not private (default: RELEASE.membership.png)", metavar="FILE.png"
    )
    arch: Any = option("the network of a published model, if it is your own", metavar="FILE.py")
    model: StrPath | None = option("text: the encoder", metavar="NAME_OR_FOLDER")
    encoder: StrPath | Sequence[StrPath] | None = option(
        "the encoders of a teacher or a published probe, if they are in folders", metavar="A,B"
    )
