"""Another device: on any machine with torch's `meta` one, which holds no values, and on a GPU if there is one."""

import math
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import privateset
from privateset.methods.dpsgd.epochs import EpochPlan, Epochs
from privateset.methods.dpsgd.publication import classifier_trainee
from privateset.methods.dpsgd.trainer import Trainer
from privateset.methods.matching.images import image_loop
from privateset.methods.matching.plans import STEPS
from privateset.methods.text.teacher import queries as text_queries
from privateset.methods.text.teacher.balance import Balance
from privateset.methods.text.teacher.space import Space, Whitening
from privateset.models import language, pretrained
from privateset.models.architecture import Architecture
from privateset.models.predictors import Network, ScatteringHead
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import Part
from privateset.privacy.stages import Budget, Event
from privateset.system import devices
from tests.support.data import CPU, SeededSource, random_records, stripes
from tests.support.devices import GPU, META, Strict, needs_gpu, on_each
from tests.support.oracles import FAST, PAPER, PEOPLE, SHAPE, slow_sum, with_unit
from tests.support.queries import zeros_query
from tests.support.tickets import tickets

MATCHING = {
    "fast": (FAST, "convnet"),
    "fast, proxies": (replace(FAST, life=5, mlp_weight=1, blur=2), "convnet"),
    "fast, many": (replace(FAST, trained=1, whitening=170, pooled=1, jitter=2, smoothing=0.1), "convnet"),
    "paper": (replace(PAPER, outer=2, batches=2, inner=1, shared_augment=True), "convnet-8"),
    "paper, generator": (replace(PAPER, prior="generator"), "lenet"),
}
METHODS = [*MATCHING, "publish", "publish, shuffled network"]


def method(name, records, device, multiplier=1.0, rate=0.7):
    """A `PrivateData`, and the steps of a method that asks it."""
    torch.manual_seed(0)
    if name == "publish":
        records = replace(records, x=ScatteringHead(SHAPE, 3, CPU).convert(records.x))
    data = PrivateData(records, Budget(math.inf, 1e-5), device, source=SeededSource())
    if name in MATCHING:
        plan, arch = MATCHING[name]
        data.plan(math.inf, 1e-5, {STEPS: Event("gaussian", multiplier, rate, 9)})
        return data, image_loop(plan, data, [Architecture(arch)]).run()

    if name == "publish":
        predictor = ScatteringHead(SHAPE, 3, device)
        batching = "poisson"
    else:
        predictor = Network(Architecture("convnet-8"), SHAPE, 3, device)
        batching = "shuffle"
    plan = EpochPlan("uniform", batching, 2 if rate < 1 else 1, 9, multiplier, 0.01)
    data.plan(math.inf, 1e-5, plan.events(math.inf, 1e-5))
    return data, Trainer(data, classifier_trainee(predictor, plan, device), Epochs(data, plan, None, {}), {}).run()


@pytest.mark.parametrize("owner", [None, PEOPLE], ids=["records", "people"])
@pytest.mark.parametrize("name", METHODS)
def test_a_step_keeps_every_tensor_on_the_device_and_never_waits_for_it(name, owner):
    data, steps = method(name, random_records(12, owner), META)
    next(steps)  # The start is moved to the device here.
    with Strict():
        next(steps), next(steps)
    assert data._records.x.device == META


@pytest.mark.parametrize(
    "fault", [lambda x: x * torch.ones(3), lambda x: x + torch.ones(3).to(META), torch.Tensor.tolist]
)
def test_the_check_of_devices_can_fail(fault):
    with Strict(), pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        fault(torch.ones(3, device=META))


def first_sums(name, records, device):
    """The parts of a method's first query, and its noiseless sums."""
    data, steps = method(name, records, device, multiplier=0.0, rate=1.0)
    release = data.release
    asked = []

    def watched(query, phase):
        sums = release(query, phase)
        asked.append((query.parts, [total.cpu() for total in sums]))
        return sums

    data.release = watched
    next(steps)
    return asked[0]


@on_each
@pytest.mark.parametrize("name", METHODS)
def test_the_sums_agree_with_those_of_each_person_alone_on_the_cpu(name, device):
    """On a CPU this once compared a computation with itself. A batch of one person is another computation there too."""
    records = random_records(12, PEOPLE)
    parts, together = first_sums(name, records, device)
    alone = []
    for person in PEOPLE.unique():
        rows = person == PEOPLE
        own_records = replace(records, x=records.x[rows], y=records.y[rows], owner=PEOPLE[rows] - person)
        alone.append(first_sums(name, own_records, CPU)[1])
    for part, total, by_person in zip(parts, together, zip(*alone, strict=True), strict=True):
        expected = slow_sum(by_person, range(len(by_person)), part.bound)
        tolerance = 1e-3 if device == CPU else 0.03  # Convolutions on a GPU keep only 10 bits.
        assert (total - expected).norm() <= tolerance * expected.norm()


@on_each
@pytest.mark.parametrize("name", METHODS)
def test_a_neighbour_moves_the_sums_by_at_most_the_bound(name, device):
    records = random_records(12, PEOPLE)
    parts, before = first_sums(name, records, device)
    for pixel, copies in ((1e3, 1), (math.nan, 5), (1, 300)):
        _, after = first_sums(name, with_unit(records, pixel, copies), device)
        for part, old, new in zip(parts, before, after, strict=True):
            assert (new - old).norm() <= part.bound


