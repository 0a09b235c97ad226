"""The benchmarks reach into the package, so a refactoring can break them. Nothing here is a test of speed."""

import benchmark_scale
import pytest

pytestmark = pytest.mark.slow


def test_the_scale_benchmark_sees_the_reader_and_the_door(data, monkeypatch):
    monkeypatch.setattr(benchmark_scale, "STEPS", 3)
    monkeypatch.setattr(benchmark_scale, "peak_megabytes", iter([500.0, 600.0]).__next__)
    found = benchmark_scale.measure(str(data))
    megabytes = 600 * 16 * 16 / 1e6
    assert found["data_mb"] == pytest.approx(megabytes, abs=0.05)
    assert found["peak_mb_beyond_imports_and_data"] == pytest.approx(100 - megabytes, abs=0.05)
    assert found["step_ms"] > 0
