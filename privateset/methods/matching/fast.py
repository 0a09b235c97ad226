"""The fast preset's objective: match the last layer's gradient and the class means at a fresh random network."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from privateset.methods.matching import kmeans
from privateset.methods.matching.backbones import Backbones
from privateset.methods.matching.last_layer import LinearHead, last_layer_query
from privateset.methods.matching.objective import Loss, cosine_decay
from privateset.methods.matching.priors import Generated, Pixels, Prior
from privateset.methods.matching.proxies import MlpProxy
from privateset.methods.matching.recipes import Recipe
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.augment import Augmentation, paper_augmentation
from privateset.models.classifiers import Shape
from privateset.models.training import Normaliser
from privateset.privacy.query import Query
from privateset.system.devices import constant, send
from privateset.system.processes import Team, divided

# The MLP is matched at every so many steps, on so many augmented copies of the samples, and replaced after its life.
MLP_PACE, MLP_COPIES, MLP_LIFE = 2, 200, 300
# Past this many pixels, the samples' activations are recomputed in the backward pass, to bound memory.
MAX_PIXELS = 2**20


def _spread(classes: int, spc: int, each: int) -> Tensor:
    """The indices of `each` random samples of every class, with no repeat until all are used."""
    order = torch.rand(classes, spc).argsort(1)[:, torch.arange(each) % spc]
    return (order + spc * torch.arange(classes)[:, None]).flatten()


class LastLayerMatching:
    def __init__(
        self,
        recipe: Recipe,
        archs: Sequence[Architecture],
        shape: Shape,
        classes: int,
        device: torch.device,
        team: Team | None = None,
    ) -> None:
        self._recipe, self._shape, self._classes, self._device = recipe, shape, classes, device
        self._bodies = Backbones(recipe, archs, shape, classes, device)
        self._with_mlp = recipe.mlp_weight > 0 and list(archs) == [CONVNET]
        self._mlp: MlpProxy | None = None
        self._team = team or Team()

    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        recipe, clustered = self._recipe, centres is not None
        if centres is None:
            centres = kmeans.first_centres(self._classes, self._shape, self._device)
        start = kmeans.as_samples(centres, recipe.spc, self._shape)
        if recipe.prior == "generator":
            prior: Prior = Generated(self._shape, self._classes, recipe.spc).to(self._device).fit(start, clustered)
        else:
            prior = Pixels(start, colour=recipe.colour, smoothing=recipe.smoothing)
        return prior, torch.optim.Adam(prior.parameters())

    def learning_rate(self, step: int) -> float:
        return cosine_decay(self._recipe.learning_rate, step, self._recipe.steps)

    def _copies(self, x: Tensor, y: Tensor, each: int) -> tuple[Tensor, Tensor]:
        """Whoever trains on the release augments it, so a last layer may see such copies too."""
        rows = send(_spread(self._classes, self._recipe.spc, each), x.device)
        return paper_augmentation(x.shape[1])(x[rows]), y[rows]

    def _readout(self, x: Tensor, y: Tensor, normalise: Normaliser, step: int) -> LinearHead:
        recipe, body = self._recipe, self._bodies(step, x.detach(), y)
        if round(recipe.jitter):
            x = Augmentation(("shift",), True, round(recipe.jitter), (1, 1), 0)(x)
        if recipe.augmented:
            copies, labels = self._copies(x, y, recipe.augmented)
            x, y = torch.cat([x, copies]), torch.cat([y, labels])

        def features(x: Tensor) -> Tensor:
            parts = x.split(max(1, MAX_PIXELS // x[0, 0].numel())) if self._bodies.keep_activations else [x]
            return body(x) if len(parts) == 1 else torch.cat([checkpoint(body, p, use_reentrant=False) for p in parts])

        raw = divided(features, x, self._team)
        return LinearHead.fitted(lambda records: body(normalise(records)), raw, y, self._classes, recipe.ridge)

    def _mlp_readout(self, x: Tensor, y: Tensor, normalise: Normaliser, step: int) -> LinearHead:
        if self._mlp is None or step % MLP_LIFE == 0:
            self._mlp = MlpProxy(self._shape, self._classes, self._device)
        (x, y), body = self._copies(x, y, MLP_COPIES // self._classes), self._mlp.features
        self._mlp.learn(x.detach(), y)
        return LinearHead.fitted(
            lambda records: body(normalise(records)), body(x), y, self._classes, self._recipe.ridge
        )

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        recipe, classes, normalise = self._recipe, self._classes, Normaliser.of(samples)
        x, y = normalise(samples), torch.arange(classes, device=samples.device).repeat_interleave(recipe.spc)
        readouts = [self._readout(x, y, normalise, step).whitened(recipe.whitening)]
        if self._with_mlp and step % MLP_PACE == 0:
            readouts.append(self._mlp_readout(x, y, normalise, step))
        means = readouts[0].samples[: len(x)].view(classes, recipe.spc, -1).mean(1)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            # The samples' own gradient at a head is zero, so the records' is the whole mismatch. Every term is linear
            # in a released sum, so the noise averages out over the steps.
            gap, *gradients = (value.float() / recipe.expected_batch_size for value in sums)
            gap = gap / (classes * constant(tuple(recipe.class_shares), gap.device))[:, None]
            heads = zip(gradients, readouts, (recipe.head_weight, recipe.mlp_weight), strict=False)
            mismatch = sum(weight * (readout.gradient(part).T * readout.head).sum() for part, readout, weight in heads)
            return mismatch - recipe.mean_weight * (gap * means).sum()

        return last_layer_query(readouts, means, recipe, self._bodies.micro_batch_size), loss

    def upkeep(self, samples: Tensor) -> float:
        return 0.0
