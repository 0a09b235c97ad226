import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import privateset
from privateset.jobs.continual.tasks import mean_over_tasks, split
from privateset.privacy import accounting, private_data
from privateset.privacy.stages import Event
from tests.support.data import FIXTURES, ROOT, SeededSource, shorten, stripes
from tests.support.stopping import stop_at_checkpoint

QUICK = ["--tasks", 2, "--spc", 2, "--steps", 3, "--batch-size", 32, "--eval-arch", "mlp"]


@pytest.fixture(autouse=True)
def _short(brief):
    pass


def stages(out):
    return json.loads((out / "privacy.json").read_text())["stages"]


def test_the_tasks_follow_the_published_order_or_the_given_one():
    assert split(list("0123456789"), 5, None) == [[5, 6], [1, 2], [0, 8], [9, 3], [4, 7]]
    assert split(list("abcdefg"), 3, None) == [[0, 1, 2], [3, 4], [5, 6]]
    assert split(list("abcd"), 2, "D, a,c,b") == [[3, 0], [2, 1]]


def test_the_score_is_a_mean_over_tasks_and_not_over_records():
    truth, predicted = torch.tensor([0, 1, 1, 1, 2, 3]), torch.tensor([0, 1, 1, 2, 3, 3])
    assert mean_over_tasks(predicted, truth, [[7, 4], [0, 9]]) == (75 + 50) / 2


@pytest.mark.slow
def test_replay_remembers_the_first_task_and_dp_sgd_forgets_it(monkeypatch, tmp_path):
    monkeypatch.undo()
    monkeypatch.setattr(private_data, "Source", SeededSource)
    train, test = stripes(8000, classes=4), stripes(200, 1, classes=4)
    options = {"tasks": 2, "order": [3, 1, 0, 2], "spc": 2, "steps": 3, "eval_arch": "convnet-8"}
    course = privateset.continual(train, test, 8, baselines=["dpsgd"], plot=tmp_path / "plot.png", **options)
    assert course.tasks == [["3", "1"], ["0", "2"]]
    assert min(course.accuracy[0], course.baselines["dpsgd"][0]) > 95
    assert course.accuracy[1] > 85 > 65 > course.baselines["dpsgd"][1] > 45
    assert Image.open(course.plot).width > 400
    assert course.coreset.y.tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    for sample, label in course.coreset:  # Each sample is under its own class, whatever the order of the tasks.
        likeness = [np.corrcoef(sample.flatten(), train[0][train[1] == c].mean(0).flatten())[0, 1] for c in range(4)]
        assert np.argmax(likeness) == label


def test_records_tasks_are_branches_that_each_spend_the_whole_budget(cli, four, tmp_path):
    found = cli("continual", four, "--test", four, "--eps", 2, "--out", tmp_path / "out", "--json", *QUICK).json
    assert len(found["accuracy"]) == 2
    assert found["epsilon"] == 2
    assert found["plot"] == f"{tmp_path}/out.accuracy.png"
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(2)
    spent = [
        accounting.epsilon([Event(**e) for e in branch], 1e-5) for branch in stages(tmp_path / "out")[1]["branches"]
    ]
    assert spent == pytest.approx([1.94, 1.94], rel=0.01)


