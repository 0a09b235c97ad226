"""`evaluate` on a release of text. These figures come from real data, and are not private."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.findings import holder_log
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_text
from privateset.evaluation.scoring import Score, interval_of, score
from privateset.evaluation.text_models import WORD_TEXTS, Classifiers, NextWord, UnseenModels, updates
from privateset.evaluation.transfer import DRAWS, as_many
from privateset.models.encoders.pooling import pooling_of
from privateset.models.encoders.text import READ_TOKENS, TextEncoder, made_with
from privateset.models.language import LanguageModel
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.release import GET_ANOTHER
from privateset.system.bar import bar
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.files import StrPath, staged, writing
from privateset.system.labelling import Labelling, as_words, folded
from privateset.system.options import TEXT_ARCHS, TFIDF

NEXT_WORD, WORD_MODEL = "next-word", "distilbert/distilgpt2"
DISTANCE_TEXTS = 1000
# The first of these that a release was not made with stands for the receiver's own choice.
UNSEEN = ("intfloat/e5-small-v2", "sentence-transformers/all-MiniLM-L12-v2")


def frechet(a: Tensor, b: Tensor) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of features."""
    a, b = a.double(), b.double()

    def root(x: Tensor) -> Tensor:
        return torch.linalg.qr((x - x.mean(0)) / max(1, len(x) - 1) ** 0.5, mode="r").R

    first, second = root(a), root(b)
    spread = first.square().sum() + second.square().sum() - 2 * torch.linalg.svdvals(first @ second.T).sum()
    return max(0.0, float((a.mean(0) - b.mean(0)).square().sum() + spread))


