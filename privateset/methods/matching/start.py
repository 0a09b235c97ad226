"""Where the `fast` preset's samples begin: at k-means centres, or at textures if the first round finds no layout."""

import math
from collections.abc import Mapping

from torch import Tensor

from privateset.methods.matching import kmeans
from privateset.methods.matching.plans import START, FastPlan
from privateset.methods.matching.textures import Textures, lack_layout
from privateset.methods.state import Tensors
from privateset.models.classifiers import Shape
from privateset.privacy.private_data import PrivateData


class Start:
    """What the rounds of the phase `START` have found so far. Each round is one query."""

    def __init__(self, plan: FastPlan, shape: Shape) -> None:
        self._plan = plan
        self._shape = shape
        self._centres: Tensor | None = None
        self.textures: Textures | None = None

    def take_round(self, private_data: PrivateData) -> None:
        if self.textures is None:
            self._cluster(private_data)
        else:
            sums, products = private_data.release(self.textures.query(self._shape), START)
            self.textures = self.textures.moved(sums, products)
        private_data.agree(self.state().values())

    def _cluster(self, private_data: PrivateData) -> None:
        """One round of k-means. The first one has a single centre for each class, and may turn to textures."""
        is_first = self._centres is None
        is_even_round = private_data.used(START) % 2 == 0
        centres = self._centres
        if centres is None:
            centres = kmeans.first_centres(len(private_data.classes), self._shape, private_data.device)

        query = kmeans.cluster_query(centres, self._shape, is_first)
        sums, counts = private_data.release(query, START)
        deviation = private_data.event(START).noise_multiplier * query.parts[0].bound / math.sqrt(kmeans.SUM_SHARE)
        rounds_left = private_data.remaining(START)

        if is_first and self._plan.textures and rounds_left:
            shifts, sizes = kmeans.shifts(centres, sums, counts)
            class_means = (centres + shifts)[:, 0]
            class_sizes = sizes.flatten()
            # The leader decides, since unlike processors could fall on either side of the threshold.
            if private_data.team.gather(lack_layout(class_means, deviation / class_sizes))[0]:
                self.textures = Textures.guessed(class_means, class_sizes)
                return

        centres = kmeans.move(centres, sums, counts, deviation, is_first)
        # Every other round splits the clusters, or every round if that would leave them no time to settle.
        splits_left = math.ceil(math.log2(self._plan.spc / centres.shape[1]))
        if splits_left and (is_even_round or splits_left >= rounds_left - 1):
            centres = kmeans.split(centres, counts, self._plan.spc)
        self._centres = centres

    def samples(self) -> Tensor | None:
        """Images (classes, up to `spc`, C, h, w), if any round was taken."""
        if self.textures is not None:
            return self.textures.samples(self._plan.spc, self._shape)
        return self._centres

    def state(self) -> Tensors:
        if self.textures is not None:
            return self.textures.state()
        if self._centres is not None:
            return {"centres": self._centres}
        return {}

    def restore(self, checkpoint: Mapping[str, Tensor]) -> None:
        """Go on from a checkpoint that may hold an earlier `state()`."""
        self._centres = checkpoint.get("centres")
        self.textures = Textures.saved_in(checkpoint)
