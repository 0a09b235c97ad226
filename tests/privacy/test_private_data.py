"""What `PrivateData` charges, samples and refuses."""

import math

import pytest
import torch
from opacus.accountants.analysis import rdp

from privateset.privacy.journal import Journal
from privateset.privacy.private_data import OverspendError, PrivateData
from privateset.privacy.query import Part, Query, Vectors
from privateset.privacy.records import Records
from privateset.privacy.size import histogram_query, measure_size
from privateset.privacy.stages import Budget, Event
from tests.support.data import CPU, SeededSource, noiseless, private_data, random_records

PIXELS = Query((Part((3, 64), 2.0),), lambda batch: [Vectors(batch.y, batch.x.flatten(1))])


def test_a_query_beyond_or_outside_the_plan_is_refused():
    data = private_data(random_records(6), multiplier=1.0, count=2)
    for query, phase in [(PIXELS, "another"), (histogram_query(1, 8), "query")]:
        with pytest.raises(OverspendError):
            data.release(query, phase)
    data.release(PIXELS, "query")
    data.release(PIXELS, "query")
    with pytest.raises(OverspendError):
        data.release(PIXELS, "query")


@pytest.mark.parametrize(
    ("epsilon", "delta", "multiplier"), [(0.6, 1e-5, 100), (0.5, 2e-5, 100), (0.5, 1e-5, 5), (0.5, 1e-5, 0)]
)
def test_a_plan_that_the_budget_cannot_pay_is_refused(epsilon, delta, multiplier):
    data = PrivateData(random_records(6), Budget(1, 1e-5), CPU)
    data.plan(0.5, 0, {"count": Event("laplace", 2, 1, 1)})
    with pytest.raises(OverspendError):
        data.plan(epsilon, delta, {"steps": Event("gaussian", multiplier, 1, 1)})
    data.plan(0.5, 1e-5, {"steps": Event("gaussian", 8, 1, 1)})


def test_parts_cannot_share_out_more_than_one_event():
    with pytest.raises(ValueError, match="more than one event"):
        Query((Part((1, 1), 1.0, 0.6), Part((1, 1), 1.0, 0.6)), PIXELS.vectors)


