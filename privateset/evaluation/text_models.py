"""The models that are trained on text to score it, without privacy.

A set of samples is token ids (N, L), filled with `PAD`, or token embeddings (N, L, D) without the special tokens.
"""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from privateset.models.adapters import add_lora
from privateset.models.encoders.text import TextEncoder
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD, library
from privateset.models.probe import Probe
from privateset.models.textcnn import CNN_TOKENS, Standardised, TextCnn

CNN_FILTERS = 32
# For each network: its batch size, its epochs, and the fewest updates.
SCHEDULES = {"textcnn": (64, 5, 300), "transformer": (16, 3, 30), "next-word": (4, 3, 10)}
# The language model is slow, so past so many updates it only finishes its first epoch.
MAX_NEXT_WORD_UPDATES = 300
# The inverse penalties that a baseline on all the real records chooses among, and the folds that it chooses by.
INVERSE_PENALTIES = (1e-3, 1e-2, 1e-1, 1)
FOLDS = 3
WORD_TOKENS, WORD_TEXTS = 64, 1000

OnUpdate = Callable[[], object]


def updates(arch: str, samples: int) -> int:
    if arch == "probe":
        return 1
    size, epochs, least = SCHEDULES[arch]
    batches = math.ceil(samples / size)
    count = max(least, epochs * batches)
    if arch == "next-word":
        return max(batches, min(count, MAX_NEXT_WORD_UPDATES))
    return count


def _batches(arch: str, samples: int, optimiser: torch.optim.Optimizer, on_update: OnUpdate) -> Iterator[Tensor]:
    """Rows to take the gradient on. Each is followed by an update, at a rate that falls to zero."""
    count, waiting = updates(arch, samples), list[Tensor]()
    rates = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, count)
    for _ in range(count):
        waiting = waiting or list(torch.randperm(samples).split(SCHEDULES[arch][0]))[::-1]
        optimiser.zero_grad()
        yield waiting.pop()
        optimiser.step()
        rates.step()
        on_update()


def _balanced_loss(logits: Tensor, y: Tensor, rows: Tensor) -> Tensor:
    counts = y.bincount()
    weights = (len(y) / counts.count_nonzero() / counts)[y[rows]].to(logits)
    return (weights * F.cross_entropy(logits, y[rows].to(logits.device), reduction="none")).mean()


class Classifiers:
    """Trains on samples and gives the logits of the `test` tokens. All weight the classes to count alike."""

    def __init__(self, encoder: TextEncoder, test: Tensor) -> None:
        self._encoder, self._test = encoder, test
        self._features = cache(self._encoded)

    def _encoded(self, samples: Tensor) -> Tensor:
        return self._encoder.of_tokens(samples) if samples.ndim == 2 else self._encoder.of_embeddings(samples)

    def probe(self, samples: Tensor, y: Tensor, classes: int, on_update: OnUpdate) -> Tensor:
        logits = Probe.fitted(self._features(samples), y, classes)(self._features(self._test))
        on_update()
        return logits

    def textcnn(self, samples: Tensor, y: Tensor, classes: int, on_update: OnUpdate) -> Tensor:
        table = Standardised(self._encoder.table)
        network = TextCnn(len(table.mean), classes, CNN_FILTERS).to(table.mean.device)

        def logits(part: Tensor) -> Tensor:
            return network(table(part[:, :CNN_TOKENS]) if part.ndim == 2 else table.scaled(part))

        optimiser = torch.optim.SGD(network.parameters(), 0.01, 0.9, weight_decay=5e-4)
        for rows in _batches("textcnn", len(y), optimiser, on_update):
            _balanced_loss(logits(samples[rows]), y, rows).backward()
        with torch.no_grad():
            return torch.cat([logits(part).cpu() for part in self._test.split(256)])

    def transformer(self, samples: Tensor, y: Tensor, classes: int, on_update: OnUpdate) -> Tensor:
        """The encoder's layers, fine-tuned under the probe (Kumar and others, 2022). Its table stays as it is."""
        tuned, device = copy.copy(self._encoder), self._encoder.device
        tuned.network = copy.deepcopy(tuned.network).train().requires_grad_()
        start = Probe.fitted(self._features(samples), y, classes)
        probe = Probe(start.centre.to(device), nn.Parameter(start.head.to(device)))
        groups = [{"params": list(tuned.network.parameters()), "lr": 3e-5}, {"params": [probe.head], "lr": 1e-2}]
        for rows in _batches("transformer", len(y), torch.optim.AdamW(groups), on_update):
            part = samples[rows].to(device)
            framed = [tuned.framed((tuned.table[s[s != PAD]] if s.ndim == 1 else s)[None])[0] for s in part]
            mask = pad_sequence([row.new_ones(len(row)) for row in framed], batch_first=True)
            output = tuned.network(inputs_embeds=pad_sequence(framed, batch_first=True), attention_mask=mask)
            hidden = zip(output.last_hidden_state, framed, strict=True)
            features = torch.cat([tuned.pool(states[None, : len(row)]) for states, row in hidden])
            _balanced_loss(probe(features), y, rows).backward()
        tuned.network.eval()
        return probe(tuned.of_tokens(self._test).to(device)).detach().cpu()


