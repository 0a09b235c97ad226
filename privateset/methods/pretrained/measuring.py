"""All that asks the door: where the rows lie, each class's clusters, and a linear head on each encoder."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.pretrained.plan import CENTRE, CLUSTERS, DETAIL, HEAD, HEAD_STEPS, LABELS, MEANS, Allocation
from privateset.methods.pretrained.queries import BIAS, COUNT, head_query, main_class, nearest, one_group, sums_query
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.statistics import Statistics, denoised
from privateset.methods.state import State
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Batch, Query
from privateset.system.devices import constant, seeded, send
from privateset.system.errors import InputError

# How a unit's bound is divided among the features, the texture and the thumbnail.
SHARES = 0.62, 0.26, 0.12
# Offsets from a class's mean are shorter than the radius, which is 1.
WITHIN = 0.8
# The weight of the blocks' distances from the centre, beside the offsets themselves.
DISTANCES = 0.3
# A head starts as the nearest class mean, at this sharpness.
SHARPNESS, SHARPNESS_OF_SEVERAL, MOMENTUM = 20.0, 10.0, 0.8
# A record with more labels than this counts for less in how often labels go together.
MAX_LABELS = 3
# A common label may be no record's rarest, and its mean is then all noise. So with several labels, a mean is taken to
# lie about this many radii from the centre until the answers say otherwise.
LABEL_REACH = 0.5
_NO_NOISE = 1e-6


class Measurement:
    """`state` starts empty or as a checkpoint. Every answer improves it in place, so any of them may be lost.

    Rows are asked about as offsets from the centre, in units of each block's radius. Most of a row's length is shared
    by all rows, and would otherwise use up the bound.
    """

    def __init__(self, describer: Describer, plan: Allocation, state: State, seed: int) -> None:
        self._plan, self._widths, self._state, self._encoders = plan, describer.widths, state, len(describer.encoders)
        device, classes, count = describer.centre.device, len(plan.class_shares), self._encoders
        self._features, stages = sum(self._widths[:count]), len(self._widths) - count - 1
        parts = [SHARES[0] / count] * count + [SHARES[1] / max(1, stages)] * stages + [SHARES[2]]
        self._weights = self._spread(constant(tuple((part / sum(parts)) ** 0.5 for part in parts), device))
        prior = tuple(bool(plan.labels_share) * width / LABEL_REACH**2 for width in self._widths)
        self._prior_precision = self._spread(constant(prior, device))
        self._shares = constant(tuple(plan.class_shares), device)
        self._seed, guides = seed, describer.centre.new_zeros(classes, plan.clusters, self._features)
        rows, heads = (classes, sum(self._widths)), (classes, self._features + count)
        zeros = {"means": rows, "precision": rows, "sums": (classes * plan.clusters, rows[1] + 1), "variance": ()}
        zeros |= {"weights": heads, "velocity": heads, "heads": heads}
        zeros |= {"labels": (classes + 1, classes + 1), "labels_variance": ()} if plan.labels_share else {}
        start = {"centre": describer.centre, "radii": describer.radii, "guides": guides}
        for name, value in (start | {name: guides.new_zeros(shape) for name, shape in zeros.items()}).items():
            if state.setdefault(name, value).shape != value.shape:
                raise ValueError(f"its {name} has another shape")
            state[name] = state[name].to(device)

    def _spread(self, values: Tensor) -> Tensor:
        """From one value a block to one a column."""
        return torch.cat([value.expand(width) for value, width in zip(values, self._widths, strict=True)])

    def _offsets(self, rows: Tensor) -> Tensor:
        """For whole rows, or their first columns."""
        columns = slice(rows.shape[1])
        return (rows - self._state["centre"][columns]) / self._spread(self._state["radii"])[columns]

    def _squares(self, rows: Tensor) -> Tensor:
        return torch.stack([block.square().sum(-1) for block in rows.split(self._widths, -1)], dim=-1)

    def _ask(self, private_data: PrivateData, query: Query, phase: str) -> tuple[Tensor, float]:
        """Sums whose last column is the count, and the deviation of their noise."""
        [sums], bound = private_data.release(query, phase), query.parts[0].bound
        counts = sums[:, -1:] / (COUNT * bound)
        return torch.cat([sums[:, :-1], counts], dim=1).float(), private_data.event(
            phase
        ).noise_multiplier * bound + _NO_NOISE

    def _find_centre(self, private_data: PrivateData) -> None:
        state, blocks = self._state, len(self._widths)
        weight = DISTANCES / blocks**0.5

        def place(batch: Batch) -> tuple[Tensor, Tensor]:
            offsets = self._offsets(batch.x)
            return one_group(batch), torch.cat([offsets * self._weights, weight * self._squares(offsets).sqrt()], dim=1)

        [sums], deviation = self._ask(private_data, sums_query(1, len(self._weights) + blocks, 1.0, place), CENTRE)
        count = sums[-1].clamp(min=_least_count(deviation))
        mean, distances = sums[: -blocks - 1] / self._weights / count, sums[-blocks - 1 : -1] / weight / count
        # James and Stein's estimate: each block moves by the share of its mean's square that is not noise.
        trust = (1 - self._squares(deviation / self._weights / count) / self._squares(mean).clamp(min=1e-12)).relu()
        state["centre"] = state["centre"] + mean * self._spread(trust * state["radii"])
        doubt = deviation / weight / count
        left = distances.square() + 2 * doubt - trust.square() * self._squares(mean)
        state["radii"] = state["radii"] * left.clamp(0.1, 4).sqrt()

    def _find_labels(self, private_data: PrivateData) -> None:
        """Which labels go with each main class. The last group is of the records that have none."""
        state, classes = self._state, len(self._shares)
        query = sums_query(
            classes + 1,
            classes,
            MAX_LABELS**0.5,
            lambda b: (main_class(b.y, self._shares) % (classes + 1), b.y.float()),
        )
        answer, deviation = self._ask(private_data, query, LABELS)
        state["labels"], state["labels_variance"] = state["labels"] + answer, state["labels_variance"] + deviation**2

    def _rates(self) -> Tensor:
        """How often each main class has each label, and in a last row how often any record has it."""
        sums, deviation = self._state["labels"], self._state["labels_variance"].sqrt()
        # A main class's records all have its own label, which counts them better than the last column does.
        counts, own = sums.diagonal().clamp(min=1), torch.eye(len(self._shares), device=sums.device)
        rates = ((sums[:-1, :-1] - deviation).relu() / counts[:-1, None]).clamp(max=1).maximum(own)
        return torch.cat([rates, (counts[:-1] @ rates / counts.sum()).clamp(1e-3, 0.99)[None]])

    def _find_means(self, private_data: PrivateData, phase: str) -> None:
        """One round of k-means, or of the classes' means alone. A round of `CLUSTERS` asks only for the features."""
        state, (classes, clusters, _) = self._state, self._state["guides"].shape
        clusters, columns = (
            1 if phase == MEANS else clusters,
            self._features if phase == CLUSTERS else len(self._weights),
        )
        weights = self._weights[:columns] / (self._weights[0] * self._encoders**0.5 if phase == CLUSTERS else 1)
        means, precision, guides = state["means"][:, :columns], state["precision"][:, :columns], state["guides"]

        def place(batch: Batch) -> tuple[Tensor, Tensor]:
            y = main_class(batch.y, self._shares)
            offsets = self._offsets(batch.x[:, :columns]) - means[y]
            return nearest(offsets[:, : self._features], y, guides[:, :clusters]), offsets * weights

        bound = WITHIN if private_data.used(MEANS) else 1.0
        answer, deviation = self._ask(private_data, sums_query(classes * clusters, columns, bound, place), phase)
        sums, counts = answer[:, :-1] / weights, answer[:, -1:].clamp(min=_least_count(deviation))
        if phase == DETAIL:  # As offsets from the centre, since the means move between rounds.
            rows = sums + answer[:, -1:] * means.repeat_interleave(clusters, 0)
            state["sums"] = state["sums"] + torch.cat([rows, answer[:, -1:]], dim=1)
            state["variance"] = state["variance"] + deviation**2
        sizes = answer[:, -1].view(classes, clusters, 1).sum(1).clamp(min=_least_count(deviation))
        shift = sums.view(classes, clusters, -1).sum(1) / sizes
        if phase == CLUSTERS:
            within = (sums / counts).view(classes, clusters, -1) - shift[:, None]
            smooth = self._denoised(within, deviation / counts * self._weights[0] / weights[0])[1]
            with seeded(private_data.device, self._seed, phase, private_data.used(phase)):
                state["guides"] = _evened(smooth, answer[:, -1].view(classes, -1), means)
        gained = (sizes * weights / deviation).square() / clusters
        rest = (0, len(self._weights) - columns)
        known = self._prior_precision[:columns] + precision
        state["means"] = state["means"] + F.pad(shift * gained / (known + gained), rest)
        state["precision"] = state["precision"] + F.pad(gained, rest)
        state["weights"] = self._nearest_mean()
        if phase == MEANS:
            with seeded(private_data.device, self._seed, phase):
                state["guides"] = _nudges(state["means"][:, : self._features], guides.shape[:2])

    def _denoised(self, within: Tensor, deviations: Tensor) -> tuple[Tensor, Tensor]:
        """The classes' means, and their clusters' offsets from them. Each helps to show the other's directions.

        Weighted as in a query, every column has the same noise: for the clusters, `deviations` (clusters in all, 1).
        """
        classes, _, columns = within.shape
        weights, rows = self._weights[:columns], torch.cat([self._state["means"][:, :columns], within.flatten(0, 1)])
        of_means = weights[-1] * self._state["precision"][:, columns - 1, None].clamp(min=1) ** -0.5
        rows = denoised(rows * weights, torch.cat([of_means, deviations])) / weights
        return rows[:classes], rows[classes:].view(within.shape)

    def _nearest_mean(self) -> Tensor:
        """The heads' start, which costs nothing more."""
        means = self._state["means"].split(self._widths, dim=1)[: self._encoders]
        heads = [torch.cat([rows, rows.square().sum(1, keepdim=True) / (-2 * BIAS)], dim=1) for rows in means]
        return (
            (SHARPNESS_OF_SEVERAL if self._plan.labels_share else SHARPNESS)
            / len(heads) ** 0.5
            * torch.cat(heads, dim=1)
        )

    def _train_heads(self, private_data: PrivateData) -> None:
        state, widths = self._state, self._widths[: self._encoders]
        heads = state["weights"].split([width + 1 for width in widths], dim=1)
        prior = self._rates()[-1].logit() if self._plan.labels_share else self._shares.log()
        query = head_query(heads, prior, lambda rows: self._offsets(rows[:, : self._features]).split(widths, 1))
        layers = private_data.release(query, HEAD)[0][0].float().split([head.numel() for head in heads])
        gradient = torch.cat([layer.view(head.shape) for layer, head in zip(layers, heads, strict=True)], dim=1)
        state["velocity"] = MOMENTUM * state["velocity"] + gradient / self._plan.units
        state["weights"] = state["weights"] - self._plan.head_rate * state["velocity"]
        # The mean over the second half of the steps, scaled so that it gives the logits of plain offsets.
        averaged = max(1, private_data.used(HEAD) - HEAD_STEPS // 2)
        state["heads"] = state["heads"].lerp(state["weights"] * len(heads) ** 0.5, 1 / averaged)

    def run(self, private_data: PrivateData) -> Iterator[str]:
        for phase in self._plan.phases:
            while private_data.remaining(phase):
                if phase == CENTRE:
                    self._find_centre(private_data)
                elif phase == LABELS:
                    self._find_labels(private_data)
                elif phase == HEAD:
                    self._train_heads(private_data)
                else:
                    self._find_means(private_data, phase)
                private_data.agree(self._state.values())
                yield phase

    def statistics(self) -> Statistics:
        state, (classes, clusters, _) = self._state, self._state["guides"].shape
        if not (state["precision"].any() or state["velocity"].any()):
            raise InputError(
                "This run's answers are all lost, and its budget is spent. Begin another with a new --out."
            )
        deviation, means = state["variance"].sqrt() + _NO_NOISE, state["means"]
        counts = state["sums"][:, -1:].view(classes, clusters, 1)
        sizes = counts.clamp(min=_least_count(deviation))
        within = (state["sums"][:, :-1].view(classes, clusters, -1) - counts * means[:, None]) / sizes
        within = within - (within * sizes).sum(1, keepdim=True) / sizes.sum(1, keepdim=True)
        smooth, within = self._denoised(within, deviation / sizes.flatten(0, 1))
        # A class's own direction may be too faint to tell from noise, and still help a classifier.
        centres = torch.cat([means[:, : self._features], smooth[:, self._features :]], dim=1)[:, None] + within
        found = state["centre"], state["radii"], centres, counts[..., 0].clamp(min=1), state["heads"]
        rates = [self._rates()] if self._plan.labels_share else []
        return Statistics(*(value.cpu() for value in (*found, torch.tensor(self._widths), *rates)))


def _least_count(deviation: float | Tensor) -> float | Tensor:
    """A count under twice its own noise is taken as that, so that no mean is blown up by dividing."""
    return 1 + 2 * deviation / COUNT


def _nudges(rows: Tensor, shape: Sequence[int]) -> Tensor:
    """Short random mixtures of `rows`. A class's records vary most in the directions that classes and clusters do."""
    return 0.02 * F.normalize(send(torch.randn(*shape, len(rows)), rows.device) @ rows, dim=-1)


def _evened(guides: Tensor, counts: Tensor, means: Tensor) -> Tensor:
    """Each class's largest clusters are split, in place of its smallest, where those are far smaller.

    A small cluster's mean is noisy, which drives its records away and makes it smaller still.
    """
    counts, order = counts.sort(dim=1, descending=True)
    guides, half = guides.take_along_dim(order[..., None], dim=1), guides.shape[1] // 2
    large, middle, small = guides[:, :half], guides[:, half:-half], guides[:, -half:].flip(1)
    split = (counts[:, -half:].flip(1) < counts[:, :half] / 5)[..., None]
    nudges = _nudges(torch.cat([guides.flatten(0, 1), means]), large.shape[:2])
    return torch.cat([large - split * nudges, middle, (large + nudges).where(split, small)], dim=1)