def _distances(ours: Sequence[str], real: Sequence[str], encoder: TextEncoder) -> tuple[float | None, float | None]:
    """Small sets lie far from anything, so as many real texts are measured too, against the same other ones."""
    size = min(len(ours), len(real) // 2, DISTANCE_TEXTS)
    if size < 2:
        return None, None

    def some(texts: Sequence[str], count: int) -> Tensor:
        return encoder.features([texts[row] for row in torch.randperm(len(texts))[:count].tolist()])

    theirs = some(real, size + DISTANCE_TEXTS)
    return frechet(some(ours, size), theirs[size:]), frechet(theirs[:size], theirs[size:])


def _archs(arch: object, coreset: Coreset) -> list[str]:
    known = (*TEXT_ARCHS, TFIDF) if labelling_of(coreset).columns else (NEXT_WORD,)
    if arch is None:
        return ["textcnn" if coreset.recipe["settings"].get("preset") == "paper" else known[0]]
    given = arch.split(",") if isinstance(arch, str) else arch if isinstance(arch, list | tuple) else [arch]
    names = [str(name).strip().lower() for name in given]
    if not names or not set(names) <= {*known, "all"}:
        raise InputError(f"For this release of text, --arch must be among {', '.join(known)} and all, not {arch!r}.")
    return list(dict.fromkeys([*known[:3], *filter(TFIDF.__eq__, names)])) if "all" in names else names


def scored_columns(ours: Labelling, options: ReadOptions) -> tuple[list[str], ReadOptions]:
    """The release's columns to score, and how to read them. Those named stand for the release's, in its order."""
    named, by_name = options.label_column or tuple(ours.columns), {folded(name): name for name in ours.columns}
    columns = [by_name[folded(name)] for name in named if folded(name) in by_name]
    if len(columns) < len(named):
        columns = list(ours.columns)
    if len(columns) != len(named):
        has = ", ".join(ours.columns) or "none"
        raise InputError(f"The release's label columns are {has}. Give --label-column once for each, in that order.")
    values = {folded(name): tuple(ours.columns[column]) for name, column in zip(named, columns, strict=True)}
    if options.labels or options.label_pattern:  # Their one column has no name in the data.
        return columns, replace(options, classes=tuple(ours.columns[columns[0]]) if columns else None, scoring=True)
    return columns, replace(options, label_column=named, values=values, no_labels=not named, scoring=True)


def codes_of(texts: Records, place: int) -> Tensor:
    return torch.tensor(texts.labelling.codes(list(texts.labelling.columns)[place]))[texts.y]


@dataclass(frozen=True)
class TextTrial:
    """`model` is what is trained or probed, and `encoder` embeds the sets for their distance."""

    coreset: Coreset
    model: StrPath | None
    encoder: StrPath | None
    runs: int
    device: torch.device
    seed: int
    progress: bool

    def load_encoder(self, model: StrPath | None, flag: str = "--model") -> TextEncoder:
        settings, learnt = self.coreset.recipe["settings"], bool(self.coreset.x.numel())
        source = made_with(settings, model) if learnt else model
        encoder = TextEncoder(source, self.device, flag)
        if learnt and encoder.is_like(settings):
            if encoder.pooling != pooling_of(settings):
                encoder = TextEncoder(source, self.device, flag, pooling_of(settings))
            if self.coreset.x.shape[2] != encoder.table.shape[1] or self.coreset.x.shape[1] <= encoder.specials:
                raise InputError(f"The release's embeddings do not fit its encoder. {GET_ANOTHER}")
        encoder.check_room(READ_TOKENS + encoder.specials, f"Choose another {flag}.")
        return encoder

    def _samples(self, encoder: TextEncoder) -> Iterator[tuple[str, Tensor]]:
        """The release's embeddings, if they fit the encoder, and its texts."""
        coreset = self.coreset
        if coreset.x.numel() and encoder.is_like(coreset.recipe["settings"]):
            yield "embeddings", encoder.unframed(coreset.x)
        elif coreset.x.numel():
            holder_log.warning(f"The embeddings were not made for {encoder.name}, so only the texts are scored.")
        yield "text", encoder.tokens(coreset.texts or (), READ_TOKENS)

    def _classify(
        self, encoder: TextEncoder, archs: Sequence[str], columns: Sequence[str], test: Records, real: Records | None
    ) -> list[Score]:
        ours = labelling_of(self.coreset)
        learners = Classifiers(encoder, encoder.tokens(test.texts, READ_TOKENS))
        samples, real_tokens = dict(self._samples(encoder)), encoder.tokens(real.texts if real else (), READ_TOKENS)
        settings = self.coreset.recipe["settings"]
        matched = encoder.is_like(settings) or encoder.is_like(settings, "encoder_")
        matched |= encoder.name == settings.get("encoder")

        def run(arch: str, place: int, source: str, x: Tensor, y: Tensor) -> Score:
            values, predictions = ours.columns[columns[place]], []
            runs = 1 if arch == "probe" else self.runs  # The probe has one solution.
            with bar(f"Training {arch} on {source}", runs * updates(arch, len(y)), self.progress) as progress:
                for index in range(runs):
                    with seeded(self.device, self.seed, "evaluate", index), torch.enable_grad():
                        predictions.append(getattr(learners, arch)(x, y, len(values), progress.update))
            found = score(arch, "text", predictions * (self.runs // runs), codes_of(test, place), values, test.owner)
            return replace(found, column=columns[place], trained_on=source, encoder=encoder.name, matched=matched)

        scores = []
        for place, column in enumerate(columns):
            y, names = torch.tensor(ours.codes(column))[self.coreset.y], list(map(as_words, ours.columns[column]))
            alone = run("probe", place, "class names", encoder.tokens(names, READ_TOKENS), torch.arange(len(names)))
            for arch in archs:
                best = run(arch, place, "real data", real_tokens, codes_of(real, place)) if real else None
                found = (run(arch, place, source, x, y) for source, x in samples.items())
                scores += [replace(result, real=best, without_data=alone) for result in found]
        return scores

    def _unseen_encoder(self) -> TextEncoder | None:
        labels = self.coreset.statement.public.get("models", ())
        used = {label.partition("@")[0].rpartition("/")[2] for label in labels}
        name = next((name for name in UNSEEN if name.rpartition("/")[2] not in used), UNSEEN[0])
        try:
            return TextEncoder(name, self.device)
        except InputError:
            holder_log.warning(f"{name} cannot be loaded, so no probe on an unseen encoder is scored.")
            return None

    def _outside(
        self, encoder: TextEncoder | None, columns: Sequence[str], test: Records, real: Records | None
    ) -> list[Score]:
        """TF-IDF and, with an `encoder`, a probe on it."""
        ours, learners = labelling_of(self.coreset), UnseenModels(test.texts, encoder)

        def run(arch: str, place: int, source: str, sets: Sequence[tuple[Sequence[str], Tensor]]) -> Score:
            values = ours.columns[columns[place]]
            with bar(f"Training {arch} on {source}", len(sets), self.progress) as progress:
                logits = []
                for texts, y in sets:
                    if arch == TFIDF:
                        logits.append(learners.tfidf(texts, y, len(values)))
                    else:
                        logits.append(learners.probe(texts, y, len(values), tuned=source == "real data"))
                    progress.update()
            found = score(arch, "text", logits, codes_of(test, place), values, test.owner)
            name = encoder.name if encoder and arch != TFIDF else None
            return replace(found, column=columns[place], trained_on=source, encoder=name)

        scores = []
        for (place, column), arch in product(enumerate(columns), [TFIDF, *["probe"] * bool(encoder)]):
            y = torch.tensor(ours.codes(column))[self.coreset.y]
            scores.append(run(arch, place, "text", [(self.coreset.texts or (), y)]))
            if real:
                real_y = codes_of(real, place)
                with seeded(self.device, self.seed, "subset"):
                    draws = [as_many(real_y, y) for _ in range(DRAWS)]
                some = run(
                    arch, place, "as many real", [([real.texts[r] for r in rows], real_y[rows]) for rows in draws]
                )
                scores[-1] = replace(
                    scores[-1], real=run(arch, place, "real data", [(real.texts, real_y)]), real_subset=some
                )
        return scores

    def _next_word(self, test: Records, real: Records | None) -> Score:
        with seeded(self.device, self.seed, "evaluate"):
            learner = NextWord(LanguageModel(self.model or WORD_MODEL, self.device), test.texts)

        def run(source: str, texts: Sequence[str]) -> Score:
            runs, found = self.runs if texts else 1, []
            total = runs * updates(NEXT_WORD, len(texts))
            with bar(f"Training {NEXT_WORD} on {source}", total, self.progress and bool(texts)) as progress:
                for index in range(runs):
                    with seeded(self.device, self.seed, "evaluate", index), torch.enable_grad():
                        found.append(learner.accuracy(texts, progress.update))
            mean, std = statistics.fmean(found), statistics.stdev(found) if runs > 1 else 0.0
            # A text's words go together, and so do a unit's texts.
            units = torch.tensor([min(test.units, WORD_TEXTS)])
            interval = interval_of(torch.tensor([mean / 100], dtype=torch.float64), units)
            result = Score(NEXT_WORD, "text", mean, mean, std, found, 0.0, {}, [], trained_on=source)
            return replace(result, interval=interval, accuracy_interval=interval)

        ours = run("text", self.coreset.texts or ())
        return replace(ours, without_data=run("nothing", ()), real=run("real data", real.texts) if real else None)

    def run(
        self, test: Data, real: Data | None, arch: object, options: ReadOptions, lengths: Path | None
    ) -> list[Score]:
        """Without an `arch`, the models that the release never saw are scored too."""
        unseen = arch is None
        coreset, archs = self.coreset, _archs(arch, self.coreset)
        columns, options = scored_columns(labelling_of(coreset), options)
        held_out = read_text(test, replace(options, test=True))
        held = None if real is None else read_text(real, options)
        held_out = without_overlap(held, held_out, "--real", "--test")
        own = [name for name in archs if name != TFIDF]
        encoder = self.load_encoder(self.model) if columns and own else None
        scores = self._classify(encoder, own, columns, held_out, held) if encoder else []
        if not columns:
            scores = [self._next_word(held_out, held)]
        elif unseen or TFIDF in archs:
            scores += self._outside(self._unseen_encoder() if unseen else None, columns, held_out, held)
        if not coreset.x.numel() and own:
            gauge = self.load_encoder(self.encoder, "--encoder") if self.encoder or encoder is None else encoder
            with seeded(self.device, self.seed, "distance"):
                ours, theirs = _distances(coreset.texts or (), held_out.texts, gauge)
            scores = [replace(result, distance=ours, real_distance=theirs) for result in scores]
        if lengths:
            from privateset.rendering.pictures import draw_lengths

            with writing(lengths), staged(lengths) as draft:
                draw_lengths({"The release": coreset.texts or (), "Real test data": held_out.texts}, draft)
        return scores
