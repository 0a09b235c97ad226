"""Tests 1, 4, 5 and 6 of docs/privacy.md for text: replay, noise, markers and kill."""

import json
import signal

import pytest

import privateset
from privateset.privacy.private_data import PrivateData
from tests.support.crash import crash
from tests.support.data import contents, table
from tests.support.leaks import assert_absent, replayed
from tests.support.stopping import assert_covered
from tests.support.tickets import HEADER, tickets, write_tickets

pytestmark = pytest.mark.slow

SUMS = {"fast": 2, "paper": 1, "finetune": 2, "evolve": 1, "keywords": 1, "probe": 1, "lora": 1}
FIND_WORDS = ("fast", "keywords")
# The fast preset's steps have two sums. Its histogram and its teacher's 22 queries have one, and so count as halves.
FAST_HALVES = 23 / 2
BOTH = ["--label-column", "label", "--label-column", "mood"]


def command(method, data, out, *more):
    return [method[0], data, "--eps", 2, "--out", out, *method[1:], *more]


@pytest.mark.parametrize("flags", [[], ["--unit", "seat", *BOTH]], ids=["records", "people and two columns"])
@pytest.mark.parametrize("name", SUMS)
def test_other_data_with_the_same_answers_gives_identical_files_and_logs(
    cli, tiny_methods, tmp_path, monkeypatch, name, flags
):
    def prepare(seed, count, out):
        # At a small ε the noisy count can be 1, which samples every record, and fine-tuning then takes minutes.
        data = write_tickets(tmp_path / "data.csv", count, seed, 2 + seed)
        return command(tiny_methods[name], data, out, *flags, "--eps", 50)

    first, second = replayed(cli, tmp_path, monkeypatch, prepare)
    assert first == second
    assert first[1]
    assert any("ε spent" in line for line in first[3])


@pytest.mark.parametrize("name", SUMS)
def test_a_planted_string_is_in_no_file_of_the_release_and_the_draws_equal_the_ledger(
    cli, tiny_methods, tmp_path, source, name
):
    marker, out = "ZEBRAQUARTZ", tmp_path / "release"  # It is in the models' paths too.
    rows = [[f"{marker} {text} {marker}", topic, marker, marker + who] for text, topic, _, who in tickets(300)]
    if name in FIND_WORDS:  # A word that everyone uses is rightly found. Here one person has it, in 200 records.
        rows = [[text.replace(marker, ""), *rest] for text, *rest in rows] + [rows[0]] * 200
    (path := tmp_path / f"{marker}.csv").write_bytes(table([[marker], [*HEADER[:3], "customer"], *rows, [marker]]))
    flags = ["--unit", "customer", "--skip-bad"]
    assert cli(*command(tiny_methods[name], path, out, *flags)).status == 0
    assert_absent(out, marker, marker.lower(), cli("inspect", path, *flags, "--json").json["digest"])
    assert assert_covered(cli, out, source.draws, SUMS[name]) == (FAST_HALVES if name == "fast" else 0)


@pytest.mark.parametrize("name", SUMS)
def test_one_seed_gives_two_noises(cli, tiny_methods, desk, tmp_path, monkeypatch, name):
    """Each run's first Gaussian query sees no record, so its answer is the noise, which must have the ledger's size."""
    answers, release = [], PrivateData.release

    def noise_alone(self, query, phase):
        if self.budget.private and query.mechanism == "gaussian" and not self.event(phase).most_keys:
            monkeypatch.setattr(self._source, "poisson", lambda *_: self._records.y[:0])
            scales = [self.event(phase).noise_multiplier * part.bound / part.share**0.5 for part in query.parts]
            answers.append([found / scale for found, scale in zip(release(self, query, phase), scales, strict=True)])
            raise KeyboardInterrupt
        return release(self, query, phase)

    monkeypatch.setattr(PrivateData, "release", noise_alone)
    for run in "ab":
        assert cli(*command(tiny_methods[name], desk, tmp_path / run, "--records", 600)).status == 130
    for first, second in zip(*answers, strict=True):
        shared = min(first.shape[1], second.shape[1])  # Two runs may find different numbers of words.
        assert (first[:, :shared] != second[:, :shared]).float().mean() > 0.8
        assert first.square().mean().sqrt() == pytest.approx(1, abs=4 / first.numel() ** 0.5)


@pytest.mark.parametrize(
    ("name", "draw", "lost"),
    [
        ("fast", 7, FAST_HALVES),
        ("fast", 16, FAST_HALVES),  # In the teacher's steps.
        ("paper", 6, 0),
        ("finetune", 5, 0.5),
        ("evolve", 4, 0),
        # Every word of the tickets is public, so the histogram of other words has no key to draw noise for.
        ("keywords", 4, 1),
        ("keywords", 6, 1),  # In the teacher's centre.
        ("keywords", 20, 1),  # In its steps.
        ("lora", 3, 0),
    ],
)
def test_kill_9_then_resume(cli, tiny_methods, desk, tmp_path, source, name, draw, lost):
    out, ledger = tmp_path / "release", tmp_path / "ledger.json"
    arguments = command(tiny_methods[name], desk, out, "--ledger", ledger)
    killed = crash(tmp_path, signal.SIGKILL, "draw", draw, arguments)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    before = contents(tmp_path)
    cli(*arguments, "--resume", "--max-tokens", 9).refused("--max-tokens was")
    assert contents(tmp_path) == before
    assert cli(*arguments, "--resume").status == 0
    assert assert_covered(cli, out, (tmp_path / "draws").read_text().split() + source.draws, SUMS[name]) == lost
    assert len(json.loads(ledger.read_text())["releases"]) == 1
    assert all(
        privateset.load_model(out, model=tiny_methods[name][2]).predict(["a"])
        if name == "lora"
        else privateset.load(out).texts
    )
