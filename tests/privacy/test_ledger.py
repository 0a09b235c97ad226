"""The `--ledger` file."""

import json
import shutil
import subprocess
import sys

import pytest

from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Ledger, summary
from privateset.privacy.stages import Budget
from privateset.system.errors import InputError
from tests.support.data import FIXTURES, SMALL

# Each racer dawdles between reading the ledger and writing it, so that without the lock all of them would pass.
RACER = """
import sys, time
from pathlib import Path
from privateset.system.errors import InputError
from privateset.privacy import ledger
from privateset.privacy.journal import Journal
from privateset.privacy.stages import Budget
write_json = ledger.write_json
def write_slowly(path, content):
    time.sleep(0.3)
    write_json(path, content)
ledger.write_json = write_slowly
print(flush=True)
input()
try:
    ledger.Ledger(Path(sys.argv[1]), 2.5, Budget(1, 1e-5), "record").reserve(Journal())
except InputError:
    sys.exit(2)
"""


def spent(path):
    return [entry["epsilon"] for entry in json.loads(path.read_text())["releases"]]


@pytest.mark.slow
def test_runs_that_race_for_one_ledger_cannot_overspend_it(tmp_path):
    ledger = tmp_path / "ledger.json"
    pipe = subprocess.PIPE
    racers = [subprocess.Popen([sys.executable, "-c", RACER, ledger], stdin=pipe, stdout=pipe) for _ in range(5)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.close()
    assert sorted(racer.wait(60) for racer in racers) == [0, 0, 2, 2, 2]
    assert spent(ledger) == [1, 1]


def test_releases_add_up_and_overwriting_refunds_nothing(cli, data, tmp_path):
    ledger = tmp_path / "ledger.json"
    out = tmp_path / "release"

    def run(*flags):
        return cli("distill", data, *SMALL, "--ledger", ledger, "--out", out, "--overwrite", *flags)

    assert run("--eps", 0.1, "--total-eps", 0.3).status == 0
    before = (out / "coreset.npz").read_bytes()
    run("--eps", 0.25).refused("--eps 0.2 or less")
    run("--eps", 0.25, "--total-eps", 9).refused("cannot raise")
    run("--eps", 0.1, "--unit", "bed").refused("same --unit")
    run("--eps", "inf").refused("--eps inf")
    run("--eps", 0.1, "--classes", "0,1").refused("not in --classes")
    assert spent(ledger) == [0.1]
    assert (out / "coreset.npz").read_bytes() == before
    assert run("--eps", 0.2).status == 0
    run("--eps", 0.01).refused("No further release")
    assert spent(ledger) == [0.1, 0.2]
    assert sorted(path.name for path in tmp_path.iterdir() if path.is_dir()) == ["release"]


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"format": 2}',
        '{"format": 1, "unit": "record", "total_epsilon": 5}',
        '{"format": 1, "unit": "record", "total_epsilon": 5, "releases": [{"epsilon": NaN, "delta": 0}]}',
        '{"format": 1, "unit": "record", "total_epsilon": 5, "releases": [{"epsilon": -9, "delta": 0}]}',
        '{"format": 2, "unit": "record", "total_epsilon": 5, "releases": [{"epsilon": 1, "delta": 0, "token": 5}]}',
        '{"format": 2, "unit": "record", "total_epsilon": 5, "releases": [["epsilon", "delta"]]}',
        '{"format": 3, "unit": "record", "total_epsilon": 5, "releases": []}',
    ],
)
def test_a_damaged_or_newer_ledger_is_refused_and_left_alone(cli, data, tmp_path, content):
    ledger = tmp_path / "ledger.json"
    ledger.write_text(content)
    cli("distill", data, "--eps", 1, "--ledger", ledger, "--out", tmp_path / "out").refused("ledger.json")
    assert ledger.read_text() == content


def test_a_ledger_of_format_1_opens_whole(tmp_path):
    ledger = shutil.copy(FIXTURES / "ledger-1.json", tmp_path / "ledger.json")
    before = json.loads(ledger.read_text())["releases"]
    with pytest.raises(InputError, match="has spent ε = 8 of its total of 10"):
        Ledger(ledger, None, Budget(2.5, 1e-5), "record").reserve(Journal())
    assert Ledger(ledger, None, Budget(2, 1e-5), "record").reserve(Journal()) == (10, 2e-5)
    assert json.loads(ledger.read_text())["releases"][:-1] == before


@pytest.mark.parametrize("releases", ["{}", '""', "[" * 100_000], ids=["an object", "text", "deep"])
def test_a_ledger_whose_releases_are_no_list_is_not_taken_for_empty(cli, data, tmp_path, releases):
    content = f'{{"format": 1, "unit": "record", "total_epsilon": null, "releases": {releases}}}'
    ledger = tmp_path / "ledger.json"
    ledger.write_text(content)
    cli("count", data, "--eps", 1, "--ledger", ledger).refused("damaged")
    assert ledger.read_text() == content


def write_ledger(folder, entry, **other_keys):
    path = folder / "ledger.json"
    path.write_text(json.dumps({"format": 1, "unit": "record", "total_epsilon": 5, "releases": [entry], **other_keys}))
    return path


def test_what_was_added_by_hand_is_written_back_as_it_was(tmp_path):
    entry = {"epsilon": 1, "delta": 0, "purpose": 2026, "owner": None, "data": "the ward's", "ticket": {"id": [7]}}
    path = write_ledger(tmp_path, entry, approved_by="The board")
    ledger = Ledger(path, None, Budget(2, 1e-5), "record", notes={"method": "count"})
    journal = Journal()
    ledger.reserve(journal)
    ledger.record(journal.run, "f" * 64)

    stored = json.loads(path.read_text())
    assert stored["format"] == 2
    assert stored["approved_by"] == "The board"
    old, new = stored["releases"]
    assert old == entry
    assert new.pop("time")
    assert new == {"run": journal.run, "epsilon": 2, "delta": 1e-5, "method": "count", "fingerprint": "f" * 64}
    assert summary(path)["releases"][0]["purpose"] == "2026"


@pytest.mark.parametrize(
    ("finished", "was_writing", "may_go_on"), [(False, False, True), (True, True, True), (True, False, False)]
)
def test_a_run_from_before_tokens_goes_on_unless_another_copy_finished(tmp_path, finished, was_writing, may_go_on):
    journal = Journal(tmp_path / "journal.json", {"writing": was_writing})
    entry = {"run": journal.run, "epsilon": 4, "delta": 1e-5}
    if finished:
        entry["fingerprint"] = "f" * 64
    path = write_ledger(tmp_path, entry)
    ledger = Ledger(path, None, Budget(4, 1e-5), "record")
    if may_go_on:
        assert ledger.reserve(journal) == (4, 1e-5)
        [stored] = json.loads(path.read_text())["releases"]
        assert Journal.read(journal.path).tokens == (stored["token"],)
    else:
        with pytest.raises(InputError, match="another copy"):
            ledger.reserve(journal)
