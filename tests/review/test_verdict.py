"""What moves a report's verdict, and what the command then does."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

import privateset
from privateset.models.training import Protocol
from privateset.review import holder
from tests.support.data import FIXTURES, stripes

X, Y = stripes(900, shape=(8, 8))
TRAIN = X[:600], Y[:600]
TEST = X[600:], Y[600:]


@pytest.fixture(scope="module")
def coreset():
    return privateset.distill(TRAIN, 3, spc=3, steps=10, progress=False)


@pytest.fixture
def verdict(coreset, tmp_path, monkeypatch):
    monkeypatch.setattr(Protocol, "updates", lambda *_: 40)

    def report(release=coreset, train=TRAIN, test=TEST, **flags):
        result = privateset.report(
            release, tmp_path / "page.html", train=train, test=test, arch="mlp", progress=False, overwrite=True, **flags
        )
        return result["level"], " ".join(result["findings"])

    return report


def ledger_with(tmp_path, release, *epsilons):
    """A ledger whose first run made `release`."""
    release.save(tmp_path / "release", overwrite=True)
    runs = [
        {"run": f"{n:016x}", "time": "2026-01-01T00:00:00+00:00", "epsilon": eps, "delta": 1e-5}
        for n, eps in enumerate(epsilons)
    ]
    runs[0]["fingerprint"] = privateset.verify(tmp_path / "release")["fingerprint"]
    path = tmp_path / "ledger.json"
    path.write_text(json.dumps({"format": 1, "unit": "record", "total_epsilon": None, "releases": runs}))
    return path


def test_a_sound_release_is_fine(verdict, coreset, tmp_path):
    """Each of the other tests changes one thing from this."""
    ledger = ledger_with(tmp_path, coreset, 3)
    assert verdict(tmp_path / "release", ledger=ledger)[0] == "fine"


def test_ten_records_a_patient_at_a_records_epsilon_need_a_look(verdict, tmp_path):
    np.savez(tmp_path / "train.npz", x=TRAIN[0], y=TRAIN[1], patient=np.arange(600) // 10)
    level, findings = verdict(train=tmp_path / "train.npz")
    assert level == "look"
    assert "Someone with 10 is protected only at ε = 30" in findings


def test_a_large_total_in_the_ledger_needs_a_look(verdict, coreset, tmp_path):
    ledger = ledger_with(tmp_path, coreset, 3, 6.5)
    level, findings = verdict(tmp_path / "release", ledger=ledger)
    assert level == "look"
    assert "ε = 9.5 together" in findings


def test_the_ledger_is_read_after_the_slow_checks(verdict, coreset, tmp_path, monkeypatch):
    ledger = ledger_with(tmp_path, coreset, 3)
    count_copies = holder.count_copies

    def another_run_ends_meanwhile(records):
        ledger_with(tmp_path, coreset, 3, 6.5)
        return count_copies(records)

    monkeypatch.setattr(holder, "count_copies", another_run_ends_meanwhile)
    assert "ε = 9.5 together" in verdict(tmp_path / "release", ledger=ledger)[1]


def test_a_wrong_train_needs_a_look(verdict):
    level, findings = verdict(train=stripes(150, seed=5, shape=(8, 8)))
    assert level == "look"
    assert "--train has 150" in findings


def test_a_score_under_the_majority_classs_needs_a_look(verdict, coreset):
    swapped = copy.deepcopy(coreset)
    swapped.y = (swapped.y + 1) % 3
    level, findings = verdict(swapped)
    assert level == "look"
    assert "of always giving the majority class" in findings


def test_a_dimmed_or_a_mirrored_record_among_the_samples_is_a_stop(verdict):
    x = np.random.default_rng(0).integers(0, 256, (300, 8, 8), np.uint8)
    train = x[:240], Y[:240]
    test = x[240:], Y[240:300]
    release = privateset.distill(train, 3, spc=3, steps=2, progress=False)
    assert verdict(release, train, test)[0] != "stop"

    record = torch.tensor(x[7]) / 255
    release.x[4] = 0.8 * record
    assert verdict(release, train, test)[0] == "stop"
    release.x[4] = record.flip(-1)
    assert verdict(release, train, test)[0] == "stop"


def test_a_stop_exits_with_1_and_the_page_to_send_does_not_name_a_stray_file(cli, tmp_path):
    release = shutil.copytree(FIXTURES / "release-2", tmp_path / "release")
    (release / "Jane_Doe_MRN483920.jpg").write_bytes(b"")
    done = cli("report", release, "--out", tmp_path / "page.html", "--json")
    result = json.loads(done.out)
    assert done.status == 1
    assert result["level"] == "stop"
    assert result["safe_to_send"] is False
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "Jane" not in page
    assert "is safe to send" not in page
