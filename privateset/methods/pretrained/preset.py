"""`distill --preset pretrained`: `run` measures the records' statistics, and `finish` makes images from those."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

from torch import Tensor

from privateset.methods.auditing import AuditCase, AuditKit
from privateset.methods.distillation import Distillation
from privateset.methods.invented import invented_pixels
from privateset.methods.labels import balanced_labels
from privateset.methods.method import UNFINISHED_SAMPLES, Estimate, MethodOutput, Setup
from privateset.methods.pretrained.measuring import Measurement
from privateset.methods.pretrained.plan import HEAD, PretrainedPlan, pretrained_plan
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import DEFAULT_STEPS, Synthesis, SynthesisConfig
from privateset.methods.pretrained.teacher import teacher_weights
from privateset.methods.resynthesis import KeepsStatistics, StoredRun, SynthesisRequest, reading_statistics
from privateset.methods.signal import WEAK_PRETRAINED_SIGNAL, UnitsNeeded, units_for_signal
from privateset.methods.state import State, Tensors, prefixed, under
from privateset.models.encoders import images
from privateset.models.encoders.images import ImageEncoder
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.bar import bar, in_words
from privateset.system.errors import check_whole
from privateset.system.memory import needing_memory
from privateset.system.method_options import MatchingOptions
from privateset.system.options import MAX_SIDE, MIN_SIDE
from privateset.system.processes import Team

# The prefixes in the state of the measuring and of the synthesis.
MEASURED = "measured/"
SYNTHESIS = "synthesis/"
SYNTHESIS_CHECKPOINTS = 20
MEMORY_PER_VALUE = 16  # In bytes: a float32 with its gradient and Adam's two moments.
DISK_PER_PIXEL = 8  # In bytes: a float32, and as much again for the rest of the release.
ADVICE = "logistic regression on the features of a frozen pretrained network: README.md has the code"

_log = logging.getLogger("privateset")


def make_images(
    statistics: Statistics,
    encoders: Sequence[ImageEncoder],
    config: SynthesisConfig,
    state: State,
    team: Team,
    show_progress: bool,
) -> MethodOutput:
    """Synthesise the samples, going on from `state` and saving to it. Both `finish` and `synthesise` do this."""
    synthesis = Synthesis(statistics, encoders, config, under(SYNTHESIS, state))
    steps_per_checkpoint = math.ceil(config.steps / SYNTHESIS_CHECKPOINTS)
    with bar("Synthesising", config.steps, show_progress, synthesis.steps_done) as progress:
        for steps_done in synthesis.run(team):
            progress.update()
            if steps_done % steps_per_checkpoint == 0 or steps_done == config.steps:
                state.update(prefixed(SYNTHESIS, synthesis.state()))
                state.save()
    return MethodOutput(
        config.settings(),
        synthesis.samples(),
        synthesis.labels,
        statistics=statistics.arrays,
        teacher=teacher_weights(statistics, len(encoders)),
    )


def _requested_config(runs: Sequence[StoredRun], request: SynthesisRequest) -> SynthesisConfig:
    """What `synthesise` is asked to make. The size and the prior are by default those of the release."""
    first = runs[0]
    prior = request.prior or first.settings["prior"]
    options = MatchingOptions.of({"spc": request.spc, "steps": request.steps, "prior": prior})
    balanced_labels(sum(len(run.classes) for run in runs), options.spc)  # Refuses too many samples.

    channels, *stored_sides = first.sample_shape
    sides: Sequence[object]
    if request.size is None:
        sides = stored_sides
    elif isinstance(request.size, list | tuple) and len(request.size) == 2:
        sides = request.size
    else:
        sides = [request.size, request.size]
    height, width = (check_whole("--size", side, MIN_SIDE, MAX_SIDE) for side in sides)
    return SynthesisConfig(
        shape=(channels, height, width),
        thumbnail=tuple(first.settings["thumbnail"]),
        spc=options.spc,
        steps=options.steps or DEFAULT_STEPS,
        prior=options.prior,
        seed=request.seed,
    )


class PretrainedMatching(Distillation[MatchingOptions, PretrainedPlan], KeepsStatistics):
    """`encoders` are given if they are loaded already."""

    plan_type = PretrainedPlan
    titles: ClassVar = {HEAD: "Measuring"}
    supports_multi_label = True
    has_teacher_first = True

    def __init__(self, setup: Setup, options: MatchingOptions, encoders: Sequence[ImageEncoder] = ()) -> None:
        super().__init__(setup, options)
        self._encoders = encoders or images.load_encoders(options.encoder, options.encoder_size, setup.device)
        self._describer = Describer(self._encoders, setup.schema.shape)
        self._config = SynthesisConfig(
            shape=setup.schema.shape,
            thumbnail=self._describer.thumbnail,
            spc=options.spc,
            steps=options.steps or DEFAULT_STEPS,
            prior=options.prior,
            seed=setup.seed,
        )
        self.encoder = self._describer
        self.learnt_values = self._config.learnt_values(len(setup.schema.classes))

    @classmethod
    def for_tasks(cls, setups: Sequence[Setup], options: MatchingOptions) -> list[Self]:
        encoders = images.load_encoders(options.encoder, options.encoder_size, setups[0].device)
        return [cls(setup, options, encoders) for setup in setups]

    def flags(self) -> dict[str, Any]:
        flags = self.options.pick("preset", "spc", "prior") | images.flags_of(self._encoders)
        return flags | {"steps": self._config.steps}

    def units_needed(self) -> UnitsNeeded:
        return UnitsNeeded(units_for_signal(WEAK_PRETRAINED_SIGNAL, self.setup.budget))

    def plan(self, size: PublicSize, eps: float, delta: float) -> PretrainedPlan:
        return pretrained_plan(self.setup, size, eps, delta, self._config.steps)

    def _measurement(self, plan: PretrainedPlan, state: State) -> Measurement:
        return Measurement(self._describer, plan, self.setup.seed, under(MEASURED, state), self.setup.schema.ordered)

    def run(self, plan: PretrainedPlan, private_data: PrivateData, state: State) -> Iterator[str]:
        measurement = self._measurement(plan, state)
        for phase in measurement.run(private_data):
            state.update(prefixed(MEASURED, measurement.state()))
            yield phase

    def teacher(self, plan: PretrainedPlan, state: State) -> Tensors:
        return teacher_weights(self._measurement(plan, state).statistics(), len(self._encoders))

    def teacher_inputs(self, rows: Tensor) -> Tensor:
        """The encoders' features, joined and of length 1."""
        return rows[:, : sum(encoder.width for encoder in self._encoders)] / len(self._encoders) ** 0.5

    @property
    def _config_to_make(self) -> SynthesisConfig:
        """With no step, the samples are their enlarged thumbnails."""
        return replace(self._config, steps=0) if self.setup.teacher_only else self._config

    def finish(self, plan: PretrainedPlan, state: State) -> MethodOutput:
        statistics = self._measurement(plan, state).statistics()
        if self.setup.hides_shares:
            statistics = statistics.without_shares(len(self._encoders))
        if self.setup.teacher_only:
            output = make_images(statistics, self._encoders, self._config_to_make, State(), Team(), show_progress=False)
            output = replace(output, warnings=[UNFINISHED_SAMPLES])
        else:
            output = make_images(statistics, self._encoders, self._config, state, self.setup.team, self.setup.progress)
        settings = {
            "preset": self.options.preset,
            **output.settings,
            **images.settings_of(self._encoders),
            "allocation": plan.allocation(),
        }
        return replace(output, settings=settings, models=[encoder.label for encoder in self._encoders], advice=ADVICE)

    def rehearse(self, size: PublicSize, records_per_unit: float = 1) -> Estimate:
        """Try each query, and time the encoding and the synthesis. The queries themselves take only seconds."""
        setup = self.setup
        plan = self.plan(size, setup.budget.epsilon, setup.budget.delta)
        record = self._describer(invented_pixels(setup.schema.shape)[None])[0]
        private_data = setup.stand_in(2 * len(self.labels), dict.fromkeys(plan.phases, 1), record)
        measurement = self._measurement(plan, State())
        list(measurement.run(private_data))

        config = self._config_to_make
        seconds = Synthesis(measurement.statistics(), self._encoders, config, {}).estimated_seconds()
        seconds_per_image = images.seconds_per_image(self._describer, setup.schema.shape, self._encoders[0])
        work = f"{config.steps:,} steps of synthesis on {setup.device}"
        if setup.declared_units and not setup.has_people:
            seconds += seconds_per_image * setup.declared_units
            return Estimate(seconds, f"encoding {setup.declared_units:,} images and {work}", includes_encoding=True)
        return Estimate(seconds, f"{work}, after {in_words(1000 * seconds_per_image)} for encoding each 1,000 images")

    @classmethod
    def audit_case(cls, kit: AuditKit) -> AuditCase:
        return AuditCase({"spc": 1, "steps": 1, "encoder": kit.image_encoder(), "encoder_size": 16})

    @classmethod
    def output_bytes(cls, runs: Sequence[StoredRun], request: SynthesisRequest) -> int:
        config = _requested_config(runs, request)
        samples = config.spc * sum(len(run.classes) for run in runs)
        return DISK_PER_PIXEL * samples * math.prod(config.shape)

    @classmethod
    def synthesise(cls, runs: Sequence[StoredRun], request: SynthesisRequest) -> list[MethodOutput]:
        with reading_statistics():
            by_run = [Statistics.of(run.statistics, run.settings, len(run.classes)) for run in runs]
        config = _requested_config(runs, request)
        encoders = images.load_recorded(runs[0].settings, request.encoder, request.device)

        memory = MEMORY_PER_VALUE * config.learnt_values(sum(len(run.classes) for run in runs))
        with needing_memory("This synthesis", "Use a smaller --spc or --size.", memory):
            seconds = len(runs) * Synthesis(by_run[0], encoders, config, {}).estimated_seconds()
            _log.info(
                f"Estimated time: {in_words(seconds)} for {config.steps:,} steps on {request.device}. "
                "It spends nothing."
            )
            return [
                make_images(statistics, encoders, config, State(), Team(), request.progress) for statistics in by_run
            ]
