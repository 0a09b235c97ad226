import json
import math
import shutil
import signal

import numpy as np
import pytest
import torch
from safetensors import safe_open

import privateset
from privateset.methods.dpsgd.epochs import has_stalled
from privateset.models.encoders.scattering import Scattering
from privateset.models.predictors import Predictor
from privateset.privacy.size import HISTOGRAM_SHARE
from privateset.releases.release import Manifest, seal
from tests.support.cards import run_card
from tests.support.crash import crash
from tests.support.data import FIXTURES, ROOT, contents, stripes
from tests.support.stopping import stop_at_checkpoint

EXAMPLE = ROOT / "models" / "small_cnn.py"


def plan_of(release):
    stage = json.loads((release / "privacy.json").read_text())["stages"][-1]
    return stage, [event for event in stage["branches"][0] if event["count"]]


@pytest.fixture(scope="module")
def published(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("published") / "model"
    privateset.publish(data, 3, out=out, progress=False)
    return out


@pytest.fixture
def public(tmp_path):
    x, y = stripes(60, seed=5)
    np.savez(tmp_path / "public.npz", x=x, y=y)
    return tmp_path / "public.npz"


def test_a_network_from_scratch_is_trained_on_pixels_from_0_to_1(data, monkeypatch):
    seen = []
    monkeypatch.setattr("privateset.models.predictors.Network.prepare", lambda _, x: seen.append(float(x.max())) or x)
    privateset.publish(data, 3, arch="mlp", epochs=1)
    assert 0.9 < max(seen) <= 1


def test_a_model_is_published_verified_and_scored(cli, published, data, tmp_path):
    assert sorted(contents(published)) == ["README.md", "model.safetensors", "privacy.json", "recipe.json"]
    assert cli("verify", published, "--json").json["epsilon"] == pytest.approx(3)
    [found] = cli("evaluate", published, "--test", data, "--confusion", tmp_path / "c.png", "--json").json["results"]
    assert (found["arch"], found["route"]) == ("scattering", "teacher")
    assert found["accuracy"] > 95
    assert (tmp_path / "c.png").exists()
    x, y = stripes(30, seed=9)
    assert np.mean(np.array(privateset.load_model(published).predict(x[:, None])) == y.astype(str)) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "shape"), [("scattering", (9, 70, 3)), ("lenet", (8, 8)), ("convnet-4", (12, 8, 3)), ("resnet18", (8, 8))]
)
def test_the_cards_code_gives_the_models_logits(tmp_path, monkeypatch, arch, shape):
    x, y = stripes(2, shape=shape, classes=2)
    model = privateset.publish((x, y), 8, arch=arch, classes="0,1", records=2, epochs=1, batch_size=2, progress=False)
    model.save(tmp_path / "model")
    images = torch.rand(3, *model.recipe["shape"])
    card = run_card(tmp_path / "model", monkeypatch)
    for ours in (model, privateset.load_model(tmp_path / "model")):
        torch.testing.assert_close(card["logits"](images), ours.logits(images), rtol=2e-3, atol=2e-3)
    assert card["predict"](images) == [str(label) for label in card["logits"](images).argmax(1).tolist()]


def test_scattering_ignores_a_small_shift_and_sees_a_turn():
    down = torch.arange(32.0).view(-1, 1).expand(32, 32)
    window = torch.exp(-((down - 16) ** 2 + (down.T - 16) ** 2) / 80)
    waves = [0.5 + window * torch.cos(2 * along + phase) / 2 for along, phase in ((down, 0), (down, 2), (down.T, 0))]
    first, shifted, turned = Scattering((1, 32, 32))(torch.stack(waves)[:, None])
    assert torch.cosine_similarity(*(wave.flatten() - 0.5 for wave in waves[:2]), dim=0) < 0
    assert (first - shifted).norm() < (first - turned).norm() / 3


@pytest.mark.slow
def test_a_users_network_is_trained_and_needs_its_file_again(cli, data, tmp_path):
    out = tmp_path / "model"
    assert cli("publish", data, "--eps", 8, "--out", out, "--arch", EXAMPLE, "--records", 600).status == 0
    cli("evaluate", out, "--test", data).refused("small_cnn.py", "--arch")
    cli("evaluate", out, "--test", data, "--arch", "mlp").refused("do not fit")
    assert cli("evaluate", out, "--test", data, "--arch", EXAMPLE, "--json").json["results"][0]["accuracy"] > 80


def test_a_release_cannot_name_code_to_run(cli, published, data, tmp_path):
    out, statement = shutil.copytree(published, tmp_path / "model"), Manifest.read(published).statement
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (out / "recipe.json").write_text((out / "recipe.json").read_text().replace("scattering", str(tmp_path / "trap.py")))
    (out / "privacy.json").unlink()
    seal(out, statement)
    cli("evaluate", out, "--test", data).refused("do not fit")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("batching", "rate", "count"), [("poisson", 0.25, 4), ("shuffle", 1, 1)])
