"""Records with several labels, from the table to the score."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.stats import mannwhitneyu

import privateset
from privateset.evaluation.scoring import score
from privateset.methods.pretrained import queries
from privateset.models.architecture import Architecture
from privateset.privacy.gradients import gradient_query
from privateset.privacy.size import histogram_query
from privateset.releases.release import seal
from tests.support.cards import run_card
from tests.support.data import FIXTURES, noiseless, picture, random_records, table, write_files
from tests.support.oracles import assert_close, by_record_and_person, owners, slow_sum

NAMES = ["across", "down", "=spot"]
FLAGS = ["--labels", ",".join(NAMES)]
ORDER = [2, 0, 1]  # Sorted.


def shapes(count, seed=0):
    """Each label is a bright shape, and an image may have any of them."""
    random = np.random.default_rng(seed)
    marks, masks = (random.random((count, 3)) < [0.5, 0.35, 0.25]).astype(int), np.zeros((3, 16, 16))
    masks[0, 2:5], masks[1, :, 10:13], masks[2, 9:15, 1:7] = 1, 1, 1
    return (160 * np.tensordot(marks, masks, 1).clip(0, 1) + random.integers(0, 90, (count, 16, 16))).astype(
        "u1"
    ), marks


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    path = tmp_path_factory.mktemp("findings") / "a.npz"
    (x, y), (x_test, y_test) = shapes(900), shapes(120, 1)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test, bed_train=np.arange(900) // 3)
    return path


@pytest.fixture(scope="module")
def multi_label(findings, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("several") / "release"
    privateset.distill(findings, 20, preset="pretrained", labels=NAMES, spc=6, steps=30, out=out, **tiny)
    return out


def test_every_way_to_write_the_labels_gives_the_same_records(cli, tmp_path):
    x, marks = shapes(120)
    files = {f"{n}.png": picture(image) for n, image in enumerate(x)}
    lists = [list(np.compress(row, NAMES)) for row in marks]
    cells = [
        [["", "0.0", "No"][n % 3] if not m else ["1", "-1.0", "TRUE"][n % 3] for m in row]
        for n, row in enumerate(marks)
    ]
    files |= {
        "bars.csv": table([["path", "label"], *zip(files, map(" | ".join, lists), strict=True)]),
        "marks.csv": table([["path", *NAMES], *([name, *row] for name, row in zip(files, cells, strict=True))]),
        "lists.jsonl": "\n".join(
            json.dumps({"path": f, "label": y}) for f, y in zip(files, lists, strict=True)
        ).encode(),
    }
    write_files(tmp_path, files)
    right = privateset.inspect((x, marks), labels=NAMES)
    assert right["classes"] == dict(zip(NAMES, marks.sum(0), strict=True))
    assert right["records"] == 120
    bars = ["--label-separator", "|"]
    for name, flags in {"bars.csv": bars, "lists.jsonl": bars, "marks.csv": [*FLAGS, "--uncertain", 1]}.items():
        assert cli("inspect", tmp_path / name, *flags, "--json").json["digest"] == right["digest"]
    cli("inspect", tmp_path / "marks.csv", *FLAGS, "--skip-bad").refused("--uncertain")
    cli("inspect", tmp_path / "marks.csv", *FLAGS, "--uncertain", 1, "--one-hot").refused("exactly one")
    flags = cli("split", tmp_path / "bars.csv", *bars, "--out", tmp_path / "s", "--json").json["flags"]
    sides = [
        cli("inspect", tmp_path / "s" / f"{s}.csv", *bars, "--classes", ",".join(NAMES), "--json")
        for s in ("train", "test")
    ]
    assert flags == "--label-separator '|'"
    assert sum(side.json["classes"]["=spot"] for side in sides) == marks[:, 2].sum()


def test_a_release_trains_a_probe_for_each_label(cli, multi_label, findings, tiny):
    release = privateset.load(multi_label)
    assert release.classes == sorted(NAMES)
    assert release.y.shape == (18, 3)
    assert release[0][1].shape == (3,)
    assert release.y.sum(0).min() >= 6
    assert release.y.sum(1).max() > 1
    assert cli("verify", multi_label).status == 0
    command = ["evaluate", multi_label, "--test", findings, "--real", findings, *FLAGS, "--encoder", tiny["encoder"]]
    found = cli(*command, "--json").json["results"][0]
    assert list(found["auc_by_class"]) == sorted(NAMES)
    assert min(found["auc_by_class"].values()) > 0.75
    assert "Mean, all real" in cli(*command, "--routes", "samples").out
    cli(*command, "--arch", "probe,mlp").refused("--arch probe")
    more = privateset.synthesise(multi_label, 6, steps=30, encoder=tiny["encoder"])
    assert torch.equal(more.y, release.y)
    assert torch.equal(more.x, release.x)


def test_a_label_that_is_never_the_rarest_does_not_get_noise_for_a_mean(tiny):
    x, marks = shapes(900)
    marks[:, 0] = marks[:, 1:].any(1)
    made = privateset.distill((x, marks), 4, preset="pretrained", labels=NAMES, spc=1, steps=1, **tiny)
    found = made.statistics
    means = (F.normalize(found["sizes"], p=1)[..., None] * found["clusters"]).sum(1)
    # In radii, and a radius is how far a typical record lies from the centre.
    assert means[made.classes.index("across"), : int(found["widths"][0])].norm() < 0.5


def test_exports_keep_the_labels_and_verify_checks_them(cli, multi_label, tmp_path):
    release = privateset.load(multi_label)
    for to in ("images", "csv", "idx", "pt"):
        assert cli("export", multi_label, "--to", to, "--out", tmp_path / to).status == 0
    right = privateset.inspect((release.x, release.y), labels=release.classes)["digest"]
    assert privateset.inspect(tmp_path / "idx", labels=release.classes)["digest"] == right
    listed = np.loadtxt(tmp_path / "images" / "metadata.csv", delimiter=",", skiprows=1, usecols=(1, 2, 3))
    assert np.array_equal(listed, release.y)
    assert np.array_equal(np.loadtxt(tmp_path / "csv", delimiter=",", skiprows=1)[:, :3], release.y)
    damaged = shutil.copytree(multi_label, tmp_path / "damaged")
    np.savez(damaged / "coreset.npz", x=release.x, y=2 * release.y, classes=release.classes)
    (damaged / "privacy.json").unlink()
    seal(damaged, release.statement)
    assert cli("verify", damaged).status == 1


@pytest.mark.parametrize("arch", ["scattering", "convnet-8"])
def test_a_published_model_scores_each_label(cli, findings, tmp_path, monkeypatch, arch):
    model = privateset.publish(findings, 8, arch=arch, labels=NAMES, unit="bed", epochs=10, out=tmp_path / "m")
    [found] = privateset.evaluate(tmp_path / "m", findings, labels=NAMES)
    x, marks = shapes(120, 1)
    logits = model.logits(x[:, None]).numpy()
    for column, name in zip(ORDER, model.classes, strict=True):
        has, own = marks[:, column] == 1, logits[:, model.classes.index(name)]
        area = mannwhitneyu(own[has], own[~has]).statistic / has.sum() / (~has).sum()
        assert 0.7 < found.auc_by_class[name] == pytest.approx(area)
    assert run_card(tmp_path / "m", monkeypatch)["predict"](torch.tensor(x[:9, None]) / 255) == model.predict(
        x[:9, None]
    )
    assert cli("audit", tmp_path / "m", "--members", findings, "--non-members", findings, *FLAGS).status == 0


def test_a_score_counts_each_labels_answers():
    truth, logits = (
        torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 0, 0]]),
        torch.tensor([[1, -1, 1]] * 3 + [[-1, -2, -1]]),
    )
    found = score("a", "b", [logits.float()], truth, "abc")
    assert found.accuracy == pytest.approx(100 * 7 / 12)
    assert found.per_class == {"a": 75, "b": 50}
    assert found.auc_by_class == {"a": 0.75, "b": pytest.approx(2 / 3)}


@pytest.mark.parametrize(
    "command",
    [
        "distill --preset fast",
        "distill --preset paper",
        "generate --method merf",
        "continual --test unread",
        "count --by-class",
    ],
)
def test_other_methods_refuse_and_name_one_that_takes_it(cli, findings, tmp_path, source, command):
    name, *rest = command.split()
    out = [] if name == "count" else ["--out", tmp_path / "r"]
    cli(name, findings, *rest, *FLAGS, "--eps", 1, *out).refused("--preset pretrained", "publish")
    assert source.draws == []
    assert list(tmp_path.iterdir()) == []


def marked(owner):
    return replace(random_records(12, owner), y=(torch.arange(12)[:, None] >> torch.arange(3)) % 2)


@by_record_and_person
@pytest.mark.parametrize("arch", ["convnet-16", "mlp"])
def test_a_records_labels_make_one_gradient_that_is_clipped_whole(owner, micro_batch_size, arch):
    records, network = marked(owner), Architecture(arch).build((1, 8, 8), 3)
    losses = (-F.logsigmoid(network(x[None])[0] * (2 * y - 1)).sum() for x, y in zip(records.x, records.y, strict=True))
    rows = [torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(network.parameters()))]) for loss in losses]
    query = gradient_query(network, (1, 8, 8), 0.5, lambda x: x, True)
    assert_close(
        noiseless(records, replace(query, micro_batch_size=micro_batch_size))[0], slow_sum(rows, owners(records), 0.5)
    )


@by_record_and_person
def test_the_heads_sum_and_the_histogram_equal_loops_over_the_records(owner, micro_batch_size):
    records, prior, head = marked(owner), torch.tensor([-1.0, 0, 1]), torch.randn(3, 65, requires_grad=True)
    records, people, rows = replace(records, x=records.x.flatten(1)), owners(records), []
    for x, y, person in zip(records.x, records.y, people, strict=True):
        loss = -F.logsigmoid((head @ torch.tensor([*x, 0.1]) + prior) * (2 * y - 1)).sum()
        rows.append(torch.autograd.grad(loss, head)[0].flatten() / math.sqrt(people.count(person)))
    query = queries.head_query([head.detach()], prior, lambda x: [x])
    assert_close(
        noiseless(records, replace(query, micro_batch_size=micro_batch_size))[0],
        slow_sum(rows, people, queries.HEAD_BOUND),
    )
    own = [records.y[[p == person for p in people]].sum(0) for person in set(people)]
    assert_close(
        noiseless(records, histogram_query(3, micro_batch_size))[0], sum(n / max(1, n.sum()) for n in own).double()
    )
    assert queries.main_class(records.y[:8], torch.tensor([0.5, 0.2, 0.3])).tolist() == [-1, 0, 1, 1, 2, 2, 1, 1]


@pytest.mark.slow
def test_a_release_with_several_labels_from_an_earlier_version_still_works(findings):
    given = {"labels": NAMES, "encoder": "timm/resnet18.a1_in1k", "routes": "samples,teacher"}
    of_samples, of_teacher = privateset.evaluate(FIXTURES / "multi-label-release-1", findings, **given)
    assert of_samples.auc > 0.7
    assert of_teacher.auc > 0.7
