"""A coreset with its privacy statement, and its form as a release folder."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from privateset.models.encoders.images import recorded_encoders
from privateset.models.encoders.pooling import POOLINGS, pooling_of
from privateset.models.label_tasks import multi_hot
from privateset.privacy.statement import Statement
from privateset.releases import release
from privateset.releases.release import PREVIEW, SAMPLES, STATISTICS, TABLE
from privateset.releases.verification import checked
from privateset.rendering import readme
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Labelling, Modality, folded
from privateset.system.spreadsheets import as_cell, unused_name, write_rows


class Coreset(release.Release, Dataset[tuple[Any, Any]]):
    """Synthetic samples, as a torch Dataset of (sample, label). The package's functions make one.

    Attributes:
        x: Float32 (N, C, H, W), where 0 is black and 1 is white. For text, token embeddings (N, L, D), with no
            tokens if the text was generated; a sample is then its text.
        texts: For text, N strings; otherwise None.
        y: Int64 (N), indices into `classes`. With several labels a sample, (N, classes) of 0 and 1.
        classes: The class names.
        recipe: The content of `recipe.json`.
    """

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        classes: Sequence[str],
        statement: Statement,
        recipe: Mapping[str, Any],
        texts: Sequence[str] | None = None,
    ) -> None:
        super().__init__(statement, recipe)
        self.x, self.y, self.classes = x, y, list(classes)
        self.texts = None if texts is None else list(texts)
        self.statistics: Mapping[str, Tensor] = {}

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self.x[index] if self.texts is None or self.x.numel() else self.texts[index]
        return sample, self.y[index].float() if self.multi_label else int(self.y[index])

    def __repr__(self) -> str:
        return f"<Coreset of {len(self)} samples in {len(self.classes)} classes, ε = {self.epsilon:g}>"

    def _fill(self, folder: Path, warning: Mapping[str, Any]) -> None:
        text = self.modality == Modality.TEXT
        samples: dict[str, Any] = {"embeddings" if text else "x": self.x.numpy()} if self.x.numel() else {}
        if text:
            samples["texts"] = self.texts
            write_table(self, folder / TABLE)
        else:
            (folder / PREVIEW).write_bytes(self._repr_png_() or b"")
        np.savez(folder / SAMPLES, **samples, y=self.y.numpy(), classes=self.classes, **warning)
        if self.statistics:
            arrays: dict[str, Any] = {name: value.numpy() for name, value in self.statistics.items()}
            np.savez(folder / STATISTICS, **arrays, **warning)

    def _readme(self) -> tuple[str, str]:
        text = self.modality == Modality.TEXT
        settings, encoders = self.recipe.get("settings", {}), recorded_encoders(self.recipe)
        instructions = (
            readme.for_text(
                settings.get("preset"),
                POOLINGS[pooling_of(settings)].source,
                bool(self.statistics),
                len(self.classes) > 1,
            )
            if text
            else readme.for_images(encoders[0]["side"] if encoders else None, bool(self.statistics), self.multi_label)
        )
        return describe(self), instructions

    def _repr_png_(self) -> bytes | None:
        """The preview, for a notebook."""
        if self.modality == Modality.TEXT:
            return None
        from privateset.rendering.pictures import (
            draw_preview,  # Slow to import, and loading a release does not need it.
        )

        title = f"ε = {self.epsilon:g}, δ = {self.delta:g}" if self.statement.private else "NOT PRIVATE (--eps inf)"
        draw_preview(self.x, multi_hot(self.y, len(self.classes)), self.classes, title, picture := io.BytesIO())
        return picture.getvalue()

    def _repr_html_(self) -> str | None:
        """The first texts of each class, for a notebook."""
        if self.texts is None:
            return None
        from privateset.rendering.pages import render

        return render("texts.html", title=repr(self), by_class=self._by_class(3))

    def _by_class(self, most: int) -> dict[str, list[Any]]:
        """Each class's first images or texts."""
        samples, marks = self.x if self.texts is None else self.texts, multi_hot(self.y, len(self.classes))
        rows = (has.nonzero()[:most, 0].tolist() for has in marks.T)
        return {name: [samples[row] for row in some] for name, some in zip(self.classes, rows, strict=True)}


def describe(coreset: Coreset) -> str:
    """The opening of a README that travels with the samples."""
    shape = " × ".join(map(str, coreset.x.shape[1:]))
    kind = (
        f"images of {shape}"
        if coreset.modality != Modality.TEXT
        else "texts" + f" with embeddings of {shape}" * bool(coreset.x.numel())
    )
    return readme.opening(f"{len(coreset)} synthetic {kind}", len(coreset.classes), coreset.guarantee, coreset.recipe)


def labelling_of(released: release.Release) -> Labelling:
    """Of a release of text."""
    return Labelling(released.recipe["labels"])


def text_column_of(labelling: Labelling) -> str:
    return unused_name("synthetic_text" if "text" in map(folded, labelling.columns) else "text", labelling.columns)


def write_table(coreset: Coreset, path: Path) -> None:
    """A release's texts with their label columns."""
    labelling, private = labelling_of(coreset), coreset.statement.private
    rows = [[text, *labelling.rows[label]] for text, label in zip(coreset.texts or (), coreset.y.tolist(), strict=True)]
    header = [text_column_of(labelling), *labelling.columns]
    if not private:
        header, rows = [*header, unused_name("warning", header)], [[*row, "NOT PRIVATE"] for row in rows]
    write_rows(path, (list(map(as_cell, row)) for row in (header, *rows)))


def load(path: StrPath) -> Coreset:
    """Read a release folder, once it has passed the checks of `privateset verify`."""
    manifest, recipe = checked(path)
    if recipe["method"] == "publish":
        raise InputError(
            f"{path} holds a model and no samples. Its README.md shows how to load it, as privateset.load_model does."
        )
    return read_coreset(manifest, recipe)


def read_coreset(manifest: release.Manifest, recipe: Mapping[str, Any]) -> Coreset:
    """From a release of samples that is `checked`."""
    with np.load(manifest.folder / SAMPLES, allow_pickle=False) as arrays:
        y, classes = torch.from_numpy(arrays["y"]).long(), [str(name) for name in arrays["classes"]]
        texts = [str(text) for text in arrays["texts"]] if release.modality_of(recipe) == Modality.TEXT else None
        x = torch.from_numpy(arrays["x"] if texts is None else arrays.get("embeddings", np.zeros((len(texts), 0, 0))))
    coreset = Coreset(x.float(), y, classes, manifest.statement, recipe, texts)
    if STATISTICS in manifest.files:
        with np.load(manifest.folder / STATISTICS, allow_pickle=False) as arrays:
            coreset.statistics = {name: torch.from_numpy(arrays[name]) for name in arrays if name != "warning"}
    return coreset
