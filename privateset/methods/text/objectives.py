"""The matching loop's two plans and objectives for token embeddings. Samples are (N, tokens, D), class by class."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from privateset.methods.matching.objective import Loss, Objective, cosine_decay
from privateset.methods.matching.paper import SAMPLE_MOMENTUM, Prepare, TrajectoryMatching
from privateset.methods.matching.plans import STEPS, MatchingPlan, PaperPlan
from privateset.methods.matching.priors import Prior, Tokens
from privateset.methods.plan import Amount, Count, PerClass
from privateset.methods.text.shared_terms import WORDS, histogram_events
from privateset.methods.text.teacher.plan import TeacherPlan
from privateset.models.encoders.text import TextEncoder
from privateset.models.pretrained import PAD
from privateset.models.probe import INVERSE_REGULARISATION, Probe
from privateset.models.textcnn import Standardised, TextCnn
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.stages import Event

# The `fast` preset.
WORDS_SHARE = 0.12  # The share of μ² for the histogram of words.
THRESHOLD_SHARE = 0.3  # The share of δ for its threshold.
MEAN_SHARE = 0.05  # The share of each step that finds the mean of all the records.
PROBE_UPDATES = 20
PROBE_MICRO_BATCH_SIZE = 2048
RANDOM_START_WORDS = 2
ADAM_BETAS = (0.5, 0.999)
MAX_TOKENS = 8192  # Past this many, the samples' activations are recomputed in the backward pass, to bound memory.

# The `paper` preset.
CNN_FILTERS = 8
START_DEVIATION = 0.1  # A start as large as real embeddings would outweigh all that the steps can add.


@dataclass(frozen=True, kw_only=True)
class ProbePlan(MatchingPlan):
    """The `fast` preset on text: a histogram of words, the steps, and then any `teacher`.

    Attributes:
        tokens: The length of a sample.
        temperature: What the probe's logits are multiplied by.
        mean_weight: The weight in the loss of the gap between the samples' and the records' mean features.
        class_shares: Each class's share of the units.
    """

    tokens: Count
    temperature: Amount
    mean_weight: Amount
    class_shares: PerClass
    teacher: TeacherPlan | None = None

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        noise_delta = (1 - THRESHOLD_SHARE) * delta
        signal = gaussian_signal(eps, noise_delta)
        events = histogram_events({WORDS: WORDS_SHARE}, signal, delta - noise_delta)
        if self.teacher is not None:
            events |= self.teacher.events(signal)
        events[STEPS] = calibrate(eps, noise_delta, self.sample_rate, self.steps, tuple(events.values()))
        return events


@dataclass(frozen=True, kw_only=True)
class CnnPlan(PaperPlan):
    """The `paper` preset on text: the steps, and then any `teacher`. `tokens` is the length of a sample."""

    tokens: Count
    teacher: TeacherPlan | None = None

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        events = {} if self.teacher is None else self.teacher.events(gaussian_signal(eps, delta))
        events[STEPS] = calibrate(eps, delta, self.sample_rate, self.steps, tuple(events.values()))
        return events


def probe_query(probe: Probe, plan: ProbePlan) -> Query:
    """One event on the records' features: their cross-entropy gradient at the probe, and their offset from its centre.

    Adding the log of each class's share to its logit asks for the probe that would suit even classes. For the
    gradient, a person's n records are scaled by 1/√n. If they are unrelated, their sum has about one record's norm.
    """
    width_with_bias, classes = probe.head.shape
    logit_offsets = probe.head.new_tensor(plan.class_shares).log()

    def vectors(batch: Batch) -> list[Vectors]:
        inputs = probe.inputs(batch.x)
        logits = plan.temperature * inputs @ probe.head + logit_offsets
        grad_output = logits.softmax(1) - F.one_hot(batch.y, classes)
        weight = batch.unit_size.rsqrt()[:, None]
        return [Vectors(grad_output * weight, inputs), Vectors(None, inputs[:, :-1])]

    gradient = Part((classes, width_with_bias), plan.bound, 1 - MEAN_SHARE)
    offset = Part((1, width_with_bias - 1), 1.0, MEAN_SHARE)
    return Query((gradient, offset), vectors, micro_batch_size=PROBE_MICRO_BATCH_SIZE)


class ProbeMatching(Objective):
    """The `fast` preset: match gradients at the probe that the samples train on the frozen encoder."""

    def __init__(self, plan: ProbePlan, encoder: TextEncoder, class_names: Sequence[str]) -> None:
        self._plan = plan
        self._encoder = encoder
        self._class_names = class_names
        self._labels = torch.arange(len(class_names), device=encoder.device).repeat_interleave(plan.spc)

    def begin(self, start: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        """A sample starts as its class's name, over and over, and then two random words."""
        encoder = self._encoder
        tokens = self._plan.tokens
        word_ids, _ = encoder.words
        ids = word_ids[torch.randint(len(word_ids), (len(self._class_names), self._plan.spc, tokens))]
        for label, padded_name in enumerate(encoder.tokens(self._class_names, tokens)):
            name = padded_name[padded_name != PAD]
            if len(name):
                length = max(len(name), tokens - RANDOM_START_WORDS)
                ids[label, :, :length] = name.repeat(tokens)[:length]
        prior = Tokens(encoder.table[ids.flatten(0, 1).to(encoder.device)], float(encoder.table.std()))
        return prior, torch.optim.Adam(prior.parameters(), betas=ADAM_BETAS)

    def learning_rate(self, step: int) -> float:
        return cosine_decay(self._plan.learning_rate, step, self._plan.steps)

    def _features(self, samples: Tensor) -> Tensor:
        def pooled(some_samples: Tensor) -> Tensor:
            return self._encoder.pooled(some_samples, quick=True)

        samples_at_once = max(1, MAX_TOKENS // samples.shape[1])
        if len(samples) <= samples_at_once:
            return pooled(samples)
        return torch.cat([checkpoint(pooled, part, use_reentrant=False) for part in samples.split(samples_at_once)])

    def query_and_loss(self, samples: Tensor, step: int) -> tuple[Query, Loss]:
        plan = self._plan
        classes = len(self._class_names)
        features = self._features(samples)
        probe = Probe.fitted(features, self._labels, classes, PROBE_UPDATES)

        def loss(sums: Sequence[Tensor]) -> Tensor:
            # The samples' own gradient is turned towards the records', and their mean is moved to the records'.
            # Both terms are linear in a released sum, so the noise averages out over the steps.
            target, mean_gap = (total.float() / plan.expected_batch_size for total in sums)
            grad_output = probe(features).softmax(1) - F.one_hot(self._labels, classes)
            agreement = (grad_output.T @ probe.inputs(features) * target).sum()
            return -INVERSE_REGULARISATION * agreement - plan.mean_weight * mean_gap[0] @ features.mean(0)

        return probe_query(probe, plan), loss


def cnn_query(network: TextCnn, table: Standardised, bound: float, tokens: int | None = None) -> Query:
    """Each record's whole gradient, from its token ids. If a row has more than those, they are its first `tokens`."""

    def vectors(batch: Batch) -> list[Vectors]:
        return [Vectors(None, network.record_gradients(table(batch.x[:, :tokens].int()), batch.y))]

    size = sum(weight.numel() for weight in network.parameters())
    return Query((Part((1, size), bound),), vectors, micro_batch_size=32 if table.table.is_cpu else 256)


class CnnMatching(TrajectoryMatching):
    """The `paper` preset: match the whole gradients of fresh text CNNs over the encoder's table of embeddings."""

    def __init__(self, plan: CnnPlan, encoder: TextEncoder, classes: int, record_tokens: int) -> None:
        super().__init__(plan, classes, encoder.device)
        self._tokens = plan.tokens
        self._record_tokens = record_tokens
        self._table = Standardised(encoder.table)

    def begin(self, start: Tensor | None) -> tuple[Prior, torch.optim.Optimizer]:
        table = self._table
        noise = torch.randn(len(self._labels), self._tokens, len(table.mean)).to(table.mean)
        prior = Tokens(table.mean + START_DEVIATION * table.std * noise, float(table.std))
        return prior, torch.optim.SGD(prior.parameters(), momentum=SAMPLE_MOMENTUM)

    def _build(self, restart: int) -> nn.Module:
        return TextCnn(len(self._table.mean), self._classes, CNN_FILTERS)

    def _normalised(self, samples: Tensor) -> Tensor:
        return self._table.scaled(samples)

    def _query(self, network: nn.Module, restart: int) -> tuple[Query, Prepare]:
        assert isinstance(network, TextCnn)
        return cnn_query(network, self._table, self._plan.bound, self._record_tokens), self._normalised
