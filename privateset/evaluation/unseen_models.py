"""Two linear models of text that a receiver might bring, and that no release was made with.

Each trains on texts with the labels `y`, and gives its logits (N, classes) for the test texts. scikit-learn is
imported where it is used, since it is slow to import.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import spmatrix
from torch import Tensor

from privateset.models.encoders.text import TextEncoder

# scikit-learn's C for TF-IDF, and for a probe on a few samples.
TFIDF_INVERSE_REGULARISATION = 10
PROBE_INVERSE_REGULARISATION = 1
# Thousands of texts overfit under the C that suits a few, so a probe on all the real records chooses among these.
INVERSE_REGULARISATION_CHOICES = (1e-3, 1e-2, 1e-1, 1)
CROSS_VALIDATION_FOLDS = 3
# The logit of a class that has no training text, which is then never predicted.
ABSENT_CLASS_LOGIT = -1e9


def tfidf_logits(texts: Sequence[str], y: Tensor, classes: int, test_texts: Sequence[str]) -> Tensor:
    """Logistic regression on the TF-IDF of words and pairs of words, with sublinear counts."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectoriser = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    terms_of = vectoriser.build_analyzer()
    if not any(terms_of(text) for text in texts):
        return torch.zeros(len(test_texts), classes)
    train = vectoriser.fit_transform(texts)
    test = vectoriser.transform(test_texts)
    return _logistic_regression(train, y, test, classes, [TFIDF_INVERSE_REGULARISATION])


class UnseenProbe:
    """Logistic regression on the standardised features of an `encoder` that the release never saw."""

    def __init__(self, encoder: TextEncoder, test_texts: Sequence[str]) -> None:
        self.encoder = encoder
        self._test_texts = tuple(test_texts)
        self._features_by_texts: dict[tuple[str, ...], Tensor] = {}

    def logits(self, texts: Sequence[str], y: Tensor, classes: int, cross_validate: bool) -> Tensor:
        """With `cross_validate`, the regularisation is chosen on the training texts."""
        train = self._features(tuple(texts))
        test = self._features(self._test_texts)
        std, mean = torch.std_mean(train, 0, correction=0)
        std = std.clamp(min=1e-8)
        standardised_train = (train - mean) / std
        standardised_test = (test - mean) / std
        choices = INVERSE_REGULARISATION_CHOICES if cross_validate else (PROBE_INVERSE_REGULARISATION,)
        return _logistic_regression(standardised_train.numpy(), y, standardised_test.numpy(), classes, choices)

    def _features(self, texts: tuple[str, ...]) -> Tensor:
        if texts not in self._features_by_texts:
            # The E5 family of encoders was trained with this prefix.
            prefix = "query: " if "e5-" in self.encoder.name else ""
            self._features_by_texts[texts] = self.encoder.features([prefix + text for text in texts])
        return self._features_by_texts[texts]


def _logistic_regression(
    train: NDArray[np.float32] | spmatrix,
    y: Tensor,
    test: NDArray[np.float32] | spmatrix,
    classes: int,
    inverse_regularisations: Sequence[float],
) -> Tensor:
    """Fit scikit-learn's logistic regression with the classes weighted alike, and return its logits for `test`.

    Of several `inverse_regularisations`, it takes the one that does best in cross-validation on the training set, or
    the last if that set is too small to fold.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    logits = torch.full((test.shape[0], classes), ABSENT_CLASS_LOGIT)
    present_classes, class_sizes = y.unique(return_counts=True)
    if len(present_classes) == 1:
        return logits.index_fill(1, present_classes, 0)

    model = LogisticRegression(C=inverse_regularisations[-1], class_weight="balanced", max_iter=1000)
    if len(inverse_regularisations) > 1 and class_sizes.max() >= CROSS_VALIDATION_FOLDS:
        grid = {"C": inverse_regularisations}
        model = GridSearchCV(model, grid, scoring="balanced_accuracy", cv=CROSS_VALIDATION_FOLDS)
    # The library warns of classes that are too small to be in every fold.
    with warnings.catch_warnings(action="ignore"):
        model.fit(train, y.numpy())
    log_probabilities = torch.tensor(model.predict_log_proba(test)).float()
    return logits.index_copy(1, present_classes, log_probabilities)
