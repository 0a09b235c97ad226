"""A run's journal, in memory and on disk."""

import json
import shutil

import pytest

from privateset.privacy.journal import Journal
from privateset.privacy.stages import Event, Stage
from privateset.system.errors import InputError
from tests.support.data import FIXTURES

STOPPED_RUNS = sorted(path.name for path in FIXTURES.glob("*.unfinished"))


def copy_of(run, folder):
    return shutil.copy(FIXTURES / run / "journal.json", folder / "journal.json")


def counts(stage):
    return [[event.count for event in branch] for branch in stage.branches]


def test_each_charge_lands_on_its_own_event_and_branch(tmp_path):
    journal = Journal(tmp_path / "journal.json")
    event = Event("gaussian", 50, 1, 9)
    journal.add(Stage(1, 1e-5, "pld", ((event,),)), ["first"])
    journal.add(Stage(2, 1e-5, "pld", ((event, event), (event, event, event))), list("abcde"))
    for count, phase in enumerate(["first", *"abcde"], 1):
        journal.charge(phase, count)

    journal = Journal.read(journal.path)
    assert [counts(stage) for stage in journal.charged_stages()] == [[[1]], [[2, 3], [4, 5, 6]]]
    assert counts(journal.branch_as_charged("b", 8)) == [[2, 8]]
    assert counts(journal.branch_as_charged("c", 8)) == [[8, 5, 6]]
    assert [stage.epsilon for stage in journal.stages_before("c")] == [1]


@pytest.mark.parametrize("run", STOPPED_RUNS)
def test_a_stored_journal_is_written_back_whole(tmp_path, run):
    path = copy_of(run, tmp_path)
    before = json.loads(path.read_text()) | {"comment": ["Added by hand."]}
    path.write_text(json.dumps(before))
    Journal.read(path).save()
    after = json.loads(path.read_text())
    before["facts"].setdefault("version", after["facts"]["version"])
    assert after == before | {"format": 3}


@pytest.mark.parametrize(("run", "version"), [("stopped-1", "0.1.0"), ("textures-1", "0.2.0"), ("stopped-2", "0.3.0")])
def test_a_journal_knows_the_version_that_began_it(tmp_path, run, version):
    assert Journal.read(copy_of(f"{run}.unfinished", tmp_path)).facts["version"] == version


def test_a_phase_that_has_lost_its_charge_is_not_taken_for_unspent(tmp_path):
    path = copy_of("stopped-2.unfinished", tmp_path)
    stored = json.loads(path.read_text())
    del stored["phases"]["steps"]["charged"]
    path.write_text(json.dumps(stored))
    with pytest.raises(InputError, match="damaged"):
        Journal.read(path)
