"""A run's plan and charges, which are written to disk ahead of the draws that they cover."""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from privateset.migrations.journals import FORMAT, upgrade_journal
from privateset.privacy.stages import Event, Stage, Stages, is_count
from privateset.system.files import check_can_be_written, versioned_json, write_json
from privateset.system.version import VERSION, VERSION_PATTERN

# The keys of the file that this module reads and writes.
_KEYS = ("format", "run", "facts", "stages", "phases")
# Any other fact is refused. It may be one of these, misspelt, and the run would then measure or choose it again.
_FACTS = {"settings", "reserved", "size", "recipe", "recipes", "timetable", "writing", "version", "data", "tokens"}


@dataclass(frozen=True)
class _Phase:
    """A named event of the plan, and how much of it is paid for.

    Attributes:
        stage: The index of the event's stage.
        position: The event's index in `Stage.events`.
        charged: How many of the event's sums are paid for.
    """

    stage: int
    position: int
    charged: int


def _check_facts(facts: Mapping[str, Any]) -> None:
    """Check the stored facts that every run has. Each method checks its own."""
    unknown = sorted(facts.keys() - _FACTS)
    if unknown:
        raise ValueError(f"it has the unknown key {unknown[0]!r}")
    if not isinstance(facts["settings"], dict):
        raise ValueError("its settings are not an object")
    texts = [facts["version"], *facts.get("data", ()), *facts.get("tokens", ())]
    if not all(isinstance(text, str) for text in texts) or not re.match(VERSION_PATTERN, facts["version"]):
        raise ValueError("its version, data or tokens are not text of the right form")