@pytest.mark.slow
def test_peoples_tasks_compose_even_when_no_person_is_in_two(cli, four, tmp_path):
    x, y = stripes(400, shape=(8, 8), classes=4)
    np.savez(tmp_path / "apart.npz", x=x, y=y, bed=np.arange(400) // 8 * 4 + y)
    command = ["continual", tmp_path / "apart.npz", "--test", four, "--eps", 2, "--unit", "bed", *QUICK]
    assert cli(*command, "--out", tmp_path / "out").status == 0
    [branch] = stages(tmp_path / "out")[1]["branches"]
    assert [event["count"] for event in branch] == [6, 3, 6, 3]
    assert 1.4 < accounting.epsilon([Event(**event) for event in branch], 1e-5) <= 1.945


@pytest.mark.slow
def test_each_baseline_is_charged_to_the_ledger_and_not_to_the_release(cli, four, tmp_path):
    ledger, out = tmp_path / "ledger.json", tmp_path / "out"
    command = ["continual", four, "--test", four, "--eps", 0.1, "--out", out, "--ledger", ledger, *QUICK, "--json"]
    cli(*command, "--baselines", "merf,dpsgd", "--total-eps", 0.25).refused("cannot pay 0.3")
    run = cli(*command, "--baselines", "merf,dpsgd", "--total-eps", 0.3)
    assert {name: len(curve) for name, curve in run.json["baselines"].items()} == {"dpsgd": 2, "merf": 2}
    assert "spends ε = 0.3" in run.err
    [entry] = json.loads(ledger.read_text())["releases"]
    assert entry["epsilon"] == 0.3
    assert entry["delta"] == pytest.approx(3e-5)
    assert cli("verify", out, "--json").json["epsilon"] == pytest.approx(0.1)


@pytest.fixture(scope="module")
def noiseless_course(four):
    """Its options, and what it gives when it is not stopped."""
    options = {"tasks": 2, "spc": 30, "steps": 3, "batch_size": 400, "records": 400, "eval_arch": "mlp"}
    options |= {"eps": float("inf"), "baselines": "dpsgd,merf", "arch": "mlp"}
    with pytest.MonkeyPatch.context() as patch:
        shorten(patch.setattr)
        return options, privateset.continual(four, four, **options)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", [12, 20, 28, 33, 45])
def test_without_noise_a_resumed_course_equals_an_unbroken_one(
    four, noiseless_course, tmp_path, monkeypatch, checkpoint
):
    options, unbroken = noiseless_course
    stop_at_checkpoint(monkeypatch, checkpoint)
    with pytest.raises(KeyboardInterrupt):
        privateset.continual(four, four, out=tmp_path / "out", **options)
    resumed = privateset.continual(four, four, out=tmp_path / "out", resume=True, **options)
    assert torch.equal(resumed.coreset.x, unbroken.coreset.x)
    assert resumed.accuracy == unbroken.accuracy
    assert resumed.baselines == unbroken.baselines


NORMED = """
from torch import nn
def build(shape, classes):
    return nn.Sequential(nn.BatchNorm2d(1), nn.Flatten(), nn.Linear(64, classes))
"""


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tasks 3", "--tasks 2 or fewer"),
        ("--tasks 0", "--tasks"),
        ("--order 0,1,2", "'3' nowhere"),
        ("--order 0,1,2,2,3", "'2' twice"),
        ("--order 0,1,2,cat", "not a class"),
        ("--baselines ewc", "--baselines"),
        ("--eval-arch all", "one network"),
        ("--eval-arch normed.py --baselines dpsgd", "BatchNorm"),
        ("--plot out/plot.png", "inside the release"),
        ("--plot plot.pdf", ".png"),
        ("--plot taken.png", "new file"),
        ("--plot taken.png/plot.png", "Cannot write"),
        ("--test half.npz", "no record of the task with the classes 2, 3"),
        ("--test large.npz", "--size 8x8"),
        ("--test missing", "missing"),
    ],
)
def test_bad_input_is_refused_with_nothing_spent(cli, four, tmp_path, monkeypatch, flags, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(private_data.PrivateData, "release", lambda *_: pytest.fail("a query was made"))
    (tmp_path / "normed.py").write_text(NORMED)
    (tmp_path / "taken.png").touch()
    for name, (x, y) in {"half": stripes(8, shape=(8, 8), classes=2), "large": stripes(8, classes=4)}.items():
        np.savez(f"{name}.npz", x=x, y=y)
    before = set(tmp_path.iterdir())
    cli("continual", four, "--test", four, "--eps", 1, "--out", "out", *QUICK, *flags.split()).refused(named)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.slow
def test_the_paper_preset_a_generator_and_a_users_learner_work_together(four):
    options = {"preset": "paper", "prior": "generator", "arch": "mlp", "eval_arch": ROOT / "models" / "small_cnn.py"}
    course = privateset.continual(four, four, 5, tasks=2, spc=1, steps=2, batch_size=8, baselines="dpsgd", **options)
    assert len(course.baselines["dpsgd"]) == 2
    assert course.coreset.x.shape == (4, 1, 8, 8)
    assert course.plot is None


def test_a_stopped_course_of_format_1_resumes_with_its_samples(four, tmp_path, monkeypatch):
    """It was stopped after two blocks of DP-MERF's first task, with replay and DP-SGD done."""
    folder, source = shutil.copytree(FIXTURES / "course-1.unfinished", tmp_path / "out.unfinished"), SeededSource()
    monkeypatch.setattr(private_data, "Source", lambda: source)
    planned, saved = (
        json.loads((folder / "journal.json").read_text())["stages"],
        dict(np.load(folder / "checkpoint.npz")),
    )
    options = {"tasks": 2, "spc": 2, "steps": 3, "eval_arch": "convnet-2", "baselines": "dpsgd,merf"}
    course = privateset.continual(four, four, 2, out=tmp_path / "out", resume=True, **options)
    assert stages(tmp_path / "out") == planned[:2]
    assert source.draws == ["gaussian"] * (6 + 8)
    assert np.array_equal(course.coreset.x, np.concatenate([saved[f"replay/{task}/prior/values"] for task in (0, 1)]))


@pytest.mark.parametrize("unit", [None, "bed"])
def test_a_declared_task_with_no_record_is_noised_like_any_other(four, tmp_path, unit):
    x, y = stripes(60, shape=(8, 8), classes=2)
    np.savez(tmp_path / "half.npz", x=x, y=y, bed=np.arange(60) // 2)
    options = {"tasks": 2, "spc": 1, "steps": 2, "eval_arch": "mlp", "baselines": "dpsgd,merf", "unit": unit}
    coreset = privateset.continual(tmp_path / "half.npz", four, 2, classes=[0, 1, 2, 3], **options).coreset
    assert coreset.x.isfinite().all()
    assert coreset.x[2:].std() > 0
    assert coreset.statement.faults() == []
