"""What a reader noticed: problems, gathered so that one refusal lists them all, questions for a run, and notices."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from privateset.datasets.checks.wording import notices_in_words, refusal_in_words, skipped_in_words
from privateset.system.errors import InputError

# Messages on this logger depend on the records, so they are not covered by the guarantee.
holder_log = logging.getLogger("privateset.input")


class BadRecordError(Exception):
    """One record cannot be read. `cause` includes the fix. A fault that a flag settles is not `skippable`."""

    def __init__(self, cause: str, skippable: bool = True) -> None:
        super().__init__(cause, skippable)
        self.cause = cause
        self.skippable = skippable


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

    def conclude(self) -> None:
        """Log the notices, and then raise if any problem stands."""
        for notice in notices_in_words(self.notices, self._list_all):
            holder_log.warning(notice)
        hint = None if self._list_all else self.how_to_list_all
        if self.refused:
            skippable = {} if self._skip_bad else self._skippable
            raise InputError(refusal_in_words(self.source, self._refusals, skippable, self.questions, hint))
        if self._skippable:
            holder_log.warning(skipped_in_words(self._skippable, hint))
