"""The plans of gradient matching. Their fields are keys of `recipe.json`, and docs/methods.md explains them."""

import math
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from privateset.methods.labels import MAX_DISTILLED_SAMPLES
from privateset.methods.plan import Amount, Count, PerClass, Plan, Share, Steps
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.stages import Event

START = "start"  # The phase that finds where the samples begin.
STEPS = "steps"  # The phase that matches gradients.

# Planning gives at most 50 rounds, copies, epochs or pixels. Time and memory grow with each, so a plan that is restored
# with many more is refused as damaged.
Few = Annotated[int, Field(ge=0, le=100)]
Shift = Annotated[float, Field(ge=0, le=100)]


@dataclass(frozen=True, kw_only=True)
class MatchingPlan(Plan):
    """What the matching loop needs under every preset.

    Attributes:
        spc: Samples per class.
        expected_batch_size: The mean number of units in a step, by which the noised sums are divided.
        bound: The clipping bound of a unit's gradient.
        prior: What is optimised: "pixels", a "generator" of them, or "tokens".
    """

    preset: str
    spc: Annotated[int, Field(ge=1, le=MAX_DISTILLED_SAMPLES)]
    steps: Steps
    sample_rate: Share
    expected_batch_size: Amount
    learning_rate: Amount
    bound: Amount
    prior: Annotated[str, Field(pattern="^(pixels|generator|tokens)$")]

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        return {STEPS: calibrate(eps, delta, self.sample_rate, self.steps)}


@dataclass(frozen=True, kw_only=True)
class FastPlan(MatchingPlan):
    """The `fast` preset on images.

    Attributes:
        start_rounds: Rounds of k-means before the steps.
        start_share: Those rounds' share of μ², the squared signal of the whole budget.
        textures: Whether the start may turn to textures. A release records whether it did.
        augmented: Augmented copies per class that the last layer is fitted to, beside the samples.
        life: For how many steps a ConvNet serves, while it trains on the samples. At 0 each step has a random one.
        trained: The share of the steps that take their ConvNet from a pool of trained ones.
        jitter: By how many pixels the samples are shifted at random.
        blur: The weight of a feature cell's neighbours.
        pooled: The weight of the mean of all the feature cells.
        whitening: How strongly the features are whitened before the last layer's gradient is clipped.
        smoothing: How much the fine detail of the samples' gradient is damped.
        colour: How much of the colour in the samples' gradient is kept.
        ridge: The regularisation of the last layer.
        temperature: What the last layer's logits are multiplied by.
        mean_weight: The weight in the loss of the gap between the class means.
        head_weight: That of the gradient at the ConvNet's last layer.
        mlp_weight: That of the gradient at an MLP's last layer.
        class_weights: What each class's records are multiplied by, from the noisy counts.
        class_shares: Each class's share of the units after weighting.
    """

    start_rounds: Few
    start_share: Share
    start_sample_rate: Share
    textures: bool
    augmented: Few
    life: Count
    trained: Share
    jitter: Shift
    blur: Amount
    pooled: Amount
    whitening: Amount
    smoothing: Amount
    colour: Share
    ridge: Amount
    temperature: Amount
    mean_weight: Amount
    head_weight: Amount
    mlp_weight: Amount
    class_weights: PerClass
    class_shares: PerClass

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        if not self.start_rounds:
            return super().events(eps, delta)
        # Sampling in the start is only there to save time, and is given no credit in choosing the noise.
        signal_per_round = gaussian_signal(eps, delta) * math.sqrt(self.start_share / self.start_rounds)
        start = Event("gaussian", 1 / signal_per_round, self.start_sample_rate, self.start_rounds)
        return {START: start, STEPS: calibrate(eps, delta, self.sample_rate, self.steps, (start,))}

    def images_per_step(self, classes: int, records_per_unit: float = 1) -> float:
        """A step's work, in forward passes of one image. A sample also needs a backward pass."""
        return self.expected_batch_size * records_per_unit + 2 * classes * (self.spc + self.augmented)


@dataclass(frozen=True, kw_only=True)
class PaperPlan(MatchingPlan):
    """The `paper` preset.

    A network serves for `outer` rounds of `batches` steps, and trains on the samples for `inner` epochs between
    rounds. `distance` names how two gradients are compared.
    """

    outer: Steps
    batches: Steps
    inner: Few
    distance: Annotated[str, Field(pattern="^(rows|cosine|squared)$")]


@dataclass(frozen=True, kw_only=True)
class ImagePaperPlan(PaperPlan):
    """The `paper` preset on images. With `shared_augment`, records and samples are augmented alike in each step."""

    shared_augment: bool
