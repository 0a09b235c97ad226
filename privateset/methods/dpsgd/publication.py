"""The method of `publish`: a classifier that is trained with DP-SGD, in epochs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from privateset.methods.auditing import AUDIT_BATCH_SIZE, AUDIT_STEPS, AuditCase, AuditKit
from privateset.methods.dpsgd import centring
from privateset.methods.dpsgd.balance import RATES_PREFIX, LabelRates, class_offsets, events_for_rates
from privateset.methods.dpsgd.centring import Centring
from privateset.methods.dpsgd.classifiers import untrained_classifier
from privateset.methods.dpsgd.epochs import STEPS_TAKEN, EpochPlan, Epochs
from privateset.methods.dpsgd.planning import check_budget, epoch_plan
from privateset.methods.dpsgd.queries import BOUND, predictor_query
from privateset.methods.dpsgd.trainer import STEPS, Trainee, Trainer
from privateset.methods.invented import invented_pixels
from privateset.methods.method import Estimate, Method, MethodOutput, Setup, describe_spending
from privateset.methods.signal import WEAK_PRETRAINED_SIGNAL, UnitsNeeded, typical_signal, units_for_signal
from privateset.methods.state import State, Tensors, outside, restore_weights, run_loop, under
from privateset.models.encoders.images import seconds_per_image
from privateset.models.label_tasks import task_of
from privateset.models.predictors import AdaptedEncoder, ImageHead, Network, Predictor
from privateset.privacy.gradients import trainable
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.statement import VALIDATION
from privateset.system.bar import bar
from privateset.system.devices import seconds_of, seeded
from privateset.system.method_options import PublishOptions

WEIGHTS = "weights"  # The prefix of the trainable weights in the state.
ADAM_BETAS = (0.8, 0.99)

# With less noise, a probe's weights can afford to go further. Its learning rate follows the root of the signal over
# the usual one, between these factors.
USUAL_SIGNAL = 300
MIN_RATE_FACTOR = 0.4
MAX_RATE_FACTOR = 2.5

REHEARSAL_TEXT = "An invented record has about as many words as a short question to a support desk."
REHEARSAL_TEXTS = 64
QUOTED_RECORDS = 10_000  # The number of records is private, so unless it is declared the time is given for this many.
SPENDING_UPDATES = 5  # Accounting is slow, so the progress bar's ε is worked out about this many times in a run.


@dataclass(frozen=True)
class ValidationSet:
    """Public images or texts with their labels. They steer the `validation` schedule, and get no protection."""

    inputs: Tensor | Sequence[str]
    y: Tensor


def _trainable_weights(predictor: Predictor) -> nn.ParameterList:
    return nn.ParameterList(trainable(predictor.network).values())


def classifier_trainee(
    predictor: Predictor, plan: EpochPlan, device: torch.device, offsets: tuple[float, ...] = ()
) -> Trainee:
    """The predictor's trainable weights, under Adam. The `offsets` are added to its logits in the loss."""
    weights = _trainable_weights(predictor)
    optimiser = torch.optim.Adam(weights, plan.learning_rate, ADAM_BETAS, fused=device.type != "meta")
    return Trainee(WEIGHTS, weights, optimiser, lambda: predictor_query(predictor, offsets))


def _training_state(state: State) -> Tensors:
    """The state without what was measured before the training began. It is empty until then."""
    return outside(RATES_PREFIX, outside(centring.PREFIX, state))


