"""The presets: frozen settings that follow from public values alone. docs/method.md explains the rules."""

import math
from dataclasses import dataclass
from typing import Any

from privateset.errors import InputError, check_choice, check_whole
from privateset.models.classifiers import Shape
from privateset.priors import PRIORS
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.ledger import Event
from privateset.privacy.size import Size

PRESETS = ("fast", "paper")
DISTANCES = ("rows", "cosine", "squared")
MAX_SAMPLES = 10_000
# Under this `signal`, accuracy falls steeply.
WEAK_SIGNAL = 100

START, STEPS = "start", "steps"


@dataclass(frozen=True)
class Request:
    """The user's choices. `None` leaves one to the preset."""

    preset: str = "fast"
    spc: int = 10
    steps: int | None = None
    batch_size: int | None = None
    prior: str = "pixels"
    distance: str | None = None
    shared_augment: bool = False
    records: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("--preset", self.preset, PRESETS)
        check_choice("--prior", self.prior, PRIORS)
        check_choice("--distance", self.distance or DISTANCES[0], DISTANCES)
        if self.preset != "paper" and (self.distance or self.shared_augment):
            raise InputError("--distance and --shared-augment belong to the paper preset. Add --preset paper.")
        for name in ("spc", "steps", "batch_size", "records"):
            if name == "spc" or getattr(self, name) is not None:
                object.__setattr__(self, name, check_whole(f"--{name.replace('_', '-')}", getattr(self, name)))
        object.__setattr__(self, "seed", check_whole("--seed", self.seed, 0, 2**64))

    def check_size(self, classes: int) -> None:
        if self.spc * classes > MAX_SAMPLES:
            raise InputError(
                f"--spc {self.spc} makes {self.spc * classes:,} samples, and the limit is {MAX_SAMPLES:,}. "
                f"Use --spc {MAX_SAMPLES // classes} or less."
            )


@dataclass(frozen=True)
class Recipe:
    """Every setting of one run. Checkpoints store these fields, so a new one needs a default."""

    preset: str
    spc: int
    steps: int
    sample_rate: float
    expected_batch_size: float
    learning_rate: float
    bound: float
    # The fast preset: the k-means start, with its share of μ², and the objective.
    start_rounds: int = 0
    start_share: float = 0.0
    start_sample_rate: float = 1.0
    views: int = 1
    ridge: float = 0.1
    temperature: float = 8.0
    mean_weight: float = 40.0
    class_weights: tuple[float, ...] = ()
    # The paper preset: a network serves `outer` rounds of `batches` steps, and trains for `inner` epochs between them.
    outer: int = 1
    batches: int = 1
    inner: int = 0
    distance: str = "rows"
    shared_augment: bool = False

    def in_use(self) -> dict[str, Any]:
        """The settings that this preset reads."""
        names = list(vars(self))
        fast, paper = names.index("start_rounds"), names.index("outer")
        names = names[:paper] if self.preset == "fast" else names[:fast] + names[paper:]
        return {name: list(self.class_weights) if name == "class_weights" else getattr(self, name) for name in names}

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        """The noise of each phase, so that together they spend (eps, delta)."""
        phases = {}
        if self.start_rounds:
            signal = gaussian_signal(eps, delta) * math.sqrt(self.start_share / self.start_rounds)
            # Sampling is only there to save time, and is given no credit in choosing the noise.
            phases[START] = Event("gaussian", 1 / signal, self.start_sample_rate, self.start_rounds)
        phases[STEPS] = calibrate(eps, delta, self.sample_rate, self.steps, tuple(phases.values()))
        return phases


def _clamp(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _paper(request: Request, size: Size) -> Recipe:
    """Chen, Kerkouche and Fritz (2022). Their table has 1, 10, 20 and 50 a class; this rule passes through it."""
    outer, inner = min(request.spc, 50), 1 if request.spc == 1 else int(_clamp(500 // request.spc, 10, 50))
    batch = min(request.batch_size or 256, size.units)
    return Recipe(
        "paper",
        request.spc,
        request.steps or 1000 * outer * 10,
        batch / size.units,
        batch,
        learning_rate=0.1,
        bound=0.1,
        outer=outer,
        batches=10,
        inner=inner,
        distance=request.distance or "rows",
        shared_augment=request.shared_augment,
    )


def class_weights(size: Size) -> tuple[float, ...]:
    """The inverse of each class's noisy count, scaled to at most 1.

    A count that is lost in its noise, or under a twentieth of the largest, does not drag the others down with it.
    """
    level = max(min(size.by_class), max(size.by_class) / 20, 3 * size.noise)
    return tuple(min(1.0, level / count) for count in size.by_class)


def signal(size: Size, eps: float, delta: float, classes: int) -> float:
    """A typical class's weighted units over the noise of the whole budget: what the run has to work with."""
    weighted = (
        sum(w * n for w, n in zip(class_weights(size), size.by_class, strict=True)) if size.by_class else math.inf
    )
    return gaussian_signal(eps, delta) * min(weighted, size.units) / classes


def _fast(request: Request, size: Size, shape: Shape, classes: int, eps: float, delta: float) -> Recipe:
    strength = min(signal(size, eps, delta, classes), 1e5)
    samples = classes * request.spc
    views = 1 if shape[0] == 3 else int(_clamp(1 + 100 // samples, 1, 4))
    batch = min(request.batch_size or max(512, 4 * classes), size.units)
    cost = (batch + 2 * views * samples) * shape[1] * shape[2] / 784
    steps = request.steps or int(_clamp(min(30 * math.sqrt(strength), 1.2e6 / cost), 200, 1200))
    return Recipe(
        "fast",
        request.spc,
        steps,
        batch / size.units,
        batch,
        learning_rate=0.01,
        bound=0.5,
        start_rounds=10,
        start_share=0.15,
        start_sample_rate=min(1.0, 6000 * classes / size.units),
        views=views,
        class_weights=class_weights(size),
    )


def choose_recipe(request: Request, size: Size, shape: Shape, classes: int, eps: float, delta: float) -> Recipe:
    """`size` is noised or declared, and (eps, delta) is what is left for the plan."""
    return _paper(request, size) if request.preset == "paper" else _fast(request, size, shape, classes, eps, delta)


def cautions(size: Size, classes: int, eps: float, delta: float) -> list[str]:
    """What the user should hear before the plan is spent."""
    found = []
    if math.isfinite(eps) and delta * size.units >= 1:
        found.append(
            f"δ = {delta:g} is not under 1 / {size.units:,.0f} units, and so allows a method to expose some outright. "
            f"Use --delta {max(1e-10, 10.0 ** -math.ceil(math.log10(size.units) + 1)):g} or less."
        )
    strength = signal(size, eps, delta, classes)
    if strength < WEAK_SIGNAL:
        enough = next((e for e in (1, 2, 4, 8, 10) if e > eps and signal(size, e, delta, classes) >= WEAK_SIGNAL), None)
        more = f"about {math.ceil(WEAK_SIGNAL / strength):,} times as many records or people, above all in the rarest class"
        found.append(
            f"There is too little signal: with about {size.units:,.0f} units in {classes} classes, noise will dominate "
            f"the release. What would help: {more}; fewer classes; or a larger --eps"
            + (f", such as {enough}." if enough else ".")
        )
    return found
