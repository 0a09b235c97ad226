"""The student models that are trained on text to score it, without privacy.

A set of samples is token ids (N, L), filled with `PAD`, or token embeddings (N, L, D) without the special tokens.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from privateset.evaluation.finetuning import start_finetuning
from privateset.models.adapters import add_lora
from privateset.models.encoders.text import TextEncoder
from privateset.models.label_tasks import is_multi_label
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.probe import Probe
from privateset.models.targets import Targets, shuffled_batches
from privateset.models.textcnn import CNN_TOKENS, Standardised, TextCnn

PROBE = "probe"
TEXTCNN = "textcnn"
TRANSFORMER = "transformer"
NEXT_WORD = "next-word"

CNN_FILTERS = 32
# The CNN is tested on so many texts at once, which bounds its memory.
CNN_TEST_BATCH_SIZE = 256

# The language model is slow, so past so many updates it only finishes its first epoch.
MAX_NEXT_WORD_UPDATES = 300
# For the same reason it reads only so many tokens of a text, and is tested on only so many texts.
MAX_NEXT_WORD_TOKENS = 64
MAX_NEXT_WORD_TEXTS = 1000

# Called after each update, for the progress bar.
OnUpdate = Callable[[], object]


class TrainingSchedule(NamedTuple):
    """How long a network is trained. A small set gets `min_updates`, however few its epochs would give."""

    batch_size: int
    epochs: int
    min_updates: int


SCHEDULES = {
    TEXTCNN: TrainingSchedule(batch_size=64, epochs=5, min_updates=300),
    TRANSFORMER: TrainingSchedule(batch_size=16, epochs=3, min_updates=30),
    NEXT_WORD: TrainingSchedule(batch_size=4, epochs=3, min_updates=10),
}


def count_updates(arch: str, sample_count: int) -> int:
    """How many updates the student `arch` gets on so many samples. Fitting the probe counts as one."""
    if arch == PROBE:
        return 1
    batch_size, epochs, min_updates = SCHEDULES[arch]
    batches_per_epoch = math.ceil(sample_count / batch_size)
    updates = max(min_updates, epochs * batches_per_epoch)
    if arch == NEXT_WORD:
        return max(batches_per_epoch, min(updates, MAX_NEXT_WORD_UPDATES))
    return updates


def _train(
    arch: str,
    sample_count: int,
    draw_batches: Callable[[int], Iterator[Tensor]],
    optimiser: torch.optim.Optimizer,
    backward: Callable[[Tensor], None],
    on_update: OnUpdate,
) -> None:
    """Train on the schedule of `arch`, at a rate that falls to zero.

    `draw_batches(batch_size)` gives batches of rows without end, and `backward(rows)` takes one batch's gradient.
    """
    batch_size, _, _ = SCHEDULES[arch]
    batches = draw_batches(batch_size)
    updates = count_updates(arch, sample_count)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimiser, start_factor=1, end_factor=0, total_iters=updates)
    for _ in range(updates):
        optimiser.zero_grad()
        backward(next(batches))
        optimiser.step()
        scheduler.step()
        on_update()


def _balanced_loss(logits: Tensor, targets: Targets, rows: Tensor) -> Tensor:
    """The mean loss of the samples at `rows`, such that each class of all the `targets` counts alike.

    Weighted samples are drawn with their classes alike already, and several labels have no one class.
    """
    y = targets.y
    if targets.weights is not None or is_multi_label(y):
        return targets.loss(logits, rows) / len(rows)
    class_sizes = y.bincount()
    class_weights = len(y) / class_sizes.count_nonzero() / class_sizes
    losses = F.cross_entropy(logits, y[rows].to(logits.device), reduction="none")
    return (class_weights[y[rows]].to(logits) * losses).mean()


def _are_token_ids(samples: Tensor) -> bool:
    return samples.ndim == 2


class Classifiers:
    """The classifiers that stand on one text encoder. All of them weight the classes to count alike.

    Each method trains one on `samples` towards `y`, and returns its logits (N, classes) for the `test` tokens.
    """

    def __init__(self, encoder: TextEncoder, test: Tensor) -> None:
        self._encoder = encoder
        self._test = test
        # Each set of samples is encoded once. Tensors hash by identity.
        self._features_by_samples: dict[Tensor, Tensor] = {}

    def probe(self, samples: Tensor, y: Tensor | Targets, classes: int, on_update: OnUpdate) -> Tensor:
        """A linear head on the frozen encoder's features."""
        probe = Probe.trained(self._features(samples), Targets.of(y), classes)
        logits = probe(self._features(self._test))
        on_update()
        return logits

    def textcnn(self, samples: Tensor, y: Tensor | Targets, classes: int, on_update: OnUpdate) -> Tensor:
        """A small convolutional network, trained from scratch on the encoder's frozen token embeddings."""
        targets = Targets.of(y)
        table = Standardised(self._encoder.table)
        network = TextCnn(len(table.mean), classes, CNN_FILTERS).to(table.mean.device)

        def logits_of(batch: Tensor) -> Tensor:
            if _are_token_ids(batch):
                return network(table(batch[:, :CNN_TOKENS]))
            return network(table.scaled(batch))

        def backward(rows: Tensor) -> None:
            _balanced_loss(logits_of(samples[rows]), targets, rows).backward()

        optimiser = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
        _train(TEXTCNN, len(targets), targets.batches, optimiser, backward, on_update)
        with torch.no_grad():
            return torch.cat([logits_of(batch).cpu() for batch in self._test.split(CNN_TEST_BATCH_SIZE)])

    def transformer(self, samples: Tensor, y: Tensor | Targets, classes: int, on_update: OnUpdate) -> Tensor:
        """The encoder's layers, fine-tuned from the fitted probe. Its token embeddings stay as they are."""
        device = self._encoder.device
        tuned = copy.copy(self._encoder)
        tuned.is_as_loaded = False
        tuned.network = copy.deepcopy(self._encoder.network).train().requires_grad_()
        targets = Targets.of(y)
        fitted = Probe.trained(self._features(samples), targets, classes)
        probe, optimiser = start_finetuning(tuned.network, fitted, device)

        def backward(rows: Tensor) -> None:
            features = _trainable_features(tuned, samples[rows].to(device))
            _balanced_loss(probe(features), targets, rows).backward()

        _train(TRANSFORMER, len(targets), targets.batches, optimiser, backward, on_update)
        tuned.network.eval()
        return probe(tuned.of_tokens(self._test).to(device)).detach().cpu()

    def _features(self, samples: Tensor) -> Tensor:
        if samples not in self._features_by_samples:
            encode = self._encoder.of_tokens if _are_token_ids(samples) else self._encoder.of_embeddings
            self._features_by_samples[samples] = encode(samples)
        return self._features_by_samples[samples]


