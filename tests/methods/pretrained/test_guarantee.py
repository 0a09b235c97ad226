"""The tests of docs/privacy.md, the audit and the checks of devices, for the pretrained preset and the probe."""

import json
import math
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import privateset
from privateset.attacks import one_run
from privateset.methods.pretrained import queries
from privateset.methods.pretrained.measuring import Measurement
from privateset.methods.pretrained.plan import PretrainedPlan
from privateset.methods.pretrained.rows import Describer
from privateset.methods.pretrained.synthesis import Synthesis, SynthesisConfig
from privateset.models.encoders.images import load_encoders, rows_of
from privateset.privacy.private_data import PrivateData
from privateset.privacy.stages import Budget
from tests.support.crash import crash
from tests.support.data import CPU, SeededSource, noiseless, random_records
from tests.support.devices import GPU, META, Strict, needs_gpu
from tests.support.every_method import PrivacyTests
from tests.support.image_encoders import RESNET
from tests.support.leaks import check_replay
from tests.support.oracles import PEOPLE, assert_close, by_record_and_person, owners, slow_sum
from tests.support.stopping import stop_at_checkpoint

from harness.faults import FAULTS, planted

PLAN = PretrainedPlan(
    clusters=2,
    centre_share=0.1,
    head_share=0.4,
    head_rate=20.0,
    units=12.0,
    class_shares=(0.5, 0.25, 0.25),
    labels_share=0.0,
    synthesis_steps=3,
)
DISTILL = "distill --preset pretrained --spc 2 --steps 2"


def joined(command, flags):
    return " ".join([command, *map(str, flags)])


@pytest.mark.slow
class TestThePreset(PrivacyTests):
    """A declared size as large as this gives clusters."""

    @pytest.fixture(params=[f"{DISTILL} --records 2000", "publish --arch probe --epochs 5"], ids=["distill", "publish"])
    def method(self, request, flags):
        return joined(request.param, flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        f"{DISTILL} --prior generator",
        f"{DISTILL} --labels a,b,c,d --unit bed --records 2000",
        "continual --preset pretrained --tasks 2 --spc 1 --steps 1 --eval-arch mlp",
    ],
)
def test_the_replay_of_the_generator_of_several_labels_and_of_a_course(
    cli, brief, tmp_path, monkeypatch, flags, command
):
    check_replay(cli, tmp_path, monkeypatch, joined(command, flags))


def flat_records(owner):
    records = random_records(12, owner)
    return replace(records, x=records.x.flatten(1)[:, :10] - 0.5)


@by_record_and_person
def test_cluster_sums_equal_a_loop_over_the_records(owner, micro_batch_size):
    records, guides = flat_records(owner), 0.3 * torch.randn(3, 2, 10)
    people, rows = owners(records), torch.zeros(12, 3, 2, 11)
    for index, (x, y) in enumerate(zip(records.x, records.y, strict=True)):
        cluster = min(range(2), key=lambda cluster: (x - guides[y, cluster]).norm())
        rows[index, y, cluster] = torch.tensor([*x, 0.2 * 0.9]) / math.sqrt(people.count(people[index]))
    query = queries.sums_query(6, 10, 0.9, lambda batch: (queries.nearest_cluster(batch.x, batch.y, guides), batch.x))
    assert_close(noiseless(records, replace(query, micro_batch_size=micro_batch_size))[0], slow_sum(rows, people, 0.9))


@by_record_and_person
def test_the_heads_sum_equals_autograd_on_one_record_at_a_time(owner, micro_batch_size):
    records, prior = flat_records(owner), torch.tensor([0.5, 0.3, 0.2]).log()
    people, heads, rows = owners(records), [(3 * torch.randn(3, n + 1)).requires_grad_() for n in (6, 4)], []
    for x, y, person in zip(records.x, records.y, people, strict=True):
        inputs = [torch.tensor([*z, 0.1]) / math.sqrt(2) for z in x.split([6, 4])]
        loss = sum(F.cross_entropy(2 * head @ z + prior, y) for head, z in zip(heads, inputs, strict=True)) / 2
        rows.append(torch.cat([g.flatten() for g in torch.autograd.grad(loss, heads)]) / people.count(person) ** 0.5)
    query = queries.head_query([head.detach() for head in heads], prior, lambda x: x.split([6, 4], 1))
    assert_close(
        noiseless(records, replace(query, micro_batch_size=micro_batch_size))[0],
        slow_sum(rows, people, queries.HEAD_BOUND),
    )


