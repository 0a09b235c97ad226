"""Asking the teacher's queries, and turning their answers into its weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from privateset.methods.state import Tensors, prefixed, under
from privateset.methods.text.teacher import queries
from privateset.methods.text.teacher.balance import MIN_RATE, Balance
from privateset.methods.text.teacher.plan import CENTRE, HEAD, MEANS, TeacherPlan
from privateset.methods.text.teacher.space import Space, Whitening
from privateset.methods.text.teacher.start import denoised_means, grade_mean_head, label_mean_head, nearest_mean_head
from privateset.models.order import smoother
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query
from privateset.system.labelling import Schema

PREFIX = "teacher/"  # The names of the teacher's tensors in a state start with this.
NO_NOISE = 1e-6  # Stands in for a deviation of zero.
MIN_COUNT_DEVIATIONS = 2  # A noised count is taken to be at least this many of its deviations.
# One round multiplies the squared radius by no less and no more than these, whatever the noise.
MIN_RADIUS_CHANGE = 0.1
MAX_RADIUS_CHANGE = 2
RADIUS_DOUBT = 0.1  # By about this share the radius is thought to be wrong before a round.

MOMENTUM = 0.8
NOISE_TRAVEL = 0.25  # The learning rate is this over the deviation of all the steps' noise together.
MAX_CLASS_RATE = 40  # With little noise, it is at most this over the units of a usual class.


@dataclass(frozen=True)
class PriorKnowledge:
    """What public models and earlier answers say of the records' features (D), before the teacher's own queries.

    Attributes:
        length: The length of a record's features.
        hints: Guesses (H, classes, D) at the classes' mean features.
        layer: The weight and the bias of a classifier to start from, under a plan that measures no means.
    """

    length: float
    whitening: Whitening
    hints: Tensor
    layer: tuple[Tensor, Tensor] | None = None


@dataclass
class Estimates:
    """All that the teacher's answers have told so far. The first four fields are those of its `Space`.

    Attributes:
        sums: The answers to `means_query`, added up.
        variance: That of the noise in `sums`.
        means: The classes' mean offsets, once the noise is taken out.
        head: The head after the last step.
        average: The mean of the heads in the second half of the steps, which is the teacher.
    """

    directions: Tensor
    gains: Tensor
    centre: Tensor
    radius: Tensor
    sums: Tensor
    variance: Tensor
    means: Tensor
    head: Tensor
    velocity: Tensor
    average: Tensor

    @classmethod
    def initial(cls, known: PriorKnowledge, multi_label: bool) -> "Estimates":
        _, classes, width = known.hints.shape
        return cls(
            directions=known.whitening.directions,
            gains=known.whitening.gains,
            centre=torch.zeros(width),
            radius=torch.tensor(known.length),
            sums=torch.zeros(classes + 1 if multi_label else classes, width + 1),
            variance=torch.tensor(NO_NOISE**2),
            means=torch.zeros(classes, width),
            head=torch.zeros(classes, width + 1),
            velocity=torch.zeros(classes, width + 1),
            average=torch.zeros(classes, width + 1),
        )

    @classmethod
    def of(cls, state: Mapping[str, Tensor]) -> "Estimates":
        return cls(**under(PREFIX, state))

    def to(self, device: torch.device) -> "Estimates":
        return Estimates(**{name: value.to(device) for name, value in vars(self).items()})

    def check_like(self, other: "Estimates") -> None:
        """Raise a `ValueError` for a damaged checkpoint, which would otherwise fail after a query was paid for."""
        shapes = {name: value.shape for name, value in vars(other).items()}
        # A resumed run may block more words, and would then have whitened fewer directions.
        shapes |= {"gains": (len(self.gains),), "directions": (len(self.gains), len(other.centre))}
        for field in fields(self):
            if getattr(self, field.name).shape != shapes[field.name]:
                raise ValueError(f"{PREFIX}{field.name} has another shape")

    @property
    def space(self) -> Space:
        return Space(Whitening(self.directions, self.gains), self.centre, self.radius)

    def mean_features(self) -> Tensor:
        """Each class's mean features (classes, D), on the CPU."""
        return self.space.features(self.means).cpu()

    def weights(self, multi_label: bool) -> Tensors:
        """The weights of a `TextHead`."""
        weight, bias = self.space.layer_of(self.average)
        if not multi_label:
            # What all the classes' logits have in common changes no probability, and a student need not learn it.
            weight = weight - weight.mean(0)
            bias = bias - bias.mean()
        return {"head.weight": weight.cpu().contiguous(), "head.bias": bias.cpu()}


