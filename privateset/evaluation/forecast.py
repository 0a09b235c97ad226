"""What a teacher would score at several ε, from trial runs on the real records. It is as private as those.

A trial runs the method's own queries, with their noise, on some of the units, and scores the teacher on others. What a
teacher learns follows from its units times μ. So a trial on a part of the units gets a μ that is larger in proportion.
"""

import math
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Protocol

import torch
from torch import Tensor

from privateset.datasets.copies import class_sizes
from privateset.datasets.records.identity import owners
from privateset.evaluation.metrics import Tally, metrics_for
from privateset.evaluation.scoring import by_volume, sample_deviation
from privateset.methods.method import Setup
from privateset.methods.plan import Plan
from privateset.methods.state import State
from privateset.models.probe import Probe
from privateset.privacy.accounting import gaussian_signal, unsampled_epsilon
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Records
from privateset.privacy.size import HISTOGRAM_SHARE, PublicSize, size_share
from privateset.privacy.stages import Budget, Event, epsilon_to_json
from privateset.privacy.statement import WEAK_EPSILON
from privateset.system.bar import bar
from privateset.system.errors import InputError

# Each round holds out another of so many parts of the units.
FOLDS = 5
MIN_UNITS = 2 * FOLDS
# Rounds go on while the next would end within this time, but there are never fewer than this.
ROUNDS_SECONDS = 14
MIN_ROUNDS = 2
# These bound a trial's time. Words only hint at where a teacher should start, so a text's opening will do for them.
MAX_TRIAL_RECORDS = 2500
MAX_TESTED_RECORDS = 3000
MAX_TRIAL_CHARACTERS = 200_000
MAX_BASELINE_RECORDS = 8000
BASELINE_UPDATES = 100

# A class fails if it scores under this, or under this much more than guessing would.
PASS_MARK = 50
MIN_GAIN = 10
# To find what would mend a class, μ is doubled up to so many times.
MAX_DOUBLINGS = 3


