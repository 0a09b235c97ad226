"""The method of `publish`: a classifier trained with DP-SGD, in epochs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor

from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.planning import check_budget, epoch_plan
from privateset.methods.dpsgd.queries import BOUND, check_adapters, predictor_query
from privateset.methods.method import Method, Result, Setup, invented, spent
from privateset.methods.state import State, recalled, stepping
from privateset.models import predictors
from privateset.models.architecture import one_architecture
from privateset.models.encoders.pooling import resumed_pooling
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.predictors import LORA, PROBE, SCATTERING, Predictor
from privateset.privacy.door import PrivateData
from privateset.privacy.isolation import check_network
from privateset.privacy.ledger import Event
from privateset.privacy.size import Size
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.errors import InputError, refuse_text_flags
from privateset.system.labelling import TEXT
from privateset.system.options import PublishOptions


def _untrained(setup: Setup, options: PublishOptions) -> Predictor:
    schema, classes = setup.schema, len(setup.schema.classes)
    name = options.arch.strip().lower() if isinstance(options.arch, str) else options.arch
    if schema.kind == TEXT:
        if not schema.labelling.columns:
            raise InputError("publish needs labels. Name their column with --label-column.")
        if name not in (None, PROBE, LORA):
            raise InputError(f"The data is text, so --arch must be {PROBE} or {LORA}, not {options.arch!r}.")
        encoder = TextEncoder(options.model, setup.device, pooling=resumed_pooling(setup.stopped))
        if name != LORA:
            return predictors.EncoderHead(encoder, options.max_tokens or READ_TOKENS, classes)
        check_adapters(adapted := predictors.AdaptedEncoder(encoder, options.max_tokens or READ_TOKENS, classes))
        return adapted
    refuse_text_flags(**options.pick("model", "max_tokens"))
    if name in (None, SCATTERING):
        return predictors.ScatteringHead(schema.shape, classes, setup.device)
    arch = one_architecture(options.arch)
    with arch.blamed():
        check_network(arch, schema.shape, classes)
        return predictors.Network(arch, schema.shape, classes, setup.device)


class Publication(Method[PublishOptions]):
    """`validate()` gives the predictor's accuracy on public data, for the schedule that looks at it."""

    name, by_class, fact = "publish", False, "timetable"
    validate: Callable[[], float] | None = None

    def __init__(self, setup: Setup, options: PublishOptions) -> None:
        super().__init__(setup, options)
        with seeded(setup.device, setup.seed, "network"):
            self.predictor = _untrained(setup, options)
        check_budget(options, self.predictor.defaults, setup.budget, setup.records)
        self._query = partial(predictor_query, self.predictor)
        with self.predictor.blamed():
            self.values = sum(weight.numel() for weight in self.predictor.weights().values())

    def flags(self) -> dict[str, Any]:
        chosen = self.options.pick(
            "schedule", "batching", "epochs", "batch_size", "sigma", "learning_rate", "max_tokens"
        )
        return chosen | self.predictor.settings() | {"arch": self.predictor.label}

    def encode(self, records: Any) -> Tensor:
        return self.predictor.convert(records)

    def rehearse(self) -> tuple[float, str]:
        setup, predictor, adapted = self.setup, self.predictor, self.predictor.name == LORA
        text = "An invented record has about as many words as a short question to a support desk."
        record = self.encode([text])[0] if adapted else invented(predictor.layout)
        count = 64 if adapted else self._query().tile
        door = setup.stand_in(count, record, steps=2)
        with predictor.blamed():
            seconds = seconds_of(lambda: door.release(self._query(), "steps")[0])
        epochs, records = self.options.epochs or predictor.defaults.epochs, setup.records or 10_000
        work = f"{epochs:,} epochs over {'' if setup.records else 'each '}{records:,} records on {setup.device}"
        return seconds / count * records * epochs, work

    def choose(self, size: Size, eps: float) -> Mapping[str, Any]:
        return asdict(epoch_plan(self.options, self.predictor.defaults, size.units, eps, self.setup.budget.delta))

    def adopt(self, chosen: Mapping[str, Any]) -> None:
        self._plan = recalled(EpochPlan, chosen)
        self.adaptive = self._plan.adaptive

    def plan(self, size: Size, eps: float, delta: float) -> Mapping[str, Event]:
        return self._plan.events(eps, delta)

    def describe(self, door: PrivateData, size: Size) -> str:
        plan, last = self._plan, self._plan.noise.at(self._plan.epochs - 1)
        falls = " or less" if plan.adaptive else f", falling to {last:.3g}" * (last < plan.sigma)
        return (
            f"{'at least ' * plan.adaptive}{plan.epochs:,} epochs of {'shuffled' if plan.shuffled else 'Poisson'} "
            f"batches of {size.units / plan.batches:,.0f}, with a noise multiplier of {plan.sigma:.3g}{falls}"
        )

    def run(self, door: PrivateData, state: State) -> Iterator[str]:
        plan, total, shown = self._plan, self._plan.epochs * self._plan.batches, 0.0
        self._epochs = epochs = Epochs(door, plan, self.predictor.network, self._query, self.validate, state)
        with bar("Training", total, self.setup.progress, min(total, epochs.steps)) as progress:
            for phase in stepping(epochs, state):
                yield phase
                if epochs.steps > total:  # An adaptive run goes on while its budget lasts.
                    progress.total = total = total + plan.batches
                if self.setup.progress and (epochs.steps > shown or epochs.steps == total):  # Accounting is slow.
                    shown = epochs.steps + total / 5
                    progress.set_postfix_str(spent(door, phase, door.journal.charged(phase)), refresh=False)
                progress.update()

    def finish(self, state: State, size: Size) -> Result:
        predictor, paid = self.predictor, -(-self._epochs.steps // self._plan.batches)
        settings = predictor.settings() | asdict(self._plan) | {"epochs_run": paid, "bound": BOUND}
        public = {"validation": "the data of --public-validation, which gets no protection"} if self.validate else {}
        return Result(settings, predictor=predictor, models=predictor.models, max_tokens=predictor.read, public=public)
