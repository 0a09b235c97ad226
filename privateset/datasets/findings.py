"""What a reader noticed: problems, gathered so that one refusal lists them all, questions for a run, and notices."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from privateset.system.errors import InputError

# Messages on this logger depend on the records, so they are not covered by the guarantee.
holder_log = logging.getLogger("privateset.input")

# These keep a message to a screenful.
_MAX_CAUSES = 8
_MAX_PLACES = 12
_MAX_CHARACTERS = 160


class BadRecordError(Exception):
    """One record cannot be read. `cause` includes the fix. A fault that a flag settles is not `skippable`."""

    def __init__(self, cause: str, skippable: bool = True) -> None:
        super().__init__(cause, skippable)
        self.cause = cause
        self.skippable = skippable


def _in_full(problems: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for cause, places in problems.items():
        lines.append(f"- {cause}")
        lines += [f"    {place}" for place in places]
    return "\n".join(lines)


def _in_brief(problems: Mapping[str, Sequence[str]], hint: str) -> str:
    """The first causes, each with a fair share of the places that are shown, and the `hint` if any is not."""
    causes = list(problems)[:_MAX_CAUSES]
    fair_share = _MAX_PLACES // len(causes)
    room = _MAX_PLACES
    lines = []
    for index, cause in enumerate(causes):
        places = problems[cause]
        kept_for_later = sum(min(len(problems[later]), fair_share) for later in causes[index + 1 :])
        shown = places[: room - kept_for_later]
        room -= len(shown)
        lines.append(f"- {cause}")
        lines += [f"    {place[:_MAX_CHARACTERS]}" for place in shown]
        if len(shown) < len(places):
            lines[-1] += f", and {len(places) - len(shown):,} more"
    if len(causes) < len(problems):
        lines.append(f"- {len(problems) - len(causes):,} more causes.")
    if len(causes) < len(problems) or sum(map(len, problems.values())) > _MAX_PLACES:
        lines.append(hint)
    return "\n".join(lines)


class Findings:
    """The places (files, rows, records) of each problem. A message is a screenful at most, unless it is to `list_all`.

    Attributes:
        source: What messages call the data.
        notices: How often each notice applies.
        tallies: Counts that a check at the end of reading needs.
        questions: What stops a run from spending, though the records can be read and inspected.
    """

    how_to_list_all = "`privateset inspect --list-all` lists every place."

    def __init__(self, source: str = "", skip_bad: bool = False, list_all: bool = False) -> None:
        self.source = source
        self.notices: Counter[str] = Counter()
        self.tallies: Counter[str] = Counter()
        self.questions: list[str] = []
        self._skip_bad = skip_bad
        self._list_all = list_all
        self._refusals: dict[str, list[str]] = defaultdict(list)
        self._skippable: dict[str, list[str]] = defaultdict(list)

    def refuse(self, cause: str, *places: str) -> None:
        """Note a problem that `--skip-bad` does not settle."""
        self._refusals[cause] += places

    def ask(self, question: str) -> None:
        if question not in self.questions:
            self.questions.append(question)

    def bad_record(self, error: BadRecordError, place: str) -> None:
        problems = self._skippable if error.skippable else self._refusals
        problems[error.cause].append(place)

    @contextmanager
    def record(self, place: str) -> Iterator[None]:
        """Note a `BadRecordError` in the block as a problem at `place`, and carry on."""
        try:
            yield
        except BadRecordError as error:
            self.bad_record(error, place)

    def notice(self, text: str, count: int = 1) -> None:
        """Add to a notice. `{count}` in its text becomes the total, and a total of 0 is not shown."""
        self.notices[text] += count

    @property
    def refused(self) -> bool:
        return bool(self._refusals or (self._skippable and not self._skip_bad))

    def _describe(self, problems: Mapping[str, Sequence[str]]) -> str:
        return _in_full(problems) if self._list_all else _in_brief(problems, self.how_to_list_all)

    def conclude(self) -> None:
        """Log the notices, and then raise if any problem stands."""
        notices = [text.replace("{count}", f"{count:,}") for text, count in self.notices.items() if count]
        for notice in notices if self._list_all else notices[:_MAX_PLACES]:
            holder_log.warning(notice)
        if self.refused:
            problems = dict(self._refusals)
            if not self._skip_bad:
                for cause, places in self._skippable.items():
                    problems[f"{cause} Or leave these out with --skip-bad."] = places
            problems |= {question: [] for question in self.questions}
            raise InputError(f"Cannot use {self.source}:\n{self._describe(problems)}")
        if self._skippable:
            count = sum(map(len, self._skippable.values()))
            holder_log.warning("--skip-bad left out %s:\n%s", f"{count:,}", self._describe(self._skippable))
