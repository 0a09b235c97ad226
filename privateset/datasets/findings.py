"""What a reader noticed: problems, gathered so that one refusal lists them all, and notices."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from privateset.system.errors import InputError
from privateset.system.processes import Team

# Messages on this logger depend on the records, so they are not covered by the guarantee.
holder_log = logging.getLogger("privateset.input")


class BadRecordError(Exception):
    """One record cannot be read. `cause` includes the fix. A fault that a flag settles is not `skippable`."""

    def __init__(self, cause: str, skippable: bool = True) -> None:
        super().__init__(cause)
        self.cause, self.skippable = cause, skippable


class Findings:
    """Places (files, rows, records) by cause. `most_places` limits how many a message shows for each cause."""

    def __init__(self, source: str, skip_bad: bool, most_places: int | None, team: Team) -> None:
        self.team = team
        self.source, self.skip_bad, self._most_places = source, skip_bad, most_places
        self._problems: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self._notices: Counter[str] = Counter()

    def refuse(self, cause: str, *places: str) -> None:
        self._problems[cause, False] += places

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
        self._notices[text] += count

    @property
    def refused(self) -> bool:
        return any(not (skippable and self.skip_bad) for _, skippable in self._problems)

    def _describe(self, cause: str, places: list[str]) -> str:
        shown = places[: self._most_places]
        lines = [f"- {cause}", *(f"    {place}" for place in shown)]
        if len(shown) < len(places):
            lines.append(f"    and {len(places) - len(shown):,} more, which `privateset inspect` lists")
        return "\n".join(lines)

    def conclude(self) -> None:
        """Log the notices, then raise if any problem stands. The leader's are those of every process."""
        notices = [text.replace("{count}", f"{count:,}") for text, count in self._notices.items() if count]
        problems = self._problems
        for theirs, noticed in self.team.gather((dict(problems), notices))[1:]:
            notices += noticed
            for key, places in theirs.items():
                problems[key] = list(dict.fromkeys([*problems[key], *places]))
        for text in dict.fromkeys(notices):
            holder_log.warning(text)
        standing = []
        for (cause, skippable), places in problems.items():
            if skippable and self.skip_bad:
                holder_log.warning("--skip-bad left out %s:\n%s", f"{len(places):,}", self._describe(cause, places))
            else:
                standing.append(self._describe(cause + " Or leave these out with --skip-bad." * skippable, places))
        if standing:
            raise InputError("\n".join([f"Cannot use {self.source}:", *standing]))
