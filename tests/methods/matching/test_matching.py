import math
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import privateset
from privateset.methods.matching import backbones, fast, kmeans, last_layer, paper, proxies
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.paper import WholeGradientMatching
from privateset.methods.matching.planning import image_paper_plan
from privateset.methods.matching.plans import STEPS
from privateset.methods.matching.priors import Pixels
from privateset.methods.signal import WEAK_PIXEL_SIGNAL, release_warnings, units_for_signal
from privateset.models import fused
from privateset.models.architecture import Architecture
from privateset.privacy import private_data
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Budget, Event
from privateset.system.method_options import MatchingOptions
from tests.support.data import CPU, SeededSource, noiseless, random_records, stripes
from tests.support.expected import read_as
from tests.support.oracles import PAPER, planned_fast


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(private_data, "Source", SeededSource)


@pytest.fixture(scope="module")
def digits():
    records = read_as("mnist")
    return (records.x[:5000], records.y[:5000]), (records.x[-1000:], records.y[-1000:])


@pytest.mark.slow
def test_matching_improves_on_its_start_for_real_digits(digits):
    train, test = digits
    options = {"eps": 10, "spc": 1, "batch_size": 128, "progress": False}
    start, matched = (privateset.distill(train, steps=steps, **options) for steps in (1, 120))
    before, after = (privateset.evaluate(coreset, test, progress=False)[0].accuracy for coreset in (start, matched))
    assert 65 < before < after - 5


def test_a_run_too_short_to_repay_compiling_gives_the_same_samples_without_the_fused_kernels(monkeypatch):
    build = Mock(wraps=fused.build_backbone)
    monkeypatch.setattr(fused, "build_backbone", build)
    with_kernels = privateset.distill(stripes(300), math.inf, spc=2, steps=4, device="cpu", progress=False)
    assert build.called

    build.reset_mock()
    monkeypatch.setattr(backbones, "MIN_PIXELS_TO_FUSE", 10**7)
    without = privateset.distill(stripes(300), math.inf, spc=2, steps=4, device="cpu", progress=False)
    assert not build.called
    assert (without.x - with_kernels.x).abs().mean() < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "prior"), [("paper", "pixels"), ("paper", "generator"), ("fast", "generator")])
def test_each_sample_comes_to_look_like_its_class(preset, prior):
    x, y = stripes(3000, shape=(8, 8))
    coreset = privateset.distill((x, y), 10, spc=1, steps=150, batch_size=32, preset=preset, prior=prior, arch="mlp")
    for label, sample in enumerate(coreset.x):
        assert np.corrcoef(sample.flatten(), x[y == label].mean(0).flatten())[0, 1] > 0.6


@pytest.mark.parametrize(
    ("count", "shape", "classes", "spc"),
    [
        (500, (16, 16), 2, 1),
        (600, (17, 40, 3), 3, 3),
        (60, (128, 96, 3), 2, 2),
        (4000, (16, 16), 200, 2),
        (90, (8, 8), 2, 70),
    ],
)
def test_any_shape_and_number_of_classes_gives_a_balanced_set_on_0_to_1(count, shape, classes, spc):
    coreset = privateset.distill(stripes(count, shape=shape, classes=classes), 5, preset="fast", spc=spc, steps=2)
    assert coreset.x.shape == (classes * spc, math.prod(shape[2:]), *shape[:2])
    assert coreset.y.tolist() == [label for label in range(classes) for _ in range(spc)]
    assert 0 <= coreset.x.min() < coreset.x.max() <= 1
    assert len(coreset.x.flatten(1).unique(dim=0)) == len(coreset)


@pytest.mark.slow
def test_a_rare_class_is_learnt_at_20_to_1():
    x, y = stripes(6000, classes=2)
    keep = (y == 0) | (np.arange(6000) < 300)
    coreset = privateset.distill((x[keep], y[keep]), 4, spc=2, steps=30)
    assert min(privateset.evaluate(coreset, stripes(200, 1, classes=2), augment="none")[0].per_class.values()) > 90