class TeacherTraining:
    """Goes on from what `state` holds of the teacher, and keeps that up to date."""

    def __init__(
        self, private_data: PrivateData, plan: TeacherPlan, known: PriorKnowledge, schema: Schema, state: Tensors
    ) -> None:
        self._private_data = private_data
        self._plan = plan
        self._known = known
        self._multi_label = schema.multi_label
        self._ordered = schema.ordered
        self._state = state
        self._class_sizes = torch.tensor(plan.class_sizes, dtype=torch.float32, device=private_data.device)

        initial = Estimates.initial(known, schema.multi_label)
        is_resumed = bool(under(PREFIX, state))
        self._estimates = (Estimates.of(state) if is_resumed else initial).to(private_data.device)
        self._estimates.check_like(initial)
        if not is_resumed:
            self._restart_head()

    def run(self) -> Iterator[str]:
        """Ask the remaining queries, and yield each one's phase."""
        rounds = {CENTRE: self._find_centre, MEANS: self._find_means, HEAD: self._take_step}
        self._keep_in_state()
        for phase in self._plan.phases:
            while self._private_data.remaining(phase):
                rounds[phase]()
                self._keep_in_state()
                yield phase

    def _keep_in_state(self) -> None:
        self._private_data.agree(value for value in vars(self._estimates).values() if value.numel())
        self._state.update(prefixed(PREFIX, vars(self._estimates)))

    def _ask(self, query: Query, phase: str) -> tuple[Tensor, float]:
        """The noised sums, and the deviation of their noise."""
        [sums] = self._private_data.release(query, phase)
        return sums.float(), self._private_data.event(phase).noise_multiplier * query.parts[0].bound + NO_NOISE

    def _find_centre(self) -> None:
        estimates = self._estimates
        [sums], deviation = self._ask(queries.centre_query(estimates.space), CENTRE)
        count = sums[-1].clamp(min=MIN_COUNT_DEVIATIONS * deviation) / queries.COUNT_WEIGHT
        mean = sums[:-2] / count
        distance = sums[-2] / queries.DISTANCE_WEIGHT / count

        # James and Stein's estimate: the centre moves by the share of the mean's square that is not noise.
        squared_mean = mean.square().sum().clamp(min=1e-12)
        trust = (1 - len(mean) * (deviation / count) ** 2 / squared_mean).relu()
        estimates.centre = estimates.centre + trust * estimates.radius * mean

        # The distance says little where its noise is large, and the radius is then taken to have been right.
        distance_trust = 1 / (1 + (deviation / queries.DISTANCE_WEIGHT / count / RADIUS_DOUBT) ** 2)
        distance = 1 + distance_trust * (distance - 1)
        squared_change = distance.square() - trust.square() * squared_mean
        estimates.radius = estimates.radius * squared_change.clamp(MIN_RADIUS_CHANGE, MAX_RADIUS_CHANGE).sqrt()
        self._restart_head()

    def _find_means(self) -> None:
        estimates = self._estimates
        classes = len(self._class_sizes)
        sums, deviation = self._ask(queries.means_query(estimates.space, classes, self._multi_label), MEANS)
        estimates.sums = estimates.sums + sums
        estimates.variance = estimates.variance + deviation**2

        counts = self._counts()[:classes]
        hints = estimates.space.whitening(self._known.hints.to(sums.device))
        shares = self._class_sizes / self._class_sizes.sum()
        hints = hints - (shares @ hints)[:, None]
        means = estimates.sums[:classes, :-1] / counts[:, None]
        estimates.means = denoised_means(means, estimates.variance / counts.square(), hints.permute(1, 2, 0))
        self._restart_head()

    def _counts(self) -> Tensor:
        """How many records each row of the sums is of."""
        estimates = self._estimates
        floor = MIN_COUNT_DEVIATIONS * estimates.variance.sqrt()
        return estimates.sums[:, -1].maximum(floor) / queries.COUNT_WEIGHT

    def _label_rates(self) -> Tensor:
        """With several labels per record, the share of the records that have each one."""
        counts = self._counts()
        return (queries.EVERY_RECORD_WEIGHT * counts[:-1] / counts[-1]).clamp(MIN_RATE, 1 - MIN_RATE)

    def _restart_head(self) -> None:
        """Set the head to the best that is known without its steps."""
        estimates = self._estimates
        if self._known.layer is not None:
            weight, bias = self._known.layer
            estimates.head = estimates.space.head_of(weight.to(estimates.head), bias.to(estimates.head))
        elif self._multi_label:
            estimates.head = label_mean_head(estimates.means, self._label_rates())
        elif self._ordered:
            estimates.head = grade_mean_head(smoother(self._counts().square()) @ estimates.means)
        else:
            estimates.head = nearest_mean_head(estimates.means)
        estimates.average = estimates.head

    def _balance(self) -> Balance:
        if self._multi_label:
            return Balance.of_labels(self._class_sizes, self._label_rates())
        balance = Balance.of_classes(self._class_sizes)
        if self._ordered:
            return replace(balance, smoother=smoother(torch.ones_like(self._class_sizes)))
        return balance

    def _take_step(self) -> None:
        """One step of gradient descent with momentum."""
        estimates = self._estimates
        balance = self._balance()
        query = queries.head_query(estimates.space, estimates.head, balance, self._multi_label)
        gradient, deviation = self._ask(query, HEAD)
        if balance.smoother is not None:  # What bends from grade to grade is now mostly noise.
            gradient = balance.smoother @ gradient

        steps = self._private_data.event(HEAD).count
        learning_rate = min(NOISE_TRAVEL / (deviation * steps**0.5), MAX_CLASS_RATE / float(balance.sizes.mean()))
        estimates.velocity = MOMENTUM * estimates.velocity + gradient
        estimates.head = estimates.head - learning_rate * estimates.velocity
        steps_averaged = max(1, self._private_data.used(HEAD) - steps // 2)
        estimates.average = estimates.average.lerp(estimates.head, 1 / steps_averaged)
