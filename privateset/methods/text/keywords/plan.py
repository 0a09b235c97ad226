"""How `keywords` divides its budget. docs/methods.md explains the rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from privateset.methods.method import Setup
from privateset.methods.plan import Amount, Count, Plan
from privateset.methods.text import shared_terms
from privateset.methods.text.shared_terms import COMMON_WORDS, PHRASES, WORDS
from privateset.methods.text.teacher.plan import REPEATS, PhaseBudget, TeacherPlan, teacher_plan
from privateset.methods.text.vocabulary import MAX_PUBLIC_WORDS, covers_one_language
from privateset.privacy.accounting import calibrate, gaussian_signal
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event

# The phases after the histograms. Each is also the name in the state of its sum.
COUNTS = "counts"
FEATURES = "features"  # The classes' mean features, under a plan without a teacher.

# Shares of μ². The counts have the rest.
HISTOGRAM_SHARES = {WORDS: 0.09, PHRASES: 0.05}
# Where the public words are few of those that the texts use, the histograms must find the others.
WIDE_HISTOGRAM_SHARES = {COMMON_WORDS: 0.05, WORDS: 0.27, PHRASES: 0.05}
TEACHER_SHARE = 0.43
FEATURES_SHARE = 0.18
THRESHOLD_SHARE = 0.5  # The thresholds' share of δ.

MAX_PUBLIC_COUNTS = 5_000_000  # The classes times the public words that are counted.
USUAL_WORD_WEIGHT = 0.45  # About the weight that a record gives each of its words.
USUAL_PUBLIC_LEVEL = 4.5  # By about so many deviations a public word's count must stand out.


@dataclass(frozen=True)
class KeywordPlan(Plan):
    """Every query takes all the units.

    Attributes:
        histogram_shares: The share of μ² of each thresholded histogram.
        counts_share: That of the counts. The teacher has the rest or, if there is none, the mean features do.
        public_words: How many of the public words are counted, with no threshold.
    """

    histogram_shares: dict[str, Amount]
    counts_share: Amount
    public_words: Count
    teacher: TeacherPlan | None

    def events(self, eps: float, delta: float) -> dict[str, Event]:
        """The last phase's noise is fitted to exactly what the others leave."""
        noise_delta = (1 - THRESHOLD_SHARE) * delta
        signal = gaussian_signal(eps, noise_delta)
        events = self._word_events(eps, delta)
        last_phase = FEATURES
        last_queries = REPEATS
        if self.teacher is not None:
            events |= self.teacher.events(signal)
            last_phase, last_event = events.popitem()
            last_queries = last_event.count
        events[last_phase] = calibrate(eps, noise_delta, 1.0, last_queries, tuple(events.values()))
        return events

    def _word_events(self, eps: float, delta: float) -> dict[str, Event]:
        noise_delta = (1 - THRESHOLD_SHARE) * delta
        signal = gaussian_signal(eps, noise_delta)
        events = shared_terms.histogram_events(self.histogram_shares, signal, delta - noise_delta)
        events[COUNTS] = PhaseBudget(REPEATS, self.counts_share).event(signal)
        return events

    def word_threshold(self, eps: float, delta: float) -> float:
        """The least weight at which a word is likely to be found."""
        return self._word_threshold(self._word_events(eps, delta))

    def _word_threshold(self, events: Mapping[str, Event]) -> float:
        if not self.public_words:
            return events[WORDS].threshold
        deviation = events[COUNTS].noise_multiplier / events[COUNTS].count ** 0.5
        return min(events[WORDS].threshold, USUAL_PUBLIC_LEVEL * deviation)

    def describe(self, events: Mapping[str, Event], size: PublicSize) -> str:
        queries = sum(event.count for event in events.values())
        units = max(2, self._word_threshold(events) / USUAL_WORD_WEIGHT)
        description = f"{queries} queries of them all, which find the words that about {units:,.0f} or more of them use"
        if self.teacher is not None:
            description += ", and train the teacher"
        return description


def counted_words(public_words: Sequence[str], classes: int) -> int:
    """How many of the public words are counted."""
    return min(len(public_words), MAX_PUBLIC_WORDS, MAX_PUBLIC_COUNTS // classes)


def keyword_plan(setup: Setup, size: PublicSize, eps: float, delta: float, public_words: Sequence[str]) -> KeywordPlan:
    """`size` is noised or declared, and (eps, delta) is what is left to spend."""
    classes = len(setup.schema.classes)
    histogram_shares = HISTOGRAM_SHARES if covers_one_language(public_words) else WIDE_HISTOGRAM_SHARES
    teacher = None
    rest = 1 - FEATURES_SHARE
    if classes > 1:
        teacher = teacher_plan(setup, size, eps, delta, TEACHER_SHARE)
        rest = 1 - TEACHER_SHARE
    return KeywordPlan(
        histogram_shares=dict(histogram_shares),
        counts_share=rest - sum(histogram_shares.values()),
        public_words=counted_words(public_words, classes),
        teacher=teacher,
    )
