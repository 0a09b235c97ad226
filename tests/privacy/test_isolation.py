"""Applying a stranger's function to one record at a time."""

import pytest
import torch

from privateset.privacy.isolation import RecordByRecord

X = torch.arange(1.0, 16.0).view(5, 3)


def branching(record):
    return -record if record.sum() > 20 else record


def through_numpy(record):
    return torch.from_numpy(record.numpy().cumsum())


@pytest.mark.parametrize("function", [lambda record: record - record.mean(), branching, through_numpy])
def test_the_result_is_that_of_each_record_alone(function):
    expected = torch.stack([function(record) for record in X])
    torch.testing.assert_close(RecordByRecord(function)(X), expected)


@pytest.mark.parametrize(("function", "calls_per_batch"), [(torch.neg, 1), (branching, len(X))])
def test_vmap_is_tried_once_and_used_where_it_can_run(function, calls_per_batch):
    calls = []

    def counted(record):
        calls.append(record.shape)
        return function(record)

    each = RecordByRecord(counted)
    for _ in range(3):
        each(X)
    assert len(calls) == 1 + 3 * calls_per_batch


def test_an_error_on_real_records_is_raised_and_not_retried_in_a_loop():
    calls = []

    def look_up(index):
        calls.append(index.shape)
        return torch.zeros(2).gather(0, index)

    with pytest.raises(RuntimeError, match="out of bounds"):
        RecordByRecord(look_up)(torch.tensor([[0], [1], [7]]))
    assert len(calls) == 2  # The trial on zeros, and then the batch.
