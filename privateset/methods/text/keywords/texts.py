"""From the classes' profiles to the texts of a release. Both `finish` and `synthesise` do this."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from privateset.methods.method import UNFINISHED_SAMPLES
from privateset.methods.state import State
from privateset.methods.text.keywords.drafting import Draft, Drafter
from privateset.methods.text.keywords.profiles import Profiles
from privateset.methods.text.keywords.selection import select_drafts
from privateset.methods.text.screen import Screen
from privateset.methods.text.word_lists import word_lists
from privateset.methods.text.word_pools import Pool
from privateset.privacy.query import packed, unpacked
from privateset.system.bar import bar
from privateset.system.errors import listed

DRAFTS = "drafts"  # The name in the state of the drafts so far.
# How the warnings about the texts begin. New texts replace these, and leave a release's other warnings.
WORDLESS_WARNING = "These classes were too small"
TOO_FEW_WARNING = "The model wrote only"


@dataclass(frozen=True)
class Written:
    texts: list[str]
    labels: Tensor
    warnings: list[str]


def _even_quotas(samples: int, classes: int) -> list[int]:
    each, spare = divmod(samples, classes)
    return [each + 1] * spare + [each] * (classes - spare)


def _saved_drafts(state: State, screen: Screen) -> list[Draft]:
    """They are screened again, since a resumed run may block more than the stopped one did."""
    if DRAFTS not in state:
        return []
    drafts = [Draft(*fields) for fields in unpacked(state[DRAFTS])]
    return [draft if screen.passes(draft.text) else draft._replace(text="") for draft in drafts]


def _warnings(profiles: Profiles, classes: Sequence[str], written: int, wanted: int) -> list[str]:
    warnings = []
    wordless = [classes[label] for label in profiles.wordless_classes()]
    if wordless:
        warnings.append(
            f"{WORDLESS_WARNING} for any word to stand out from the noise: {listed(wordless)}. Their texts "
            "are guesses. More records or a larger --eps would help."
        )
    if written < wanted:
        warnings.append(
            f"{TOO_FEW_WARNING} {written:,} of the {wanted:,} texts whole and distinct. `privateset "
            "synthesise` can try again with another --model, at no cost to privacy."
        )
    return warnings


def write_texts(
    drafter: Drafter,
    profiles: Profiles,
    classes: Sequence[str],
    samples: int,
    state: State,
    show_progress: bool,
    progress_note: str = "",
) -> Written:
    """Have drafts written, going on from `state` and saving to it, and keep as many of the best for each class."""
    quotas = _even_quotas(samples, len(classes))
    drafts = _saved_drafts(state, drafter.screen)
    expected_drafts = samples * drafter.options.drafts
    with bar("Writing", max(expected_drafts, len(drafts)), show_progress, len(drafts)) as progress:
        progress.set_postfix_str(progress_note, refresh=False)
        for batch_size in drafter.draft(profiles, quotas, drafts):
            if state.is_resumable:
                state[DRAFTS] = packed(drafts)
                state.save()
            progress.total = max(expected_drafts, len(drafts))
            progress.update(batch_size)

    kept = select_drafts(drafts, profiles, quotas, drafter.models.encoder)
    return Written(
        texts=[draft.text for draft in kept],
        labels=torch.tensor([draft.label for draft in kept]),
        warnings=_warnings(profiles, classes, len(kept), samples),
    )


def placeholder_texts(pools: Sequence[Pool], screen: Screen, samples: int, seed: int) -> Written:
    """Lists of words from each class's pool, which need no writer."""
    rng = random.Random(seed)
    texts = []
    labels = []
    for label, (pool, quota) in enumerate(zip(pools, _even_quotas(samples, len(pools)), strict=True)):
        for text in islice(word_lists([pool], rng), quota):
            texts.append(screen.cleaned(text))
            labels.append(label)
    return Written(texts, torch.tensor(labels), [UNFINISHED_SAMPLES])
