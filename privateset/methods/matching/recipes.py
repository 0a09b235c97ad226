"""The presets: frozen settings that follow from public values alone. docs/method.md explains the rules."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from privateset.methods.matching.defaults import GENERATOR_STEPS, on_curve, plenty, recipe_name, settings_at
from privateset.methods.signal import what_would_help
from privateset.methods.state import recalled
from privateset.models.classifiers import Shape
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.method_options import MatchingOptions

TEXT_STEPS = 80
PEOPLE_A_BATCH, MAX_COPIES, LIFE = 256, 50, 150
# A CPU's steps are cut, down to the fewest, so that a run passes about so many pixels through its networks.
# With many samples it may pass twice as many.
CPU_PIXELS, FEWEST_STEPS = 1.5e6 * 28 * 28, 200
# Under this `signal`, accuracy falls steeply.
STRONG_SIGNAL = 3000

START, STEPS = "start", "steps"


_IMAGES_ONLY = (
    *("start_rounds", "start_share", "start_sample_rate", "augmented", "life", "blur", "colour", "ridge"),
    *("head_weight", "mlp_weight", "class_weights", "shared_augment", "textures"),
    *("trained", "pooled", "whitening", "smoothing", "jitter"),
)


def _only(preset: str, default: Any) -> Any:
    return field(default=default, metadata={"preset": preset})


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
    prior: str = "pixels"
    # The length of a sample of text.
    tokens: int = 0
    # The k-means start, with its share of μ², and the objective.
    start_rounds: int = _only("fast", 0)
    start_share: float = _only("fast", 0.0)
    start_sample_rate: float = _only("fast", 1.0)
    # Whether the start may turn to textures. A release records whether it did.
    textures: bool = _only("fast", False)
    augmented: int = _only("fast", 0)
    life: int = _only("fast", 0)
    trained: float = _only("fast", 0.0)
    jitter: float = _only("fast", 0.0)
    blur: float = _only("fast", 0.0)
    pooled: float = _only("fast", 0.0)
    whitening: float = _only("fast", 0.0)
    smoothing: float = _only("fast", 0.0)
    colour: float = _only("fast", 1.0)
    ridge: float = _only("fast", 0.1)
    temperature: float = _only("fast", 8.0)
    mean_weight: float = _only("fast", 40.0)
    head_weight: float = _only("fast", 8.0)
    mlp_weight: float = _only("fast", 0.0)
    class_weights: Sequence[float] = _only("fast", ())
    class_shares: Sequence[float] = _only("fast", ())
    # A network serves `outer` rounds of `batches` steps, and trains for `inner` epochs between them.
    outer: int = _only("paper", 1)
    batches: int = _only("paper", 1)
    inner: int = _only("paper", 0)
    distance: str = _only("paper", "rows")
    shared_augment: bool = _only("paper", False)

    @classmethod
    def recalled(cls, facts: Mapping[str, Any], classes: int) -> "Recipe":
        recipe = recalled(cls, facts)
        lists = [recipe.class_shares, *[recipe.class_weights] * (not recipe.tokens)] * (recipe.preset == "fast")
        if any(len(values) != classes for values in lists):
            raise ValueError("its recipe is for other classes")
        return recipe

    def in_use(self, archs: Sequence[str] = ("convnet",)) -> dict[str, Any]:
        """The settings that this preset reads, with this prior and these architectures."""
        used = [f.name for f in fields(self) if f.metadata.get("preset") in (None, self.preset)]
        unread = [*_IMAGES_ONLY] if self.tokens else ["tokens"]
        unread += ["life", "trained", "blur", "pooled"] * ("convnet" not in archs)
        unread += ["mlp_weight"] * (list(archs) != ["convnet"])
        unread += ["colour", "smoothing"] * (self.prior == "generator")
        return {name: getattr(self, name) for name in used if name not in unread}

    def images_a_step(self, classes: int, records_a_unit: float = 1) -> float:
        """A fast step's work, in forward passes. A sample also needs a backward pass."""
        return self.expected_batch_size * records_a_unit + 2 * classes * (self.spc + self.augmented)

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


