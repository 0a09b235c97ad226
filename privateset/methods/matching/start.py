"""Where the fast preset's samples begin: at k-means centres, or at textures if the first round finds no layout."""

import math

from torch import Tensor

from privateset.methods.matching import kmeans
from privateset.methods.matching.recipes import START, Recipe
from privateset.methods.matching.textures import Textures, lack_layout
from privateset.methods.state import State
from privateset.privacy.private_data import PrivateData


class Start:
    """`state` is a checkpoint to go on from."""

    def __init__(self, data: PrivateData, recipe: Recipe, state: State) -> None:
        self._data, self._recipe = data, recipe
        self._centres, self.textures = state.get("centres"), Textures.saved_in(state)

    def take_round(self) -> None:
        if self.textures is None:
            self._cluster()
        else:
            self.textures = self.textures.moved(*self._data.release(self.textures.query(self._data.shape), START))
        self._data.agree(self.state().values())

    def _cluster(self) -> None:
        data, spc, centres = self._data, self._recipe.spc, self._centres
        first, splitting = centres is None, data.used(START) % 2 == 0
        if centres is None:
            centres = kmeans.first_centres(len(data.classes), data.shape, data.device)
        query = kmeans.cluster_query(centres, data.shape, first)
        sums, counts = data.release(query, START)
        deviation = data.event(START).noise_multiplier * query.parts[0].bound / math.sqrt(kmeans.SUM_SHARE)
        if first and self._recipe.textures and data.remaining(START):
            shifts, sizes = kmeans.shifts(centres, sums, counts)
            means, sizes = (centres + shifts)[:, 0], sizes.flatten()
            # The leader decides, as unlike processors could fall on either side of the threshold.
            if data.team.gather(lack_layout(means, deviation / sizes))[0]:
                self.textures = Textures.guessed(means, sizes)
                return
        centres = kmeans.move(centres, sums, counts, deviation, first)
        # Every other round splits, or every round if that would leave no time to settle.
        splits_left = math.ceil(math.log2(spc / centres.shape[1]))
        if splits_left and (splitting or splits_left >= data.remaining(START) - 1):
            centres = kmeans.split(centres, counts, spc)
        self._centres = centres

    def samples(self) -> Tensor | None:
        """(classes, up to `spc`, C, h, w), if any round was taken."""
        return self.textures.samples(self._recipe.spc, self._data.shape) if self.textures else self._centres

    def state(self) -> State:
        if self.textures:
            return self.textures.state()
        return {} if self._centres is None else {"centres": self._centres}