def _trainable_features(encoder: TextEncoder, batch: Tensor) -> Tensor:
    """The encoder's features (N, D) of a batch of samples, from one padded pass that keeps its gradient."""
    sequences = []
    for sample in batch:
        embeddings = encoder.table[sample[sample != PAD]] if _are_token_ids(batch) else sample
        sequences.append(encoder.framed(embeddings[None])[0])

    mask = pad_sequence([sequence.new_ones(len(sequence)) for sequence in sequences], batch_first=True)
    output = encoder.network(inputs_embeds=pad_sequence(sequences, batch_first=True), attention_mask=mask)

    features = []
    for states, sequence in zip(output.last_hidden_state, sequences, strict=True):
        features.append(encoder.pool(states[None, : len(sequence)]))
    return torch.cat(features)


@dataclass(frozen=True)
class TextStudent:
    """A way to train on a text encoder. One that `has_one_solution` gains nothing from further runs."""

    train: Callable[[Classifiers, Tensor, Targets, int, OnUpdate], Tensor]
    has_one_solution: bool


# The students that stand on the encoder, by their names in `--arch`. `--arch all` means these.
TEXT_STUDENTS = {
    PROBE: TextStudent(Classifiers.probe, has_one_solution=True),
    TEXTCNN: TextStudent(Classifiers.textcnn, has_one_solution=False),
    TRANSFORMER: TextStudent(Classifiers.transformer, has_one_solution=False),
}


class NextWordModel:
    """A language model with LoRA adapters, for text without labels. It is tested on evenly spaced `test` texts."""

    def __init__(self, model: LanguageModel, test: Sequence[str]) -> None:
        self._model = model
        self._adapter_weights = add_lora(model)
        stride = math.ceil(len(test) / MAX_NEXT_WORD_TEXTS)
        self._test = model.encoded(test[::stride], MAX_NEXT_WORD_TOKENS)

    def train(self, texts: Sequence[str], on_update: OnUpdate) -> None:
        """Undo any earlier training, then train on `texts`. With none, this leaves the untuned model."""
        for weight in self._adapter_weights:
            nn.init.zeros_(weight)
        if not texts:
            return
        documents = self._model.encoded(texts, MAX_NEXT_WORD_TOKENS)["input_ids"]

        def backward(rows: Tensor) -> None:
            for row in rows.tolist():
                logits, targets = self._logits_and_targets(documents[row])
                F.cross_entropy(logits, targets).backward()

        optimiser = torch.optim.Adam(self._adapter_weights, lr=0.1)
        _train(NEXT_WORD, len(texts), partial(shuffled_batches, len(texts)), optimiser, backward, on_update)

    @torch.no_grad()
    def accuracy(self) -> float:
        """The percentage of the test texts' words whose every token is the model's first guess."""
        words = 0
        wrong_words = 0
        for row, token_ids in enumerate(self._test["input_ids"]):
            logits, targets = self._logits_and_targets(token_ids)
            is_wrong = (logits.argmax(1) != targets).cpu()
            word_of_token = torch.tensor(self._test.word_ids(row))
            words += len(word_of_token.unique())
            wrong_words += len(word_of_token[is_wrong].unique())
        return 100 * (words - wrong_words) / words

    def _logits_and_targets(self, token_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The logits (L, vocabulary) that predict each token of a text from those before it, and the tokens (L)."""
        prompt = [self._model.end]
        logits = self._model.logits([(prompt, token_ids)])[0]
        return logits, torch.tensor(token_ids, device=self._model.device)
