"""A set of synthetic samples with its privacy statement, and its form as a release folder."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torch.utils.data import Dataset

from privateset.models.label_tasks import is_multi_label, multi_hot
from privateset.privacy.statement import Statement
from privateset.releases.image_readme import image_instructions
from privateset.releases.release import PREVIEW, SAMPLES, STATISTICS, TABLE, TEACHER, Release
from privateset.releases.sample_files import write_sample_files
from privateset.releases.schema import PICTURES
from privateset.releases.text_readme import text_instructions
from privateset.releases.verification import StoredRelease, read_verified
from privateset.rendering import readme
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Labelling, folded
from privateset.system.spreadsheets import as_cell, unused_name, write_rows

# How many texts of each class a notebook shows.
_TEXTS_IN_NOTEBOOK = 3


# An item's types depend on the release, and a union would make every user of a coreset narrow it.
class Coreset(Release, Dataset[tuple[Any, Any]]):
    """Synthetic samples, as a torch Dataset of (sample, label). `distill`, `generate` and `load` make one.

    Attributes:
        x: Float32 (N, C, H, W), where 0 is black and 1 is white. For text, token embeddings (N, L, D). Generated text
            has no tokens, and a sample is then its text.
        texts: For text, N strings; otherwise None.
        y: Int64 (N), indices into `classes`. If a sample may have several labels, (N, classes) of 0 and 1.
        classes: The class names.
        recipe: The content of `recipe.json`.
        statistics: The content of `statistics.npz`, from which `synthesise` makes other samples. It may be empty.
        teacher_weights: The content of `teacher.safetensors`, which `load_model` opens. It may be empty.
        logits: For a transfer set, the teacher's logits, float32 (N, classes); otherwise None.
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
        self.x = x
        self.y = y
        self.classes = list(classes)
        self.texts = None if texts is None else list(texts)
        self.statistics: Mapping[str, Tensor] = {}
        self.teacher_weights: Mapping[str, Tensor] = {}
        self.logits: Tensor | None = None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self.x[index] if self.texts is None or self._has_embeddings else self.texts[index]
        label = self.y[index].float() if is_multi_label(self.y) else int(self.y[index])
        return sample, label

    def __repr__(self) -> str:
        return f"<Coreset of {len(self)} samples in {len(self.classes)} classes, ε = {self.epsilon:g}>"

    def _repr_png_(self) -> bytes | None:
        """The preview of the images, for a notebook."""
        return self._preview() if self.texts is None else None

    def _repr_html_(self) -> str | None:
        """The first texts of each class, for a notebook."""
        if self.texts is None:
            return None
        from privateset.rendering.pages import render  # Loading a release does not need it.

        return render("texts.html", {"title": repr(self), "by_class": self.first_samples(_TEXTS_IN_NOTEBOOK)})

    @property
    def _has_embeddings(self) -> bool:
        return self.texts is not None and self.x.numel() > 0

    def first_samples(self, per_class: int) -> dict[str, list[Tensor | str]]:
        """The first images or texts of each class, by the class's name."""
        samples = self.x if self.texts is None else self.texts
        has_label = multi_hot(self.y, len(self.classes))
        by_class: dict[str, list[Tensor | str]] = {}
        for label, name in enumerate(self.classes):
            rows = has_label[:, label].nonzero()[:per_class, 0].tolist()
            by_class[name] = [samples[row] for row in rows]
        return by_class

    def _preview(self) -> bytes:
        """A PNG file of the first images of each class."""
        from privateset.rendering.pictures import draw_preview  # It is slow to import, and loading does not need it.

        title = f"ε = {self.epsilon:g}, δ = {self.delta:g}" if self.statement.private else "NOT PRIVATE (--eps inf)"
        png = io.BytesIO()
        draw_preview(self.x, multi_hot(self.y, len(self.classes)), self.classes, title, png)
        return png.getvalue()

    def write_contents(self, folder: Path, warning: Mapping[str, str]) -> None:
        # The types of `np.savez` accept only `Any` as unpacked keywords.
        arrays: dict[str, Any] = {}
        if self.texts is None:
            arrays["x"] = self.x.numpy()
            (folder / PREVIEW).write_bytes(self._preview())
            write_sample_files(folder / PICTURES, self.x, self.y, self.classes, warning)
        else:
            if self._has_embeddings:
                arrays["embeddings"] = self.x.numpy()
            arrays["texts"] = self.texts
            write_table(self, folder / TABLE)
        arrays["y"] = self.y.numpy()
        arrays["classes"] = self.classes
        if self.logits is not None:
            arrays["logits"] = self.logits.numpy()
        arrays.update(warning)
        np.savez(folder / SAMPLES, **arrays)

        if self.statistics:
            statistics: dict[str, Any] = {name: value.numpy() for name, value in self.statistics.items()}
            statistics.update(warning)
            np.savez(folder / STATISTICS, **statistics)
        if self.teacher_weights:
            (folder / TEACHER).write_bytes(save(dict(self.teacher_weights), metadata=dict(warning) or None))

    def readme_header(self) -> str:
        return readme.release_header(f"{PICTURES}/**" if self.texts is None else TABLE)

    def readme_opening(self) -> str:
        shape = " × ".join(map(str, self.x.shape[1:]))
        if self.texts is None:
            kind = f"images of {shape}"
        elif self._has_embeddings:
            kind = f"texts with embeddings of {shape}"
        else:
            kind = "lists of words and texts" if self.spec.is_transfer_set else "texts"
        notices = readme.Notices(self.spec.provenance.items(), self.spec.warnings, self.guarantee)
        return readme.samples_opening(f"{len(self)} synthetic {kind}", len(self.classes), notices)

    def readme_instructions(self) -> str:
        spec = self.spec
        if spec.is_text:
            return text_instructions(self)
        return image_instructions(self)


