"""Stopping a run, and checking that its journal covers every draw."""

import json

from privateset.jobs.checkpoint import RunFolder


def assert_covered(cli, out, draws, sums_a_query):
    """Returns how many queries were paid for and never drawn."""
    assert cli("verify", out, "--json").json["epsilon"] <= 2
    events = [e for stage in json.loads((out / "privacy.json").read_text())["stages"] for e in stage["branches"][0]]
    charged = {kind: sum(e["count"] for e in events if e["mechanism"] == kind) for kind in ("laplace", "gaussian")}
    assert draws.count("laplace") <= charged["laplace"]
    assert 0 < draws.count("gaussian") <= sums_a_query * charged["gaussian"]
    assert not out.with_name(f"{out.name}.unfinished").exists()
    return charged["gaussian"] - draws.count("gaussian") / sums_a_query


def stop_at_checkpoint(monkeypatch, number):
    save, calls = RunFolder.save, iter(range(1, 10**6))

    def stopping(self, state):
        save(self, state)
        if next(calls) == number:
            raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "save", stopping)
