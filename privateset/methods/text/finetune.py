"""A language model fine-tuned with DP-SGD to continue each class's prompt (after Agarwal, 2024)."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.methods.dpsgd.descent import follow
from privateset.methods.matching.recipes import STEPS
from privateset.methods.method import Result, Setup, apportion
from privateset.methods.state import State, restore, snapshot
from privateset.methods.text.writer import Writing
from privateset.models.adapters import LabelVectors, add_lora
from privateset.models.language import LanguageModel
from privateset.models.pretrained import PAD
from privateset.models.writing import Prompt, insist
from privateset.privacy.accounting import calibrate
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Event
from privateset.privacy.query import Batch, Part, Query, Vectors
from privateset.privacy.size import Size
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.labelling import Labelling
from privateset.system.options import FinetuneOptions

# By default, training visits about this many units in all, which a CPU can afford, in at most so many epochs.
VISITS, MOST_EPOCHS = 1500, 5
# A wrong prompt is pushed no further than this many nats a token behind the right one.
MARGIN = 1.0
# The label vectors' share of each event. LoRA has the rest.
LABEL_SHARE = 0.6
# Adam's rates are these over the square root of the number of steps.
LORA_TRAVEL, LABEL_TRAVEL = 0.04, 0.13


class TunedModel:
    """`model`, adapted in place, with the prompt of each class."""

    def __init__(
        self, model: LanguageModel, labelling: Labelling, prompts: Sequence[str], options: FinetuneOptions
    ) -> None:
        self.model, self.options = model, options
        self.prompts = [Prompt(prompt, options.max_tokens) for prompt in prompts]
        self._ids = [model.prompt_ids(prompt) for prompt in self.prompts]
        model.check_room(max(map(len, self._ids)) + options.max_tokens, "Lower --max-tokens, or shorten --template.")
        self.labels, self.lora = LabelVectors(model, labelling), add_lora(model)
        self.weights = nn.ModuleList([self.labels, self.lora])

    def loss(self, tokens: Tensor, label: int, wrong: int) -> Tensor:
        """One document's Prompt Variance Loss: NLL(right prompt) − λ NLL(wrong prompt), the latter bounded."""
        text = tokens.where(tokens != PAD, self.model.end)[: int((tokens != PAD).sum()) + 1].long()
        classes = [label, wrong] if self.options.prompt_variance and wrong != label else [label]
        with self.labels.steering([self.labels.of(classes)]):
            logits = self.model.logits([self._ids[c] for c in classes], text)
        right, *others = F.cross_entropy(logits.flatten(0, 1), text.repeat(len(classes)), reduction="none").chunk(
            len(classes)
        )
        loss = right.mean()
        return loss - self.options.prompt_variance * sum(nll.mean().clamp(max=loss.item() + MARGIN) for nll in others)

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
        vectors = self.labels.by_class(self.options.guidance)[list(labels)]
        rows = [vectors]

        def choose(prompts: list[int]) -> None:
            rows[0] = vectors[prompts]

        with self.labels.steering(rows):
            return self.model.write([self.prompts[label] for label in labels], self.options.temperature, choose)


class Finetuning(Writing[FinetuneOptions]):
    name, titles = "finetune", {STEPS: "Fine-tuning"}

    def __init__(self, setup: Setup, options: FinetuneOptions) -> None:
        super().__init__(setup, options)
        self.prompts = self.prompts_for(options.template, needed=True)
        self._model = LanguageModel(options.model, setup.device)
        with seeded(setup.device, setup.seed, "adapters"), torch.enable_grad():
            self._tuned = TunedModel(self._model, setup.schema.labelling, self.prompts, options)
        self.values = sum(w.numel() for w in self._tuned.weights.parameters()) + self.samples * options.max_tokens * 2

    def flags(self) -> dict[str, Any]:
        return super().flags() | {"model": self._model.name}

    def encode(self, records: list[str]) -> Tensor:
        return self._model.tokens(records, self.options.max_tokens)

    def _visits(self, units: float) -> float:
        return min(VISITS, MOST_EPOCHS * units) if self.options.epochs is None else self.options.epochs * units

    def rehearse(self) -> tuple[float, str]:
        """Train on an invented document of the greatest length, and begin a full batch of texts."""
        setup, options, model = self.setup, self.options, self._model
        door = setup.stand_in(1, torch.arange(100, 100 + options.max_tokens).int() % len(model.tokenizer), steps=2)
        seconds = seconds_of(lambda: door.release(self._tuned.query(1), STEPS)[0])
        with seeded(setup.device, "rehearsal"):
            model.write([Prompt(self.prompts[0], 2)] * min(self.samples, model.batch), 1.0)
        # The number of records is private, and the default's work has a bound that does not need it.
        visits = self._visits(setup.records or (VISITS if options.epochs is None else 1000))
        assumed = f"{VISITS // MOST_EPOCHS} records or more" if options.epochs is None else "each 1,000 records"
        # A written token takes about half of a trained one, in a large batch.
        seconds *= visits + self.samples / (2 + 2 * bool(options.prompt_variance))
        return seconds, f"{self.samples:,} texts on {setup.device}" + f", with {assumed}" * (not setup.records)

    def plan(self, size: Size, eps: float, delta: float) -> dict[str, Event]:
        """With so few epochs, large batches earn far more from sampling than small ones."""
        batch, visits = min(self.options.batch_size, size.units), self._visits(size.units)
        return {STEPS: calibrate(eps, delta, batch / size.units, max(1, round(visits / batch)))} if visits else {}

    def run(self, door: PrivateData, state: State) -> Iterator[str]:
        tuned, steps = self._tuned, door.event(STEPS).count if door.planned(STEPS) else 1
        # Each value has its own records. With many values they are few, and the vectors must take smaller steps.
        crowd = max(1, len(tuned.labels.vectors) / 2)
        groups = [
            {"params": [tuned.labels.vectors], "lr": LABEL_TRAVEL / math.sqrt(steps * crowd)},
            {"params": list(tuned.lora), "lr": LORA_TRAVEL / math.sqrt(steps)},
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.5, 0.99))
        restore("adapters", tuned.weights, optimiser, state)
        while door.planned(STEPS) and door.remaining(STEPS):
            with seeded(door.device, self.setup.seed, STEPS, door.used(STEPS)):
                shift = int(torch.randint(1, max(2, len(door.classes)), ()))
            # Adam ignores the gradient's scale, so the sums need no dividing.
            follow(
                torch.cat(door.release(tuned.query(shift), STEPS), dim=1), list(tuned.weights.parameters()), optimiser
            )
            state |= snapshot("adapters", tuned.weights, optimiser)
            yield STEPS

    def finish(self, state: State, size: Size) -> Result:
        """A text that stays empty after every try is its prompt."""
        labels, texts = apportion(self.samples, size.by_class), list[str]()
        with bar("Writing", self.samples, self.setup.progress) as progress:
            for part in (part.tolist() for part in labels.split(self._model.batch)):
                with seeded(self.setup.device, self.setup.seed, "sample", len(texts)):
                    found = insist(self._tuned.write, part, self.screen.passes)
                texts += [text or self.prompts[label] for text, label in zip(found, part, strict=True)]
                progress.update(len(part))
        return self.result(texts, labels, self.options.max_tokens, model=self._model.name)
