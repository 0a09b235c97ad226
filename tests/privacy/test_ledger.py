import json
import shutil
import subprocess
import sys

import pytest

from privateset.privacy.journal import Journal
from privateset.privacy.ledger import Ledger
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
write = ledger.write_json
ledger.write_json = lambda *arguments: (time.sleep(0.3), write(*arguments))
print(flush=True)
input()
try:
    account.Account(Path(sys.argv[1]), 2.5, Budget(1, 1e-5), "record").reserve(Journal())
except InputError:
    sys.exit(2)
"""


def spent(path):
    return [entry["epsilon"] for entry in json.loads(path.read_text())["releases"]]


@pytest.mark.slow
def test_runs_that_race_for_one_ledger_cannot_overspend_it(tmp_path):
    ledger, pipe = tmp_path / "ledger.json", subprocess.PIPE
    racers = [subprocess.Popen([sys.executable, "-c", RACER, ledger], stdin=pipe, stdout=pipe) for _ in range(5)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.write(b"\n")
        racer.stdin.close()
    assert sorted(racer.wait(60) for racer in racers) == [0, 0, 2, 2, 2]
    assert spent(ledger) == [1, 1]


def test_releases_add_up_and_overwriting_refunds_nothing(cli, data, tmp_path):
    ledger, out = tmp_path / "ledger.json", tmp_path / "release"

    def run(*flags):
        return cli("distill", data, *SMALL, "--ledger", ledger, "--out", out, "--overwrite", *flags)

    assert run("--eps", 0.1, "--total-eps", 0.3).status == 0
    before = (out / "coreset.npz").read_bytes()
    run("--eps", 0.25).refused("--eps 0.2 or less")
    run("--eps", 0.25, "--total-eps", 9).refused("cannot raise")
    run("--eps", 0.1, "--unit", "bed").refused("same --unit")
    run("--eps", "inf").refused("--eps inf")
    run("--eps", 0.1, "--classes", "0,1").refused("not in --classes")
    assert (spent(ledger), (out / "coreset.npz").read_bytes()) == ([0.1], before)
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
    ],
)
def test_a_damaged_or_newer_ledger_is_refused_and_left_alone(cli, data, tmp_path, content):
    (ledger := tmp_path / "ledger.json").write_text(content)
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
    (ledger := tmp_path / "ledger.json").write_text(content)
    cli("count", data, "--eps", 1, "--ledger", ledger).refused("damaged")
    assert ledger.read_text() == content