def test_each_batching_has_its_own_accounting_and_the_draws_equal_it(
    cli, data, tmp_path, source, batching, rate, count
):
    flags = ["--batching", batching, "--schedule", "time", "--epochs", 3, "--batch-size", 150, "--records", 600]
    assert cli("publish", data, "--eps", 2, "--out", tmp_path / "model", *flags).status == 0
    _, events = plan_of(tmp_path / "model")
    assert [(event["sample_rate"], event["count"]) for event in events] == [(rate, count)] * 3
    assert [events[0]["noise_multiplier"] / e["noise_multiplier"] for e in events] == pytest.approx([1, 1.05, 1.1])
    assert source.draws == ["laplace"] + ["gaussian"] * 12  # The classes are counted first.
    assert cli("verify", tmp_path / "model").status == 0


@pytest.mark.slow
def test_with_sigma_a_run_lasts_as_long_as_the_paper_says(data):
    options = {"batching": "shuffle", "schedule": "step", "sigma": 10, "records": 600, "progress": False}
    assert privateset.publish(data, 5.68 / (1 - HISTOGRAM_SHARE), **options).recipe["settings"]["epochs_run"] == 31


def test_one_seed_gives_two_noises(data):
    def run(eps):
        return privateset.publish(data, eps, arch="mlp", epochs=2, records=600, batch_size=600).weights["1.weight"]

    assert not torch.equal(run(1), run(1))
    assert torch.equal(run(math.inf), run(math.inf))


def test_accuracy_stalls_when_it_gains_under_a_point_between_looks():
    rising = [0.5 + 0.004 * epoch for epoch in range(20)]
    assert [has_stalled(rising[:10]), has_stalled(rising), has_stalled([0.9] * 9), has_stalled([0.9] * 10)] == [
        False
    ] * 3 + [True]
    assert [has_stalled(rising[:10] + [rising[7] + gain] * 10) for gain in (0.009, 0.011)] == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(("batching", "accountant"), [("shuffle", "gaussian_filter"), ("poisson", "renyi_filter")])
def test_the_validation_schedule_follows_the_public_data_under_a_filter(
    cli, data, public, tmp_path, monkeypatch, source, batching, accountant
):
    def run(name, gain):
        looks = iter(range(10**6))

        def logits(self, rows):  # The first so many images are right.
            truth = torch.arange(len(rows)) % 3
            return torch.eye(3)[(truth + (torch.arange(len(rows)) >= gain * next(looks))) % 3]

        monkeypatch.setattr(Predictor, "logits", logits)
        source.draws.clear()
        flags = ["--schedule", "validation", "--public-validation", public, "--batching", batching, "--epochs", 22]
        done = cli("publish", data, "--eps", 2, "--out", tmp_path / name, *flags, "--records", 600, "--batch-size", 300)
        assert done.status == 0
        assert cli("verify", tmp_path / name, "--json").json["epsilon"] == 2
        stage, events = plan_of(tmp_path / name)
        epochs = [event["count"] // (1 if batching == "shuffle" else 2) for event in events]
        assert stage["accountant"] == accountant
        assert source.draws == ["laplace"] + ["gaussian"] * 2 * sum(epochs)
        return epochs, [event["noise_multiplier"] / events[0]["noise_multiplier"] for event in events]

    assert run("stalled", 0) == ([10, 10, 2], pytest.approx([1, 0.8, 0.64]))
    assert run("rising", 1)[0] in ([30], [31])  # 10 + 10 / 0.8² + 2 / 0.8⁴ is 30.5.


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--schedule validation", "--public-validation"),
        ("--public-validation PUBLIC", "--schedule validation"),
        ("--schedule validation --public-validation DATA", "is the training data"),
        ("--schedule validation --public-validation LINK", "is the training data"),
        ("--schedule validation --public-validation COPY", "50 of the 50 records"),
        ("--batching shuffle --sigma 1", "one epoch costs ε = 4.38"),
        ("--sigma 0.5 --records 600", "one epoch costs"),
        ("--sigma 1 --schedule validation --public-validation PUBLIC --batching shuffle", "one epoch costs"),
        ("--sigma 5", "--records"),
        ("--epochs 0", "--epochs"),
        ("--learning-rate nan", "--learning-rate"),
        ("--arch all", "one network"),
        ("--arch lora", "unknown"),
        ("--model bert", "is for text"),
    ],
)
def test_a_refusal_spends_nothing(cli, data, public, tmp_path, source, flags, words):
    (tmp_path / "link.npz").symlink_to(data)
    x, y = stripes(600)
    np.savez(tmp_path / "copy.npz", x=x[70:120], y=y[70:120])
    paths = {"DATA": data, "PUBLIC": public, "LINK": tmp_path / "link.npz", "COPY": tmp_path / "copy.npz"}
    before, flags = sorted(tmp_path.iterdir()), [paths.get(flag, flag) for flag in flags.split()]
    cli("publish", data, "--eps", 2, "--out", tmp_path / "m", "--ledger", tmp_path / "l.json", *flags).refused(words)
    assert sorted(tmp_path.iterdir()) == before
    assert source.draws == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "draws", "charged"),
    [
        ("--epochs 40", 160 - 2, 160),  # An epoch is charged in blocks of 3 steps and 1.
        ("--epochs 5 --batching shuffle --schedule time", 20 - 3, 5),
        ("--epochs 5 --batching shuffle --schedule validation", 20 - 3, 5),
    ],
)
def test_kill_9_then_resume_forfeits_what_was_paid_for(cli, data, public, tmp_path, source, flags, draws, charged):
    out, validation = tmp_path / "model", ["--public-validation", public] * ("validation" in flags)
    command = ["publish", data, "--eps", 2, "--out", out, "--records", 600, "--batch-size", 150, *validation]
    killed = crash(tmp_path, signal.SIGKILL, "draw", 1 + 9, [*command, *flags.split()])
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    cli(*command, *flags.split(), "--resume", "--epochs", 9).refused("--epochs was")
    assert cli(*command, *flags.split(), "--resume").status == 0
    assert len((tmp_path / "draws").read_text().split() + source.draws) == 1 + draws  # The first counts the classes.
    assert sum(event["count"] for event in plan_of(out)[1]) == charged
    assert cli("verify", out).status == 0