def test_a_person_is_sampled_as_a_whole():
    records = Records(torch.ones(40, 1, 8, 8), torch.arange(40) % 2, ("a", "b"), torch.arange(40) // 2)
    query = Query(
        (Part((2, 1), 10.0),), lambda batch: [Vectors(batch.y, torch.ones(len(batch.y), 1))], micro_batch_size=5
    )
    data = private_data(records, rate=0.5, count=30, source=SeededSource())
    counts = torch.cat([data.release(query, "query")[0] for _ in range(30)], dim=1)
    assert torch.equal(counts[0], counts[1])
    assert 8 < counts.mean() < 12
    assert counts[0].std() > 1


def test_a_query_cannot_advance_the_seeded_generator():
    query = Query(PIXELS.parts, lambda batch: [Vectors(batch.y, torch.rand(len(batch.y), 64))])
    before = torch.get_rng_state()
    noiseless(random_records(6), query)
    assert torch.equal(torch.get_rng_state(), before)


def test_each_charge_is_on_disk_before_its_query_runs(tmp_path):
    seen = []

    def vectors(batch):
        seen.append(Journal.read(tmp_path / "journal.json").charged("query"))
        return PIXELS.vectors(batch)

    data = private_data(random_records(6), count=151, journal=Journal(tmp_path / "journal.json"))
    for _ in range(151):
        data.release(Query(PIXELS.parts, vectors), "query")
    assert all(number <= charged <= number + 2 for number, charged in enumerate(seen, 1))
    assert seen[-1] == 151


@pytest.mark.parametrize("eps", [0.01, 0.3, 1, 7.7])
def test_the_size_costs_fixed_shares_and_the_plan_gets_the_rest(eps):
    data = PrivateData(random_records(3000), Budget(eps, 1e-5), CPU, source=SeededSource())
    size = measure_size(data, eps, None, by_class=True)
    [stage] = data.journal.charged_stages()
    assert [1 / event.noise_multiplier for event in stage.branches[0]] == pytest.approx([0.01 * eps, 0.02 * eps])
    assert data.left_of(eps) == pytest.approx(0.97 * eps)
    assert math.fsum([stage.epsilon, data.left_of(eps)]) <= eps
    assert 0 < abs(size.units - 3000) < 1000 / eps
    assert min(size.units, *size.by_class) >= 1


def test_a_declared_size_is_free_and_is_not_compared_with_the_data():
    data = PrivateData(random_records(30), Budget(1, 1e-5), CPU)
    assert measure_size(data, 1, 5000, by_class=False).units == 5000
    assert data.left_of(1) == 1


def test_a_task_reaches_its_own_records_and_its_own_plan_alone():
    records = random_records(12, classes=4)
    data = PrivateData(records, Budget(math.inf, 1e-5), CPU)

    def phases(task, eps):
        return {"query": Event("gaussian", 0.0, 1.0, 1)}

    with pytest.raises(OverspendError, match="disjoint"):
        data.plan_tasks("overlapping", math.inf, 1e-5, [[0, 1], [1, 2]], phases)
    with pytest.raises(OverspendError, match="disjoint"):
        data.plan_tasks("one class by two numbers", math.inf, 1e-5, [[3], [-1]], phases)
    data.plan_tasks("course", math.inf, 1e-5, [[3, 0], [1, 2]], phases)
    first = data.task("course", [3, 0])
    kept = (records.y == 3) | (records.y == 0)
    expected = Records(records.x[kept], (records.y[kept] == 0).long(), ("d", "a"))
    assert first.classes == expected.classes
    torch.testing.assert_close(first.release(PIXELS, "query"), private_data(expected).release(PIXELS, "query"))
    for refused in (
        lambda: first.release(PIXELS, "query"),
        lambda: data.release(PIXELS, "course 1,2/query"),
        lambda: data.task("course", [1, 2, 3]).release(PIXELS, "query"),
        lambda: first.plan(1, 1e-5, phases(0, 1)),
        lambda: first.task("course", [0]),
    ):
        with pytest.raises(OverspendError):
            refused()


WHO = Query((Part((40, 1), 10.0),), lambda batch: [Vectors(batch.y, torch.ones(len(batch.y), 1))], micro_batch_size=5)


def test_a_shuffled_epoch_is_charged_once_and_first_and_serves_each_person_once(tmp_path):
    records = Records(torch.ones(40, 1, 8, 8), torch.arange(40), tuple(map(str, range(40))), torch.arange(40) // 2)
    data = private_data(records, count=200, journal=Journal(tmp_path / "journal.json"), source=SeededSource())
    epochs = []
    for epoch in range(200):
        data.shuffle("query", 4)
        assert Journal.read(tmp_path / "journal.json").charged("query") == epoch + 1
        epochs.append(torch.cat([data.release(WHO, "query")[0] for _ in range(4)], dim=1))
    served = torch.stack(epochs)
    assert served.sum(2).eq(1).all()
    assert torch.equal(served[:, ::2], served[:, 1::2])
    # Fixed batch sizes would let one person move another. Independent choices make them binomial.
    assert (served.sum(1) / 2).var().item() == pytest.approx(20 * 0.25 * 0.75, rel=0.15)
    for refused in (lambda: data.shuffle("query", 4), lambda: data.release(WHO, "query")):
        with pytest.raises(OverspendError):
            refused()


def test_shuffled_batches_cannot_use_a_plan_that_takes_credit_for_sampling():
    with pytest.raises(OverspendError, match="Poisson"):
        private_data(random_records(6), rate=0.5).shuffle("query", 2)


def test_a_gaussian_filter_stops_before_the_total_whatever_is_chosen():
    data = PrivateData(random_records(6), Budget(4.3772, 1e-5), CPU)  # The cost of Σ 1/σ² = 1.
    data.plan(4.3772, 1e-5, {"loud": Event("gaussian", 4, 1, 99), "quiet": Event("gaussian", 2, 1, 99)}, adaptive=True)
    for phase in ["loud"] * 5 + ["quiet"] * 2:
        data.release(PIXELS, phase)
    with pytest.raises(OverspendError):
        data.release(PIXELS, "quiet")
    assert data.affords("loud", 3)
    assert not data.affords("loud", 4)
    assert [(stage.accountant, stage.epsilon) for stage in data.journal.charged_stages()] == [
        ("gaussian_filter", 4.3772)
    ]


@pytest.mark.filterwarnings("ignore")
def test_a_renyi_filter_stops_where_opacus_does_at_its_order():
    data = PrivateData(random_records(6), Budget(2, 1e-5), CPU)
    data.plan(2, 1e-5, {"steps": Event("gaussian", 2, 0.05, 10**6)}, adaptive=True)
    [stage] = data.journal.stages
    steps = next(n for n in range(1, 999) if not data.affords("steps", n + 1))

    def cost(count):
        spent = rdp.compute_rdp(q=0.05, noise_multiplier=2, steps=count, orders=[stage.order])
        return rdp.get_privacy_spent(orders=[stage.order], rdp=spent, delta=1e-5)[0]

    assert stage.accountant == "renyi_filter"
    assert cost(steps) <= 2 < cost(steps + 1)


def test_out_of_memory_means_smaller_micro_batches_of_the_same_batch():
    def vectors(batch):
        if len(batch.y) > 3:
            raise torch.OutOfMemoryError
        return PIXELS.vectors(batch)

    records = random_records(60, torch.arange(60) // 5)
    cramped, roomy = (private_data(records, multiplier=1.0, rate=0.5, source=SeededSource()) for _ in range(2))
    torch.testing.assert_close(cramped.release(Query(PIXELS.parts, vectors), "query"), roomy.release(PIXELS, "query"))


def test_records_are_computed_on_in_full_precision_whatever_the_caller_chose():
    def tf32():
        cudnn = torch.backends.cudnn
        return cudnn.conv.fp32_precision == "tf32" if hasattr(cudnn, "conv") else cudnn.allow_tf32

    def vectors(batch):
        seen.append((tf32(), (batch.x[:, 0] @ batch.x[:, 0]).dtype))
        return [Vectors(None, batch.x.flatten(1))]

    seen = []
    with torch.autocast("cpu"):
        private_data(random_records(2)).release(Query((Part((1, 64), 1.0),), vectors), "query")
    assert seen == [(False, torch.float32)]
    assert tf32()
