"""Measuring cells. Each result is saved as it comes, and several processes can share the work."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import privateset
from privateset.attacks.one_run import audit
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read
from privateset.releases.release import UNFINISHED
from privateset.system.devices import choose_device
from privateset.system.files import write_json

from harness.faults import planted
from harness.routes import RouteBench
from harness.studies import STUDIES, Study
from harness.tables import TEXTS, Cell, Release
from harness.text import TextBench

# One cell's result for one release, as the results file holds it.
Measurement = dict[str, Any]


def read_results(path: Path) -> dict[str, list[Measurement]]:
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

    def _data(self, release: Release) -> str:
        return self.paths.get(release.data, release.data)

    def _text_bench(self, release: Release, seed: int) -> TextBench:
        return TextBench(release, self._data(release), seed, self.device)

    def _out(self, release: Release, seed: int) -> Path:
        return self.runs / f"{release.name}_seed={seed}"

    def _keywords(self, release: Release, out: Path, seed: int) -> dict[str, Any]:
        """The keywords of the call that writes the release to `out`, or goes on with a run that was stopped."""
        if release.data in TEXTS:
            keywords = self._text_bench(release, seed).arguments()
        else:
            keywords = {"data": self._data(release), **dict(release.options)}
        public_count = keywords.pop("public", None)
        if public_count:
            keywords |= _set_aside(keywords["data"], public_count, keywords["schedule"])
        return keywords | {
            "eps": release.eps,
            "out": out,
            "resume": _is_stopped(out),
            "seed": seed,
            "device": self.device,
        }

    def _audit(self, release: Release, seed: int) -> Measurement:
        options = dict(release.options)
        with planted(options.pop("fault", None)):
            result = audit(release.data, release.eps, **options, device=self.device, seed=seed)
        return {"figures": {"bound": round(result.epsilon_lower_bound, 3), "correct": result.correct}}

    def _course(self, cell: Cell, seed: int) -> Measurement:
        release = cell.release
        out = Path(f"{self._out(release, seed)}_{cell.protocol}")
        measurement: Measurement = {}
        with _timed(measurement, "seconds"):
            keywords = self._keywords(release, out, seed)
            course = privateset.continual(test=self._data(release), protocol=cell.protocol, overwrite=True, **keywords)
        curves = {"replay": course.accuracy, **course.baselines}
        measurement["curves"] = {name: [round(value, 2) for value in curve] for name, curve in curves.items()}
        return measurement

    def _varied_texts(self, cell: Cell, seed: int) -> Measurement:
        text_bench = self._text_bench(cell.release, seed)
        measurement: Measurement = {}
        with _timed(measurement, "release_seconds"):
            coreset = text_bench.varied()
        measurement["figures"] = text_bench.evaluate(coreset, cell.arch)
        return measurement

    def _scored_release(self, cell: Cell, seed: int) -> Measurement:
        """Make the cell's release, unless another cell has done so, and score it."""
        release = cell.release
        out = self._out(release, seed)
        test = self._data(release)
        measurement: Measurement = {}
        with self._lock(out.name):
            if not out.exists():
                with _timed(measurement, "release_seconds"):
                    getattr(privateset, release.call)(**self._keywords(release, out, seed))

        if release.call == "publish":
            measurement |= self._of_model(out, test)
        elif release.data in TEXTS:
            measurement["figures"] = self._text_bench(release, seed).evaluate(out, cell.arch)
        else:
            with _timed(measurement, "seconds"):
                [score] = privateset.evaluate(
                    out, test, arch=cell.arch, protocol=cell.protocol, seed=seed, device=self.device
                )
            measurement["accuracy"] = round(score.accuracy, 2)
        return measurement

    def _routes(self, cell: Cell, seed: int) -> Measurement:
        bench = RouteBench(cell.release, self._data(cell.release), seed, self.device)
        out = self._out(cell.release, seed)
        with self._lock(out.name):
            if not out.exists():
                bench.make(out, resume=_is_stopped(out))
        return {"figures": bench.figures(out, cell.arch)}

    def _of_model(self, out: Path, test: str) -> Measurement:
        model = privateset.load_model(out)
        [score] = privateset.evaluate(model, test, device=self.device)
        [events] = model.statement.stages[-1].branches
        return {
            "figures": {"accuracy": round(score.accuracy, 2), "epochs": model.recipe["settings"]["epochs_run"]},
            "noise": [(round(event.noise_multiplier, 3), event.count) for event in events if event.count],
        }

    def _measurement(self, cell: Cell, seed: int) -> Measurement:
        if cell.release.call in STUDIES:
            study = Study(cell.release, self._data(cell.release), seed, self.device)
            return {"figures": STUDIES[cell.release.call](study)}
        match cell.release.call:
            case "audit":
                return self._audit(cell.release, seed)
            case "continual":
                return self._course(cell, seed)
            case "real":
                return {"figures": self._text_bench(cell.release, seed).real(cell.arch)}
            case "routes":
                return self._routes(cell, seed)
            case "varied":
                return self._varied_texts(cell, seed)
        return self._scored_release(cell, seed)

    def measure(self, cell: Cell, seed: int) -> None:
        """Measure a cell and save the result, unless that is there already or another process is at it."""
        try:
            claim = self._lock(f"{cell.key} {seed}").acquire(timeout=0)
        except Timeout:
            return
        with claim:
            if any(saved["seed"] == seed for saved in read_results(self.results).get(cell.key, ())):
                return
            measurement = {"seed": seed, **self._measurement(cell, seed), **self._machine()}
            self._save(cell, measurement)
            print(cell.key, json.dumps(measurement), flush=True)

    def _save(self, cell: Cell, measurement: Measurement) -> None:
        with self._lock("results"):
            results = read_results(self.results)
            of_cell = results.setdefault(cell.key, [])
            of_cell.append(measurement)
            of_cell.sort(key=lambda saved: saved["seed"])
            write_json(self.results, dict(sorted(results.items())))

    def _machine(self) -> Measurement:
        device = choose_device(self.device)
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        return {"device": name, "threads": torch.get_num_threads()}


def _is_stopped(out: Path) -> bool:
    return (out.with_name(f"{out.name}{UNFINISHED}") / "journal.json").exists()


def _set_aside(data: str, count: int, schedule: str) -> dict[str, Any]:
    """The keywords of `publish` that make the last `count` training images public, and train on the others."""
    records = read(data, ReadOptions())
    keywords: dict[str, Any] = {"data": (records.x[:-count], records.y[:-count]), "records": len(records.y) - count}
    if schedule == "validation":
        keywords["public_validation"] = (records.x[-count:], records.y[-count:])
    return keywords


@contextmanager
def _timed(measurement: Measurement, name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    measurement[name] = round(time.perf_counter() - began)