def test_blank_images_an_absent_class_and_the_least_epsilon_give_finite_samples():
    # Each has a grey level of its own, since data that is black throughout is refused.
    blank = np.stack([np.full((8, 8), level, np.uint8) for level in (0, 128, 255)]), [0, 0, 1]
    coreset = privateset.distill(blank, 0.01, classes=[0, 1, 2], spc=2, steps=3)
    assert coreset.x.isfinite().all()
    assert coreset.statement.faults() == []


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_the_samples_side_never_mixes_devices(preset):
    """The meta device has no data, so only shapes and placement are checked. It stands in for a GPU."""
    meta, shape = torch.device("meta"), (1, 16, 16)
    if preset == "fast":
        plan = planned_fast(MatchingOptions(spc=2), PublicSize(60_000), shape, 3, 1)
    else:
        plan = image_paper_plan(MatchingOptions(preset, spc=2, shared_augment=True), PublicSize(60_000))
    archs, samples = [Architecture("convnet")], torch.empty(6, *shape, device=meta, requires_grad=True)
    objective = {"fast": fast.LastLayerMatching, "paper": WholeGradientMatching}[preset](plan, archs, shape, 3, meta)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast.Normaliser, "of", lambda _: fast.Normaliser((0.5,), (0.2,)))
        query, loss = objective.query_and_loss(samples, 0)
    sums = [torch.empty(part.shape, dtype=torch.float64, device=meta) for part in query.parts]
    assert torch.autograd.grad(loss(sums), samples)[0].device == meta


@pytest.mark.parametrize("rows", [5, 30])
def test_the_ridge_head_is_least_squares(rows):
    z, targets = torch.randn(rows, 12).double(), torch.randn(rows, 3).double()
    expected = np.linalg.lstsq(np.vstack([z, 0.5 * np.eye(12)]), np.vstack([targets, np.zeros((12, 3))]))[0]
    np.testing.assert_allclose(last_layer.ridge_head(z, targets, 0.25), expected, atol=1e-6)


def test_whitening_shrinks_each_direction_as_the_formula_says_and_is_undone():
    z = torch.randn(200, 12) * torch.logspace(0, -2, 12) @ torch.linalg.qr(torch.randn(12, 12)).Q
    whitening, variances = last_layer.Whitening.of(z, 170), torch.linalg.eigvalsh(z.T @ z / 200)
    expected, whitened = variances / (1 + 170 * variances), whitening(z)
    np.testing.assert_allclose(torch.linalg.eigvalsh(whitened.T @ whitened / 200), expected / expected.sum(), 1e-2)
    torch.testing.assert_close(whitening.undo(whitened), z, atol=1e-4, rtol=0)


def test_a_pools_networks_take_turns_learn_and_are_replaced_one_by_one(monkeypatch):
    monkeypatch.setattr(proxies, "POOL_LIFE", 6)
    pool, x, y = proxies.ConvNetPool(2), torch.randn(4, 1, 8, 8), torch.tensor([0, 0, 1, 1])
    turns = torch.stack([pool.kernels(x, y)[0].flatten().clone() for _ in range(3 * 8)]).view(8, 3, -1)
    moves = turns.diff(dim=0).abs().amax(2)
    assert moves.min() > 0
    assert [(own > 0.1).nonzero().item() + 1 for own in moves.T] == [6, 4, 2]


def test_recomputing_activations_gives_the_same_gradient(monkeypatch):
    plan, samples = (
        planned_fast(MatchingOptions(spc=2), PublicSize(12), (1, 8, 8), 3, 1),
        torch.rand(6, 1, 8, 8),
    )

    def gradient():
        torch.manual_seed(1)
        objective = fast.LastLayerMatching(plan, [Architecture("lenet")], (1, 8, 8), 3, CPU)
        query, loss = objective.query_and_loss(samples.requires_grad_(), 0)
        return torch.autograd.grad(loss(noiseless(random_records(12), query)), samples)[0]

    monkeypatch.setattr(fast, "checkpoint", recomputed := Mock(wraps=fast.checkpoint))
    whole = gradient()
    assert recomputed.call_count == 0
    monkeypatch.setattr(fast, "MAX_PIXELS", 300)
    assert (gradient() - whole).norm() < 1e-3 * whole.norm()
    assert recomputed.call_count > 1