def test_without_noise_a_resumed_run_equals_an_unbroken_one_and_says_it_is_not_private(data, tmp_path, monkeypatch):
    options = {"eps": math.inf, "arch": "lenet", "epochs": 5, "batch_size": 600, "records": 600}
    unbroken, out = privateset.publish(data, **options), tmp_path / "model"
    stop_at_checkpoint(monkeypatch, 3)
    with pytest.raises(KeyboardInterrupt):
        privateset.publish(data, out=out, **options)
    torch.testing.assert_close(privateset.publish(data, out=out, resume=True, **options).weights, unbroken.weights)
    assert all(b"NOT PRIVATE" in content for content in contents(out).values())
    with safe_open(out / "model.safetensors", "np") as weights:
        assert "NOT PRIVATE" in weights.metadata()["warning"]


def test_models_and_samples_are_not_mistaken_for_each_other(cli, published, release, data, tmp_path):
    cli("export", published, "--to", "csv", "--out", tmp_path / "a.csv").refused("holds a model")
    cli("combine", published, release, "--out", tmp_path / "both").refused("holds a model")
    cli("evaluate", published, "--test", data, "--runs", 3).refused("trained model", "--runs")
    cli("evaluate", published, "--test", data, "--arch", "mlp").refused("Leave out --arch")
    with pytest.raises(privateset.InputError, match="holds samples"):
        privateset.load_model(release)
    for wrong in (["a text"], torch.rand(2, 1, 8, 8), 255 * torch.rand(2, 1, 16, 16)):
        with pytest.raises(privateset.InputError, match=r"\(N, 1, 16, 16\)"):
            privateset.load_model(published).predict(wrong)


def test_changed_weights_are_found(cli, published, data, tmp_path):
    out = shutil.copytree(published, tmp_path / "model")
    (out / "model.safetensors").write_bytes((out / "model.safetensors").read_bytes()[:-1] + b"x")
    assert cli("verify", out).status == 1
    cli("evaluate", out, "--test", data).refused("model.safetensors is damaged")


def test_a_model_and_a_stopped_run_of_format_1_still_open(cli, four, tmp_path, monkeypatch, source):
    model, images = privateset.load_model(FIXTURES / "model-1"), torch.rand(4, 1, 8, 8)
    assert cli("verify", FIXTURES / "model-1", "--json").json["epsilon"] == 8
    card = run_card(FIXTURES / "model-1", monkeypatch)
    torch.testing.assert_close(model.logits(images), card["logits"](images), rtol=2e-3, atol=2e-3)
    shutil.copytree(FIXTURES / "publish-1.unfinished", tmp_path / "out.unfinished")
    flags = ["--batching", "shuffle", "--schedule", "time", "--epochs", 6, "--records", 400, "--resume"]
    assert cli("publish", four, "--eps", 8, "--out", tmp_path / "out", *flags).status == 0
    assert source.draws == ["gaussian"] * 2
    assert len(plan_of(tmp_path / "out")[1]) == 6
    assert privateset.load_model(tmp_path / "out").recipe["settings"]["class_offsets"] == []


@pytest.mark.parametrize("public", [slice(0, 150), slice(0, 30)], ids=["holds them", "is part of them"])
def test_validation_data_that_overlaps_the_records_is_refused(public):
    x, y = stripes(150)
    with pytest.raises(privateset.InputError, match="are training records"):
        privateset.publish((x[:60], y[:60]), 8, schedule="validation", public_validation=(x[public], y[public]))
