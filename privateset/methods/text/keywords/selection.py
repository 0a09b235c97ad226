"""Choosing the drafts that together are most like their class and unlike the others, in features and in terms."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.text.keywords.drafting import Draft, distinct_drafts
from privateset.methods.text.keywords.profiles import Profiles, alikeness, bags_of_terms, contrasted
from privateset.models.encoders.text import TextEncoder

SHARE_POWER = 0.75  # The power by which a term's share counts. Under 1, rarer terms get a chance too.
FLUENCY_WEIGHT = 0.1  # The cost of a draft's negative log-likelihood.
# How much of what the classes' features have in common is taken off, where the classes differ much or are alike.
DISTINCT_DISCOUNT = 0.5
ALIKE_DISCOUNT = 0.9


class _Space(NamedTuple):
    """The drafts' `rows` (drafts, width), and the `target` (width) that the sum of the chosen ones should point at."""

    rows: Tensor
    target: Tensor


def _herd(spaces: Sequence[_Space], costs: Tensor, count: int) -> list[int]:
    """Greedily choose so many drafts, whose sums point at the target in every space, and whose costs are low."""
    chosen: list[int] = []
    while len(chosen) < min(count, len(costs)):
        fits = [F.cosine_similarity(rows + rows[chosen].sum(0), target) for rows, target in spaces]
        scores = torch.stack(fits).sum(0) - costs / (len(chosen) + 1)
        scores[chosen] = -torch.inf
        chosen.append(int(scores.argmax()))
    return chosen


def _common_discount(word_shares: Tensor) -> float:
    if len(word_shares) == 1:
        return 0.0
    return DISTINCT_DISCOUNT + (ALIKE_DISCOUNT - DISTINCT_DISCOUNT) * alikeness(word_shares)


def select_drafts(
    drafts: Sequence[Draft], profiles: Profiles, quotas: Sequence[int], encoder: TextEncoder
) -> list[Draft]:
    """Up to its quota of drafts for each class, class by class."""
    by_class = distinct_drafts(drafts, len(quotas))
    column_of_term = {term: column for column, term in enumerate(profiles.terms)}
    word_shares = profiles.word_shares() if profiles.terms else torch.zeros(len(quotas), 1)
    term_targets = contrasted(word_shares)

    discount = _common_discount(word_shares)
    class_means = F.normalize(profiles.features)
    feature_targets = class_means - discount * class_means.mean(0)
    features = encoder.features([draft.text for class_drafts in by_class for draft in class_drafts])
    features = features - discount * features.mean(0)
    features_by_class = features.split([len(class_drafts) for class_drafts in by_class])

    selected = []
    for label, class_drafts in enumerate(by_class):
        bags = bags_of_terms([draft.text for draft in class_drafts], column_of_term)
        spaces = [
            _Space(features_by_class[label], feature_targets[label]),
            _Space(bags, term_targets[label] ** SHARE_POWER),
        ]
        costs = FLUENCY_WEIGHT * torch.tensor([draft.negative_log_likelihood for draft in class_drafts])
        selected += [class_drafts[row] for row in _herd(spaces, costs, quotas[label])]
    return selected
