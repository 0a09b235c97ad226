"""A run's plan and charges, written to disk ahead of the draws that they cover."""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from privateset.privacy.stages import Event, Stage, Stages
from privateset.system.files import to_json, versioned_json, write_json
from privateset.system.version import VERSION, VERSION_PATTERN

FORMAT = 2
_FACTS = {"settings", "reserved", "size", "recipe", "recipes", "timetable", "writing", "version", "data", "tokens"}


@dataclass(frozen=True)
class _Phase:
    """An event of the plan: its stage, its position among that stage's events, and how much is paid for."""

    stage: int
    position: int
    charged: int = 0


class Journal:
    """The planned stages, the charges so far, and the public `facts` that a resumed run needs.

    It holds no record and no random state. Without a path it lives in memory alone.
    """

    def __init__(self, path: Path | None = None, facts: Mapping[str, Any] | None = None) -> None:
        self.path = path
        self.run = secrets.token_hex(8)
        self.facts: dict[str, Any] = {"version": VERSION, **(facts or {})}
        self.stages: list[Stage] = []
        self._phases: dict[str, _Phase] = {}

    @classmethod
    def read(cls, path: Path) -> "Journal":
        fix = f"Count that run's whole budget as spent, and delete {path.parent} to start another."
        with versioned_json(path, FORMAT, fix) as value:
            journal = cls(path, value["facts"])
            journal.run = value["run"]
            if unknown := sorted(journal.facts.keys() - _FACTS):
                raise ValueError(f"it has the unknown key {unknown[0]!r}")
            if not (isinstance(journal.run, str) and isinstance(journal.facts.setdefault("settings", {}), dict)):
                raise ValueError("its run has no id, or its settings are not an object")
            if value["format"] == 1:
                journal.facts["version"] = "0.2.0" if "--unit-pattern" in journal.facts["settings"] else "0.1.0"
            texts = [journal.facts["version"], *journal.facts.get("data", ()), *journal.facts.get("tokens", ())]
            if not (all(isinstance(text, str) for text in texts) and re.match(VERSION_PATTERN, texts[0])):
                raise ValueError("its version, data or tokens are not text of the right form")
            to_json(value).encode()  # What could not be written back is refused now.
            journal.stages = [Stage.from_json(stage) for stage in value["stages"]]
            journal._phases = {name: _Phase(**phase) for name, phase in value["phases"].items()}
            places = [(i, j) for i, stage in enumerate(journal.stages) for j in range(sum(map(len, stage.branches)))]
            if sorted((phase.stage, phase.position) for phase in journal._phases.values()) != places or not all(
                type(journal.charged(name)) is int and 0 <= journal.charged(name) <= journal.event(name).count
                for name in journal._phases
            ):
                raise ValueError("its charges do not fit its plan")
        return journal

    def save(self) -> None:
        if self.path is not None:
            stages = [stage.to_json() for stage in self.stages]
            phases = {name: vars(phase) for name, phase in self._phases.items()}
            value = {"format": FORMAT, "run": self.run, "facts": self.facts, "stages": stages, "phases": phases}
            write_json(self.path, value)

    def note(self, **facts: Any) -> None:
        self.facts |= facts
        self.save()

    def __contains__(self, phase: str) -> bool:
        return phase in self._phases

    def __iter__(self) -> Iterator[str]:
        return iter(self._phases)

    def add(self, stage: Stage, phases: list[str]) -> None:
        """Append a stage, with a new name for each of its events, branch after branch."""
        if any(name in self for name in phases):
            raise ValueError(f"already planned: {phases}")
        self._phases |= {name: _Phase(len(self.stages), position) for position, name in enumerate(phases)}
        self.stages.append(stage)
        self.save()

    def event(self, phase: str) -> Event:
        """The phase as planned."""
        place = self._phases[phase]
        return [event for branch in self.stages[place.stage].branches for event in branch][place.position]

    def charged(self, phase: str) -> int:
        return self._phases[phase].charged

    def charge(self, phase: str, count: int) -> None:
        """Pay for `count` more draws. When this returns, the charge is on disk."""
        self._phases[phase] = replace(self._phases[phase], charged=self.charged(phase) + count)
        self.save()

    @property
    def begun(self) -> bool:
        """Whether anything is reserved or planned."""
        return bool(self.stages or self.facts.get("reserved"))

    @property
    def planned(self) -> bool:
        """Whether there is a stage beyond those for the size."""
        return any(stage.accountant != "pure" for stage in self.stages)

    @property
    def exhausted(self) -> bool:
        """Whether there is a plan, and all of it is charged."""
        return self.planned and all(self.charged(phase) == self.event(phase).count for phase in self)

    @property
    def charges(self) -> int:
        return sum(phase.charged for phase in self._phases.values())

    def ledger(self) -> Stages:
        """The stages, with each event's count as charged."""
        counts = (phase.charged for phase in sorted(self._phases.values(), key=lambda p: (p.stage, p.position)))

        def as_charged(branch: tuple[Event, ...]) -> tuple[Event, ...]:
            return tuple(replace(event, count=next(counts)) for event in branch)

        return tuple(replace(stage, branches=tuple(map(as_charged, stage.branches))) for stage in self.stages)

    def so_far(self, phase: str, count: int) -> tuple[list[Stage], Stage, list[Event]]:
        """The stages before the phase's, its own, and its branch's events as charged, with `count` for the phase."""
        place = self._phases[phase]
        *earlier, stage = self.ledger()[: place.stage + 1]
        position = place.position
        for branch in stage.branches:
            if position < len(branch):
                break
            position -= len(branch)
        return earlier, stage, [replace(e, count=count) if i == position else e for i, e in enumerate(branch)]