@pytest.mark.parametrize("trained", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_not_one_bit_of_a_row_depends_on_the_other_records(folders, trained):
    encoders = load_encoders([RESNET] if trained else folders, 112, CPU)
    describer, x = Describer(encoders, (1, 8, 8)), random_records(13).x
    for extra in (torch.full((1, 1, 8, 8), 1.0), torch.rand(4, 1, 8, 8)):
        with_others = rows_of(describer, torch.cat([extra, x]), encoders[0])[len(extra) :]
        assert torch.equal(with_others, rows_of(describer, x, encoders[0]))


def measuring(folders, device, owner=None):
    """A measurement of twelve records without noise, and its queries."""
    records, encoders = random_records(12, owner), load_encoders(folders, 16, CPU)
    rows = rows_of(Describer(encoders, (1, 8, 8)), records.x, encoders[0])
    private_data = PrivateData(replace(records, x=rows), Budget(math.inf, 1e-5), device, source=SeededSource())
    private_data.plan(math.inf, 1e-5, PLAN.events(math.inf, 1e-5))
    measurement = Measurement(Describer(load_encoders(folders, 16, device), (1, 8, 8)), PLAN, 0, {})
    return measurement, measurement.run(private_data)


@pytest.mark.parametrize("owner", [None, PEOPLE], ids=["records", "people"])
def test_the_queries_keep_every_tensor_on_the_device_and_never_wait_for_it(folders, owner):
    _, steps = measuring(folders, META, owner)
    with Strict():
        assert set(steps) == set(PLAN.phases)


@pytest.mark.parametrize("prior", ["pixels", "generator"])
def test_a_step_of_synthesis_keeps_every_tensor_on_the_device_and_never_waits_for_it(folders, brief, prior):
    measurement, steps = measuring(folders, CPU)
    list(steps)
    config = SynthesisConfig((1, 8, 8), (1, 8, 8), 2, 3, prior, 0)
    encoders = load_encoders(folders, 16, META)
    for encoder in encoders:
        encoder.for_samples = encoder  # Streamlining compares values, once and before the first step.
    synthesis = Synthesis(measurement.statistics(), encoders, config, {})
    with Strict():
        list(synthesis.run())
    assert {value.device for name, value in synthesis.state().items() if name.startswith("prior/")} == {META}


def test_a_noiseless_round_moves_the_centre_to_the_mean_row(folders):
    measurement, steps = measuring(folders, CPU)
    encoders = load_encoders(folders, 16, CPU)
    mean_row = rows_of(Describer(encoders, (1, 8, 8)), random_records(12).x, encoders[0]).mean(0)
    guess = measurement.estimates.centre
    next(steps)
    # Clipping weights the records a little.
    assert (measurement.estimates.centre - mean_row).norm() < 0.1 * (guess - mean_row).norm()


@needs_gpu
def test_a_gpu_measures_what_the_cpu_does(folders):
    centres = []
    for device in (GPU, CPU):
        measurement, steps = measuring(folders, device)
        next(steps)
        centres.append(measurement.estimates.centre.cpu())
    on_gpu, on_cpu = centres
    assert (on_gpu - on_cpu).norm() < 0.03 * on_cpu.norm()


@pytest.mark.slow
@pytest.mark.parametrize(("point", "count"), [("draw", 3), ("draw", 5), ("draw", 20), ("archive", 37), ("sealed", 1)])
def test_kill_9_then_resume(cli, data, tmp_path, source, flags, point, count):
    out = tmp_path / "release"
    command = [*DISTILL.split(), data, "--eps", 2, "--out", out, *flags]
    assert crash(tmp_path, signal.SIGKILL, point, count, command).returncode == -signal.SIGKILL
    cli(*command, "--resume", "--encoder-size", 24).refused("--encoder-size was 16")
    assert cli(*command, "--resume").status == 0
    assert cli("verify", out, "--json").json["epsilon"] == pytest.approx(2)
    stages = json.loads((out / "privacy.json").read_text())["stages"]
    paid = sum(event["count"] for stage in stages for event in stage["branches"][0])
    assert paid == len((tmp_path / "draws").read_text().split() + source.draws)


# There are 39 queries, and then a checkpoint for each step of synthesis.
@pytest.mark.parametrize(("checkpoint", "prior"), [(1, "pixels"), (6, "pixels"), (41, "pixels"), (41, "generator")])
def test_without_noise_a_resumed_run_equals_an_unbroken_one(
    data, tiny, brief, tmp_path, monkeypatch, checkpoint, prior
):
    options = {"eps": math.inf, "preset": "pretrained", "spc": 2, "steps": 4, "prior": prior, **tiny}
    unbroken, encoded = privateset.distill(data, **options), []
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at_checkpoint(patch, checkpoint)
        privateset.distill(data, out=tmp_path / "release", **options)
    monkeypatch.setattr(
        "privateset.jobs.encoding.bar", lambda *a, bar=privateset.system.bar.bar: encoded.append(1) or bar(*a)
    )
    assert torch.equal(privateset.distill(data, out=tmp_path / "release", resume=True, **options).x, unbroken.x)
    assert bool(encoded) == (checkpoint < 39)


@pytest.mark.parametrize("checkpoint", [1, 3])
def test_without_noise_a_resumed_probe_equals_an_unbroken_one(data, tiny, tmp_path, monkeypatch, checkpoint):
    options = {"eps": math.inf, "arch": "probe", "epochs": 10, "batch_size": 600, "records": 600, **tiny}
    unbroken = privateset.publish(data, **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at_checkpoint(patch, checkpoint)
        privateset.publish(data, out=tmp_path / "model", **options)
    resumed = privateset.publish(data, out=tmp_path / "model", resume=True, **options)
    torch.testing.assert_close(resumed.weights, unbroken.weights)


def test_a_run_that_has_lost_every_answer_says_so(cli, data, flags, tmp_path, monkeypatch):
    command = [*DISTILL.split(), data, "--eps", 2, "--out", tmp_path / "release", *flags]
    with monkeypatch.context() as patch:
        stop_at_checkpoint(patch, 37)
        assert cli(*command).status == 130
    (tmp_path / "release.unfinished" / "checkpoint.npz").unlink()
    cli(*command, "--resume").refused("answers are all lost")


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_audit_passes_and_sees_a_planted_fault(source, monkeypatch, fault):
    monkeypatch.setattr(one_run, "Source", lambda: SeededSource(1))
    with planted(fault):
        assert one_run.audit("distill", 1, preset="pretrained").verdict == ("failed" if fault else "passed")
