"""The replay and the markers of docs/privacy.md, for any method."""

import io
import re
import shutil
import zipfile

import numpy as np
import pytest

from privateset.jobs.checkpoint import RunFolder
from privateset.privacy.private_data import PrivateData
from tests.support.data import contents, picture, stripes, write_files


def without_timings(log):
    """Each bar's last state with its clock removed, and every message but the holder's notices and the estimate."""
    lines = [line.split("\r")[-1] for line in log.split("\n")]
    lines = [re.sub(r"\|.*\||\[.*? left|about .* for ", "", line).rstrip() for line in lines]
    return [line for line in lines if not line.startswith("Note: ")]


def command(method, data, out, test):
    name, *flags = method.split()
    flags += ["--test", test] * (name == "continual") + ["--public-validation", test] * ("validation" in flags)
    return [name, data, "--eps", 3, "--out", out, *flags]


def replay(cli, tmp_path, monkeypatch, method):
    def labels(y):
        """Under --labels, each record also has the label of the one before it, or of every fifth none at all."""
        marks = np.eye(4, dtype=int)[y]
        return (marks | np.roll(marks, 1, 0)) * (np.arange(len(y)) % 5 > 0)[:, None] if "--labels" in method else y

    x, y = stripes(20, 2, (8, 8), 4)
    np.savez(tmp_path / "test.npz", x=x, y=y)

    def prepare(seed, count, out):
        x, y = stripes(count, seed, (8, 8), 4)
        np.savez(tmp_path / "data.npz", x=x // (seed + 1), y=labels(y), bed=np.arange(count) // (2 + 2 * seed))
        return command(method, tmp_path / "data.npz", out, tmp_path / "test.npz")

    return replayed(cli, tmp_path, monkeypatch, prepare)


def replayed(cli, tmp_path, monkeypatch, prepare):
    """Run on A, then on B with A's answers. Returns all that each run wrote or printed."""
    answers, outputs = [], []
    real_release, real_save = PrivateData.release, RunFolder.save
    for seed, count in enumerate((240, 411)):
        recorded, saved = iter(list(answers)), []

        def release(self, query, phase, first=seed == 0, recorded=recorded):
            own = real_release(self, query, phase)
            if not self.budget.private:  # The rehearsal, on invented records.
                return own
            answers.append(own)
            return own if first else next(recorded)

        def save(self, state, saved=saved):
            real_save(self, state)
            files = contents(self.path)
            saved.append(files | {"journal.json": re.sub(rb'"run": "\w+"', b"", files["journal.json"])})

        monkeypatch.setattr(PrivateData, "release", release)
        monkeypatch.setattr(RunFolder, "save", save)
        out = tmp_path / "release"
        run = cli(*prepare(seed, count, out), "--overwrite")
        assert run.status == 0, run.err
        assert next(recorded, None) is None
        outputs.append((contents(out), saved, run.out, without_timings(run.err)))
        shutil.rmtree(out)
    return outputs


def check_replay(cli, tmp_path, monkeypatch, method):
    first, second = replay(cli, tmp_path, monkeypatch, method)
    assert first == second
    assert any("ε spent" in line for line in first[3])


def assert_absent(out, *texts):
    found = contents(out)
    if "model.safetensors" not in found:
        with zipfile.ZipFile(io.BytesIO(found["coreset.npz"])) as archive:
            found |= {name: archive.read(name) for name in archive.namelist()}
    for text in texts:
        for encoding in ("utf-8", "utf-16-le", "utf-32-le"):
            assert [name for name, content in found.items() if text.encode(encoding) in name.encode() + content] == []
    assert b"one person with all their records" in found["README.md"]


by_folder_and_manifest = pytest.mark.parametrize(("path", "unit"), [("", "folder"), ("index.csv", "patient")])


def check_marker(cli, tmp_path, method, path, unit):
    marker = "ZEBRAQUARTZ"
    x, y = stripes(88, classes=4)
    files = {f"{y[i]}/{marker}{i}/{marker}.png": picture(x[i], comment=marker) for i in range(88)}
    rows = [f"{name},{name[0]},{marker}{i},{marker}" for i, name in enumerate(files)]
    files |= {"index.csv": "\n".join(["path,label,patient,notes", *rows]).encode(), f"0/{marker}/{marker}.png": b""}
    root, out = write_files(tmp_path / marker, files), tmp_path / f"{marker}-release"
    flags = ["--unit", unit, "--skip-bad", "--ledger", root / f"{marker}.json"]
    assert cli(*command(method, root / path, out, root / path), *flags).status == 0
    assert_absent(out, marker, marker.lower(), cli("inspect", root / path, "--skip-bad", "--json").json["digest"])
