"""What a reader noticed: problems, gathered so that one refusal lists them all, questions for a run, and notices."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

from privateset.system.errors import InputError
from privateset.system.processes import Team

# Messages on this logger depend on the records, so they are not covered by the guarantee.
holder_log = logging.getLogger("privateset.input")
# What keeps a message to a screenful.
_MAX_CAUSES, _MAX_PLACES, _MAX_CHARACTERS = 8, 12, 160


class BadRecordError(Exception):
    """One record cannot be read. `cause` includes the fix. A fault that a flag settles is not `skippable`."""

    def __init__(self, cause: str, skippable: bool = True) -> None:
        super().__init__(cause, skippable)
        self.cause, self.skippable = cause, skippable


class Findings:
    """Places (files, rows, records) by cause. A message is a screenful at most, unless it is to `list_all`."""

    def __init__(self, source: str, skip_bad: bool, list_all: bool, team: Team) -> None:
        self.team = team
        self.source, self.skip_bad, self._list_all = source, skip_bad, list_all
        self._problems: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self.notices: Counter[str] = Counter()
        # Counts that a check at the end of reading needs.
        self.tallies: Counter[str] = Counter()
        self._questions: list[str] = []

    @classmethod
    def silent(cls, source: str = "") -> "Findings":
        """For work whose problems are reported elsewhere."""
        return cls(source, True, False, Team())

    def refuse(self, cause: str, *places: str) -> None:
        self._problems[cause, False] += places

    def ask(self, question: str) -> None:
        """Note what stops a run from spending, though the records can be read and inspected."""
        self._questions.append(question)

    def questions(self) -> list[str]:
        """Those of every process."""
        return list(dict.fromkeys(chain(*self.team.gather(self._questions))))

    def bad_record(self, error: BadRecordError, place: str) -> None:
        self._problems[error.cause, error.skippable].append(place)

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """Note a `BadRecordError` in the block as a problem at `place`, and carry on."""
        try:
            yield
        except BadRecordError as error:
            self.bad_record(error, place)

    def notice(self, text: str, count: int = 1) -> None:
        """Add to a notice. `{count}` in its text becomes the total."""
        self.notices[text] += count

    @property
    def refused(self) -> bool:
        return any(not (skippable and self.skip_bad) for _, skippable in self._problems)

    def _describe(self, problems: dict[str, list[str]]) -> str:
        causes = list(problems.items())[: None if self._list_all else _MAX_CAUSES]
        room, lines = _MAX_PLACES, []
        for index, (cause, places) in enumerate(causes):
            later = sum(min(len(theirs), _MAX_PLACES // len(causes)) for _, theirs in causes[index + 1 :])
            shown = places if self._list_all else [place[:_MAX_CHARACTERS] for place in places[: room - later]]
            room -= len(shown)
            lines += [f"- {cause}", *(f"    {place}" for place in shown)]
            if len(shown) < len(places):
                lines[-1] += f", and {len(places) - len(shown):,} more"
        if len(causes) < len(problems):
            lines.append(f"- {len(problems) - len(causes):,} more causes.")
        if not self._list_all and (len(causes) < len(problems) or sum(map(len, problems.values())) > _MAX_PLACES):
            lines.append("`privateset inspect --list-all` lists every place.")
        return "\n".join(lines)

    def conclude(self) -> None:
        """Log the notices, then raise if any problem stands. The leader's are those of every process."""
        notices = [text.replace("{count}", f"{count:,}") for text, count in self.notices.items() if count]
        problems = self._problems
        for theirs, noticed in self.team.gather((dict(problems), notices))[1:]:
            notices += noticed
            for key, places in theirs.items():
                problems[key] = list(dict.fromkeys([*problems[key], *places]))
        for text in list(dict.fromkeys(notices))[: None if self._list_all else _MAX_PLACES]:
            holder_log.warning(text)
        skipped = {cause: places for (cause, skippable), places in problems.items() if skippable and self.skip_bad}
        standing = {
            cause + " Or leave these out with --skip-bad." * skippable: places
            for (cause, skippable), places in sorted(problems.items(), key=lambda problem: problem[0][1])
            if not (skippable and self.skip_bad)
        }
        if standing:
            standing |= {question: [] for question in self._questions}
            raise InputError(f"Cannot use {self.source}:\n{self._describe(standing)}")
        if skipped:
            count = sum(map(len, skipped.values()))
            holder_log.warning("--skip-bad left out %s:\n%s", f"{count:,}", self._describe(skipped))