class Journal:
    """What one run has planned and charged. It holds no record and no random state, so all of it is public.

    The journal only keeps the books: `PrivateData` decides what may be planned and charged. Iterating over a journal
    gives the names of its phases, in the order in which they were planned.

    Attributes:
        path: The file to which every change is saved. Without one, the journal lives in memory alone.
        run: A random id, which ties the run to its entry in a ledger.
        facts: The public values that a resumed run needs, as JSON. Each key's owner knows its type.
        stages: The stages as they were planned.
    """

    def __init__(self, path: Path | None = None, facts: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self.run = secrets.token_hex(8)
        self.facts: dict[str, Any] = {"version": VERSION, **(facts or {})}
        self.stages: list[Stage] = []
        self._phases: dict[str, _Phase] = {}
        # Keys of the file that mean nothing to us. They are written back as they were.
        self._other_keys: dict[str, object] = {}

    # The file

    @classmethod
    def read(cls, path: Path) -> "Journal":
        """Read the journal of a stopped run. One that is damaged is refused, as it cannot tell what was spent."""
        fix = f"Count that run's whole budget as spent, and delete {path.parent} to start another."
        with versioned_json(path, FORMAT, fix) as stored:
            check_can_be_written(stored)
            return cls._from_json(path, upgrade_journal(stored))

    @classmethod
    def _from_json(cls, path: Path, stored: Mapping[str, Any]) -> "Journal":
        journal = cls(path, stored["facts"])
        journal.facts.setdefault("settings", {})
        _check_facts(journal.facts)
        if not isinstance(stored["run"], str):
            raise ValueError("its run has no id")
        journal.run = stored["run"]
        journal.stages = [Stage.from_json(stage) for stage in stored["stages"]]
        journal._phases = {name: _Phase(**phase) for name, phase in stored["phases"].items()}
        journal._other_keys = {key: value for key, value in stored.items() if key not in _KEYS}
        if not journal._charges_fit_plan():
            raise ValueError("its charges do not fit its plan")
        return journal

    def _charges_fit_plan(self) -> bool:
        """Whether each planned event has exactly one phase, which is charged no more than the event's count."""
        planned_places = [
            (index, position) for index, stage in enumerate(self.stages) for position in range(len(stage.events))
        ]
        named_places = sorted((phase.stage, phase.position) for phase in self._phases.values())
        if named_places != planned_places:
            return False
        return all(is_count(self.charged(phase), self.event(phase).count) for phase in self)

    def save(self) -> None:
        """Replace the file, if there is one. When this returns, the new content is on disk."""
        if self.path is None:
            return
        stored = {
            "format": FORMAT,
            "run": self.run,
            "facts": self.facts,
            "stages": [stage.to_json() for stage in self.stages],
            "phases": {name: asdict(phase) for name, phase in self._phases.items()},
            **self._other_keys,
        }
        write_json(self.path, stored)

    # Changes, each of which is on disk when its method returns

    def note(self, **facts: object) -> None:
        """Add or replace facts, which must be public."""
        self.facts |= facts
        self.save()

    def add_token(self, token: str) -> None:
        """Keep a token from the ledger. See `Ledger.reserve`."""
        self.note(tokens=[*self.tokens, token])

    def add(self, stage: Stage, phases: list[str]) -> None:
        """Append a stage, with a new name for each of its events, branch after branch."""
        if any(name in self for name in phases):
            raise ValueError(f"already planned: {phases}")
        for position, name in enumerate(phases):
            self._phases[name] = _Phase(stage=len(self.stages), position=position, charged=0)
        self.stages.append(stage)
        self.save()

    def charge(self, phase: str, count: int) -> None:
        """Pay for `count` more of the phase's sums. Nothing ever takes a charge back."""
        self._phases[phase] = replace(self._phases[phase], charged=self.charged(phase) + count)
        self.save()

    # One phase

    def __contains__(self, phase: str) -> bool:
        return phase in self._phases

    def __iter__(self) -> Iterator[str]:
        return iter(self._phases)

    def stage_of(self, phase: str) -> Stage:
        """The phase's stage, as it was planned."""
        return self.stages[self._phases[phase].stage]

    def stages_before(self, phase: str) -> list[Stage]:
        """The stages that were planned before the phase's own."""
        return self.stages[: self._phases[phase].stage]

    def event(self, phase: str) -> Event:
        """The phase's event, as it was planned."""
        return self.stage_of(phase).events[self._phases[phase].position]

    def charged(self, phase: str) -> int:
        """How many of the phase's sums are paid for."""
        return self._phases[phase].charged

    def branch_as_charged(self, phase: str, count: int) -> Stage:
        """The phase's stage with its own branch alone. The phase has `count` sums, and the others those charged."""
        stage = self._stage_as_charged(self._phases[phase].stage)
        position = self._phases[phase].position
        for branch in stage.branches:
            if position < len(branch):
                break
            position -= len(branch)
        events = list(branch)
        events[position] = replace(events[position], count=count)
        return replace(stage, branches=(tuple(events),))

    # The whole run

    @property
    def tokens(self) -> tuple[str, ...]:
        """The tokens that a ledger has given to this copy of the run."""
        return tuple(self.facts.get("tokens", ()))

    @property
    def begun(self) -> bool:
        """Whether anything is reserved or planned."""
        return bool(self.stages or self.facts.get("reserved"))

    @property
    def planned(self) -> bool:
        """Whether there is a stage beyond those that measure the size."""
        return any(stage.accountant != "pure" for stage in self.stages)

    @property
    def exhausted(self) -> bool:
        """Whether there is a plan, and all of it is charged."""
        return self.planned and all(self.charged(phase) == self.event(phase).count for phase in self)

    @property
    def charges(self) -> int:
        """How many sums are paid for, over all the phases."""
        return sum(phase.charged for phase in self._phases.values())

    def charged_stages(self) -> Stages:
        """The stages with each event's count as it is charged. These are the stages that a release states."""
        return tuple(self._stage_as_charged(index) for index in range(len(self.stages)))

    def _stage_as_charged(self, index: int) -> Stage:
        stage = self.stages[index]
        charged = {phase.position: phase.charged for phase in self._phases.values() if phase.stage == index}
        branches = []
        start = 0
        for branch in stage.branches:
            events = [replace(event, count=charged[position]) for position, event in enumerate(branch, start)]
            branches.append(tuple(events))
            start += len(branch)
        return replace(stage, branches=tuple(branches))