def _paper(options: MatchingOptions, size: PublicSize) -> Recipe:
    """Chen, Kerkouche and Fritz (2022). Their table has 1, 10, 20 and 50 a class; this rule passes through it."""
    outer, inner = min(options.spc, 50), 1 if options.spc == 1 else int(_clamp(500 // options.spc, 10, 50))
    if options.prior == "generator":
        outer, inner = 2, 10
    batch = min(options.batch_size or 256, size.units)
    return Recipe(
        "paper",
        options.spc,
        options.steps or 1000 * outer * 10,
        batch / size.units,
        batch,
        learning_rate=0.01 if options.prior == "generator" else 0.1,
        bound=0.1,
        prior=options.prior,
        outer=outer,
        batches=10,
        inner=inner,
        distance=options.distance or "rows",
        shared_augment=options.shared_augment,
    )


def _balance(size: PublicSize, classes: int, firmly: bool = False) -> tuple[list[float], list[float]]:
    """Each class's weight, and its number of units after weighting.

    A weight is the inverse square root of the noisy count, scaled to at most 1. The full inverse would balance the
    classes, and throw away most of the common ones' signal; `firmly` uses it up to 4 to 1. Counts that are lost in
    their noise, or under a fiftieth of the largest, are taken to be that much.
    """
    counts = size.by_class or [size.units / classes] * classes
    counts = [max(count, size.noise, max(counts) / 50) for count in counts]
    weights = [math.sqrt(min(counts) / count) for count in counts]
    if firmly:
        weights = [weight * max(weight, 0.5) for weight in weights]
    return weights, [weight * count for weight, count in zip(weights, counts, strict=True)]


def _typical_class(size: PublicSize, classes: int) -> float:
    """The geometric mean of the classes' weighted units."""
    return min(statistics.geometric_mean(_balance(size, classes)[1]), size.units / classes)


def signal(size: PublicSize, eps: float, delta: float, classes: int) -> float:
    """A typical class's units over the noise of the whole budget: what the run has to work with."""
    return gaussian_signal(eps, delta) * _typical_class(size, classes)


def _fast(
    options: MatchingOptions, size: PublicSize, classes: int, name: str, strength: float, many: float, people: bool
) -> Recipe:
    """From a named recipe. Its `learning_rate` is still for all the steps together."""
    given: dict[str, Any] = settings_at(name, strength, many)
    weights, weighted = _balance(size, classes, firmly=name.startswith("few"))
    usual, steps = round(given.pop("batch")), round(given.pop("steps"))
    batch = min(options.batch_size or max(PEOPLE_A_BATCH if people else usual, 4 * classes), size.units)
    # The start needs no more units than give it a strong signal, so a larger set is sampled.
    start_rate = STRONG_SIGNAL / min(strength, _typical_class(size, classes))
    given["augmented"] = round(given["augmented"] * min(2 * options.spc, MAX_COPIES // classes))
    given["start_rounds"], given["life"] = round(given["start_rounds"]), LIFE * round(given["life"])
    return Recipe(
        "fast",
        options.spc,
        steps,
        batch / size.units,
        batch,
        learning_rate=given.pop("travel"),
        prior=options.prior,
        textures=options.prior == "pixels" and not name.startswith("task"),
        start_sample_rate=start_rate if start_rate < 0.5 else 1.0,
        class_weights=weights,
        class_shares=[count / sum(weighted) for count in weighted],
        **given,
    )


def choose_recipe(
    options: MatchingOptions,
    size: PublicSize,
    shape: Shape,
    classes: int,
    eps: float,
    delta: float,
    one_task: bool = False,
    people: bool = False,
    on_cpu: bool = True,
) -> Recipe:
    """`size` is noised or declared, and (eps, delta) is what is left for the plan.

    With `one_task`, the samples must also tell their classes from others, which the run never sees.
    """
    if options.preset == "paper":
        return _paper(options, size)
    name, strength = recipe_name(shape, classes, options.spc, one_task), signal(size, eps, delta, classes)
    many = 0 if one_task else plenty(classes, options.spc)
    recipe = _fast(options, size, classes, name, strength, many, people)
    steps, slower = recipe.steps, 1
    if options.prior == "generator":
        steps, slower = min(steps, round(on_curve(GENERATOR_STEPS, strength))), 15
    if on_cpu:  # How many records a person has is private, so it is guessed.
        pixels = recipe.images_a_step(classes, 4 if people else 1) * shape[1] * shape[2]
        steps = min(steps, max(FEWEST_STEPS, round(CPU_PIXELS * (1 + many) / pixels)))
    steps = options.steps or steps
    return replace(recipe, steps=steps, learning_rate=min(0.03, recipe.learning_rate / steps) / slower)


def text_recipe(options: MatchingOptions, size: PublicSize, tokens: int) -> Recipe:
    """The records' features are fixed, so the fast preset takes few steps, on all of them or on very many."""
    if options.preset == "paper":
        return replace(_paper(options, size), prior="tokens", tokens=tokens)
    batch, steps = min(options.batch_size or 16_384, size.units), options.steps or TEXT_STEPS
    counts = [max(count, size.noise) for count in size.by_class]
    return Recipe(
        "fast",
        options.spc,
        steps,
        batch / size.units,
        batch,
        learning_rate=min(0.3, 24 / steps),
        bound=0.5,
        prior="tokens",
        tokens=tokens,
        temperature=3.5,
        mean_weight=1.0,
        class_shares=[count / sum(counts) for count in counts],
    )


def cautions(size: PublicSize, classes: int, needed: float, budget: Budget) -> list[str]:
    """The release's own warning, from the noisy size, if a typical class has fewer units than are `needed`."""
    typical = _typical_class(size, classes)
    if typical >= needed:
        return []
    return [
        f"There is too little signal: with about {size.units:,.0f} units in {classes} classes, noise dominates the "
        f"release. {what_would_help(typical, needed, budget)}"
    ]
