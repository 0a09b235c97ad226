"""From the options and the noisy size to the plan of each preset for images. docs/methods.md explains the rules."""

from dataclasses import replace

from privateset.methods.matching import defaults
from privateset.methods.matching.plans import FastPlan, ImagePaperPlan, PaperPlan
from privateset.methods.method import Setup
from privateset.methods.signal import balance_classes, typical_class_units, typical_signal
from privateset.privacy.size import PublicSize
from privateset.system.method_options import MatchingOptions

# The settings of Chen, Kerkouche and Fritz (2022).
PAPER_BATCH_SIZE = 256
PAPER_BOUND = 0.1
PAPER_NETWORKS = 1000
PAPER_STEPS_PER_ROUND = 10
PAPER_LEARNING_RATES = {"pixels": 0.1, "generator": 0.01}

PEOPLE_PER_BATCH = 256  # Fewer than a batch of records, since each person brings several.
MIN_BATCH_PER_CLASS = 4
GUESSED_RECORDS_PER_PERSON = 4  # The true number is private.
MAX_AUGMENTED_COPIES = 50  # In a step, over all the classes.
CONVNET_LIFE = 150  # In steps, for a ConvNet that trains on the samples.
STRONG_SIGNAL = 3000  # Under this signal, accuracy falls steeply.
MAX_START_SAMPLE_RATE = 0.5  # Sampling that saves less time than this is not worth the signal that it loses.
MAX_LEARNING_RATE = 0.03
GENERATOR_RATE_DIVISOR = 15  # A generator's weights take smaller steps than pixels do.
# On a CPU the steps are cut so that a run passes about this many pixels through its networks, or twice as many with
# many samples. They are never cut below the minimum.
CPU_PIXELS = 1.5e6 * 28 * 28
MIN_CPU_STEPS = 200


def _paper_rounds(options: MatchingOptions) -> tuple[int, int]:
    """`outer` and `inner`. This rule passes through the paper's table, for 1, 10, 20 and 50 samples per class."""
    if options.prior == "generator":
        return 2, 10
    if options.spc == 1:
        return 1, 1
    return min(options.spc, 50), min(max(500 // options.spc, 10), 50)


def paper_plan(options: MatchingOptions, size: PublicSize) -> PaperPlan:
    """The published settings, as far as images and text share them."""
    outer, inner = _paper_rounds(options)
    batch_size = min(options.batch_size or PAPER_BATCH_SIZE, size.units)
    return PaperPlan(
        preset="paper",
        spc=options.spc,
        steps=options.steps or PAPER_NETWORKS * outer * PAPER_STEPS_PER_ROUND,
        sample_rate=batch_size / size.units,
        expected_batch_size=batch_size,
        learning_rate=PAPER_LEARNING_RATES[options.prior],
        bound=PAPER_BOUND,
        prior=options.prior,
        outer=outer,
        batches=PAPER_STEPS_PER_ROUND,
        inner=inner,
        distance=options.distance or "rows",
    )


def image_paper_plan(options: MatchingOptions, size: PublicSize) -> ImagePaperPlan:
    return ImagePaperPlan(**vars(paper_plan(options, size)), shared_augment=options.shared_augment)


def _start_sample_rate(size: PublicSize, classes: int, signal: float) -> float:
    """The start needs no more units than give it a strong signal, so a larger dataset is sampled."""
    rate = STRONG_SIGNAL / min(signal, typical_class_units(size, classes))
    return rate if rate < MAX_START_SAMPLE_RATE else 1.0


def _fast_steps(plan: FastPlan, setup: Setup, signal: float, many: float) -> int:
    """The plan's steps, cut for a generator and for a CPU."""
    steps = plan.steps
    if plan.prior == "generator":
        steps = min(steps, round(defaults.on_curve(defaults.GENERATOR_STEPS, signal)))
    if setup.device.type == "cpu":
        _, height, width = setup.schema.shape
        records_per_unit = GUESSED_RECORDS_PER_PERSON if setup.has_people else 1
        pixels_per_step = plan.images_per_step(len(setup.schema.classes), records_per_unit) * height * width
        affordable = round(CPU_PIXELS * (1 + many) / pixels_per_step)
        steps = min(steps, max(MIN_CPU_STEPS, affordable))
    return steps


def fast_plan(
    options: MatchingOptions, setup: Setup, size: PublicSize, eps: float, delta: float, is_task: bool = False
) -> FastPlan:
    """The `fast` preset's plan. `size` is noised or declared, and (eps, delta) is what is left to spend.

    The samples of a task must also tell their classes from others, which the run never sees.
    """
    classes = len(setup.schema.classes)
    signal = typical_signal(size, eps, delta, classes)
    regime = defaults.regime_for(setup.schema.shape, classes, options.spc, is_task)
    many = 0 if is_task else defaults.towards_many(classes, options.spc)
    tuned = defaults.settings_at(regime, signal, many)
    balance = balance_classes(size, classes, firmly=regime.startswith("few"))

    usual_batch_size = PEOPLE_PER_BATCH if setup.has_people else round(tuned["batch_size"])
    batch_size = options.batch_size or max(usual_batch_size, MIN_BATCH_PER_CLASS * classes)
    batch_size_in_use = min(batch_size, size.units)
    max_copies = min(2 * options.spc, MAX_AUGMENTED_COPIES // classes)
    plan = FastPlan(
        preset="fast",
        spc=options.spc,
        steps=round(tuned["steps"]),
        sample_rate=batch_size_in_use / size.units,
        expected_batch_size=batch_size_in_use,
        learning_rate=MAX_LEARNING_RATE,
        bound=tuned["bound"],
        prior=options.prior,
        start_rounds=round(tuned["start_rounds"]),
        start_share=tuned["start_share"],
        start_sample_rate=_start_sample_rate(size, classes, signal),
        textures=options.prior == "pixels" and not is_task,
        augmented=round(tuned["augmented"] * max_copies),
        life=CONVNET_LIFE * round(tuned["life"]),
        trained=tuned["trained"],
        jitter=tuned["jitter"],
        blur=tuned["blur"],
        pooled=tuned["pooled"],
        whitening=tuned["whitening"],
        smoothing=tuned["smoothing"],
        colour=tuned["colour"],
        ridge=tuned["ridge"],
        temperature=tuned["temperature"],
        mean_weight=tuned["mean_weight"],
        head_weight=tuned["head_weight"],
        mlp_weight=tuned["mlp_weight"],
        class_weights=balance.weights,
        class_shares=balance.shares,
    )

    # The steps depend on what one of them costs, and the learning rate on the steps.
    steps = options.steps or _fast_steps(plan, setup, signal, many)
    learning_rate = min(MAX_LEARNING_RATE, tuned["learning_rate_scale"] / steps)
    if options.prior == "generator":
        learning_rate /= GENERATOR_RATE_DIVISOR
    return replace(plan, steps=steps, learning_rate=learning_rate)
