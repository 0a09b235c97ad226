"""The benchmarks reach into the package, so a refactoring can break them. Nothing here is a test of speed."""

import re
import time
from pathlib import Path

import benchmark
import benchmark_commands
import benchmark_scale
import pytest
import timing
import torch

import privateset
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Records
from tests.support.data import CPU

pytestmark = pytest.mark.slow


def anonymous_megabytes():
    [line] = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon")]
    return int(line.split()[1]) * 1024 / 1e6


def test_the_scale_benchmark_writes_distinct_images_in_four_even_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark_scale, "DISTINCT", 5)
    benchmark_scale.write(tmp_path, 100, 16, "png", "L")
    summary = privateset.inspect(tmp_path)
    assert summary["classes"] == {"0": 25, "1": 25, "2": 25, "3": 25}
    assert summary["shape"] == [1, 16, 16]
    assert summary["duplicates"] == 0


def test_the_scale_benchmark_reports_the_time_and_the_peak_memory_of_its_run(tmp_path, monkeypatch):
    """The real run is followed by a known pause and a known block of memory, which the figures must show."""
    monkeypatch.setattr(benchmark_scale, "STEPS", 2)
    monkeypatch.setattr(benchmark_scale, "DISTINCT", 5)
    benchmark_scale.write(tmp_path, 100, 16, "png", "L")
    distill = privateset.distill
    seen = {}

    def watched_distill(*arguments, **options):
        began = time.perf_counter()
        seen["settings"] = distill(*arguments, **options).recipe["settings"]
        block = torch.ones(400 * 10**6, dtype=torch.uint8)
        seen["peak"] = anonymous_megabytes()
        time.sleep(0.5)
        del block
        seen["seconds"] = time.perf_counter() - began

    monkeypatch.setattr(privateset, "distill", watched_distill, raising=False)
    figures = benchmark_scale.measure(str(tmp_path))
    assert seen["settings"]["steps"] == 2
    assert figures["distill_seconds"] == pytest.approx(seen["seconds"], abs=0.25)
    assert figures["anonymous_mb"] == pytest.approx(seen["peak"], abs=100)


def test_the_benchmark_of_steps_times_whole_private_steps(monkeypatch):
    images = Records(
        torch.randint(256, (40, *benchmark.SHAPE), dtype=torch.uint8), torch.arange(40) % 10, tuple("0123456789")
    )
    monkeypatch.setattr(benchmark, "read", lambda *_: images)
    release = PrivateData.release
    phases = []
    monkeypatch.setattr(PrivateData, "release", lambda *arguments: phases.append(arguments[2]) or release(*arguments))

    def twice(work, **_):
        for name in ("same", "default"):
            work[name]()
            work[name]()
        return {"baseline": 6.0, "same": 2.0, "default": 3.0}

    monkeypatch.setattr(benchmark, "seconds", twice)
    monkeypatch.setattr(benchmark.baselines, "digits", lambda: ())
    [figures] = benchmark.fast_step(CPU)
    assert phases == ["steps"] * 4
    assert figures["faster"] == {"same": 3.0, "default": 2.0}


def test_a_process_is_measured_by_its_own_time_and_memory_and_its_failure_is_raised():
    process = timing.run_python(["-c", "import time; block = b'x' * 10**8; time.sleep(0.3); print('done')"])
    assert process.stdout == "done\n"
    assert process.seconds >= 0.3
    assert process.megabytes == pytest.approx(110, abs=15)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        timing.run_python(["-c", "1 / 0"])


def test_the_guide_that_is_timed_is_the_one_in_the_manual():
    manual = (benchmark_commands.ROOT / "docs" / "guide.md").read_text(encoding="utf-8")
    printed = re.findall(r"(?m)^privateset (.*)$", manual)
    assert tuple(printed[:5]) == benchmark_commands.GUIDES["ours"]
