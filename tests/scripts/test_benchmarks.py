"""The benchmarks reach into the package, so a refactoring can break them. Nothing here is a test of speed."""

import benchmark_scale
import pytest

pytestmark = pytest.mark.slow


def test_the_scale_benchmark_runs_on_the_files_that_it_writes(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark_scale, "STEPS", 2)
    monkeypatch.setattr(benchmark_scale, "DISTINCT", 5)
    benchmark_scale.write(tmp_path, 100, 16, "png", "L")
    found = benchmark_scale.measure(str(tmp_path))
    assert (found["distill_seconds"] > 0, 100 < found["anonymous_mb"] < 50_000) == (True, True)
