"""A coreset with its privacy statement, and its form as a release folder."""

import json
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from privateset import release
from privateset.errors import InputError, reason
from privateset.files import StrPath, resolve, staged, to_json, writing
from privateset.privacy.statement import NOT_PRIVATE, Statement

SAMPLES, RECIPE = "coreset.npz", "recipe.json"

_LOADING = """\
## Loading it

```python
import numpy as np

with np.load("coreset.npz") as release:
    x, y = release["x"], release["y"]  # float32 (N, C, H, W), 0 black and 1 white; int64 (N)
    names = release["classes"][y]
```

`recipe.json` says how it was made and how to train on it. `privacy.json` holds the accounting and the files' hashes,
which `privateset verify` checks.
"""


class Coreset(Dataset[tuple[Tensor, int]]):
    """Synthetic samples, as a torch Dataset of (sample, label). The package's functions make one.

    Attributes:
        x: Float32 (N, C, H, W), where 0 is black and 1 is white.
        y: Int64 (N), indices into `classes`.
        classes: The class names.
        recipe: The content of `recipe.json`.
    """

    def __init__(
        self, x: Tensor, y: Tensor, classes: Sequence[str], statement: Statement, recipe: Mapping[str, Any]
    ) -> None:
        self.x, self.y, self.classes, self.recipe = x, y, list(classes), dict(recipe)
        self._statement = statement

    @property
    def epsilon(self) -> float:
        """The guarantee's ε; infinite for the non-private control."""
        return self._statement.epsilon

    @property
    def delta(self) -> float:
        return self._statement.delta

    @property
    def guarantee(self) -> str:
        """The guarantee in plain words."""
        return "\n\n".join(self._statement.in_words())

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.x[index], int(self.y[index])

    def __repr__(self) -> str:
        return f"<Coreset of {len(self)} samples in {len(self.classes)} classes, ε = {self.epsilon:g}>"

    def save(self, out: StrPath, *, overwrite: bool = False) -> None:
        """Write the release folder `out`. It appears complete or not at all."""
        folder = resolve(out)
        release.check_destination(folder, overwrite)
        release.check_outside_releases(folder, "--out")
        with writing(folder):
            write_release(self, folder)


def describe(coreset: Coreset) -> str:
    """The opening of a README that travels with the samples."""
    shape = " × ".join(map(str, coreset.x.shape[1:]))
    summary = f"{len(coreset)} synthetic images of {shape} in {len(coreset.classes)} classes, made with privateset."
    return f"# A synthetic training set\n\n{summary}\n\n## The guarantee\n\n{coreset.guarantee}\n"


def write_release(coreset: Coreset, out: Path, scratch: Path | None = None) -> None:
    """Write the folder, replacing whatever is at `out`."""
    from privateset.pictures import draw_preview  # Slow to import, and loading a release does not need it.

    statement = coreset._statement
    warning: dict[str, Any] = {} if statement.private else {"warning": NOT_PRIVATE}
    title = f"ε = {statement.epsilon:g}, δ = {statement.delta:g}" if statement.private else "NOT PRIVATE (--eps inf)"
    with staged(out, scratch) as folder:
        folder.mkdir()
        np.savez(folder / SAMPLES, x=coreset.x.numpy(), y=coreset.y.numpy(), classes=coreset.classes, **warning)
        (folder / RECIPE).write_text(to_json(warning | coreset.recipe), encoding="utf-8")
        (folder / "README.md").write_text(f"{describe(coreset)}\n{_LOADING}", encoding="utf-8")
        draw_preview(coreset.x, coreset.y, coreset.classes, title, folder / "preview.png")
        release.seal(folder, statement)


def load(path: StrPath) -> Coreset:
    """Read a release folder, checking the hashes of the files that are read."""
    manifest = release.Manifest.read(path)
    for name in (SAMPLES, RECIPE):
        if fault := manifest.fault(name):
            raise InputError(f"In the release {path}, {fault} {release.GET_ANOTHER}")
    try:
        recipe = dict(json.loads((manifest.folder / RECIPE).read_text(encoding="utf-8")))
        with np.load(manifest.folder / SAMPLES, allow_pickle=False) as arrays:
            x, y = torch.from_numpy(arrays["x"]).float(), torch.from_numpy(arrays["y"]).long()
            classes = [str(name) for name in arrays["classes"]]
        if x.ndim != 4 or y.shape != x.shape[:1] or not len(y) or y.min() < 0 or y.max() >= len(classes):
            raise ValueError("its samples, labels and classes do not fit together")
    except (OSError, EOFError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"The release {path} is damaged: {reason(error)}. {release.GET_ANOTHER}") from None
    return Coreset(x, y, classes, manifest.statement, recipe)
