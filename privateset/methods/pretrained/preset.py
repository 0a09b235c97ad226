"""`distill --preset pretrained` as a method: measure through the door, then synthesise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Self

from torch import Tensor

from privateset.methods.method import Method, Result, Setup, invented, sample_labels
from privateset.methods.pretrained.measuring import Measurement
from privateset.methods.pretrained.plan import HEAD, Allocation, allocate
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.synthesis import STEPS, Synthesis, SynthesisConfig, seconds_for
from privateset.methods.state import State, prefixed, recalled, under
from privateset.models.encoders.images import (
    ImageEncoder,
    flags_of,
    load_encoders,
    rows_of,
    seconds_an_image,
    settings_of,
)
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.bar import bar, in_words
from privateset.system.method_options import MatchingOptions

# It asks no query, and so is no phase of the ledger.
SYNTHESIS = "synthesis"
CHECKPOINTS = 20
ADVICE = "logistic regression on the features of a frozen pretrained network: README.md has the code"


class PretrainedMatching(Method[MatchingOptions]):
    name, fact, titles, pretrained, supports_multi_label = "distill", "recipe", {HEAD: "Measuring"}, True, True

    def __init__(self, setup: Setup, options: MatchingOptions, encoders: Sequence[ImageEncoder] = ()) -> None:
        super().__init__(setup, options)
        shape, self.labels = setup.schema.shape, sample_labels(len(setup.schema.classes), options.spc)
        self._encoders = encoders or load_encoders(options.encoder, options.encoder_size, setup.device)
        self._describer = Describer(self._encoders, shape)
        given = options.spc, options.steps or STEPS, options.prior, setup.seed
        self._order = SynthesisConfig(shape, self._describer.thumbnail, *given)
        self.values = self._order.values(len(setup.schema.classes))

    @classmethod
    def of_tasks(cls, setups: Sequence[Setup], options: MatchingOptions) -> list[Self]:
        first = cls(setups[0], options)
        return [first, *(cls(setup, options, first._encoders) for setup in setups[1:])]

    def flags(self) -> dict[str, Any]:
        return self.options.pick("preset", "spc", "prior") | flags_of(self._encoders) | {"steps": self._order.steps}

    def encode(self, records: Tensor) -> Tensor:
        return rows_of(self._describer, records, self._encoders[0])

    def choose(self, size: PublicSize, eps: float) -> Mapping[str, Any]:
        setup, schema = self.setup, self.setup.schema
        return asdict(allocate(size, len(schema.classes), eps, setup.budget.delta, setup.people, schema.multi_label))

    def adopt(self, chosen: Mapping[str, Any]) -> None:
        self._plan = recalled(Allocation, chosen)

    def plan(self, size: PublicSize, eps: float, delta: float) -> Mapping[str, Event]:
        return self._plan.events(eps, delta)

    def describe(self, private_data: PrivateData, size: PublicSize) -> str:
        queries, clusters = sum(private_data.event(phase).count for phase in self._plan.phases), self._plan.clusters
        return (
            f"{queries} queries of them all, for {clusters} cluster{'s' * (clusters > 1)} a class and a head on each "
            f"encoder; then {self._order.steps:,} steps of synthesis, which spend nothing"
        )

    def _measurement(self, state: State) -> Measurement:
        return Measurement(self._describer, self._plan, state, self.setup.seed)

    def run(self, private_data: PrivateData, state: State) -> Iterator[str]:
        measured = under("measured/", state)
        measurement = self._measurement(measured)
        for phase in measurement.run(private_data):
            state.update(prefixed("measured/", measured))
            yield phase
        self._statistics, steps = measurement.statistics(), self._order.steps
        self._synthesis = synthesis = Synthesis(self._statistics, self._encoders, self._order, under("made/", state))
        with bar("Synthesising", steps, self.setup.progress, synthesis.done) as progress:
            for _ in synthesis.run(private_data.team):
                progress.update()
                if synthesis.done % math.ceil(steps / CHECKPOINTS) == 0 or synthesis.done == steps:
                    state.update(prefixed("made/", synthesis.state()))
                    yield SYNTHESIS

    def _rehearsed(self, record: Tensor) -> Statistics:
        private_data, state = (
            self.setup.stand_in(2 * len(self.labels), record, **dict.fromkeys(self._plan.phases, 1)),
            State(),
        )
        measurement = self._measurement(state)
        list(measurement.run(private_data))
        return measurement.statistics()

    def duration(self, records_a_unit: float = 1) -> float:
        """Of the synthesis. The queries take seconds."""
        record = self.encode(invented(self.setup.schema.shape)[None])[0]
        return seconds_for(self._rehearsed(record), self._encoders, self._order)

    def rehearse(self) -> tuple[float, str]:
        setup = self.setup
        self.adopt(self.choose(setup.assumed_size, setup.budget.epsilon))
        seconds, each = self.duration(), seconds_an_image(self.encode, setup.schema.shape, self._encoders[0])
        work = f"{self._order.steps:,} steps of synthesis on {setup.device}"
        if setup.records and not setup.people:
            return seconds + each * setup.records, f"encoding {setup.records:,} images and {work}"
        return seconds, f"{work}, after {in_words(1000 * each)} for encoding each 1,000 images"

    def finish(self, state: State, size: PublicSize) -> Result:
        settings = {"preset": self.options.preset, **self._order.settings(), **settings_of(self._encoders)}
        settings |= {"allocation": asdict(self._plan)}
        found = Result(settings, self._synthesis.samples(), self._synthesis.labels, statistics=self._statistics.arrays)
        return replace(found, models=[encoder.label for encoder in self._encoders], advice=ADVICE)
