"""The one way to the records. A method holds a `PrivateData`, never a record, and all that it gets back is public.

A method first plans a stage, whose events each have a name: their *phase*. It then asks queries in those phases.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from privateset.privacy import accounting
from privateset.privacy.clipping import ClippedSum, key_weights
from privateset.privacy.journal import Journal
from privateset.privacy.noise import PrefetchingSource, Source, add_noise
from privateset.privacy.query import KeyQuery, Part, Query, packed
from privateset.privacy.records import Encoder as Encoder
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget, Event, Stage, total
from privateset.system.devices import full_precision, seeded
from privateset.system.errors import is_out_of_memory
from privateset.system.processes import Team

# Steps are paid for in about this many blocks, which keeps both the writes to disk and a crash's loss small.
_BLOCKS_PER_PHASE = 50
# A crash loses at most this many steps.
_MAX_BLOCK_STEPS = 100
# In the journal, this stands between a task's name and the name of its phase. No other phase may contain it.
_TASK_SEPARATOR = "/"
# Tasks that share a budget and do not fit in it are planned again with this fraction of their ε.
_TASK_EPSILON_DECAY = 0.95


class OverspendError(RuntimeError):
    """A method asked for more than its plan or its budget allows."""


def block_of(steps: int) -> int:
    """How many of a phase's steps to pay for at once."""
    return min(max(1, steps // _BLOCKS_PER_PHASE), _MAX_BLOCK_STEPS)


def _task_prefix(name: str, labels: Sequence[int]) -> str:
    """What a task's phases start with in the journal. It names the task's classes, so no other classes can use them."""
    classes = ",".join(map(str, labels))
    return f"{name} {classes}{_TASK_SEPARATOR}"


def _noise_scale(event: Event, part: Part) -> float:
    """The Gaussian deviation or the Laplace scale of one part's noise, such that all the parts cost one event."""
    if event.mechanism == "gaussian":
        return event.noise_multiplier * part.bound / math.sqrt(part.share)
    return event.noise_multiplier * part.bound / part.share


class PrivateData:
    """The records, the journal of what has been spent on them, and the only source of noise.

    All that `release` returns is together (ε, δ)-differentially private within `budget`, for adding or removing one
    unit. No other method returns anything that depends on the records, apart from `task`, which wraps some of them.

    Attributes:
        classes: The names of the classes, which are assumed public.
        layout: The shape of one record, which is assumed public.
        budget: The most that all the stages may add up to.
        device: Where queries are computed, and where their sums are returned.
        journal: The stages that are planned, and how much of each is charged.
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
        if source is None:
            source = Source() if device.type == "cpu" else PrefetchingSource()
        self.classes = records.classes
        self.layout = tuple(records.x.shape[1:])
        self.budget = budget
        self.device = device
        self.journal = journal or Journal()
        self._records = records.on(device)
        self._source = source
        self._team = team or Team()
        # A query's micro-batch size is divided by this, which doubles whenever the device runs out of memory.
        self._micro_batch_divisor = 1
        # For each phase, the Poisson queries that are paid for and not yet made. A crash loses them, with no refund.
        self._prepaid: Counter[str] = Counter()
        # For each phase, the batches that its shuffled epoch has yet to serve. They never leave this object.
        self._shuffled_batches: dict[str, list[Tensor]] = {}
        # The `PrivateData` of a task reaches only the phases whose names start with this.
        self._task_prefix = ""

    @property
    def team(self) -> Team:
        """The processes of this run, among which a method may share out public work."""
        return self._team

    @property
    def shape(self) -> tuple[int, int, int]:
        """The `layout`, if the records are images: channels, height and width."""
        return self._records.shape

    # Answering

    def release(self, query: Query | KeyQuery, phase: str) -> tuple[Tensor, ...]:
        """Answer a query: charge it, sample the units, clip each unit's vectors, sum them and add noise.

        The answer costs one of the phase's events, or one batch of its shuffled epoch. The charge is on disk before
        any record is touched. An empty batch is charged and noised like any other.

        Returns:
            One float64 sum for each part of a `Query`, or the two tensors that `KeyQuery` describes.

        Raises:
            OverspendError: The plan has no such query left in this phase.
        """
        event = self._event_for(query, phase)
        if not self.prepaid(phase):
            self.prepay(phase, min(block_of(event.count), self.remaining(phase)))
        units = self._take_batch(phase, event)
        if isinstance(query, KeyQuery):
            return self._keys_above_threshold(query, event, units)
        exact_sums = self._clipped_sums(query, units)
        return tuple(self._noised(exact, part, event) for part, exact in zip(query.parts, exact_sums, strict=True))

    def _event_for(self, query: Query | KeyQuery, phase: str) -> Event:
        """The phase's event, or a refusal if it does not account for this kind of query."""
        if not self.planned(phase):
            raise OverspendError(f"the plan has no query for {phase!r}")
        event = self.event(phase)
        if query.mechanism != event.mechanism:
            raise OverspendError(f"{phase!r} is planned for {event.mechanism} queries")
        if isinstance(query, KeyQuery) != bool(event.most_keys):
            raise OverspendError(f"only a histogram of keys has a threshold, and {phase!r} is planned otherwise")
        return event

    def _take_batch(self, phase: str, event: Event) -> Tensor:
        """Use up one query that is paid for, and give its units. Which they are, and how many, is private."""
        if self._shuffled_batches.get(phase):
            return self._shuffled_batches[phase].pop()
        self._prepaid[phase] -= 1
        return self._source.poisson(self._records.units, event.sample_rate)

    def _clipped_sums(self, query: Query, units: Tensor) -> list[Tensor]:
        """The exact sum of each part over this process's `units`.

        If memory runs out, the same units are taken again in smaller micro-batches. Nothing has been released by then,
        and nothing is sampled again, so the retry costs no privacy.
        """
        while True:
            micro_batch_size = max(1, query.micro_batch_size // self._micro_batch_divisor)
            try:
                return self._sum_micro_batches(replace(query, micro_batch_size=micro_batch_size), units)
            except (RuntimeError, MemoryError) as error:
                if micro_batch_size == 1 or not is_out_of_memory(error):
                    raise
                self._micro_batch_divisor *= 2

    def _sum_micro_batches(self, query: Query, units: Tensor) -> list[Tensor]:
        """Clip and sum the vectors of `units`, one micro-batch at a time."""
        sums = [ClippedSum(part, query.mechanism, self.device) for part in query.parts]
        # `seeded` puts torch's generators back, so that not even a faulty query can leave the batch's size in them.
        with torch.no_grad(), seeded(self.device, "query"), full_precision(self.device):
            for group in self._records.unit_groups(units, query.micro_batch_size):
                self._add_group(query, group, sums)
        return [clipped_sum.total for clipped_sum in sums]

    def _add_group(self, query: Query, group: Tensor, sums: Sequence[ClippedSum]) -> None:
        """Add to each part's sum either whole units that fit in one micro-batch, or one unit that needs several."""
        in_pieces = self._records.is_one_large_unit(group, query.micro_batch_size)
        for batch, positions in self._records.batches(group, query.micro_batch_size, self.device):
            for clipped_sum, vectors in zip(sums, query.vectors(batch), strict=True):
                if in_pieces:
                    clipped_sum.add_piece(vectors)
                else:
                    clipped_sum.add_units(vectors, positions, len(group))
        for clipped_sum in sums:
            clipped_sum.close_unit()

    def _noised(self, exact: Tensor, part: Part, event: Event) -> Tensor:
        """Add up every process's exact sum of one part. The leader alone adds noise, and all get its result."""
        exact = self._team.add(exact)
        if self._team.leads:
            noised = add_noise(exact, event.mechanism, _noise_scale(event, part), self._source)
        else:
            noised = torch.zeros_like(exact)  # This only receives the leader's result.
        return self._team.share(noised)

    def _keys_above_threshold(self, query: KeyQuery, event: Event, units: Tensor) -> tuple[Tensor, Tensor]:
        """The keys whose noised weight passes the event's threshold, `packed`, and those weights."""
        weights = self._exact_key_weights(query, event, units)
        passing = {}
        if weights and self._team.leads:
            keys = sorted(weights)  # The order in which the keys were met depends on the records.
            exact = torch.tensor([weights[key] for key in keys], dtype=torch.float64)
            # A unit's weights have an L2 norm of at most 1, so the noise's deviation is the multiplier itself.
            noised = add_noise(exact, event.mechanism, event.noise_multiplier, self._source).tolist()
            passing = {key: weight for key, weight in zip(keys, noised, strict=True) if weight > event.threshold}
        passing = self._team.gather(passing)[0]  # The leader's comes first.
        return packed(list(passing)), torch.tensor(list(passing.values()), dtype=torch.float64)

    def _exact_key_weights(self, query: KeyQuery, event: Event, units: Tensor) -> dict[str, float]:
        """The exact histogram over the units of every process."""

        def keys_of(texts: list[str]) -> Iterable[str]:
            return (key for text in texts for key in query.keys(text))

        local_weights = key_weights(map(keys_of, self._records.texts_of(units)), event.most_keys)
        weights: dict[str, float] = defaultdict(float)
        for process_weights in self._team.gather(local_weights):
            for key, weight in process_weights.items():
                weights[key] += weight
        return weights

    def agree(self, tensors: Iterable[Tensor]) -> None:
        """Give every process the leader's values of these public tensors. On unlike processors they drift apart."""
        if self._team.size == 1:
            return
        for tensor in tensors:
            tensor.data.copy_(self._team.share(tensor.detach().contiguous()))

    # Planning

    def check_journal(self) -> None:
        """Hold a stopped run's stages to the rules under which they were planned, before any more is drawn.

        Raises:
            OverspendError: They cost more than the budget, as they can if the journal's file was damaged.
        """
        epsilon, delta = total(self.journal.stages)
        if epsilon > self.budget.epsilon or delta > self.budget.delta:
            raise OverspendError("its stages add up to more than its budget")
        for planned, charged in zip(self.journal.stages, self.journal.charged_stages(), strict=True):
            if not accounting.within_budget(charged if planned.is_filter else planned):
                raise OverspendError("the events of a stage cost more than that stage's budget")

    def left_of(self, epsilon: float) -> float:
        """What the stages so far leave of `epsilon`, rounded down so that they and it never add up to more."""
        if math.isinf(epsilon):
            return epsilon
        planned = [stage.epsilon for stage in self.journal.stages]
        left = epsilon - math.fsum(planned)
        while math.fsum([*planned, left]) > epsilon:
            left = math.nextafter(left, -math.inf)
        return left

    def plan(self, epsilon: float, delta: float, phases: Mapping[str, Event], adaptive: bool = False) -> None:
        """Fix a stage before any of its queries: its budget, and each phase's noise, sampling rate and count.

        The whole of (epsilon, delta) is claimed at once. The arguments may depend on earlier answers and on public
        values alone.

        An `adaptive` stage is a filter. Its phases are a menu whose counts are only limits, and the first charge that
        its budget cannot pay is refused.
        """
        if any(_TASK_SEPARATOR in name for name in phases):
            raise ValueError(f"only a task's phases have a {_TASK_SEPARATOR} in their names")
        accountant = "pld" if delta else "pure"
        stage = Stage(epsilon, delta, accountant, (tuple(phases.values()),))
        if adaptive:
            stage = accounting.as_filter(stage)
        self._add_stage(stage, list(phases))

    def _add_stage(self, stage: Stage, phases: list[str]) -> None:
        """Put a stage in the journal, if it fits in the run's budget and its events fit in its own."""
        if self._task_prefix:
            raise OverspendError("a task cannot plan")
        epsilon, delta = total([*self.journal.stages, stage])
        if epsilon > self.budget.epsilon or delta > self.budget.delta:
            raise OverspendError(f"({stage.epsilon}, {stage.delta}) does not fit in what is left of {self.budget}")
        # A filter's events are checked as they are charged, by `affords`.
        if not stage.is_filter and not accounting.within_budget(stage):
            raise OverspendError(f"the events cost more than their stage's budget: {stage}")
        self.journal.add(stage, phases)

    def plan_tasks(
        self,
        name: str,
        epsilon: float,
        delta: float,
        tasks: Sequence[Sequence[int]],
        phases: Callable[[int, float], Mapping[str, Event]],
    ) -> None:
        """Fix one stage of (epsilon, delta) for several tasks, which are lists of classes with none in common.

        `phases(index, ε)` gives the events with which the task at that index would spend (ε, delta).

        A record has one label and so is in one task, which makes each task a branch with the whole budget. A person may
        be in every task, so if the units are people, the tasks are one branch and share the budget, whatever the data
        shows. Whether the units are people is assumed public.
        """
        labels = [label for task in tasks for label in task]
        are_classes = all(label in range(len(self.classes)) for label in labels)
        if not are_classes or len(set(labels)) != len(labels):
            raise OverspendError(f"the tasks must be disjoint sets of classes: {tasks}")

        def events_at(task_epsilon: float) -> list[dict[str, Event]]:
            """Each task's events, by their names in the journal."""
            return [
                {_task_prefix(name, task) + phase: event for phase, event in phases(index, task_epsilon).items()}
                for index, task in enumerate(tasks)
            ]

        if self._records.owner is None:
            plans = events_at(epsilon)
            stage = Stage(epsilon, delta, "pld", tuple(tuple(plan.values()) for plan in plans))
        else:
            task_epsilon = accounting.share_of(epsilon, delta, len(tasks))
            while True:
                plans = events_at(task_epsilon)
                one_branch = tuple(event for plan in plans for event in plan.values())
                stage = Stage(epsilon, delta, "pld", (one_branch,))
                if accounting.within_budget(stage):
                    break
                task_epsilon *= _TASK_EPSILON_DECAY
        self._add_stage(stage, [phase for plan in plans for phase in plan])

    def has_tasks(self, name: str) -> bool:
        """Whether `plan_tasks` has been called with this name, perhaps by a run that was stopped."""
        return any(phase.startswith(f"{name} ") and _TASK_SEPARATOR in phase for phase in self.journal)

    def task(self, name: str, labels: Sequence[int], encoder: Encoder | None = None) -> "PrivateData":
        """The `PrivateData` of one task of `plan_tasks`, which reaches only that task's records and phases.

        The records are relabelled from 0 and then encoded. The charges go to the same journal.
        """
        if self._task_prefix:
            raise OverspendError("a task has no tasks")
        records = self._records.of_classes(labels)
        if encoder is not None:
            records = records.encoded(encoder)
        task_data = PrivateData(records, self.budget, self.device, self.journal, self._source, self._team)
        task_data._task_prefix = _task_prefix(name, labels)
        return task_data

    # Charging

    def affords(self, phase: str, count: int) -> bool:
        """Whether `count` more of the phase's events can be charged."""
        if not self.planned(phase) or count <= 0:
            return False
        name = self._name_in_journal(phase)
        charged = self.journal.charged(name) + count
        if charged > self.event(phase).count:
            return False
        if self.journal.stage_of(name).is_filter:
            return accounting.within_budget(self.journal.branch_as_charged(name, charged))
        return True  # The whole stage was checked when it was planned.

    def _charge(self, phase: str, count: int) -> None:
        if not self.affords(phase, count):
            raise OverspendError(f"the plan has no further query for {phase!r}")
        self.journal.charge(self._name_in_journal(phase), count)

    def prepay(self, phase: str, count: int) -> None:
        """Charge `count` events now, for as many Poisson queries. Otherwise `release` pays, a block at a time."""
        self._charge(phase, count)
        self._prepaid[phase] += count

    def shuffle(self, phase: str, batches: int) -> None:
        """Charge one event for an epoch, and put each unit in one of its batches, independently and in secret.

        The phase's next queries get one batch each. A unit is in one of those queries alone, so the epoch costs one
        event over all the units, with no credit for sampling. The number of batches is assumed public.
        """
        if self.planned(phase) and self.event(phase).sample_rate < 1:
            raise OverspendError(f"{phase!r} is planned for Poisson batches, and shuffled ones would cost more")
        self._charge(phase, 1)
        self._shuffled_batches[phase] = self._source.partition(self._records.units, batches)

    # The state of the plan. All of it is public.

    def _name_in_journal(self, phase: str) -> str:
        """The phase's full name. Only a task's own `PrivateData` can name that task's phases."""
        if _TASK_SEPARATOR in phase:
            raise OverspendError(f"{phase!r} belongs to a task")
        return self._task_prefix + phase

    def planned(self, phase: str) -> bool:
        """Whether a stage has this phase."""
        return self._name_in_journal(phase) in self.journal

    def event(self, phase: str) -> Event:
        """The phase's event, as it was planned."""
        return self.journal.event(self._name_in_journal(phase))

    def used(self, phase: str) -> int:
        """How many of the phase's events have been answered, or lost in a crash."""
        return self.journal.charged(self._name_in_journal(phase)) - self._prepaid[phase]

    def remaining(self, phase: str) -> int:
        """How many of the phase's planned events are not yet used."""
        return self.event(phase).count - self.used(phase)

    def prepaid(self, phase: str) -> int:
        """How many queries can be answered before the next charge. When it is 0, a checkpoint loses nothing."""
        return self._prepaid[phase] + len(self._shuffled_batches.get(phase, ()))

    def spent_by(self, phase: str, count: int) -> float:
        """A quick upper bound on the ε that these units will have spent once `phase` has used `count` events."""
        name = self._name_in_journal(phase)
        earlier_epsilon, _ = total(self.journal.stages_before(name))
        stage = self.journal.branch_as_charged(name, count)
        if stage.is_filter:
            return earlier_epsilon + accounting.stage_epsilon(stage)
        delta = stage.delta - accounting.threshold_delta(stage.events)
        return earlier_epsilon + accounting.rough_epsilon(stage.events, delta, stage.epsilon)


def stand_in(
    record: Tensor,
    classes: tuple[str, ...],
    count: int,
    device: torch.device,
    phases: Mapping[str, int],
    multi_label: bool = False,
) -> PrivateData:
    """A `PrivateData` of `count` copies of an invented record, for trying and timing a method with nothing at stake.

    `phases` gives the number of queries to plan for each phase. They have no noise.
    """
    y = torch.arange(count) % len(classes)
    if multi_label:
        y = torch.eye(len(classes))[y].long()
    records = Records(record.expand(count, *record.shape), y, classes, texts=["An invented text."] * count)
    budget = Budget(math.inf, 1e-5)
    events = {phase: Event("gaussian", 0.0, 1.0, queries) for phase, queries in phases.items()}
    private_data = PrivateData(records, budget, device)
    private_data.plan(budget.epsilon, budget.delta, events)
    return private_data
