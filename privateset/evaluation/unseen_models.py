"""Two linear models of text that a receiver might bring, and that no release was made with.

Each trains on texts, and gives its logits (N, classes) for the test texts. Labels are learnt by logistic regression,
and a teacher's logits by ridge regression. scikit-learn is imported where it is used, since it is slow to import.
"""

import warnings
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import spmatrix
from torch import Tensor

from privateset.models.encoders.text import TextEncoder
from privateset.models.label_tasks import is_multi_label
from privateset.models.probe import RIDGE_PENALTY
from privateset.models.targets import Targets

# scikit-learn's C for TF-IDF, and for a probe on a few samples.
TFIDF_INVERSE_REGULARISATION = 10
PROBE_INVERSE_REGULARISATION = 1
# Thousands of texts overfit under the C that suits a few, so a probe on all the real records chooses among these.
INVERSE_REGULARISATION_CHOICES = (1e-3, 1e-2, 1e-1, 1)
CROSS_VALIDATION_FOLDS = 3
# The logit of a class that has no training text, which is then never predicted.
ABSENT_CLASS_LOGIT = -1e9

# One row of features for each text.
Features: TypeAlias = NDArray[np.float32] | spmatrix


def tfidf_logits(texts: Sequence[str], y: Tensor | Targets, classes: int, test_texts: Sequence[str]) -> Tensor:
    """A linear model on the TF-IDF of words and pairs of words, with sublinear counts."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    terms_of = vectoriser.build_analyzer()
    if not any(terms_of(text) for text in texts):
        return torch.zeros(len(test_texts), classes)
    train = vectoriser.fit_transform(texts)
    test = vectoriser.transform(test_texts)
    targets = Targets.of(y)
    if targets.logits is not None:
        return _ridge_regression(train, targets.logits, targets.weights, test)
    return _logistic_regression(train, targets, test, classes, [TFIDF_INVERSE_REGULARISATION])


class UnseenProbe:
    """A linear model on the features of an `encoder` that the release never saw."""

    def __init__(self, encoder: TextEncoder, test_texts: Sequence[str]) -> None:
        self.encoder = encoder
        self._test_texts = test_texts
        self._features_by_text: dict[str, Tensor] = {}

    def logits(self, texts: Sequence[str], targets: Targets, classes: int, cross_validate: bool) -> Tensor:
        """Logits are learnt on the features as they are, and labels on standardised ones.

        With `cross_validate`, the regularisation for labels is chosen on the training texts.
        """
        train = self._features(texts)
        test = self._features(self._test_texts)
        if targets.logits is not None:
            return _ridge_regression(train.numpy(), targets.logits, targets.weights, test.numpy())

        std, mean = torch.std_mean(train, 0, correction=0)
        std = std.clamp(min=1e-8)
        standardised_train = (train - mean) / std
        standardised_test = (test - mean) / std
        choices = INVERSE_REGULARISATION_CHOICES if cross_validate else (PROBE_INVERSE_REGULARISATION,)
        return _logistic_regression(standardised_train.numpy(), targets, standardised_test.numpy(), classes, choices)

    def _features(self, texts: Sequence[str]) -> Tensor:
        """The texts' features. No text is encoded twice, however many sets it is in."""
        new_texts = [text for text in dict.fromkeys(texts) if text not in self._features_by_text]
        if new_texts:
            # The E5 family of encoders was trained with this prefix.
            prefix = "query: " if "e5-" in self.encoder.name else ""
            features = self.encoder.features([prefix + text for text in new_texts])
            self._features_by_text.update(zip(new_texts, features, strict=True))
        return torch.stack([self._features_by_text[text] for text in texts])


def _ridge_regression(train: Features, logits: Tensor, weights: Tensor | None, test: Features) -> Tensor:
    """Fit scikit-learn's ridge regression to a teacher's `logits`, and return its own for `test`."""
    from sklearn.linear_model import Ridge

    model = Ridge(RIDGE_PENALTY).fit(train, logits.numpy(), None if weights is None else weights.numpy())
    return torch.from_numpy(model.predict(test)).float().reshape(-1, logits.shape[1])


def _logistic_regression(
    train: Features, targets: Targets, test: Features, classes: int, inverse_regularisations: Sequence[float]
) -> Tensor:
    """Fit logistic regression to the labels, or one for each label of multi-hot rows. Returns the logits for `test`."""
    if not is_multi_label(targets.y):
        return _log_probabilities(train, targets, test, classes, inverse_regularisations)
    log_odds = []
    for has_label in targets.y.T:
        of_label = Targets(has_label.long(), weights=targets.weights)
        no, yes = _log_probabilities(train, of_label, test, 2, inverse_regularisations).T
        log_odds.append(yes - no)
    return torch.stack(log_odds, dim=1)


def _log_probabilities(
    train: Features, targets: Targets, test: Features, classes: int, inverse_regularisations: Sequence[float]
) -> Tensor:
    """Fit scikit-learn's logistic regression with the classes weighted alike, and return its answers for `test`.

    Of several `inverse_regularisations`, it takes the one that does best in cross-validation on the training set, or
    the last if that set is too small to fold.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    logits = torch.full((test.shape[0], classes), ABSENT_CLASS_LOGIT)
    present_classes, class_sizes = targets.y.unique(return_counts=True)
    if len(present_classes) == 1:
        return logits.index_fill(1, present_classes, 0)

    model = LogisticRegression(C=inverse_regularisations[-1], class_weight="balanced", max_iter=1000)
    if len(inverse_regularisations) > 1 and class_sizes.max() >= CROSS_VALIDATION_FOLDS:
        grid = {"C": inverse_regularisations}
        model = GridSearchCV(model, grid, scoring="balanced_accuracy", cv=CROSS_VALIDATION_FOLDS)
    sample_weight = None if targets.weights is None else targets.weights.numpy()
    # The library warns of classes that are too small to be in every fold.
    with warnings.catch_warnings(action="ignore"):
        model.fit(train, targets.y.numpy(), sample_weight=sample_weight)
    log_probabilities = torch.tensor(model.predict_log_proba(test)).float()
    return logits.index_copy(1, present_classes, log_probabilities)
