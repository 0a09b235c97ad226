"""What the answers so far say about the rows. Nothing here asks a query.

An *offset* is a row less the centre, with each block divided by its radius. Queries ask about offsets, because most of
a row's length is shared by all the rows, and would otherwise use up the bound.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from privateset.methods.pretrained.plan import PretrainedPlan
from privateset.methods.pretrained.queries import COUNT_WEIGHT
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.statistics import Statistics, denoised
from privateset.methods.state import AnswersLostError, Tensors
from privateset.system.devices import constant

# How a unit's squared bound is divided among the kinds of block.
FEATURE_SHARE = 0.62
TEXTURE_SHARE = 0.26
THUMBNAIL_SHARE = 0.12
NO_NOISE = 1e-6  # Added to each deviation, so that a run without noise can divide by it.
# The limits on how often a label is taken to occur, which keep its log odds finite.
MIN_LABEL_RATE = 1e-3
MAX_LABEL_RATE = 0.99


def min_count(deviation: float | Tensor) -> float | Tensor:
    """A count under twice its own noise is taken to be that much, so that dividing by it blows no mean up."""
    return 1 + 2 * deviation / COUNT_WEIGHT


class RowLayout:
    """Where a row's blocks are, and how much each column counts in a query.

    Attributes:
        widths: The length of each block.
        feature_widths: Those of the first blocks, which are the encoders' features.
        features: The number of columns of features.
        column_weights: (columns), what an offset is multiplied by before it is clipped.
    """

    def __init__(self, describer: Describer) -> None:
        encoders = len(describer.encoders)
        self.widths = describer.widths
        self.feature_widths = self.widths[:encoders]
        self.features = sum(self.feature_widths)
        self.columns = sum(self.widths)

        textures = len(self.widths) - encoders - 1
        shares = [FEATURE_SHARE / encoders] * encoders
        shares += [TEXTURE_SHARE / max(1, textures)] * textures
        shares.append(THUMBNAIL_SHARE)
        block_weights = tuple((share / sum(shares)) ** 0.5 for share in shares)
        self.column_weights = self.by_column(constant(block_weights, describer.centre.device))

    def by_column(self, by_block: Tensor) -> Tensor:
        """From one value for each block to one for each column."""
        return torch.cat([value.expand(width) for value, width in zip(by_block, self.widths, strict=True)])

    def squared_norms(self, rows: Tensor) -> Tensor:
        """From (..., columns) to the squared norm of each block (..., blocks)."""
        return torch.stack([block.square().sum(-1) for block in rows.split(self.widths, -1)], dim=-1)


@dataclass
class Estimates:
    """The state of the measuring. Every answer improves it a little, so any answer may be lost to a crash.

    Attributes:
        centre: (columns), the mean row.
        radii: (blocks), how far each block typically lies from its part of the centre.
        means: (classes, columns), each class's mean offset.
        precision: (classes, columns), the inverse variance of those means.
        guides: (classes, clusters, features), the k-means centres, as offsets from their class's mean.
        sums: (classes × clusters, columns + 1), each cluster's sum of offsets, with its count last.
        variance: That of the noise in `sums`.
        weights: (classes, features + encoders), the heads as they are trained, side by side.
        velocity: Their momentum.
        heads: Their mean over the later steps, which is what a release keeps.
        labels: (classes + 1, classes + 1), how many records of each main class have each label, with their count
            last. The last row is for the records with no label. It is empty unless a record may have several labels.
        labels_variance: That of the noise in `labels`.
    """

    centre: Tensor
    radii: Tensor
    means: Tensor
    precision: Tensor
    guides: Tensor
    sums: Tensor
    variance: Tensor
    weights: Tensor
    velocity: Tensor
    heads: Tensor
    labels: Tensor
    labels_variance: Tensor

    @classmethod
    def initial(cls, describer: Describer, layout: RowLayout, plan: PretrainedPlan) -> "Estimates":
        zeros = describer.centre.new_zeros
        classes = len(plan.class_shares)
        head_columns = layout.features + len(layout.feature_widths)
        label_groups = classes + 1 if plan.is_multi_label else 0
        return cls(
            centre=describer.centre,
            radii=describer.radii,
            means=zeros(classes, layout.columns),
            precision=zeros(classes, layout.columns),
            guides=zeros(classes, plan.clusters, layout.features),
            sums=zeros(classes * plan.clusters, layout.columns + 1),
            variance=zeros(()),
            weights=zeros(classes, head_columns),
            velocity=zeros(classes, head_columns),
            heads=zeros(classes, head_columns),
            labels=zeros(label_groups, label_groups),
            labels_variance=zeros(()),
        )

    def state(self) -> Tensors:
        return {name: value for name, value in vars(self).items() if value.numel()}

    def restore(self, checkpoint: Mapping[str, Tensor]) -> None:
        """Take up what the checkpoint has of an earlier `state()`."""
        for name, initial in self.state().items():
            saved = checkpoint.get(name, initial)
            if saved.shape != initial.shape:
                raise ValueError(f"its {name} has another shape")
            setattr(self, name, saved.to(initial.device))

    def offsets(self, rows: Tensor, layout: RowLayout) -> Tensor:
        """The offsets of whole rows, or of their first columns."""
        columns = rows.shape[1]
        return (rows - self.centre[:columns]) / layout.by_column(self.radii)[:columns]

    def label_rates(self) -> Tensor:
        """(classes + 1, classes): how often each main class has each label, and lastly how often any record has it."""
        classes = len(self.means)
        # A main class's records all have its own label, which counts them better than the last column does.
        counts = self.labels.diagonal().clamp(min=1)
        beyond_noise = (self.labels[:-1, :-1] - self.labels_variance.sqrt()).relu()
        rates = (beyond_noise / counts[:-1, None]).clamp(max=1).maximum(torch.eye(classes, device=counts.device))
        overall = (counts[:-1] @ rates / counts.sum()).clamp(MIN_LABEL_RATE, MAX_LABEL_RATE)
        return torch.cat([rates, overall[None]])

    def denoised_with_means(self, within: Tensor, deviations: Tensor, layout: RowLayout) -> tuple[Tensor, Tensor]:
        """The classes' means and their clusters' offsets from those, denoised together.

        Each helps to show the other's directions. `within` is (classes, clusters, some first columns). When they are
        weighted as in a query, all the columns of a cluster have the same noise: `deviations` (classes × clusters, 1).
        """
        classes, _, columns = within.shape
        weights = layout.column_weights[:columns]
        mean_deviations = weights[-1] * self.precision[:, columns - 1, None].clamp(min=1) ** -0.5
        rows = torch.cat([self.means[:, :columns], within.flatten(0, 1)])
        rows = denoised(rows * weights, torch.cat([mean_deviations, deviations])) / weights
        return rows[:classes], rows[classes:].view(within.shape)

    def statistics(self, layout: RowLayout) -> Statistics:
        """What a release keeps, on the CPU."""
        if not (self.precision.any() or self.velocity.any()):
            raise AnswersLostError
        classes, clusters, _ = self.guides.shape
        deviation = self.variance.sqrt() + NO_NOISE
        counts = self.sums[:, -1:].view(classes, clusters, 1)
        sizes = counts.clamp(min=min_count(deviation))

        within = (self.sums[:, :-1].view(classes, clusters, -1) - counts * self.means[:, None]) / sizes
        within = within - (within * sizes).sum(1, keepdim=True) / sizes.sum(1, keepdim=True)
        smooth_means, within = self.denoised_with_means(within, deviation / sizes.flatten(0, 1), layout)
        # The means' features are not denoised. A class's own direction may be too faint to tell from noise, and still
        # help a classifier.
        means = torch.cat([self.means[:, : layout.features], smooth_means[:, layout.features :]], dim=1)
        return Statistics(
            centre=self.centre.cpu(),
            radii=self.radii.cpu(),
            clusters=(means[:, None] + within).cpu(),
            sizes=counts[..., 0].clamp(min=1).cpu(),
            heads=self.heads.cpu(),
            widths=torch.tensor(layout.widths),
            rates=self.label_rates().cpu() if self.labels.numel() else None,
        )