def test_a_noiseless_lloyd_round_moves_each_centre_to_its_clusters_mean():
    records = random_records(30)
    centres = torch.full((3, 1, 1, 8, 8), 0.5)
    sums, counts = noiseless(records, kmeans.cluster_query(centres, (1, 8, 8), is_first=True))
    expected = torch.stack([records.x[records.y == label].mean(0) for label in range(3)])
    torch.testing.assert_close(kmeans.move(centres, sums, counts, 0.0, True)[:, 0], expected, atol=1e-3, rtol=0)


def test_the_distances_by_hand():
    ours = [torch.tensor([[1.0, 0], [0, 2]]), torch.tensor([2.0])]
    theirs = [torch.tensor([[3.0, 0], [4, 0]]), torch.tensor([0.0])]
    found = [paper.distance(ours, theirs, kind).item() for kind in ("rows", "cosine", "squared")]
    assert found == pytest.approx([0 + 1, 1 - 3 / (3 * 5), 4 + 16 + 4 + 4])


@pytest.mark.parametrize(("spc", "outer", "inner"), [(1, 1, 1), (10, 10, 50), (20, 20, 25), (50, 50, 10)])
def test_the_paper_preset_has_the_published_settings(spc, outer, inner):
    plan = image_paper_plan(MatchingOptions("paper", spc), PublicSize(60_000))
    assert plan.outer == outer
    assert plan.inner == inner
    assert plan.steps == 1000 * outer * 10
    assert plan.sample_rate == 256 / 60_000
    assert plan.bound == 0.1
    assert plan.learning_rate == 0.1


def test_the_paper_presets_generator_has_the_published_settings():
    plan = image_paper_plan(MatchingOptions("paper", prior="generator"), PublicSize(60_000))
    assert plan.outer == 2
    assert plan.inner == 10
    assert plan.steps == 20_000
    assert plan.learning_rate == 0.01


def test_a_strong_signal_adds_the_mlps_sum_to_every_second_event_at_no_further_cost():
    plan = planned_fast(MatchingOptions(), PublicSize(60_000), (1, 8, 8), 10, 10)
    objective = fast.LastLayerMatching(plan, [Architecture("convnet")], (1, 8, 8), 10, CPU)
    samples = torch.rand(100, 1, 8, 8, requires_grad=True)
    (odd, _), (even, loss) = (objective.query_and_loss(samples, step) for step in (1, 2))
    assert [(len(query.parts), sum(part.share for part in query.parts)) for query in (odd, even)] == [(2, 1), (3, 1)]
    sums = [torch.randn(part.shape) * (index == 2) for index, part in enumerate(even.parts)]
    assert torch.autograd.grad(loss(sums), samples)[0].flatten(1).norm(dim=1).min() > 0


def test_the_paper_preset_restarts_and_trains_on_schedule(monkeypatch):
    events, build = [], Architecture.build
    monkeypatch.setattr(Architecture, "build", lambda *a, **k: (events.append("new "), build(*a, **k))[1])
    monkeypatch.setattr(paper.WholeGradientMatching, "_train", lambda *a: events.append(f"train{a[-1]} "))
    plan = replace(PAPER, spc=1, steps=8, expected_batch_size=6, outer=2, batches=3, inner=7)
    data = private_data.PrivateData(random_records(6), Budget(math.inf, 1e-5), CPU)
    data.plan(math.inf, 1e-5, {STEPS: Event("gaussian", 0, 1, 8)})
    for _ in image_loop(plan, data, [Architecture("mlp")]).run():
        events.append(". ")
    assert "".join(events) == "new . . . train7 . . . new . . "


@pytest.mark.parametrize("classes", [2, 200])
@pytest.mark.parametrize("units", [1, 500, 10**6])
@pytest.mark.parametrize("eps", [0.01, 10, math.inf])
def test_defaults_are_usable_for_any_public_values(eps, units, classes):
    counts = np.geomspace(1, 20, classes)
    size = PublicSize(units, tuple(np.maximum(1, counts / counts.sum() * units)), 50 / eps)
    plan = planned_fast(MatchingOptions(), size, (3, 128, 16), classes, eps)
    assert 0 < plan.sample_rate <= 1
    assert plan.sample_rate * units == pytest.approx(plan.expected_batch_size)
    assert 200 <= plan.steps <= 1500
    assert 0 < min(plan.class_weights) <= max(plan.class_weights) == 1
    assert sum(plan.class_shares) == pytest.approx(1)


