"""A language model fine-tuned with DP-SGD to continue each class's prompt (after Agarwal, 2024)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.methods.dpsgd.descent import follow
from privateset.methods.matching.recipes import STEPS
from privateset.methods.method import State, restore, snapshot
from privateset.models.adapters import LabelVectors, add_lora
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.writing import Prompt, insist
from privateset.privacy.accounting import calibrate
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Event
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.system.devices import keep_freed_memory, seeded
from privateset.system.labelling import Labelling

# By default, training visits about this many units in all, which a CPU can afford, in at most so many epochs.
VISITS, MOST_EPOCHS = 1500, 5
# A wrong prompt is pushed no further than this many nats a token behind the right one.
MARGIN = 1.0
# The label vectors' share of each event. LoRA has the rest.
LABEL_SHARE = 0.6
# Adam's rates are these over the square root of the number of steps.
LORA_TRAVEL, LABEL_TRAVEL = 0.04, 0.13


@dataclass(frozen=True)
class FinetuneOptions:
    """`prompt_variance` is λ. `guidance` multiplies the differences between the label vectors while sampling."""

    epochs: float | None = None
    batch_size: int = 250
    prompt_variance: float = 0.2
    guidance: float = 4.0
    max_tokens: int = 48
    temperature: float = 0.9

    def visits(self, units: float) -> float:
        return min(VISITS, MOST_EPOCHS * units) if self.epochs is None else self.epochs * units

    def events(self, units: float, eps: float, delta: float) -> dict[str, Event]:
        """With so few epochs, large batches earn far more from sampling than small ones."""
        batch = min(self.batch_size, units)
        steps = max(1, round(self.visits(units) / batch))
        return {STEPS: calibrate(eps, delta, batch / units, steps)} if self.visits(units) else {}


class TunedModel:
    """`model`, adapted in place, with the prompt of each class."""

    def __init__(
        self, model: LanguageModel, labelling: Labelling, prompts: Sequence[str], tuning: FinetuneOptions
    ) -> None:
        self.model, self.tuning = model, tuning
        self.prompts = [Prompt(prompt, tuning.max_tokens) for prompt in prompts]
        self._ids = [model.prompt_ids(prompt) for prompt in self.prompts]
        model.check_room(max(map(len, self._ids)) + tuning.max_tokens, "Lower --max-tokens, or shorten --template.")
        self.labels, self.lora = LabelVectors(model, labelling), add_lora(model)
        self.weights = nn.ModuleList([self.labels, self.lora])

    def loss(self, tokens: Tensor, label: int, wrong: int) -> Tensor:
        """One document's Prompt Variance Loss: NLL(right prompt) − λ NLL(wrong prompt), the latter bounded."""
        text = tokens.where(tokens != PAD, self.model.end)[: int((tokens != PAD).sum()) + 1].long()
        classes = [label, wrong] if self.tuning.prompt_variance and wrong != label else [label]
        with self.labels.steering([self.labels.of(classes)]):
            logits = self.model.logits([self._ids[c] for c in classes], text)
        right, *others = F.cross_entropy(logits.flatten(0, 1), text.repeat(len(classes)), reduction="none").chunk(
            len(classes)
        )
        loss = right.mean()
        return loss - self.tuning.prompt_variance * sum(nll.mean().clamp(max=loss.item() + MARGIN) for nll in others)

    def query(self, shift: int) -> Query:
        """Each document's gradient, as two vectors of unit length: for the label vectors, and for LoRA.

        A document's wrong prompt is that of the class `shift` after its own. It goes through the model alone, so
        nothing, not even round-off, can couple it to another.
        """
        weights = [self.labels.vectors, *self.lora]

        def gradient(tokens: Tensor, label: int) -> tuple[Tensor, Tensor]:
            with torch.enable_grad():
                own, *lora = torch.autograd.grad(self.loss(tokens, label, (label + shift) % len(self._ids)), weights)
            return own.flatten(), torch.cat([part.flatten() for part in lora]).float()

        def vectors(batch: Batch) -> list[Vectors]:
            parts = zip(*map(gradient, batch.x, batch.y.tolist()), strict=True)
            return [Vectors(None, F.normalize(torch.stack(rows))) for rows in parts]

        sizes = self.labels.vectors.numel(), sum(weight.numel() for weight in self.lora)
        parts = Part((1, sizes[0]), 1.0, LABEL_SHARE), Part((1, sizes[1]), 1.0, 1 - LABEL_SHARE)
        return Query(parts, vectors, tile=16)

    @torch.no_grad()
    def write(self, labels: Sequence[int]) -> list[str]:
        vectors = self.labels.by_class(self.tuning.guidance)[list(labels)]
        rows = [vectors]

        def choose(prompts: list[int]) -> None:
            rows[0] = vectors[prompts]

        with self.labels.steering(rows):
            return self.model.write([self.prompts[label] for label in labels], self.tuning.temperature, choose)


class Finetuning:
    """Trains `tuned`. `data` holds token ids, and has the tuning's events planned."""

    def __init__(self, data: PrivateData, tuned: TunedModel, seed: int, state: State) -> None:
        self._data, self._tuned, self._seed = data, tuned, seed
        steps = data.event(STEPS).count if data.planned(STEPS) else 1
        # Each value has its own records. With many values they are few, and the vectors must take smaller steps.
        crowd = max(1, len(tuned.labels.vectors) / 2)
        groups = [
            {"params": [tuned.labels.vectors], "lr": LABEL_TRAVEL / math.sqrt(steps * crowd)},
            {"params": list(tuned.lora), "lr": LORA_TRAVEL / math.sqrt(steps)},
        ]
        self._optimiser = torch.optim.Adam(groups, betas=(0.5, 0.99))
        restore("adapters", tuned.weights, self._optimiser, state)

    def run(self) -> Iterator[str]:
        data, weights = self._data, list(self._tuned.weights.parameters())
        keep_freed_memory()
        while data.planned(STEPS) and data.remaining(STEPS):
            with seeded(data.device, self._seed, STEPS, data.used(STEPS)):
                shift = int(torch.randint(1, max(2, len(data.classes)), ()))
            # Adam ignores the gradient's scale, so the sums need no dividing.
            total = torch.cat(data.release(self._tuned.query(shift), STEPS), dim=1)
            follow(total, weights, self._optimiser)
            yield STEPS

    def state(self) -> State:
        return snapshot("adapters", self._tuned.weights, self._optimiser)


def sample(tuned: TunedModel, labels: Sequence[int], seed: int, on_texts: Callable[[int], object]) -> list[str]:
    """A text for each label. One that stays empty after three tries is its prompt."""
    texts, size = list[str](), tuned.model.batch
    for start in range(0, len(labels), size):
        part = labels[start : start + size]
        with seeded(tuned.model.device, seed, "sample", start):
            found = insist(tuned.write, part)
        texts += [text or tuned.prompts[label].text for text, label in zip(found, part, strict=True)]
        on_texts(len(part))
    return texts
