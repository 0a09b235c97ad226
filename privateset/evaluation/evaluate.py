"""Scoring a release: train classifiers on it alone, and test them on real data. These figures are not private."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like
from privateset.evaluation.published import examine
from privateset.evaluation.scoring import Score, score
from privateset.evaluation.text import TextTrial
from privateset.evaluation.transfer import PROBE, TRANSFER_ARCHS, TransferTrial, as_many, encoders_for
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.augment import parse_operations
from privateset.models.encoders.images import Sources, recorded_encoders
from privateset.models.training import Normaliser, Protocol, predict, protocol_for, train
from privateset.privacy.records import Records
from privateset.privacy.stages import is_number
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.model import Model, open_release
from privateset.releases.release import new_picture
from privateset.system.bar import bar
from privateset.system.devices import choose_device, seeded
from privateset.system.errors import InputError, check_whole, refuse_text_flags
from privateset.system.files import StrPath, staged, writing
from privateset.system.labelling import Modality
from privateset.system.options import refuse_unknown
from privateset.system.people import RECORD
from privateset.system.reading_flags import ReadingFlags, ReadingKeywords


@dataclass(frozen=True)
class Trial:
    """How networks are trained, and the records that they are tested on."""

    test: Records
    protocol: Protocol
    normaliser: Normaliser | None
    runs: int
    device: torch.device
    seed: int
    progress: bool

    def predictions(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> list[Tensor]:
        """Each run's logits for the test records."""
        test, protocol, normalise = self.test, self.protocol, self.normaliser or Normaliser.of(x)
        built_in, predictions = arch.factory is None, []
        with bar(title, self.runs * protocol.updates(len(y)), self.progress) as progress, arch.wrapping_errors():
            for run in range(self.runs):
                with seeded(self.device, self.seed, "evaluate", run), torch.enable_grad():
                    network = arch.build_to_train(test.shape, len(test.classes), protocol.narrow, self.device)
                    train(network, x, y, protocol, normalise, built_in and self.device.type == "cpu", progress.update)
                    predictions.append(predict(network, test.x, normalise))
        return predictions

    def run(self, arch: Architecture, x: Tensor, y: Tensor, title: str) -> Score:
        test = self.test
        return score(
            arch.name, self.protocol.name, self.predictions(arch, x, y, title), test.y, test.classes, test.owner
        )

    def beside(self, real: Records | None, arch: Architecture, x: Tensor, y: Tensor) -> Score:
        """The samples' score, with those of all the `real` records and of as many as there are samples."""
        title = f"Training {arch.name}"
        found = self.run(arch, x, y, title)
        if real is None:
            return found
        with seeded(self.device, self.seed, "subset"):
            rows = as_many(real.y, y)
        subset = self.run(arch, real.x[rows], real.y[rows], f"{title} on as many real records")
        on_real_data = replace(self, protocol=self.protocol.for_real_data())
        whole = on_real_data.run(arch, real.x, real.y, f"{title} on real data")
        return replace(found, real=whole, real_subset=subset)


def _image_archs(arch: Arch | None, pretrained: bool) -> list[Architecture | str]:
    """Networks to train from scratch, and the names of ways to train on a pretrained one."""
    if arch is None:
        return [PROBE] if pretrained else [Architecture("convnet")]
    if isinstance(arch, list | tuple) and arch:
        return [found for item in arch for found in _image_archs(item, pretrained)]
    if isinstance(arch, str) and "," in arch and not Path(arch).is_file():
        return _image_archs(arch.split(","), pretrained)
    if isinstance(arch, str) and arch.strip().lower() in TRANSFER_ARCHS:
        return [arch.strip().lower()]
    return [*architectures(arch)]


def _normaliser(values: Sequence[float] | None, channels: int) -> Normaliser | None:
    if values is None:
        return None
    sound = isinstance(values, list | tuple) and len(values) in (2, 2 * channels)
    half = len(values) // 2 if sound else 0
    if not (sound and all(is_number(v) and math.isfinite(v) for v in values) and min(values[half:]) > 0):
        raise InputError(
            f"--normalise must be MEAN,STD with STD above 0, or each channel's mean and then each one's deviation, "
            f"not {values!r}."
        )
    return Normaliser(tuple(values[:half]), tuple(values[half:]))


def options_for(released: Coreset | Model, flags: ReadingFlags) -> ReadOptions:
    """How to read real records as the release's were read, unless the user says otherwise."""
    made, text = released.spec.preprocessing, released.modality == Modality.TEXT
    if not text:
        refuse_text_flags(text_column=flags.text_column or None)
    defaults = made.model_dump(include={"size", "channels", "bands", "text_column"})
    if made.range and not (flags.range or flags.window):
        holder_log.warning("Real images are read with the release's --range %g,%g.", *made.range)
        defaults["range"] = made.range
    options = ReadOptions.of(defaults | flags.pick(*filter(flags.is_given, flags.names())))
    if options.multi_label and not released.multi_label:
        raise InputError("The release has one label a sample. Leave out --label-separator, or add --one-hot.")
    unit = released.statement.unit
    options = replace(
        options, multi_label=released.multi_label, scoring=True, expected_unit=None if unit == RECORD else unit
    )
    return options if text else replace(options, classes=tuple(released.classes))