def labelling_of(released: Release) -> Labelling:
    """The label columns of a release of text."""
    return Labelling(released.spec.labels)


def text_column_of(labelling: Labelling) -> str:
    """A name for the column of texts that no label column has."""
    is_taken = any(folded(column) == "text" for column in labelling.columns)
    return unused_name("synthetic_text" if is_taken else "text", labelling.columns)


def write_table(coreset: Coreset, path: Path) -> None:
    """Write a release's texts and their label columns as CSV. A control says in every row that it is not private.

    With several labels per text, each class has a column of 0 and 1.
    """
    labelling = labelling_of(coreset)
    if coreset.multi_label:
        labelling = Labelling(dict.fromkeys(coreset.classes, ("0", "1")))
        label_cells = [tuple(map(str, labels)) for labels in coreset.y.tolist()]
    else:
        label_cells = [labelling.rows[label] for label in coreset.y.tolist()]
    header = [text_column_of(labelling), *labelling.columns]
    warning_cells = []
    if not coreset.statement.private:
        header.append(unused_name("warning", header))
        warning_cells.append("NOT PRIVATE")

    rows = [header]
    for text, cells in zip(coreset.texts or (), label_cells, strict=True):
        rows.append([text, *cells, *warning_cells])
    write_rows(path, ([as_cell(value) for value in row] for row in rows))


def load(path: StrPath) -> Coreset:
    """Read a release of samples, once it has passed the checks of `privateset verify`.

    Raises:
        InputError: The path is not a sound release, or the release is a model.
    """
    stored = read_verified(path)
    if stored.spec.traits.releases_model:
        raise InputError(
            f"{path} holds a model and no samples. Its README.md shows how to load it, as privateset.load_model does."
        )
    return read_coreset(stored)


def read_coreset(stored: StoredRelease) -> Coreset:
    """Read the arrays of a release of samples that has passed verification."""
    manifest = stored.manifest
    with np.load(manifest.folder / SAMPLES, allow_pickle=False) as arrays:
        y = torch.from_numpy(arrays["y"]).long()
        logits = torch.from_numpy(arrays["logits"]).float() if stored.spec.is_transfer_set else None
        texts = arrays["texts"].tolist() if stored.spec.is_text else None
        if stored.spec.has_embeddings:
            x = torch.from_numpy(arrays["embeddings"]).float()
        elif stored.spec.is_text:
            x = torch.zeros(len(y), 0, 0)
        else:
            x = torch.from_numpy(arrays["x"]).float()

    coreset = Coreset(x, y, manifest.public.classes, manifest.statement, stored.recipe, texts)
    coreset.keep_spec(stored.spec)
    coreset.logits = logits
    if TEACHER in manifest.files:
        coreset.teacher_weights = load_file(manifest.folder / TEACHER)
    if STATISTICS in manifest.files:
        with np.load(manifest.folder / STATISTICS, allow_pickle=False) as arrays:
            coreset.statistics = {name: torch.from_numpy(arrays[name]) for name in arrays if name != "warning"}
    return coreset
