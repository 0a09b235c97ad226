"""The metrics of each label task, against answers that are worked out by hand or by counting pairs."""

import math

import pytest
import torch

from privateset.evaluation.baselines import as_many
from privateset.evaluation.metrics import metrics_for
from privateset.evaluation.scoring import score
from privateset.evaluation.unseen_models import tfidf_logits


def test_scores_by_hand():
    truth = torch.tensor([0, 0, 0, 2])
    runs = [torch.tensor([0, 0, 0, 0]), torch.tensor([0, 1, 1, 0])]
    result = score("net", "quick", [torch.eye(3)[run] for run in runs], truth, ["a", "b", "c"])
    assert result.accuracies == [75, 25]
    assert result.accuracy == 50
    assert result.majority == 75
    assert result.std == pytest.approx(25 * 2**0.5)
    assert result.per_class == pytest.approx({"a": 200 / 3, "c": 0})
    assert result.balanced_accuracy == pytest.approx(100 / 3)
    assert result.confusion == [[4, 2, 0], [0, 0, 0], [2, 0, 0]]


def share_of_pairs_in_order(positives, negatives):
    differences = positives[:, None] - negatives
    return float(((differences > 0).sum() + (differences == 0).sum() / 2) / differences.numel())


def test_the_auc_is_the_share_of_pairs_in_order_with_ties_as_halves():
    torch.manual_seed(0)
    truth = torch.randint(3, (60,))
    logits = torch.randint(3, (60, 3)).double()
    probabilities = logits.softmax(1).round(decimals=9)
    areas = [
        share_of_pairs_in_order(probabilities[truth == label, label], probabilities[truth != label, label])
        for label in range(3)
    ]
    assert score("net", "quick", [logits], truth, "abc").auc == pytest.approx(sum(areas) / 3)
    assert score("net", "quick", [logits], 0 * truth, "abc").auc is None


def test_logits_that_are_not_finite_still_give_a_score():
    logits = torch.tensor([[math.inf, 0], [-math.inf, 0], [math.nan, 0], [0, 1]])
    assert score("net", "quick", [logits], torch.tensor([0, 1, 0, 1]), "ab").auc == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [1, 30])
def test_one_class_or_one_record_per_class_is_scored_without_a_warning(classes):
    names = [str(label) for label in range(classes)]
    result = score("net", "quick", [torch.eye(classes)], torch.arange(classes), names)
    assert result.confusion == torch.eye(classes).int().tolist()


def test_a_margin_is_the_log_odds_of_the_true_answer():
    classes = torch.tensor([0, 2])
    probabilities = torch.tensor([[0.8, 0.1, 0.1], [0.25, 0.25, 0.5]])
    assert metrics_for(classes).margins(probabilities.log(), classes).exp().tolist() == pytest.approx([4, 1])

    multi_hot = torch.tensor([[1, 0], [0, 0]])
    logits = torch.tensor([[3.0, 1.0], [-2.0, -4.0]])
    assert metrics_for(multi_hot).margins(logits, multi_hot).tolist() == [1, 3]


def test_as_many_multi_label_records_give_a_rare_label_an_equal_share():
    real_y = torch.tensor([[1, 0]] * 50 + [[0, 1]] * 3 + [[0, 0]] * 50)
    assert real_y[as_many(real_y, torch.zeros(6, 2))].sum(0).tolist() == [3, 3]


def test_tfidf_on_texts_without_a_word_prefers_no_class():
    assert tfidf_logits(["?", "!"], torch.tensor([0, 1]), 2, ["some words"]).tolist() == [[0, 0]]