class TeacherMethod(Protocol):
    """The part of a method that trains its teacher."""

    setup: Setup

    def plan(self, size: PublicSize, eps: float, delta: float) -> Plan: ...

    def run(self, plan: Any, private_data: PrivateData, state: State) -> Iterator[str]: ...

    def teacher(self, plan: Any, state: State) -> Mapping[str, Tensor]:
        """The weights of a linear layer on `teacher_inputs`."""

    def teacher_inputs(self, rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class _Fold:
    """The rows of the records that one round trains on, in a random order of their units, and of those it tests."""

    train: Tensor
    test: Tensor


@dataclass
class _Level:
    """One budget, with the plan and the events of its trials, and the scores of those that have run."""

    epsilon: float
    signal: float
    plan: Plan
    events: Mapping[str, Event]
    tallies: list[Tally] = field(default_factory=list)

    @property
    def per_class(self) -> dict[str, float]:
        return _mean_by_class(self.tallies)


def _mean_by_class(tallies: Sequence[Tally]) -> dict[str, float]:
    names = dict.fromkeys(name for tally in tallies for name in tally.per_class)
    return {name: statistics.fmean(t.per_class[name] for t in tallies if name in t.per_class) for name in names}


def _epsilon_of(signal: float, delta: float) -> float:
    """Undo `gaussian_signal`."""
    if math.isinf(signal):
        return math.inf
    return unsampled_epsilon([Event("gaussian", 1 / signal, 1.0, 1)], delta)


def _folds(records: Records, seed: int) -> list[_Fold]:
    place_of_unit = torch.randperm(records.units, generator=torch.Generator().manual_seed(seed % 2**64))
    places, rows = place_of_unit[owners(records)].sort(stable=True)
    parts = [rows[places % FOLDS == fold] for fold in range(FOLDS)]
    tested = MAX_TESTED_RECORDS // records.slices * records.slices
    return [_Fold(torch.cat(parts[fold + 1 :] + parts[:fold]), parts[fold][:tested]) for fold in range(FOLDS)]


def _trial_records(records: Records, rows: Tensor) -> Records:
    owner = None if records.owner is None else records.owner[rows].unique(return_inverse=True)[1]
    characters = MAX_TRIAL_CHARACTERS // len(rows)
    texts = [records.texts[row][:characters] for row in rows.tolist()] if records.texts else ()
    return replace(records, x=records.x[rows], y=records.y[rows], owner=owner, texts=texts)


class Forecast:
    """Trials of `method` on `records`, which are encoded already."""

    def __init__(self, method: TeacherMethod, records: Records, declared_units: int | None) -> None:
        if records.units < MIN_UNITS:
            raise InputError(f"A forecast needs at least {MIN_UNITS} units, and there are {records.units}.")
        self._method = method
        self._records = records
        self._delta = method.setup.budget.delta
        self._size_share = size_share(declared_units, by_class=True)
        self._folds = _folds(records, method.setup.seed)
        self._trial_sets = [_trial_records(records, fold.train[:MAX_TRIAL_RECORDS]) for fold in self._folds]
        self._part = statistics.fmean(trial_set.units for trial_set in self._trial_sets) / records.units

    def _level(self, epsilon: float) -> _Level:
        signal = gaussian_signal(epsilon * (1 - self._size_share), self._delta)
        trial_epsilon = _epsilon_of(signal / self._part, self._delta)
        by_class = tuple(max(1, self._part * units) for units in class_sizes(self._records))
        size = PublicSize(self._part * self._records.units, by_class, self._part / (HISTOGRAM_SHARE * epsilon))
        plan = self._method.plan(size, trial_epsilon, self._delta)
        return _Level(epsilon, signal, plan, plan.events(trial_epsilon, self._delta))

    def _tally(self, logits: Tensor, rows: Tensor) -> Tally:
        slices = self._records.slices
        truth = self._records.y[rows][::slices]
        return metrics_for(truth).tally([by_volume(logits, slices)], truth, self._records.classes)

    def _try(self, level: _Level, fold: int) -> None:
        """Nothing here is released, so the trial's budget has no limit."""
        private_data = PrivateData(self._trial_sets[fold], Budget(math.inf, self._delta), self._method.setup.device)
        private_data.plan(math.inf, self._delta, level.events)
        state = State()
        for _ in self._method.run(level.plan, private_data, state):
            pass
        teacher = self._method.teacher(level.plan, state)
        rows = self._folds[fold].test
        logits = self._method.teacher_inputs(self._records.x[rows]) @ teacher["head.weight"].T + teacher["head.bias"]
        level.tallies.append(self._tally(logits, rows))

    def _run_rounds(self, levels: Sequence[_Level]) -> int:
        """Try every level on one fold after another, and return the number of rounds."""
        began = time.perf_counter()
        with bar("Forecasting", MIN_ROUNDS * len(levels), self._method.setup.progress) as progress:
            for rounds in count(1):
                progress.total = max(rounds, MIN_ROUNDS) * len(levels)
                for level in levels:
                    self._try(level, (rounds - 1) % FOLDS)
                    progress.update()
                next_would_end = (time.perf_counter() - began) * (rounds + 1) / rounds
                if rounds == FOLDS or (rounds >= MIN_ROUNDS and next_would_end > ROUNDS_SECONDS):
                    break
        return rounds

    def _without_noise(self, fold: _Fold) -> Tally:
        """Logistic regression on the teacher's own inputs."""
        rows = fold.train[:MAX_BASELINE_RECORDS]
        inputs = self._method.teacher_inputs(self._records.x[rows])
        spread = (inputs - inputs.mean(0)).norm(dim=1).mean().clamp(min=1e-6)
        probe = Probe.fitted(inputs / spread, self._records.y[rows], len(self._records.classes), BASELINE_UPDATES)
        return self._tally(probe(self._method.teacher_inputs(self._records.x[fold.test]) / spread), fold.test)

    def _failing(self, per_class: Mapping[str, float]) -> list[str]:
        """A class of which no record was tested is too small to pass."""
        guessing = 50 if self._records.schema.multi_label else 100 / len(self._records.classes)
        mark = max(PASS_MARK, guessing + MIN_GAIN)
        return [name for name in self._records.classes if per_class.get(name, 0) < mark]

    def _stronger_levels(self, strongest: _Level, hopeless: Sequence[str]) -> list[_Level]:
        """Levels past those that were asked for, for as long as they might mend a class."""
        levels = [strongest]
        while len(levels) <= MAX_DOUBLINGS and math.isfinite(levels[-1].signal):
            if set(self._failing(levels[-1].per_class)) <= set(hopeless):
                break
            levels.append(self._level(float(f"{_epsilon_of(2 * levels[-1].signal, self._delta):.2g}")))
            self._try(levels[-1], fold=0)
        return levels[1:]

    def _remedy(self, name: str, level: _Level, levels: Sequence[_Level]) -> dict[str, Any]:
        """The least ε that was tried and mends a class, unless it is weak, and the units that would do as much."""
        remedy: dict[str, Any] = {"class": name, "epsilon": None, "units": None}
        for stronger in levels:
            if level.signal < stronger.signal < math.inf and name not in self._failing(stronger.per_class):
                units = self._records.units * stronger.signal / level.signal
                remedy["units"] = int(float(f"{units:.2g}"))
                remedy["epsilon"] = stronger.epsilon if stronger.epsilon < WEAK_EPSILON else None
                break
        return remedy

    def _entry(self, level: _Level, levels: Sequence[_Level]) -> dict[str, Any]:
        per_class = level.per_class
        return {
            "epsilon": epsilon_to_json(level.epsilon),
            "teacher": statistics.fmean(per_class.values()),
            "spread": sample_deviation([statistics.fmean(tally.per_class.values()) for tally in level.tallies]),
            "accuracy": statistics.fmean(tally.accuracies[0] for tally in level.tallies),
            "per_class": {name: per_class[name] for name in self._records.classes if name in per_class},
            "failing": [self._remedy(name, level, levels) for name in self._failing(per_class)],
        }

    @torch.no_grad()
    def at(self, epsilons: Sequence[float]) -> dict[str, Any]:
        """The forecast's entries in what `inspect --json` prints."""
        levels = [self._level(epsilon) for epsilon in sorted(set(epsilons))]
        rounds = self._run_rounds(levels)
        without_noise = [self._without_noise(fold) for fold in self._folds[:rounds]]
        all_real = _mean_by_class(without_noise)
        all_levels = levels + self._stronger_levels(levels[-1], hopeless=self._failing(all_real))
        every_row = torch.arange(len(self._records.y))
        majority = self._tally(torch.zeros(len(every_row), len(self._records.classes)), every_row).majority
        return {
            "forecast": [self._entry(level, all_levels) for level in levels],
            "forecast_trials": rounds,
            "all_real": statistics.fmean(all_real.values()),
            "all_real_accuracy": statistics.fmean(tally.accuracies[0] for tally in without_noise),
            "all_real_per_class": all_real,
            "majority": majority,
        }
