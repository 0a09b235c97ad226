"""A language model that is fine-tuned with DP-SGD to continue each class's prompt (after Agarwal, 2024)."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from privateset.methods.auditing import AUDIT_BATCH_SIZE, CANARY_TEMPLATE, CANARY_WORDS, AuditCase, AuditKit
from privateset.methods.dpsgd.trainer import STEPS, Steps, Trainee, Trainer
from privateset.methods.method import Estimate, MethodOutput, Setup
from privateset.methods.plan import Amount, Count, PerClass, Plan
from privateset.methods.state import State, restore_weights, run_loop
from privateset.methods.text.tuning import TunedModel
from privateset.methods.text.writer import Writing, class_sizes_of
from privateset.models.language import LanguageModel
from privateset.models.writing import Prompt, retry
from privateset.privacy.accounting import calibrate
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Query
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.method_options import FinetuneOptions

ADAPTERS = "adapters"  # The prefix of the trained weights in the state.
DEFAULT_VISITS = 1500  # By default, training visits about this many units in all, which a CPU can afford,
MAX_DEFAULT_EPOCHS = 5  # but in no more epochs than this.
# Adam's learning rates are these over the square root of the number of steps.
LORA_LEARNING_RATE_SCALE = 0.04
LABEL_LEARNING_RATE_SCALE = 0.13
ADAM_BETAS = (0.5, 0.99)
QUOTED_RECORDS = 1000  # With `--epochs` and no declared size, the time is given for this many records.


def _visits(epochs: float | None, units: float) -> float:
    """How many units the training visits in all."""
    if epochs is None:
        return min(DEFAULT_VISITS, MAX_DEFAULT_EPOCHS * units)
    return epochs * units


@dataclass(frozen=True)
class FinetunePlan(Plan):
    """Poisson batches. With so few epochs, large batches earn far more from sampling than small ones do.

    `units` is noised or declared, and the texts are shared among the classes by `class_sizes`.
    """

    units: Amount
    epochs: Amount | None
    batch_size: Count
    class_sizes: PerClass

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        visits = _visits(self.epochs, self.units)
        if not visits:
            return {}
        batch_size = min(self.batch_size, self.units)
        return {STEPS: calibrate(eps, delta, batch_size / self.units, max(1, round(visits / batch_size)))}


class Finetuning(Writing[FinetuneOptions, FinetunePlan]):
    """The state holds the adapters and Adam's moments. Writing the texts is post-processing."""

    name = "finetune"
    plan_type = FinetunePlan
    titles: ClassVar = {STEPS: "Fine-tuning"}

    def __init__(self, setup: Setup, options: FinetuneOptions) -> None:
        super().__init__(setup, options)
        self._prompts = self._class_prompts(options.template, needs_labels=True)
        self._model = LanguageModel(options.model, setup.device, trains=True)
        with seeded(setup.device, setup.seed, "adapters"), torch.enable_grad():
            self._tuned = TunedModel(self._model, setup.schema.labelling, self._prompts, options)
        self.encoder = self._tokens_of
        weights = sum(weight.numel() for weight in self._tuned.weights.parameters())
        self.learnt_values = weights + 2 * self.samples * options.max_tokens

    def _tokens_of(self, texts: list[str]) -> Tensor:
        return self._model.tokens(texts, self.options.max_tokens)

    def flags(self) -> dict[str, Any]:
        return super().flags() | {"model": self._model.name}

    def plan(self, size: PublicSize, eps: float, delta: float) -> FinetunePlan:
        return FinetunePlan(size.units, self.options.epochs, self.options.batch_size, class_sizes_of(size))

    def run(self, plan: FinetunePlan, private_data: PrivateData, state: State) -> Iterator[str]:
        steps = private_data.event(STEPS).count if private_data.planned(STEPS) else 1
        trainee = Trainee(ADAPTERS, self._tuned.weights, self._optimiser(steps), lambda: self._query(private_data))
        yield from run_loop(Trainer(private_data, trainee, Steps(private_data), state), state)

    def _optimiser(self, steps: int) -> torch.optim.Adam:
        label_vectors = self._tuned.labels.vectors
        # Each label value has its own records. With many values those are few, so the vectors take smaller steps.
        crowding = max(1, len(label_vectors) / 2)
        groups = [
            {"params": [label_vectors], "lr": LABEL_LEARNING_RATE_SCALE / math.sqrt(steps * crowding)},
            {"params": list(self._tuned.lora), "lr": LORA_LEARNING_RATE_SCALE / math.sqrt(steps)},
        ]
        return torch.optim.Adam(groups, betas=ADAM_BETAS)

    def _query(self, private_data: PrivateData) -> Query:
        """The next step's query. Which prompts count as wrong is drawn beforehand, from the public seed."""
        with seeded(private_data.device, self.setup.seed, STEPS, private_data.used(STEPS)):
            shift = int(torch.randint(1, max(2, len(private_data.classes)), ()))
        return self._tuned.query(shift)

    def finish(self, plan: FinetunePlan, state: State) -> MethodOutput:
        setup = self.setup
        restore_weights(ADAPTERS, self._tuned.weights, state)
        labels = self.labels_by_share(self.samples, plan.class_sizes)
        # A resumed run draws other texts, since it may have stopped for want of any that were fit to release.
        extra_seed = [secrets.randbits(32)] if setup.is_resumed else []
        texts: list[str] = []
        with bar("Writing", self.samples, setup.progress) as progress:
            for batch in labels.split(self._model.batch):
                with seeded(setup.device, setup.seed, "sample", len(texts), *extra_seed):
                    texts += retry(self._tuned.write, batch.tolist(), self.screen.passes)
                progress.update(len(batch))
        return self._output(texts, labels, self._settings(), self.options.max_tokens)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Train on invented documents of the greatest length, and begin a full batch of texts."""
        setup = self.setup
        options = self.options
        model = self._model
        documents = 3 if model.keeps_rows_apart else 1
        tokens = torch.arange(100, 100 + options.max_tokens).int() % len(model.tokenizer)
        private_data = setup.stand_in(documents, {STEPS: 2}, tokens)
        seconds_per_visit = seconds_of(lambda: private_data.release(self._tuned.query(1), STEPS)[0]) / documents
        with seeded(setup.device, "rehearsal"):
            model.write([Prompt(self._prompts[0], 2)] * min(self.samples, model.batch), 1.0)

        work = f"{self.samples:,} texts on {setup.device}"
        if setup.declared_units:
            visits = _visits(options.epochs, setup.declared_units)
        elif options.epochs is None:  # The default's work has a bound that does not need the private number of records.
            visits = DEFAULT_VISITS
            work += f", with {DEFAULT_VISITS // MAX_DEFAULT_EPOCHS} records or more"
        else:
            visits = _visits(options.epochs, QUOTED_RECORDS)
            work += f", with each {QUOTED_RECORDS:,} records"
        # In a large batch, writing a text takes about half as long as training on it under one prompt.
        prompts_per_visit = 2 if options.prompt_variance else 1
        return Estimate(seconds_per_visit * (visits + self.samples / (2 * prompts_per_visit)), work)

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        writer, _ = kit.text_models()
        writing = {"samples": kit.canaries, "model": writer, "template": CANARY_TEMPLATE, "max_tokens": CANARY_WORDS}
        return AuditCase(writing | {"epochs": 1, "batch_size": AUDIT_BATCH_SIZE})
