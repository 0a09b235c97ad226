"""Putting what a reader noticed into words."""

from collections.abc import Mapping, Sequence

# These keep a message to a screenful.
_MAX_CAUSES = 8
_MAX_PLACES = 12
_MAX_CHARACTERS = 160

# The places at which each cause was found.
Problems = Mapping[str, Sequence[str]]


def _in_full(problems: Problems) -> str:
    lines = []
    for cause, places in problems.items():
        lines.append(f"- {cause}")
        lines += [f"    {place}" for place in places]
    return "\n".join(lines)


def _in_brief(problems: Problems, hint: str) -> str:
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


def _described(problems: Problems, hint: str | None) -> str:
    """With a `hint` on how to see them all, the problems take a screenful at most."""
    return _in_full(problems) if hint is None else _in_brief(problems, hint)


def notices_in_words(counts: Mapping[str, int], list_all: bool) -> list[str]:
    notices = [text.replace("{count}", f"{count:,}") for text, count in counts.items() if count]
    return notices if list_all else notices[:_MAX_PLACES]


def refusal_in_words(
    source: str, refusals: Problems, skippable: Problems, questions: Sequence[str], hint: str | None
) -> str:
    problems = dict(refusals)
    for cause, places in skippable.items():
        problems[f"{cause} Or leave these out with --skip-bad."] = places
    problems |= {question: [] for question in questions}
    return f"Cannot use {source}:\n{_described(problems, hint)}"


def skipped_in_words(skipped: Problems, hint: str | None) -> str:
    count = sum(map(len, skipped.values()))
    return f"--skip-bad left out {count:,}:\n{_described(skipped, hint)}"