@pytest.mark.parametrize(("shape", "spc"), [((1, 28, 28), 10), ((1, 64, 64), 10), ((3, 32, 32), 10), ((3, 32, 32), 1)])
def test_a_hundredth_more_units_never_changes_a_setting_by_much(shape, spc):
    sizes = 2000 * 1.01 ** np.arange(600)
    plans = [planned_fast(MatchingOptions(spc=spc), PublicSize(units), shape, 10, 1) for units in sizes]
    for name in ("steps", "expected_batch_size", "start_share", "augmented", "blur", "mlp_weight", "ridge", "colour"):
        values = np.array([getattr(plan, name) for plan in plans])
        least = values.dtype.kind == "i"  # A whole number cannot change by less than 1.
        assert np.abs(np.diff(values)).max() <= max(least, 0.05 * values.max()), name


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
def test_settings_change_smoothly_with_the_samples_and_work_grows_no_faster_than_they_do(shape):
    plans = {spc: planned_fast(MatchingOptions(spc=spc), PublicSize(60_000), shape, 10, 4) for spc in range(10, 200)}
    for name in ("steps", "ridge", "temperature", "bound", "whitening", "head_weight", "learning_rate"):
        values = np.array([getattr(plan, name) for plan in plans.values()])
        assert np.abs(np.diff(values)).max() <= 0.07 * values.max(), name
    work = np.array([plan.steps * plan.images_per_step(10) / spc for spc, plan in plans.items()])
    assert work.max() == work[0]
    assert plans[10].whitening == 0
    assert plans[50].whitening == 170


def test_only_a_cpu_cuts_the_steps_for_large_images():
    given = MatchingOptions(), PublicSize(60_000), (3, 224, 224), 10, 10
    on_cpu, on_gpu = planned_fast(*given), planned_fast(*given, device="cuda")
    assert on_cpu.steps == 200
    assert on_gpu.steps == 1300
    assert on_gpu.steps * on_gpu.learning_rate == pytest.approx(18)


def test_the_epsilon_that_a_warning_suggests_ends_it():
    def warnings(eps):
        budget = Budget(eps, 1e-5)
        return release_warnings(PublicSize(2000), 10, units_for_signal(WEAK_PIXEL_SIGNAL, budget), budget)

    [warning] = warnings(0.5)
    assert "such as 2." in warning
    assert warnings(2) == []


def test_the_prior_damps_only_the_colour_of_a_gradient():
    prior = Pixels(torch.zeros(1, 3, 1, 1), colour=0.25)
    [gradient] = torch.autograd.grad(prior(), prior.values, torch.tensor([6.0, 0, 0]).view(1, 3, 1, 1))
    assert gradient.flatten().tolist() == [3, 1.5, 1.5]


def test_the_prior_halves_a_gradients_wave_at_the_smoothings_frequency():
    prior, wave = Pixels(torch.zeros(1, 1, 8, 8), smoothing=0.25), torch.cos(math.pi * 4 * (torch.arange(8) + 0.5) / 8)
    [gradient] = torch.autograd.grad(prior(), prior.values, (1 + wave).expand(1, 1, 8, 8))
    torch.testing.assert_close(gradient, (1 + wave / 2).expand(1, 1, 8, 8))


def test_the_start_trusts_brightness_more_than_colour():
    centres, counts = torch.full((1, 1, 3, 8, 8), 0.5), torch.ones(1)

    def kept(direction, deviation):
        update = 0.1 * torch.tensor(direction).view(3, 1, 1).expand(3, 8, 8)
        return (
            (kmeans.move(centres, update.flatten(), counts, deviation, False) - centres).norm() / update.norm()
        ).item()

    assert [kept([1, 1, 1], 0), kept([1, -1, 0], 0)] == pytest.approx([1, 1], abs=1e-4)
    assert kept([1, 1, 1], 0.2) > 2 * kept([1, -1, 0], 0.2) > 0