class Publication(Method[PublishOptions, EpochPlan]):
    """The state holds the weights and Adam's moments, and any counts of labels and centre of the features."""

    name = "publish"
    plan_type = EpochPlan
    supports_multi_label = True

    def __init__(self, setup: Setup, options: PublishOptions, validation: ValidationSet | None = None) -> None:
        super().__init__(setup, options)
        with seeded(setup.device, setup.seed, "network"):
            self._predictor = untrained_classifier(setup, options)
        self.needs_class_sizes = not setup.schema.multi_label
        check_budget(options, self._predictor.defaults, setup.budget, setup.declared_units, self.needs_class_sizes)
        with self._predictor.wrapping_errors():
            self.learnt_values = sum(weight.numel() for weight in self._predictor.weights().values())
        if not isinstance(self._predictor, Network):  # A network that trains from scratch takes the images as they are.
            self.encoder = self._predictor.convert
        self._validation = validation
        self._validation_rows = None if validation is None else self._predictor.convert(validation.inputs)

    def flags(self) -> dict[str, Any]:
        names = ("schedule", "batching", "epochs", "batch_size", "sigma", "learning_rate", "max_tokens")
        return self.options.pick(*names) | self._predictor.flags() | {"arch": self._predictor.label}

    def units_needed(self) -> UnitsNeeded:
        if isinstance(self._predictor, ImageHead):
            return UnitsNeeded(units_for_signal(WEAK_PRETRAINED_SIGNAL, self.setup.budget))
        return super().units_needed()

    def plan(self, size: PublicSize, eps: float, delta: float) -> EpochPlan:
        defaults = self._predictor.defaults
        if isinstance(self._predictor, ImageHead):
            signal = typical_signal(size, eps, delta, len(self.setup.schema.classes))
            factor = min(max(math.sqrt(signal / USUAL_SIGNAL), MIN_RATE_FACTOR), MAX_RATE_FACTOR)
            defaults = replace(defaults, learning_rate_scale=defaults.learning_rate_scale * factor)
        plan = epoch_plan(self.options, defaults, size.units, eps, delta)
        if self.setup.schema.multi_label:
            return replace(plan, label_events=events_for_rates(plan.event_count))
        return replace(plan, class_offsets=class_offsets(size))

    def run(self, plan: EpochPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        offsets = plan.class_offsets
        if plan.label_events:
            rates = LabelRates.saved_in(state, len(private_data.classes))
            for phase in rates.measure(private_data, plan.label_events):
                state.update(rates.state())
                yield phase
            offsets = rates.offsets()
        if isinstance(self._predictor, ImageHead):
            yield from self._find_centre(plan, private_data, state)
            self._predictor.centre_on(Centring.saved_in(state).centre())
        yield from self._train(plan, offsets, private_data, state)

    def _find_centre(self, plan: EpochPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        if _training_state(state):
            return  # The training has begun, so the centre must stay as it is.
        has_begun = bool(under(centring.PREFIX, state))
        estimate = Centring.saved_in(state) if has_begun else Centring.initial(private_data.layout[0])
        state.update(estimate.state())
        for phase in estimate.measure(private_data, plan):
            state.update(estimate.state())
            yield phase

    def _train(
        self, plan: EpochPlan, offsets: tuple[float, ...], private_data: PrivateData, state: State
    ) -> Iterator[str]:
        checkpoint = _training_state(state)
        measured = {name: value for name, value in state.items() if name not in checkpoint}
        validate = None if self._validation is None else self._validation_accuracy
        epochs = Epochs(private_data, plan, validate, checkpoint)
        trainee = classifier_trainee(self._predictor, plan, private_data.device, offsets)
        trainer = Trainer(private_data, trainee, epochs, checkpoint)

        total_steps = plan.epochs * plan.batches
        accounted_until = 0.0
        with bar("Training", total_steps, self.setup.progress, min(total_steps, epochs.steps_taken)) as progress:
            for phase in run_loop(trainer, state, keep=measured):
                yield phase
                if epochs.steps_taken > total_steps:  # An adaptive run goes on while its budget lasts.
                    total_steps += plan.batches
                    progress.total = total_steps
                is_due = epochs.steps_taken > accounted_until or epochs.steps_taken == total_steps
                if self.setup.progress and is_due:
                    accounted_until = epochs.steps_taken + total_steps / SPENDING_UPDATES
                    spending = describe_spending(private_data, phase, private_data.journal.charged(phase))
                    progress.set_postfix_str(spending, refresh=False)
                progress.update()

    def _validation_accuracy(self) -> float:
        """Every process goes by the leader's figure, since round-off must not give two processes two schedules."""
        assert self._validation is not None
        assert self._validation_rows is not None
        y = self._validation.y
        predictions = task_of(y).predictions(self._predictor.logits(self._validation_rows))
        accuracy = float((predictions == y).float().mean())
        return self.setup.team.gather(accuracy)[0]

    def finish(self, plan: EpochPlan, state: State) -> MethodOutput:
        predictor = self._predictor
        restore_weights(WEIGHTS, _trainable_weights(predictor), state)
        if isinstance(predictor, ImageHead):
            predictor.centre_on(Centring.saved_in(state).centre())

        epochs_run = math.ceil(int(state[STEPS_TAKEN]) / plan.batches)
        settings = predictor.settings() | plan.to_json() | {"epochs_run": epochs_run, "bound": BOUND}
        public = {}
        if self._validation is not None:
            public[VALIDATION] = "the data of --public-validation, which gets no protection"
        return MethodOutput(
            settings, predictor=predictor, models=predictor.models, max_tokens=predictor.read, public=public
        )

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Time the gradients of one micro-batch. No plan is made, since fitting a schedule's noise can take seconds."""
        setup = self.setup
        predictor = self._predictor
        epochs = self.options.epochs or predictor.defaults.epochs
        records = setup.declared_units or QUOTED_RECORDS
        seconds = epochs * records * self._seconds_per_record()
        if isinstance(predictor, ImageHead):  # Encoding takes longer than training does.
            seconds += records * seconds_per_image(predictor.convert, setup.schema.shape, predictor.encoders[0])
        dataset = f"{records:,} records" if setup.declared_units else f"each {records:,} records"
        return Estimate(
            seconds, f"{epochs:,} epochs over {dataset} on {setup.device}", isinstance(predictor, ImageHead)
        )

    def _seconds_per_record(self) -> float:
        predictor = self._predictor
        if isinstance(predictor, AdaptedEncoder):
            record = predictor.convert([REHEARSAL_TEXT])[0]
            count = REHEARSAL_TEXTS
        else:
            record = invented_pixels(predictor.layout)
            count = predictor_query(predictor).micro_batch_size
        private_data = self.setup.stand_in(count, {STEPS: 2}, record)
        with predictor.wrapping_errors():
            return seconds_of(lambda: private_data.release(predictor_query(predictor), STEPS)[0]) / count

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        return AuditCase({"epochs": AUDIT_STEPS, "batch_size": AUDIT_BATCH_SIZE})
