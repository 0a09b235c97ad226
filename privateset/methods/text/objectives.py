"""The matching loop's two objectives for token embeddings. Samples are (N, tokens, D), class by class."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from privateset.methods.matching.objective import Loss, cosine_decay
from privateset.methods.matching.paper import TrainedAlong
from privateset.methods.matching.priors import Prior, Tokens
from privateset.methods.matching.recipes import Recipe
from privateset.models.encoders.text import TextEncoder
from privateset.models.pretrained import PAD
from privateset.models.probe import INVERSE_REGULARISATION, Probe
from privateset.models.textcnn import Standardised, TextCnn
from privateset.privacy.query import Batch, Part, Query, Vectors

# The share of each event that finds the mean of all the records.
MEAN_SHARE = 0.05
PROBE_UPDATES = 20
# Past this many tokens, the samples' activations are recomputed in the backward pass, to bound memory.
MAX_TOKENS = 8192
FILTERS = 8
# A start as large as real embeddings would outweigh all that the steps can add.
START_DEVIATION = 0.1


def probe_query(probe: Probe, recipe: Recipe) -> Query:
    """One event on the records' features: their cross-entropy gradient at the probe, and their offset from its centre.

    Adding the log of each class's share to its logit asks for the probe that would suit even classes.
    A person's n records are scaled by 1/√n: if they are unrelated, their sum then has about one record's norm.
    """
    offsets, (rows, classes) = probe.head.new_tensor(recipe.class_shares).log(), probe.head.shape

    def vectors(batch: Batch) -> list[Vectors]:
        z, weight = probe.inputs(batch.x), batch.unit_size.rsqrt()[:, None]
        error = (recipe.temperature * z @ probe.head + offsets).softmax(1) - F.one_hot(batch.y, classes)
        return [Vectors(error * weight, z), Vectors(None, z[:, :-1])]

    parts = Part((classes, rows), recipe.bound, 1 - MEAN_SHARE), Part((1, rows - 1), 1.0, MEAN_SHARE)
    return Query(parts, vectors, micro_batch_size=2048)


class ProbeMatching:
    """The fast preset: match gradients at the probe that the samples train on the frozen encoder."""

    def __init__(self, recipe: Recipe, encoder: TextEncoder, names: Sequence[str]) -> None:
        self._recipe, self._encoder, self._names = recipe, encoder, names
        self._labels = torch.arange(len(names), device=encoder.device).repeat_interleave(recipe.spc)

    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        """A sample starts as its class's name, over and over, and two random words."""
        encoder, tokens, (words, _) = self._encoder, self._recipe.tokens, self._encoder.words
        ids = words[torch.randint(len(words), (len(self._names), self._recipe.spc, tokens))]
        for label, row in enumerate(encoder.tokens(self._names, tokens)):
            if len(name := row[row != PAD]):
                length = max(len(name), tokens - 2)
                ids[label, :, :length] = name.repeat(tokens)[:length]
        prior = Tokens(encoder.table[ids.flatten(0, 1).to(encoder.device)], float(encoder.table.std()))
        return prior, torch.optim.Adam(prior.parameters(), betas=(0.5, 0.999))

    def learning_rate(self, step: int) -> float:
        return cosine_decay(self._recipe.learning_rate, step, self._recipe.steps)

    def pose(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        recipe, classes, pooled = self._recipe, len(self._names), self._encoder.pooled
        parts = samples.split(max(1, MAX_TOKENS // samples.shape[1]))
        if len(parts) == 1:
            features = pooled(samples, quick=True)
        else:
            features = torch.cat([checkpoint(pooled, part, True, use_reentrant=False) for part in parts])
        probe = Probe.fitted(features, self._labels, classes, PROBE_UPDATES)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            # The samples' own gradient is turned towards the records', and their mean is moved to the records'.
            # Both terms are linear in a released sum, so the noise averages out over the steps.
            theirs, gap = (value.float() / recipe.expected_batch_size for value in sums)
            ours = (probe(features).softmax(1) - F.one_hot(self._labels, classes)).T @ probe.inputs(features)
            return -INVERSE_REGULARISATION * (ours * theirs).sum() - recipe.mean_weight * gap[0] @ features.mean(0)

        return probe_query(probe, recipe), loss

    def upkeep(self, samples: Tensor) -> float:
        return 0.0


def cnn_query(network: TextCnn, table: Standardised, bound: float) -> Query:
    """Each record's whole gradient, from its token ids."""
    size = sum(weight.numel() for weight in network.parameters())

    def vectors(batch: Batch) -> list[Vectors]:
        return [Vectors(None, network.record_gradients(table(batch.x), batch.y))]

    return Query((Part((1, size), bound),), vectors, micro_batch_size=32 if table.table.is_cpu else 256)


class CnnMatching(TrainedAlong):
    """The paper preset: whole gradients of fresh text CNNs over the encoder's table."""

    def __init__(self, recipe: Recipe, encoder: TextEncoder, names: Sequence[str]) -> None:
        super().__init__(recipe, len(names), encoder.device)
        self._table = Standardised(encoder.table)

    def begin(self, centres: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        mean, std = self._table.mean, self._table.std
        noise = torch.randn(len(self._labels), self._recipe.tokens, len(mean)).to(mean)
        prior = Tokens(mean + START_DEVIATION * std * noise, float(std))
        return prior, torch.optim.SGD(prior.parameters(), momentum=0.5)

    def _build(self, restart: int) -> nn.Module:
        return TextCnn(len(self._table.mean), self._classes, FILTERS)

    def _normalised(self, samples: Tensor) -> Tensor:
        return self._table.scaled(samples)

    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Callable[[Tensor], Tensor]]:
        assert isinstance(network, TextCnn)
        return cnn_query(network, self._table, self._recipe.bound), self._normalised
