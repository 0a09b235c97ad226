"""The method of `publish`: a classifier trained with DP-SGD, in epochs."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import Tensor

from privateset.methods.dpsgd.centring import centre_of, find_centre
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.planning import check_budget, epoch_plan
from privateset.methods.dpsgd.queries import BOUND, check_adapters, predictor_query
from privateset.methods.matching.recipes import signal
from privateset.methods.method import Method, Result, Setup, invented, spent
from privateset.methods.state import State, prefixed, recalled, stepping, under
from privateset.models import predictors
from privateset.models.architecture import one_architecture
from privateset.models.encoders.images import load_encoders, seconds_an_image
from privateset.models.encoders.pooling import resumed_pooling
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.predictors import LORA, PROBE, SCATTERING, Predictor
from privateset.privacy.isolation import check_network
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.privacy.statement import VALIDATION
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.errors import InputError, refuse_text_flags
from privateset.system.labelling import Modality
from privateset.system.method_options import PublishOptions, refuse_encoders

_CENTRING = "centring/"


def _untrained(setup: Setup, options: PublishOptions) -> Predictor:
    schema, classes = setup.schema, len(setup.schema.classes)
    name = options.arch.strip().lower() if isinstance(options.arch, str) else options.arch
    if schema.modality == Modality.TEXT:
        if not schema.labelling.columns:
            raise InputError("publish needs labels. Name their column with --label-column.")
        if name not in (None, PROBE, LORA):
            raise InputError(f"The data is text, so --arch must be {PROBE} or {LORA}, not {options.arch!r}.")
        refuse_encoders(options, "The data is text, and {} is for images. Name a text encoder with --model.")
        encoder = TextEncoder(options.model, setup.device, pooling=resumed_pooling(setup.stopped))
        if name != LORA:
            return predictors.EncoderHead(encoder, options.max_tokens or READ_TOKENS, classes)
        check_adapters(adapted := predictors.AdaptedEncoder(encoder, options.max_tokens or READ_TOKENS, classes))
        return adapted
    refuse_text_flags(**options.pick("model", "max_tokens"))
    if name == PROBE or (name is None and (options.encoder, options.encoder_size) != (None, None)):
        return predictors.ImageHead(load_encoders(options.encoder, options.encoder_size, setup.device), classes)
    refuse_encoders(options, "{} is for --arch probe. Use that, or leave it out.")
    if name in (None, SCATTERING):
        return predictors.ScatteringHead(schema.shape, classes, setup.device)
    arch = one_architecture(options.arch)
    with arch.wrapping_errors():
        check_network(arch, schema.shape, classes)
        return predictors.Network(arch, schema.shape, classes, setup.device)


class Publication(Method[PublishOptions]):
    """`validate()` gives the predictor's accuracy on public data, for the schedule that looks at it."""

    name, by_class, fact, supports_multi_label = "publish", False, "timetable", True
    validate: Callable[[], float] | None = None

    def __init__(self, setup: Setup, options: PublishOptions) -> None:
        super().__init__(setup, options)
        with seeded(setup.device, setup.seed, "network"):
            self.predictor = _untrained(setup, options)
        check_budget(options, self.predictor.defaults, setup.budget, setup.records)
        self._query, self.pretrained = partial(predictor_query, self.predictor), bool(self.predictor.models)
        with self.predictor.wrapping_errors():
            self.values = sum(weight.numel() for weight in self.predictor.weights().values())

    def flags(self) -> dict[str, Any]:
        chosen = self.options.pick(
            "schedule", "batching", "epochs", "batch_size", "sigma", "learning_rate", "max_tokens"
        )
        return chosen | self.predictor.flags() | {"arch": self.predictor.label}

    def encode(self, records: Any) -> Tensor:
        return self.predictor.convert(records)

    def rehearse(self) -> tuple[float, str]:
        setup, predictor, adapted = self.setup, self.predictor, self.predictor.name == LORA
        text = "An invented record has about as many words as a short question to a support desk."
        record = self.encode([text])[0] if adapted else invented(predictor.layout)
        count = 64 if adapted else self._query().micro_batch_size
        private_data = setup.stand_in(count, record, steps=2)
        with predictor.wrapping_errors():
            seconds = seconds_of(lambda: private_data.release(self._query(), "steps")[0])
        epochs, records = self.options.epochs or predictor.defaults.epochs, setup.records or 10_000
        work = f"{epochs:,} epochs over {'' if setup.records else 'each '}{records:,} records on {setup.device}"
        seconds *= records * epochs / count
        if isinstance(predictor, predictors.ImageHead):  # Encoding takes longer than training does.
            seconds += records * seconds_an_image(predictor.convert, setup.schema.shape, predictor.encoders[0])
        return seconds, work

    def choose(self, size: PublicSize, eps: float) -> Mapping[str, Any]:
        defaults, delta = self.predictor.defaults, self.setup.budget.delta
        if isinstance(self.predictor, predictors.ImageHead):  # With less noise, the weights can afford to go further.
            strength = signal(size, eps, delta, len(self.setup.schema.classes))
            defaults = replace(
                defaults,
                learning_rate_scale=defaults.learning_rate_scale * min(max(math.sqrt(strength / 300), 0.4), 2.5),
            )
        return asdict(epoch_plan(self.options, defaults, size.units, eps, delta))

    def adopt(self, chosen: Mapping[str, Any]) -> None:
        self._plan = recalled(EpochPlan, chosen)
        self.adaptive = self._plan.adaptive

    def plan(self, size: PublicSize, eps: float, delta: float) -> Mapping[str, Event]:
        return self._plan.events(eps, delta)

    def describe(self, private_data: PrivateData, size: PublicSize) -> str:
        plan, last = self._plan, self._plan.noise.at(self._plan.epochs - 1)
        falls = " or less" if plan.adaptive else f", falling to {last:.3g}" * (last < plan.sigma)
        return (
            f"{'at least ' * plan.adaptive}{plan.epochs:,} epochs of {'shuffled' if plan.shuffled else 'Poisson'} "
            f"batches of {size.units / plan.batches:,.0f}, with a noise multiplier of {plan.sigma:.3g}{falls}"
        )

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        plan, total, shown = self._plan, self._plan.epochs * self._plan.batches, 0.0
        centring = under(_CENTRING, state)
        trained = {name: value for name, value in state.items() if not name.startswith(_CENTRING)}
        if isinstance(self.predictor, predictors.ImageHead):
            for phase in () if trained else find_centre(private_data, plan, centring):
                state.update(prefixed(_CENTRING, centring))
                yield phase
            self.predictor.centre_on(centre_of(centring))
        self._epochs = epochs = Epochs(private_data, plan, self.predictor.network, self._query, self.validate, trained)
        with bar("Training", total, self.setup.progress, min(total, epochs.steps)) as progress:
            for phase in stepping(epochs, state):
                state.update(prefixed(_CENTRING, centring))
                yield phase
                if epochs.steps > total:  # An adaptive run goes on while its budget lasts.
                    progress.total = total = total + plan.batches
                if self.setup.progress and (epochs.steps > shown or epochs.steps == total):  # Accounting is slow.
                    shown = epochs.steps + total / 5
                    progress.set_postfix_str(
                        spent(private_data, phase, private_data.journal.charged(phase)), refresh=False
                    )
                progress.update()

    def finish(self, state: State, size: PublicSize) -> Result:
        predictor, paid = self.predictor, -(-self._epochs.steps // self._plan.batches)
        settings = predictor.settings() | asdict(self._plan) | {"epochs_run": paid, "bound": BOUND}
        public = {VALIDATION: "the data of --public-validation, which gets no protection"} if self.validate else {}
        return Result(settings, predictor=predictor, models=predictor.models, max_tokens=predictor.read, public=public)