def evaluate(
    coreset: Coreset | Model | StrPath,
    test: Data,
    *,
    arch: Arch | None = None,
    runs: int = 1,
    protocol: str = "quick",
    augment: str | Sequence[str] | None = None,
    normalise: Sequence[float] | None = None,
    real: Data | None = None,
    confusion: StrPath | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    encoder_size: int | None = None,
    lengths: StrPath | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
    **layout: Unpack[ReadingKeywords],
) -> list[Score]:
    """Train each architecture on `coreset`, `runs` times, and score it on `test`.

    A published model is scored as it is.

    The keywords are the flags of `privateset evaluate`. Classes are matched by name. By default `arch` is "probe"
    for text, for a release of the pretrained preset and with an `encoder`, and otherwise "convnet". Returns one `Score`
    for each architecture and image encoder, and for text for each label column and each of the embeddings and the
    texts. They are computed from real records without noise, and are not private. Text with no `arch` is also scored
    by TF-IDF, and by a probe on an encoder that the release never saw.

    Raises:
        InputError: Bad input.
    """
    refuse_unknown("evaluate", layout, ReadingFlags)
    coreset = coreset if isinstance(coreset, Coreset | Model) else open_release(coreset)
    runs, seed, device = check_whole("--runs", runs), check_whole("--seed", seed, 0, 2**64), choose_device(device)
    picture = new_picture(confusion, "--confusion")
    reading = options_for(coreset, ReadingFlags.of(layout))
    if picture and coreset.multi_label:
        raise InputError("The release has several labels a sample, and so no confusion matrix. Leave out --confusion.")
    if isinstance(coreset, Model):
        given: dict[str, object] = {"runs": runs > 1, "protocol": protocol != "quick", "real": real is not None}
        given |= {"augment": augment, "normalise": normalise, "encoder-size": encoder_size, "lengths": lengths}
        if flag := next((name for name, value in given.items() if value), None):
            raise InputError(f"The release is a trained model, and --{flag} is for samples. Leave it out.")
        scores = examine(coreset, coreset._ready(arch, model, device, encoder), test, reading)
        if picture:
            _draw(scores, coreset, picture)
        return scores
    if coreset.modality == Modality.TEXT:
        if protocol != "quick" or augment is not None or normalise is not None:
            raise InputError("The release is text, and --protocol, --augment and --normalise are for images.")
        if encoder_size is not None or not isinstance(encoder, str | os.PathLike | None):
            raise InputError("The release is text, and --encoder-size and several encoders are for images.")
        if picture and not labelling_of(coreset).columns:
            raise InputError("The release has no labels, and so no confusion matrix. Leave out --confusion.")
        plot = new_picture(lengths, "--lengths")
        scores = TextTrial(coreset, model, encoder, runs, device, seed, progress).run(test, real, arch, reading, plot)
        if picture:
            _draw(scores, coreset, picture)
        return scores
    refuse_text_flags(model=model, lengths=lengths)

    shape, recorded = coreset.x.shape[1:], recorded_encoders(coreset.recipe)
    archs = _image_archs(arch, bool(recorded or encoder or encoder_size))
    scratch, ways = [a for a in archs if isinstance(a, Architecture)], [a for a in archs if isinstance(a, str)]
    if scratch and coreset.multi_label:
        raise InputError("The release has several labels a sample. Score it with --arch probe or finetune.")
    if not ways and (encoder, encoder_size) != (None, None):
        raise InputError("--encoder and --encoder-size are for --arch probe or finetune. Add one, or leave them out.")
    if not scratch and (protocol, augment, normalise) != ("quick", None, None):
        raise InputError(
            "--protocol, --augment and --normalise are for networks trained from scratch. Add --arch convnet, or "
            "leave them out."
        )
    recipe, normaliser = protocol_for(protocol, shape[0]), _normaliser(normalise, shape[0])
    if augment is not None:
        recipe = replace(recipe, augmentation=replace(recipe.augmentation, operations=parse_operations(augment)))
    with seeded(device, "check"):
        for candidate in scratch:
            candidate.check((shape[0], shape[1], shape[2]), len(coreset.classes))
    encoders = encoders_for(recorded, encoder, encoder_size, device) if ways else []

    held_out = read_like(shape, test, replace(reading, test=True), "--test")
    held = None if real is None else read_like(shape, real, reading, "--real")
    held_out = without_overlap(held, held_out, "--real", "--test")
    trial = Trial(held_out, recipe, normaliser, runs, device, seed, progress)

    scores, transfer = [], TransferTrial(trial.test, held, runs, seed, progress)
    for public in encoders:
        matched = any(map(public.is_like, recorded))
        scores += [replace(found, matched=matched) for found in transfer.scores(public, ways, coreset.x, coreset.y)]
    scores += [trial.beside(held, candidate, coreset.x, coreset.y) for candidate in scratch]
    if picture:
        _draw(scores, coreset, picture)
    return scores


def _draw(scores: Sequence[Score], coreset: Coreset | Model, path: Path) -> None:
    from privateset.rendering.pictures import draw_confusion

    trained = isinstance(coreset, Coreset)
    panels = [
        (
            f"{result.arch}{f' of {result.encoder}' * (result.arch == result.protocol)}"
            f"{f' trained on {result.trained_on or source}' * trained}: {result.accuracy:.1f}%",
            result.confusion,
            labelling_of(coreset).columns[result.column] if result.column else coreset.classes,
        )
        for ours in scores
        for source, result in (("the release", ours), ("real data", ours.real))
        if result
    ]
    with writing(path), staged(path) as draft:
        draw_confusion(panels, draft)
