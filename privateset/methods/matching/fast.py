"""The `fast` preset's objective: match the last layer's gradient and the class means at a fresh random network."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from privateset.methods.matching import kmeans
from privateset.methods.matching.backbones import Backbone, Backbones
from privateset.methods.matching.last_layer import LinearHead, last_layer_query
from privateset.methods.matching.objective import Loss, Objective, cosine_decay
from privateset.methods.matching.plans import FastPlan
from privateset.methods.matching.priors import Generated, Pixels, Prior
from privateset.methods.matching.proxies import MlpProxy
from privateset.models.architecture import CONVNET, Architecture
from privateset.models.augment import Augmentation, paper_augmentation
from privateset.models.classifiers import Shape
from privateset.models.training import Normaliser
from privateset.privacy.query import Query
from privateset.system.devices import constant, send
from privateset.system.processes import Team, divided

MLP_PERIOD = 2  # The MLP is matched at every so many steps.
MLP_COPIES = 200  # It learns from this many augmented copies of the samples each time.
MLP_LIFE = 300  # It is replaced after this many steps.
MAX_PIXELS = 2**20  # Past this many, the samples' activations are recomputed in the backward pass, to bound memory.


def _random_rows(classes: int, spc: int, per_class: int) -> Tensor:
    """The indices of so many random samples of every class, with no repeat until all of a class's are used."""
    order = torch.rand(classes, spc).argsort(1)
    within_class = order[:, torch.arange(per_class) % spc]
    return (within_class + spc * torch.arange(classes)[:, None]).flatten()


class LastLayerMatching(Objective):
    """The processes of a `team` share out the samples' passes through the networks."""

    def __init__(
        self,
        plan: FastPlan,
        archs: Sequence[Architecture],
        shape: Shape,
        classes: int,
        device: torch.device,
        team: Team | None = None,
    ) -> None:
        self._plan = plan
        self._shape = shape
        self._classes = classes
        self._device = device
        self._team = team or Team()
        self._backbones = Backbones(plan, archs, shape, classes, device)
        self._matches_mlp = plan.mlp_weight > 0 and list(archs) == [CONVNET]
        self._mlp: MlpProxy | None = None

    def begin(self, start: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        plan = self._plan
        centres = start
        if centres is None:
            centres = kmeans.first_centres(self._classes, self._shape, self._device)
        samples = kmeans.as_samples(centres, plan.spc, self._shape)

        prior: Prior
        if plan.prior == "generator":
            generated = Generated(self._shape, self._classes, plan.spc).to(self._device)
            prior = generated.fit(samples, thoroughly=start is not None)
        else:
            prior = Pixels(samples, colour=plan.colour, smoothing=plan.smoothing)
        return prior, torch.optim.Adam(prior.parameters())

    def learning_rate(self, step: int) -> float:
        return cosine_decay(self._plan.learning_rate, step, self._plan.steps)

    def query_and_loss(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        plan = self._plan
        normalise = Normaliser.of(samples)
        x = normalise(samples)
        y = torch.arange(self._classes, device=samples.device).repeat_interleave(plan.spc)

        heads = [self._main_head(x, y, normalise, step).whitened(plan.whitening)]
        if self._matches_mlp and step % MLP_PERIOD == 0:
            heads.append(self._mlp_head(x, y, normalise, step))
        means = heads[0].sample_features[: len(x)].view(self._classes, plan.spc, -1).mean(1)

        query = last_layer_query(heads, means, plan, self._backbones.micro_batch_size)
        return query, lambda sums: self._loss(sums, heads, means)

    def _loss(self, sums: Sequence[Tensor], heads: Sequence[LinearHead], means: Tensor) -> Tensor:
        """The samples' own gradient at a head is zero, so the records' gradient is the whole mismatch.

        Every term is linear in a released sum, so the noise averages out over the steps.
        """
        plan = self._plan
        residuals, *gradients = (total.float() / plan.expected_batch_size for total in sums)
        class_gaps = residuals / (self._classes * constant(plan.class_shares, residuals.device))[:, None]

        mismatch: Tensor | float = 0.0
        for gradient, head, weight in zip(gradients, heads, (plan.head_weight, plan.mlp_weight), strict=False):
            mismatch = mismatch + weight * (head.gradient(gradient).T * head.weights).sum()
        return mismatch - plan.mean_weight * (class_gaps * means).sum()

    def _augmented_copies(self, x: Tensor, y: Tensor, per_class: int) -> tuple[Tensor, Tensor]:
        """Whoever trains on the release augments it, so a last layer may see such copies too."""
        rows = send(_random_rows(self._classes, self._plan.spc, per_class), x.device)
        return paper_augmentation(x.shape[1])(x[rows]), y[rows]

    def _sample_features(self, backbone: Backbone, x: Tensor) -> Tensor:
        images_at_once = max(1, MAX_PIXELS // x[0, 0].numel())
        if not self._backbones.keeps_activations or len(x) <= images_at_once:
            return backbone(x)
        return torch.cat([checkpoint(backbone, part, use_reentrant=False) for part in x.split(images_at_once)])

    def _main_head(self, x: Tensor, y: Tensor, normalise: Normaliser, step: int) -> LinearHead:
        """The head on this step's network. The samples' own features come first, before those of any copies."""
        plan = self._plan
        backbone = self._backbones.for_step(step, x.detach(), y)
        max_shift = round(plan.jitter)
        if max_shift:
            x = Augmentation(("shift",), True, max_shift, (1, 1), 0)(x)
        if plan.augmented:
            copies, copy_labels = self._augmented_copies(x, y, plan.augmented)
            x = torch.cat([x, copies])
            y = torch.cat([y, copy_labels])
        features = divided(lambda images: self._sample_features(backbone, images), x, self._team)
        return LinearHead.fitted(lambda records: backbone(normalise(records)), features, y, self._classes, plan.ridge)

    def _mlp_head(self, x: Tensor, y: Tensor, normalise: Normaliser, step: int) -> LinearHead:
        if self._mlp is None or step % MLP_LIFE == 0:
            self._mlp = MlpProxy(self._shape, self._classes, self._device)
        mlp = self._mlp
        copies, labels = self._augmented_copies(x, y, MLP_COPIES // self._classes)
        mlp.learn(copies.detach(), labels)

        def record_features(records: Tensor) -> Tensor:
            return mlp.features(normalise(records))

        return LinearHead.fitted(record_features, mlp.features(copies), labels, self._classes, self._plan.ridge)
