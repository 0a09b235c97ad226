"""A short, seeded run of scripts/fuzz.py. That script also times each case."""

import math

import fuzz
import pytest

from privateset.privacy.ledger import Ledger

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_a_damaged_file_gives_a_result_or_a_refusal(name):
    cases = range(12 if name in ("journal", "checkpoint") else 40)
    assert {case: found for case in cases if (found := fuzz.failure(name, case, slow=math.inf))} == {}


def test_the_fuzzer_reports_a_parser_that_crashes(monkeypatch):
    monkeypatch.setattr(Ledger, "_read", lambda self: fuzz.json.loads(self.path.read_bytes())["releases"][0]["run"])
    assert "Traceback" in fuzz.failure("ledger", 0)
