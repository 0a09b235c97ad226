"""A language model fine-tuned with DP-SGD to continue each class's prompt (after Agarwal, 2024)."""

import math
import secrets
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from privateset.methods.dpsgd.descent import follow
from privateset.methods.matching.recipes import STEPS
from privateset.methods.method import Result, Setup, apportion
from privateset.methods.state import State, restore, snapshot
from privateset.methods.text.tuning import TunedModel
from privateset.methods.text.writer import Writing
from privateset.models.language import LanguageModel
from privateset.models.writing import Prompt, retry
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.method_options import FinetuneOptions

# By default, training visits about this many units in all, which a CPU can afford, in at most so many epochs.
VISITS, MAX_EPOCHS = 1500, 5
# Adam's rates are these over the square root of the number of steps.
LORA_TRAVEL, LABEL_TRAVEL = 0.04, 0.13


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
        return min(VISITS, MAX_EPOCHS * units) if self.options.epochs is None else self.options.epochs * units

    def rehearse(self) -> tuple[float, str]:
        """Train on invented documents of the greatest length, and begin a full batch of texts."""
        setup, options, model = self.setup, self.options, self._model
        count, tokens = 3 if model.keeps_rows_apart else 1, torch.arange(100, 100 + options.max_tokens).int()
        private_data = setup.stand_in(count, tokens % len(model.tokenizer), steps=2)
        seconds = seconds_of(lambda: private_data.release(self._tuned.query(1), STEPS)[0]) / count
        with seeded(setup.device, "rehearsal"):
            model.write([Prompt(self.prompts[0], 2)] * min(self.samples, model.batch), 1.0)
        # The number of records is private, and the default's work has a bound that does not need it.
        visits = self._visits(setup.records or (VISITS if options.epochs is None else 1000))
        assumed = f"{VISITS // MAX_EPOCHS} records or more" if options.epochs is None else "each 1,000 records"
        # A written token takes about half of a trained one, in a large batch.
        seconds *= visits + self.samples / (2 + 2 * bool(options.prompt_variance))
        return seconds, f"{self.samples:,} texts on {setup.device}" + f", with {assumed}" * (not setup.records)

    def plan(self, size: PublicSize, eps: float, delta: float) -> dict[str, Event]:
        """With so few epochs, large batches earn far more from sampling than small ones."""
        batch, visits = min(self.options.batch_size, size.units), self._visits(size.units)
        return {STEPS: calibrate(eps, delta, batch / size.units, max(1, round(visits / batch)))} if visits else {}

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        tuned, steps = self._tuned, private_data.event(STEPS).count if private_data.planned(STEPS) else 1
        # Each value has its own records. With many values they are few, and the vectors must take smaller steps.
        crowd = max(1, len(tuned.labels.vectors) / 2)
        groups = [
            {"params": [tuned.labels.vectors], "lr": LABEL_TRAVEL / math.sqrt(steps * crowd)},
            {"params": list(tuned.lora), "lr": LORA_TRAVEL / math.sqrt(steps)},
        ]
        optimiser = torch.optim.Adam(groups, betas=(0.5, 0.99))
        restore("adapters", tuned.weights, optimiser, state)
        while private_data.planned(STEPS) and private_data.remaining(STEPS):
            with seeded(private_data.device, self.setup.seed, STEPS, private_data.used(STEPS)):
                shift = int(torch.randint(1, max(2, len(private_data.classes)), ()))
            # Adam ignores the gradient's scale, so the sums need no dividing.
            follow(
                torch.cat(private_data.release(tuned.query(shift), STEPS), dim=1),
                list(tuned.weights.parameters()),
                optimiser,
            )
            state |= snapshot("adapters", tuned.weights, optimiser)
            yield STEPS

    def finish(self, state: State, size: PublicSize) -> Result:
        """A resumed run draws other texts, since it may have stopped for want of any that were fit to release."""
        attempt = [secrets.randbits(32)] if self.setup.stopped else []
        labels, texts = apportion(self.samples, size.by_class), list[str]()
        with bar("Writing", self.samples, self.setup.progress) as progress:
            for part in (part.tolist() for part in labels.split(self._model.batch)):
                with seeded(self.setup.device, self.setup.seed, "sample", len(texts), *attempt):
                    texts += retry(self._tuned.write, part, self.screen.passes)
                progress.update(len(part))
        return self.result(texts, labels, self.options.max_tokens, {"model": self._model.name})
