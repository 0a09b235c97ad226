"""All the preset's queries: where the rows lie, each class's clusters, and a linear head on each encoder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.pretrained import queries
from privateset.methods.pretrained.estimates import NO_NOISE, Estimates, RowLayout, min_count
from privateset.methods.pretrained.plan import CENTRE, CLUSTERS, DETAIL, HEAD, HEAD_STEPS, LABELS, MEANS, PretrainedPlan
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.state import Tensors
from privateset.models.order import smoother
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Query
from privateset.system.devices import constant, seeded, send

DISTANCE_WEIGHT = 0.3  # The weight of the blocks' distances from the centre, beside the offsets themselves.
# One round multiplies a squared radius by no less and no more than these, whatever the noise.
MIN_RADIUS_CHANGE = 0.1
MAX_RADIUS_CHANGE = 4

MAX_LABELS = 3  # A record with more labels than this counts for less in how often labels go together.
# A class's mean is taken to lie about this many radii from the centre until the answers say otherwise. Without that,
# a rare class's head would start as mostly noise, and the class would never be predicted.
CLASS_MEAN_DISTANCE = 0.5

WITHIN_CLASS_BOUND = 0.8  # Offsets from a class's mean are shorter than the radius, which is 1.
NUDGE_LENGTH = 0.02  # In radii: how far apart new clusters begin.
MAX_SIZE_RATIO = 5  # A cluster that is this many times smaller than a large one gives its place to half of that one.

# A head starts as the classifier by the nearest class mean, with its logits multiplied by one of these.
SHARPNESS = 20.0
MULTI_LABEL_SHARPNESS = 10.0
HEAD_MOMENTUM = 0.8
# The loss adds so many times the classes' log shares to the logits. Once would do without clipping, but clipping cuts
# the large gradients of a rare class far more than the small ones of a common class.
PRIOR_STRENGTH = 1.75


@dataclass(frozen=True)
class _Answer:
    """Noised `rows` of sums whose last column is the count, and the `deviation` of the noise in the sums."""

    rows: Tensor
    deviation: float

    @property
    def sums(self) -> Tensor:
        return self.rows[:, :-1]

    @property
    def counts(self) -> Tensor:
        return self.rows[:, -1:]


@dataclass(frozen=True)
class _Round:
    """One answer about each class's clusters, in the first `len(weights)` columns.

    Attributes:
        weights: (columns), what the offsets were multiplied by in the query.
        sums: (classes × clusters, columns), of the offsets from each class's mean, without those weights.
        class_sizes: (classes, 1), the noisy counts.
        shifts: (classes, columns), from each class's estimated mean to this round's.
    """

    answer: _Answer
    clusters: int
    weights: Tensor
    sums: Tensor
    class_sizes: Tensor
    shifts: Tensor


def _ask(private_data: PrivateData, query: Query, phase: str) -> _Answer:
    """Release a `sums_query`, with its last column turned into a count."""
    [sums] = private_data.release(query, phase)
    bound = query.parts[0].bound
    counts = sums[:, -1:] / (queries.COUNT_WEIGHT * bound)
    rows = torch.cat([sums[:, :-1], counts], dim=1).float()
    return _Answer(rows, private_data.event(phase).noise_multiplier * bound + NO_NOISE)


class Measurement:
    """Asks the plan's queries, and improves the `estimates` with each answer.

    `checkpoint` is an earlier `state()` to go on from, or is empty. The classes may be `ordered`.
    """

    def __init__(
        self,
        describer: Describer,
        plan: PretrainedPlan,
        seed: int,
        checkpoint: Mapping[str, Tensor],
        ordered: bool = False,
    ) -> None:
        device = describer.centre.device
        self._plan = plan
        self._seed = seed
        self._layout = RowLayout(describer)
        self._class_shares = constant(plan.class_shares, device)
        self._smoother = smoother(torch.ones_like(self._class_shares)) if ordered else None
        self.estimates = Estimates.initial(describer, self._layout, plan)
        self.estimates.restore(checkpoint)

        by_block = tuple(width / CLASS_MEAN_DISTANCE**2 for width in self._layout.widths)
        self._prior_precision = self._layout.by_column(constant(by_block, device))

    def run(self, private_data: PrivateData) -> Iterator[str]:
        """Ask the remaining queries, and yield each one's phase."""
        rounds = {
            CENTRE: self._find_centre,
            LABELS: self._count_labels,
            MEANS: self._find_means,
            CLUSTERS: self._find_clusters,
            DETAIL: self._measure_clusters,
            HEAD: self._train_heads,
        }
        for phase in self._plan.phases:
            while private_data.remaining(phase):
                rounds[phase](private_data)
                private_data.agree(self.state().values())
                yield phase

    def state(self) -> Tensors:
        return self.estimates.state()

    def statistics(self) -> Statistics:
        return self.estimates.statistics(self._layout)

    def _find_centre(self, private_data: PrivateData) -> None:
        """Ask for the mean offset and for each block's mean distance, and correct the centre and the radii."""
        layout = self._layout
        estimates = self.estimates
        blocks = len(layout.widths)
        distance_weight = DISTANCE_WEIGHT / blocks**0.5

        def place(batch: Batch) -> tuple[Tensor, Tensor]:
            offsets = estimates.offsets(batch.x, layout)
            distances = layout.squared_norms(offsets).sqrt()
            values = torch.cat([offsets * layout.column_weights, distance_weight * distances], dim=1)
            return queries.one_group(batch), values

        answer = _ask(private_data, queries.sums_query(1, layout.columns + blocks, 1.0, place), CENTRE)
        offset_sums, distance_sums = answer.sums[0].split([layout.columns, blocks])
        count = answer.counts[0, 0].clamp(min=min_count(answer.deviation))
        mean = offset_sums / layout.column_weights / count
        mean_distances = distance_sums / distance_weight / count

        # James and Stein's estimate: each block moves by the share of its mean's square that is not noise.
        squared_noise = layout.squared_norms(answer.deviation / layout.column_weights / count)
        squared_mean = layout.squared_norms(mean)
        trust = (1 - squared_noise / squared_mean.clamp(min=1e-12)).relu()
        estimates.centre = estimates.centre + mean * layout.by_column(trust * estimates.radii)

        # The new radius is what the move leaves of the distance. It errs on the large side by the distance's noise.
        distance_noise = answer.deviation / distance_weight / count
        squared_change = mean_distances.square() + 2 * distance_noise - trust.square() * squared_mean
        estimates.radii = estimates.radii * squared_change.clamp(MIN_RADIUS_CHANGE, MAX_RADIUS_CHANGE).sqrt()

    def _count_labels(self, private_data: PrivateData) -> None:
        """Ask which labels go with each main class. The records that have none make a last group."""
        classes = len(self._class_shares)

        def place(batch: Batch) -> tuple[Tensor, Tensor]:
            return queries.main_class(batch.y, self._class_shares) % (classes + 1), batch.y.float()

        answer = _ask(private_data, queries.sums_query(classes + 1, classes, MAX_LABELS**0.5, place), LABELS)
        self.estimates.labels = self.estimates.labels + answer.rows
        self.estimates.labels_variance = self.estimates.labels_variance + answer.deviation**2

    def _find_means(self, private_data: PrivateData) -> None:
        """Ask for each class's mean, and start its clusters close to it."""
        estimates = self.estimates
        self._update_means(self._ask_clusters(private_data, MEANS, 1, self._layout.column_weights))
        with seeded(private_data.device, self._seed, MEANS):
            estimates.guides = _nudges(estimates.means[:, : self._layout.features], estimates.guides.shape[:2])

    def _find_clusters(self, private_data: PrivateData) -> None:
        """One round of k-means. It asks only about the features, which then get the whole bound."""
        layout = self._layout
        estimates = self.estimates
        share_of_features = layout.column_weights[0] * len(layout.feature_widths) ** 0.5
        weights = layout.column_weights[: layout.features] / share_of_features
        this_round = self._ask_clusters(private_data, CLUSTERS, self._plan.clusters, weights)

        answer = this_round.answer
        classes = len(estimates.means)
        sizes = answer.counts.clamp(min=min_count(answer.deviation))
        within = (this_round.sums / sizes).view(classes, this_round.clusters, -1) - this_round.shifts[:, None]
        deviations = answer.deviation / sizes * layout.column_weights[0] / weights[0]
        _, guides = estimates.denoised_with_means(within, deviations, layout)
        with seeded(private_data.device, self._seed, CLUSTERS, private_data.used(CLUSTERS)):
            counts = answer.counts[:, 0].view(classes, -1)
            estimates.guides = _evened(guides, counts, estimates.means[:, : layout.features])
        self._update_means(this_round)

    def _measure_clusters(self, private_data: PrivateData) -> None:
        """Ask for the whole rows of the clusters, which no longer change."""
        estimates = self.estimates
        this_round = self._ask_clusters(private_data, DETAIL, self._plan.clusters, self._layout.column_weights)
        answer = this_round.answer
        # The sums are kept as offsets from the centre, since the classes' means move between rounds.
        from_centre = this_round.sums + answer.counts * estimates.means.repeat_interleave(this_round.clusters, 0)
        estimates.sums = estimates.sums + torch.cat([from_centre, answer.counts], dim=1)
        estimates.variance = estimates.variance + answer.deviation**2
        self._update_means(this_round)

    def _ask_clusters(self, private_data: PrivateData, phase: str, clusters: int, weights: Tensor) -> _Round:
        """Ask for the sums of each class's first `clusters`, as offsets from that class's mean."""
        estimates = self.estimates
        columns = len(weights)
        classes = len(estimates.means)
        means = estimates.means[:, :columns]
        guides = estimates.guides[:, :clusters]

        def place(batch: Batch) -> tuple[Tensor, Tensor]:
            y = queries.main_class(batch.y, self._class_shares)
            offsets = estimates.offsets(batch.x[:, :columns], self._layout) - means[y]
            return queries.nearest_cluster(offsets[:, : self._layout.features], y, guides), offsets * weights

        bound = WITHIN_CLASS_BOUND if private_data.used(MEANS) else 1.0
        answer = _ask(private_data, queries.sums_query(classes * clusters, columns, bound, place), phase)
        sums = answer.sums / weights
        class_sizes = answer.counts[:, 0].view(classes, clusters, 1).sum(1).clamp(min=min_count(answer.deviation))
        shifts = sums.view(classes, clusters, -1).sum(1) / class_sizes
        return _Round(answer, clusters, weights, sums, class_sizes, shifts)

    def _update_means(self, this_round: _Round) -> None:
        """Average a round into the classes' means, each by its precision, and start the heads from those means."""
        estimates = self.estimates
        columns = len(this_round.weights)
        unasked_columns = (0, self._layout.columns - columns)
        signal = this_round.class_sizes * this_round.weights / this_round.answer.deviation
        gained = signal.square() / this_round.clusters
        known = estimates.precision[:, :columns]
        if self._plan.is_multi_label:  # A common label may be no record's rarest, and its mean is then all noise.
            known = known + self._prior_precision[:columns]
        estimates.means = estimates.means + F.pad(this_round.shifts * gained / (known + gained), unasked_columns)
        estimates.precision = estimates.precision + F.pad(gained, unasked_columns)
        estimates.weights = self._nearest_mean_heads()

    def _nearest_mean_heads(self) -> Tensor:
        """The heads that classify by the nearest class mean. As a start, they cost nothing more."""
        layout = self._layout
        precision = self.estimates.precision
        shrunk_means = self.estimates.means
        if not self._plan.is_multi_label:  # These means are kept whole, since the samples teach less from shrunk ones.
            shrunk_means = shrunk_means * precision / (precision + self._prior_precision)
        all_means = shrunk_means[:, : layout.features]
        if self._smoother is not None:
            all_means = smoother(precision[:, 0]) @ all_means
        heads = []
        for means in all_means.split(layout.feature_widths, dim=1):
            bias = means.square().sum(1, keepdim=True) / (-2 * queries.BIAS)
            heads.append(torch.cat([means, bias], dim=1))
        sharpness = MULTI_LABEL_SHARPNESS if self._plan.is_multi_label else SHARPNESS
        return sharpness / len(heads) ** 0.5 * torch.cat(heads, dim=1)

    def _train_heads(self, private_data: PrivateData) -> None:
        """One step of gradient descent with momentum, on all the units."""
        layout = self._layout
        estimates = self.estimates
        heads = estimates.weights.split([width + 1 for width in layout.feature_widths], dim=1)
        if self._plan.is_multi_label:
            prior = estimates.label_rates()[-1].logit()
        else:
            prior = PRIOR_STRENGTH * self._class_shares.log()

        def features(rows: Tensor) -> Sequence[Tensor]:
            return estimates.offsets(rows[:, : layout.features], layout).split(layout.feature_widths, 1)

        [sums] = private_data.release(queries.head_query(heads, prior, features, self._smoother), HEAD)
        by_head = sums[0].float().split([head.numel() for head in heads])
        gradient = torch.cat([part.view(head.shape) for part, head in zip(by_head, heads, strict=True)], dim=1)
        if self._smoother is not None:  # What bends from grade to grade is now mostly noise.
            gradient = self._smoother @ gradient
        estimates.velocity = HEAD_MOMENTUM * estimates.velocity + gradient / self._plan.units
        estimates.weights = estimates.weights - self._plan.head_rate * estimates.velocity

        # The mean over the second half of the steps, scaled so that it gives the logits of plain offsets.
        steps_averaged = max(1, private_data.used(HEAD) - HEAD_STEPS // 2)
        estimates.heads = estimates.heads.lerp(estimates.weights * len(heads) ** 0.5, 1 / steps_averaged)


def _nudges(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Short random mixtures of `rows`. A class's records vary most in the directions that classes and clusters do."""
    mixtures = send(torch.randn(*shape, len(rows)), rows.device) @ rows
    return NUDGE_LENGTH * F.normalize(mixtures, dim=-1)


def _evened(guides: Tensor, counts: Tensor, means: Tensor) -> Tensor:
    """The guides with each class's largest clusters split, in place of its smallest, where those are far smaller.

    A small cluster's mean is noisy, which drives its records away and makes it smaller still.
    """
    counts, order = counts.sort(dim=1, descending=True)
    guides = guides.take_along_dim(order[..., None], dim=1)
    half = guides.shape[1] // 2
    # The largest cluster is paired with the smallest, and so on inwards.
    large = guides[:, :half]
    middle = guides[:, half:-half]
    small = guides[:, -half:].flip(1)
    is_split = (counts[:, -half:].flip(1) < counts[:, :half] / MAX_SIZE_RATIO)[..., None]
    nudges = _nudges(torch.cat([guides.flatten(0, 1), means]), large.shape[:2])
    return torch.cat([large - is_split * nudges, middle, (large + nudges).where(is_split, small)], dim=1)