@needs_gpu
def test_noise_on_a_gpu_has_the_right_deviation_and_is_fresh():
    data = PrivateData(random_records(1), Budget(math.inf, 1e-5), GPU)
    data.plan(math.inf, 1e-5, {"query": Event("gaussian", 2.0, 1.0, 2)})
    query = zeros_query((Part((1, 2_000_000), 3.0),), "gaussian")
    [first], [second] = data.release(query, "query"), data.release(query, "query")
    assert first.device == GPU
    assert first.dtype == torch.float64
    assert first.std().item() == pytest.approx(6, rel=0.005)
    assert abs((first * second).mean()) < 0.2


@needs_gpu
@pytest.mark.parametrize("preset", ["fast", "paper", None])
def test_a_gpu_gives_a_release_that_works(data, preset):
    options = {"spc": 2, "steps": 200, "preset": preset} if preset else {}
    released = (privateset.distill if preset else privateset.publish)(data, 8, device="cuda", **options)
    assert privateset.evaluate(released, data, device="cuda")[0].accuracy > 60


@pytest.mark.parametrize("owner", [None, PEOPLE], ids=["records", "people"])
def test_the_queries_of_a_teacher_of_text_keep_every_tensor_on_the_device(owner):
    records = random_records(12, owner)
    data = PrivateData(replace(records, x=records.x.flatten(1)), Budget(math.inf, 1e-5), META, source=SeededSource())
    data.plan(math.inf, 1e-5, {"query": Event("gaussian", 1.0, 1.0, 3)})
    with META:
        space = Space(Whitening(torch.eye(64)[:2], torch.ones(2)), torch.zeros(64), torch.ones(()))
    balance = Balance.of_classes(torch.ones(3, device=META))
    head = torch.zeros(3, 65, device=META)
    with Strict():
        for query in (
            text_queries.centre_query(space),
            text_queries.means_query(space, 3, False),
            text_queries.head_query(space, head, balance, False),
        ):
            assert data.release(query, "query")[0].device == META


def answers_of(release, records, device, **encoder):
    """The logits of a transfer set, and the probabilities of `predict`."""
    logits = privateset.expand(release, samples=20, device=device, progress=False, **encoder).logits
    rows = privateset.predict(release, records, device=device, progress=False, **encoder)["rows"]
    return logits, torch.tensor([[row[f"p_{name}"] for name in release.classes] for row in rows])


@on_each
def test_a_teacher_of_images_answers_for_each_record_as_it_does_alone_on_the_cpu(data, tiny, device, source):
    release = privateset.distill(data, 8, spc=1, steps=2, device=device, progress=False, **tiny)
    x, y = stripes(30, seed=2)
    logits, probabilities = answers_of(release, x, device, encoder=tiny["encoder"])
    teacher = privateset.load_model(release, encoder=tiny["encoder"], device="cpu")
    alone = torch.cat([teacher.logits(image[None, None]) for image in x])
    torch.testing.assert_close(probabilities, alone.softmax(1), atol=1e-3, rtol=0)
    torch.testing.assert_close(logits[:3], teacher.logits(release.x), atol=1e-2, rtol=0)
    assert (probabilities.argmax(1).numpy() == y).mean() > 0.6


@on_each
def test_a_teacher_of_text_answers_for_each_record_as_it_does_alone_on_the_cpu(desk, tiny_encoder, echo, device):
    options = {"encoder": tiny_encoder, "endpoint": echo, "samples": 6, "about": "tickets", "progress": False}
    release = privateset.generate(desk, 8, method="keywords", device=device, **options)
    texts = [row[0] for row in tickets(12, seed=2)]
    logits, probabilities = answers_of(release, texts, device, encoder=tiny_encoder)
    teacher = privateset.load_model(release, encoder=tiny_encoder, device="cpu")
    alone = torch.cat([teacher.logits([text]) for text in texts])
    torch.testing.assert_close(probabilities, alone.softmax(1), atol=1e-3, rtol=0)
    torch.testing.assert_close(logits[:1], teacher.logits(release.texts[:1]), atol=1e-2, rtol=0)


@needs_gpu
@pytest.mark.parametrize("name", ["fast", "paper", "finetune", "evolve", "keywords", "probe", "lora"])
def test_each_method_for_text_gives_a_sound_release_on_a_gpu(cli, desk, tiny_methods, tmp_path, name):
    command, *flags = tiny_methods[name]
    assert cli(command, desk, "--eps", 8, "--device", "cuda", "--out", tmp_path / "out", *flags).status == 0
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(8)


@pytest.mark.parametrize(("major", "expected"), [(7, torch.float32), (8, torch.bfloat16)])
def test_bfloat16_is_used_only_on_a_gpu_that_does_not_emulate_it(monkeypatch, major, expected):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation or major > 7
    )
    assert pretrained.quick_type(GPU) == expected


@pytest.mark.parametrize(("gibibytes", "size"), [(4, 40), (15, 160), (40, 320), (140, 640)])
def test_micro_batches_follow_a_gpus_memory(monkeypatch, gibibytes, size):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes * 2**30))
    assert devices.scaled_to_memory(160, GPU) == size
    assert devices.scaled_to_memory(160, CPU) == 160


def test_documents_share_a_pass_on_a_device_that_writes_in_bfloat16(tiny_writer, monkeypatch):
    monkeypatch.setattr(language, "quick_type", lambda _: torch.bfloat16)
    assert language.LanguageModel(tiny_writer, META).network.dtype == torch.bfloat16
    assert language.LanguageModel(tiny_writer, META, trains=True).keeps_rows_apart


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="one older switch covers them all")
def test_records_meet_no_tf32_in_any_kind_of_layer():
    operations = (torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul)
    with devices.full_precision(CPU):
        assert [operation.fp32_precision for operation in operations] == ["ieee"] * 3
    assert torch.backends.cudnn.rnn.fp32_precision == "tf32"
