"""Measuring cells. Each result is saved as it comes, and several processes can share the work."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

import privateset
from privateset.attacks.one_run import audit
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from privateset.releases.release import UNFINISHED
from privateset.system.files import write_json

from harness.faults import planted
from harness.tables import TEXTS, Cell, Release
from harness.text import TextBench


def read_results(path: Path) -> dict[str, list[dict[str, Any]]]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


@dataclass(frozen=True)
class Bench:
    """`results` is the JSON file, `runs` keeps the releases, and `paths` has local copies of benchmarks."""

    results: Path
    runs: Path
    paths: Mapping[str, str]
    device: str

    def _lock(self, name: str) -> FileLock:
        (self.runs / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.runs / "locks" / f"{name}.lock")

    def _call(self, release: Release, out: Path, seed: int, **more: Any) -> Any:
        resume = (out.with_name(f"{out.name}{UNFINISHED}") / "journal.json").exists()
        given = {"data": self._data(release), **dict(release.options)}
        if release.data in TEXTS:
            given = TextBench(release, self._data(release), seed, self.device).arguments()
        if public := given.pop("public", None):  # So many of the last training images are set aside.
            held = read(given["data"], ReadOptions())
            given |= {"data": (held.x[:-public], held.y[:-public]), "records": len(held.y) - public}
            if given["schedule"] == "validation":
                given["public_validation"] = held.x[-public:], held.y[-public:]
        options = given | more | {"out": out, "resume": resume, "seed": seed, "device": self.device}
        return getattr(privateset, release.call)(eps=release.eps, **options)

    def _data(self, release: Release) -> str:
        return self.paths.get(release.data, release.data)

    def _score(self, cell: Cell, seed: int) -> dict[str, Any]:
        release, row = cell.release, dict[str, Any]()
        out, test = self.runs / f"{release.name}_seed={seed}", self._data(release)
        if release.call == "audit":
            options = dict(release.options)
            with planted(options.pop("fault", None)):
                found = audit(release.data, release.eps, **options, device=self.device, seed=seed)
            return {"figures": {"bound": round(found.epsilon_lower_bound, 3), "correct": found.correct}}
        if release.call == "continual":
            with _timed(row, "seconds"):
                out = out.with_name(f"{out.name}_{cell.protocol}")
                course = self._call(release, out, seed, test=test, protocol=cell.protocol, overwrite=True)
            curves = {"replay": course.accuracy, **course.baselines}
            return row | {"curves": {name: [round(value, 2) for value in curve] for name, curve in curves.items()}}
        text = TextBench(release, test, seed, self.device)
        if release.call == "real":
            return {"figures": text.real(cell.arch)}
        if release.call == "varied":
            with _timed(row, "release_seconds"):
                varied = text.varied()
            return row | {"figures": text.evaluate(varied, cell.arch)}
        with self._lock(out.name):
            if not out.exists():
                with _timed(row, "release_seconds"):
                    self._call(release, out, seed)
        if release.call == "publish":
            return row | self._of_model(out, test)
        if release.data in TEXTS:
            return row | {"figures": text.evaluate(out, cell.arch)}
        with _timed(row, "seconds"):
            [score] = privateset.evaluate(
                out, test, arch=cell.arch, protocol=cell.protocol, seed=seed, device=self.device
            )
        return row | {"accuracy": round(score.accuracy, 2)}

    def _of_model(self, out: Path, test: str) -> dict[str, Any]:
        model = privateset.load_model(out)
        [score], [events] = privateset.evaluate(model, test, device=self.device), model.statement.stages[-1].branches
        figures = {"accuracy": round(score.accuracy, 2), "epochs": model.recipe["settings"]["epochs_run"]}
        return {"figures": figures, "noise": [(round(e.noise_multiplier, 3), e.count) for e in events if e.count]}

    def measure(self, cell: Cell, seed: int) -> None:
        """Unless the result is there already, or another process is at it."""
        try:
            claim = self._lock(f"{cell.key} {seed}").acquire(timeout=0)
        except Timeout:
            return
        with claim:
            if any(row["seed"] == seed for row in read_results(self.results).get(cell.key, ())):
                return
            row = {"seed": seed, **self._score(cell, seed), **self._machine()}
            with self._lock("results"):
                results = read_results(self.results)
                results[cell.key] = sorted([*results.get(cell.key, ()), row], key=lambda found: found["seed"])
                write_json(self.results, dict(sorted(results.items())))
            print(cell.key, json.dumps(row), flush=True)

    def _machine(self) -> dict[str, Any]:
        import torch

        from privateset.system.devices import choose_device

        device = choose_device(self.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        return {"device": name, "threads": torch.get_num_threads()}


@contextmanager
def _timed(row: dict[str, Any], name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    row[name] = round(time.perf_counter() - began)
