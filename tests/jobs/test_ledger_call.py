"""`privateset.ledger` in Python."""

import pytest

import privateset
from tests.support.data import stripes


def test_the_call_adds_up_what_was_spent_and_returns_what_the_command_prints(cli, tmp_path):
    file = tmp_path / "ledger.json"
    privateset.count(stripes(90), 0.5, ledger=file, total_eps=2, purpose="a first look")
    privateset.count(stripes(90), 0.25, ledger=file)
    stored = file.read_bytes()

    account = privateset.ledger(file)
    assert account["epsilon"] == 0.75
    assert account["delta"] == 0
    assert account["total_epsilon"] == 2
    assert account["left"] == 1.25
    assert [entry["purpose"] for entry in account["releases"]] == ["a first look", None]
    assert account == privateset.ledger(file=str(file)) == cli("ledger", file, "--json").json
    assert file.read_bytes() == stored


def test_a_missing_or_damaged_ledger_is_refused(tmp_path):
    file = tmp_path / "ledger.json"
    with pytest.raises(privateset.InputError, match="is not a file"):
        privateset.ledger(file)
    file.write_text("{")
    with pytest.raises(privateset.InputError, match="backup"):
        privateset.ledger(file)