class NextWord:
    """A language model with LoRA, scored on the first tokens of at most `WORD_TEXTS` evenly spaced test texts."""

    def __init__(self, model: LanguageModel, test: Sequence[str]) -> None:
        self._model, self._weights = model, add_lora(model)
        self._test = model.encoded(test[:: math.ceil(len(test) / WORD_TEXTS)], WORD_TOKENS)

    def _logits(self, ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self._model.logits([([self._model.end], ids)])[0], torch.tensor(ids, device=self._model.device)

    def accuracy(self, texts: Sequence[str], on_update: OnUpdate) -> float:
        """After training on `texts`, the percentage of words whose every token is the model's first guess."""
        for weight in self._weights:
            nn.init.zeros_(weight)
        if texts:
            documents = self._model.encoded(texts, WORD_TOKENS)["input_ids"]
            for rows in _batches("next-word", len(texts), torch.optim.Adam(self._weights, 0.1), on_update):
                for row in rows.tolist():
                    F.cross_entropy(*self._logits(documents[row])).backward()
        right = total = 0
        with torch.no_grad():
            for row, ids in enumerate(self._test["input_ids"]):
                logits, text = self._logits(ids)
                words = torch.tensor(self._test.word_ids(row))
                total += len(words.unique())
                right += len(words.unique()) - len(words[(logits.argmax(1) != text).cpu()].unique())
        return 100 * right / total


def _linear(train: Any, y: Tensor, test: Any, classes: int, inverse_penalties: Sequence[float]) -> Tensor:
    """Logits from scikit-learn's logistic regression, with the classes weighted alike.

    Of several penalties, the one that does best in cross-validation on the training set is taken.
    """
    logits = torch.full((test.shape[0], classes), -1e9)
    present, counts = y.unique(return_counts=True)
    if len(present) == 1:
        return logits.index_fill(1, present, 0)
    model = library("sklearn.linear_model").LogisticRegression(
        C=inverse_penalties[-1], class_weight="balanced", max_iter=1000
    )
    if len(inverse_penalties) > 1 and counts.max() >= FOLDS:
        search = library("sklearn.model_selection").GridSearchCV
        model = search(model, {"C": inverse_penalties}, scoring="balanced_accuracy", cv=FOLDS)
    with warnings.catch_warnings(action="ignore"):  # About classes that are too small for every fold.
        model.fit(train, y.numpy())
    return logits.index_copy(1, present, torch.tensor(model.predict_log_proba(test)).float())


class UnseenModels:
    """Two models that a receiver might bring. Each trains on texts, and gives the logits of the `test` ones."""

    def __init__(self, test: Sequence[str], encoder: TextEncoder | None) -> None:
        self._test, self._encoder, self._features = tuple(test), encoder, cache(self._encoded)

    def tfidf(self, texts: Sequence[str], y: Tensor, classes: int) -> Tensor:
        """On words and pairs of words, with sublinear counts."""
        counter = library("sklearn.feature_extraction.text").TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
        try:
            train = counter.fit_transform(texts)
        except ValueError:  # No text has a word.
            return torch.zeros(len(self._test), classes)
        return _linear(train, y, counter.transform(self._test), classes, [10])

    def _encoded(self, texts: tuple[str, ...]) -> Tensor:
        assert self._encoder is not None
        prefix = "query: " * ("e5-" in self._encoder.name)  # That family was trained with it.
        return self._encoder.features([prefix + text for text in texts])

    def probe(self, texts: Sequence[str], y: Tensor, classes: int, tuned: bool = False) -> Tensor:
        """On standardised features. Thousands of texts overfit under the penalty that suits a few, unless `tuned`."""
        train, test = self._features(tuple(texts)), self._features(self._test)
        std, mean = torch.std_mean(train, 0, correction=0)
        scaled_train, scaled_test = (((rows - mean) / std.clamp(min=1e-8)).numpy() for rows in (train, test))
        return _linear(scaled_train, y, scaled_test, classes, INVERSE_PENALTIES if tuned else [1])
