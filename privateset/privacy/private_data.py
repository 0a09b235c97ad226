"""The one door. A method holds a `PrivateData`, never a record, and everything that it gets back is public."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from privateset.privacy import accounting
from privateset.privacy.clipping import ClippedSum, key_weights
from privateset.privacy.journal import Journal
from privateset.privacy.noise import Ahead, Source, add_noise
from privateset.privacy.query import KeyQuery, Query, packed
from privateset.privacy.records import Encoder as Encoder
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget, Event, Stage, total
from privateset.system.devices import full_precision, seeded
from privateset.system.errors import is_out_of_memory
from privateset.system.processes import Team


class OverspendError(RuntimeError):
    """A method asked for more than its plan or its budget allows."""


def block_of(steps: int) -> int:
    """How many of a run's steps to pay for at once. About 2% keeps both the disk writes and a crash's loss small."""
    return min(max(1, steps // 50), 100)


def _scope(name: str, labels: Sequence[int]) -> str:
    return f"{name} {','.join(map(str, labels))}/"


class PrivateData:
    """The records, the ledger and the only noise source.

    All that `release` returns is together (ε, δ)-differentially private within `budget`, for adding or removing one
    unit. `classes` and `layout`, the shape of a record, are public by assumption.
    """

    def __init__(
        self,
        records: Records,
        budget: Budget,
        device: torch.device,
        journal: Journal | None = None,
        source: Source | None = None,
        team: Team | None = None,
    ) -> None:
        self.classes, self.layout = records.classes, tuple(records.x.shape[1:])
        self.budget, self.device = budget, device
        self.journal = journal or Journal()
        self._records = records.on(device)
        self._source, self._team = source or (Source() if device.type == "cpu" else Ahead()), team or Team()
        # Tiles are cut to this fraction of what a query asks for, once the device has run out of memory.
        self._shrink = 1
        # Draws paid for and not yet made. A crash loses them, and they stay spent.
        self._prepaid: Counter[str] = Counter()
        # For each phase, the batches that its shuffled epoch has yet to serve. They never leave this object.
        self._batches: dict[str, list[Tensor]] = {}
        # A task's door knows only the phases whose names start with this.
        self._scope = ""

    @property
    def team(self) -> Team:
        """For sharing out public work."""
        return self._team

    @property
    def shape(self) -> tuple[int, int, int]:
        """The layout of an image."""
        return self._records.shape

    def left_of(self, epsilon: float) -> float:
        """What the stages so far leave of `epsilon`, rounded so that they and it never add up to more."""
        if math.isinf(epsilon):
            return epsilon
        planned = [stage.epsilon for stage in self.journal.stages]
        left = epsilon - math.fsum(planned)
        while math.fsum([*planned, left]) > epsilon:
            left = math.nextafter(left, -math.inf)
        return left

    def _add(self, stage: Stage, phases: list[str]) -> None:
        if self._scope:
            raise OverspendError("a task's door cannot plan")
        spent_epsilon, spent_delta = total([*self.journal.stages, stage])
        if spent_epsilon > self.budget.epsilon or spent_delta > self.budget.delta:
            raise OverspendError(f"({stage.epsilon}, {stage.delta}) does not fit in what is left of {self.budget}")
        if not stage.is_filter and not accounting.within_budget(stage):
            raise OverspendError(f"the events cost more than their stage's budget: {stage}")
        self.journal.add(stage, phases)

    def plan(self, epsilon: float, delta: float, phases: Mapping[str, Event], adaptive: bool = False) -> None:
        """Fix a stage before any of its queries: its budget, and each phase's noise, sampling rate and count.

        An `adaptive` stage is a filter. Its phases are a menu whose counts are only limits, and the door refuses
        the first charge that the budget cannot pay.
        """
        if any("/" in name for name in phases):
            raise ValueError("only a task's phases have a / in their names")
        stage = Stage(epsilon, delta, "pld" if delta else "pure", (tuple(phases.values()),))
        self._add(accounting.as_filter(stage) if adaptive else stage, list(phases))

    def plan_tasks(
        self,
        name: str,
        epsilon: float,
        delta: float,
        tasks: Sequence[Sequence[int]],
        phases: Callable[[int, float], Mapping[str, Event]],
    ) -> None:
        """Fix one stage for tasks with no class in common. `phases(task, ε)` gives events that spend (ε, delta).

        A record is in one task, so each task is a branch with the whole budget. A person may be in all of them,
        so with people the tasks are one branch and share it, whatever the data shows.
        """
        labels = [label for task in tasks for label in task]
        if sorted(set(labels) & set(range(len(self.classes)))) != sorted(labels):
            raise OverspendError(f"the tasks must be disjoint sets of classes: {tasks}")
        people = self._records.owner is not None
        each = accounting.share_of(epsilon, delta, len(tasks)) if people else epsilon
        while True:
            plans = [phases(index, each) for index in range(len(tasks))]
            branches = tuple(tuple(plan.values()) for plan in plans)
            stage = Stage(epsilon, delta, "pld", (sum(branches, ()),) if people else branches)
            if not people or accounting.within_budget(stage):
                break
            each *= 0.95
        names = [_scope(name, task) + phase for task, plan in zip(tasks, plans, strict=True) for phase in plan]
        self._add(stage, names)

    def has_tasks(self, name: str) -> bool:
        """Whether `plan_tasks` has been called with this name, perhaps by a run that was stopped."""
        return any(phase.startswith(f"{name} ") and "/" in phase for phase in self.journal)

    def task(self, name: str, labels: Sequence[int], encoder: Encoder | None = None) -> "PrivateData":
        """A door on one task of `plan_tasks`: only its records, encoded and relabelled from 0, and its phases."""
        if self._scope:
            raise OverspendError("a task has no tasks")
        records = self._records.of_classes(labels)
        records = records.encoded(encoder) if encoder else records
        private_data = PrivateData(records, self.budget, self.device, self.journal, self._source, self._team)
        private_data._scope = _scope(name, labels)
        return private_data

    def _named(self, phase: str) -> str:
        """The phase's name in the journal. Only a task's own door can name that task's phases."""
        if "/" in phase:
            raise OverspendError(f"{phase!r} belongs to a task")
        return self._scope + phase

    def planned(self, phase: str) -> bool:
        return self._named(phase) in self.journal

    def event(self, phase: str) -> Event:
        return self.journal.event(self._named(phase))

    def used(self, phase: str) -> int:
        """How many of the phase's draws are made or lost."""
        return self.journal.charged(self._named(phase)) - self._prepaid[phase]

    def remaining(self, phase: str) -> int:
        return self.event(phase).count - self.used(phase)

    def prepaid(self, phase: str) -> int:
        """How many draws are left before the next charge. At zero, a checkpoint loses nothing."""
        return self._prepaid[phase] + len(self._batches.get(phase, ()))

    def affords(self, phase: str, count: int) -> bool:
        """Whether so many more of the phase's events can be charged."""
        if not self.planned(phase):
            return False
        charged = self.journal.charged(self._named(phase)) + count
        _, stage, events = self.journal.so_far(self._named(phase), charged)
        filtered = stage.is_filter and not accounting.within_budget(replace(stage, branches=(tuple(events),)))
        return count > 0 and charged <= self.event(phase).count and not filtered

    def _charge(self, phase: str, count: int) -> None:
        if not self.affords(phase, count):
            raise OverspendError(f"the plan has no further query for {phase!r}")
        self.journal.charge(self._named(phase), count)

    def prepay(self, phase: str, count: int) -> None:
        """Pay for so many queries now. Otherwise `release` pays, a block at a time."""
        self._charge(phase, count)
        self._prepaid[phase] += count

    def shuffle(self, phase: str, batches: int) -> None:
        """Pay for an epoch, and put each unit in one of its batches. The phase's next queries get one batch each.

        A unit is in one query alone, so the epoch costs one event over everyone, with no credit for sampling.
        """
        if self.planned(phase) and self.event(phase).sample_rate < 1:
            raise OverspendError(f"{phase!r} is planned for Poisson batches, and shuffled ones would cost more")
        self._charge(phase, 1)
        self._batches[phase] = self._source.partition(self._records.units, batches)

    def spent_by(self, phase: str, count: int) -> float:
        """A quick upper bound on the ε that this door's units have spent, once `phase` has made `count` draws."""
        earlier, stage, events = self.journal.so_far(self._named(phase), count)
        if stage.is_filter:
            return total(earlier)[0] + accounting.stage_epsilon(replace(stage, branches=(tuple(events),)))
        return total(earlier)[0] + accounting.rough_epsilon(
            events, stage.delta - accounting.threshold_delta(events), stage.epsilon
        )

    def release(self, query: Query | KeyQuery, phase: str) -> tuple[Tensor, ...]:
        """Charge, sample units, clip each one's vectors, sum and add noise. Returns one float64 sum a part."""
        if not self.planned(phase):
            raise OverspendError(f"the plan has no query for {phase!r}")
        event = self.event(phase)
        if query.mechanism != event.mechanism:
            raise OverspendError(f"{phase!r} is planned for {event.mechanism} queries")
        if isinstance(query, KeyQuery) != bool(event.most_keys):
            raise OverspendError(f"only a histogram of keys has a threshold, and {phase!r} is planned otherwise")
        if not self.prepaid(phase):
            self.prepay(phase, min(block_of(event.count), self.remaining(phase)))
        if self._batches.get(phase):
            chosen = self._batches[phase].pop()
        else:
            self._prepaid[phase] -= 1
            chosen = self._source.poisson(self._records.units, event.sample_rate)
        if isinstance(query, KeyQuery):
            return self._passing(query, event, chosen)

        answers = []
        for part, exact in zip(query.parts, self._clipped_sums(query, chosen), strict=True):
            exact = self._team.add(exact)
            if self._team.leads:
                share = math.sqrt(part.share) if event.mechanism == "gaussian" else part.share
                noised = add_noise(exact, event.mechanism, event.noise_multiplier * part.bound / share, self._source)
            else:
                noised = torch.zeros_like(exact)
            answers.append(self._team.share(noised))
        return tuple(answers)

    def _passing(self, query: KeyQuery, event: Event, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Sorted, since the order in which keys were met depends on the records."""
        units = ((key for text in texts for key in query.keys(text)) for texts in self._records.texts_of(chosen))
        weights, passing = sum(self._team.gather(key_weights(units, event.most_keys)), Counter[str]()), {}
        if weights and self._team.leads:
            keys = sorted(weights)
            exact = torch.tensor([weights[key] for key in keys], dtype=torch.float64)
            noised = add_noise(exact, event.mechanism, event.noise_multiplier, self._source).tolist()
            passing = {key: weight for key, weight in zip(keys, noised, strict=True) if weight > event.threshold}
        passing = self._team.gather(passing)[0]
        return packed(list(passing)), torch.tensor(list(passing.values()), dtype=torch.float64)

    def agree(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the leader's values of these public tensors. On unlike processors they drift apart."""
        for tensor in tensors if self._team.size > 1 else ():
            tensor.data.copy_(self._team.share(tensor.detach().contiguous()))

    def _clipped_sums(self, query: Query, chosen: Tensor) -> list[Tensor]:
        """Out of memory, the same batch is taken again in smaller tiles."""
        while True:
            micro_batch_size = max(1, query.micro_batch_size // self._shrink)
            try:
                return self._in_tiles(replace(query, micro_batch_size=micro_batch_size), chosen)
            except (RuntimeError, MemoryError) as error:
                if micro_batch_size == 1 or not is_out_of_memory(error):
                    raise
                self._shrink *= 2

    def _in_tiles(self, query: Query, chosen: Tensor) -> list[Tensor]:
        sums = [ClippedSum(part, query.mechanism, self.device) for part in query.parts]
        # The generators are put back afterwards, so that not even a faulty query can leave the batch's size in them.
        with torch.no_grad(), seeded(self.device, "query"), full_precision(self.device):
            for units in self._records.micro_batches(chosen, query.micro_batch_size):
                in_pieces = self._records.exceeds(units, query.micro_batch_size)
                for batch, owner in self._records.batches(units, query.micro_batch_size, self.device):
                    for running, vectors in zip(sums, query.vectors(batch), strict=True):
                        if in_pieces:
                            running.add_piece(vectors)
                        else:
                            running.add_units(vectors, owner, len(units))
                for running in sums:
                    running.close_unit()
        return [running.total for running in sums]


def stand_in(
    record: Tensor,
    classes: tuple[str, ...],
    count: int,
    device: torch.device,
    phases: Mapping[str, int],
    multi_label: bool = False,
) -> PrivateData:
    """A door on `count` copies of an invented record, with so many noiseless queries planned for each phase.

    It is for trying and timing a method without touching the real records.
    """
    y = torch.arange(count) % len(classes)
    y = torch.eye(len(classes))[y].long() if multi_label else y
    records = Records(record.expand(count, *record.shape), y, classes, texts=["An invented text."] * count)
    data = PrivateData(records, Budget(math.inf, 1e-5), device)
    data.plan(math.inf, 1e-5, {phase: Event("gaussian", 0.0, 1.0, queries) for phase, queries in phases.items()})
    return data
