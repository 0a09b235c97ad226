"""Membership inference on a release: how well its training records can be told from others like them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from scipy.stats import binom, binomtest
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.datasets.result import ReadRecords
from privateset.evaluation.text import TextTrial, scored_columns
from privateset.models.architecture import Arch
from privateset.models.encoders.text import TextEncoder
from privateset.models.predictors import ScatteringHead
from privateset.models.probe import Probe
from privateset.privacy.limits import most_found
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.model import Model
from privateset.rendering.plots import roc_figure
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Modality

# At most and at least so many records of each side are attacked.
MOST, LEAST = 5000, 20
RATES = (0.001, 0.01, 0.1)
_FOLDS, _UPDATES = 3, 40


@dataclass(frozen=True)
class Point:
    """The share of members found at a false positive rate, its 95% interval, and the most that ε allows."""

    false_positive_rate: float
    true_positive_rate: float
    interval: tuple[float, float]
    bound: float


@dataclass(frozen=True)
class Exposure:
    """`curve` is the false and true positive rates at every threshold."""

    epsilon: float
    delta: float
    members: int
    non_members: int
    auc: float
    points: list[Point]
    curve: tuple[list[float], list[float]]

    @property
    def passes_the_bound(self) -> bool:
        return any(point.interval[0] > point.bound for point in self.points)


def exposure(inside: Tensor, outside: Tensor, eps: float, delta: float) -> Exposure:
    """From the scores of members and of non-members, where higher says member. Tied scores share a threshold."""
    thresholds = torch.cat([inside, outside]).unique().flip(0)
    false, true = (
        np.array([0, *(len(side) - torch.searchsorted(side.sort().values, thresholds)).tolist()])
        for side in (outside, inside)
    )
    points = []
    for rate in (rate for rate in RATES if rate * len(outside) >= 1):
        # The threshold for a rate is itself an estimate, so the interval spans the counts of alarms that it may give.
        fewest, most = binom.interval(0.95, len(outside), rate)
        strict, found, loose = (int(true[false <= n].max(initial=0)) for n in (fewest - 1, rate * len(outside), most))
        low, high = (
            binomtest(strict, len(inside)).proportion_ci().low,
            binomtest(loose, len(inside)).proportion_ci().high,
        )
        points.append(Point(rate, found / len(inside), (float(low), float(high)), float(most_found(rate, eps, delta))))
    x, y = false / len(outside), true / len(inside)
    auc = float(np.diff(x) @ (y[1:] + y[:-1]) / 2)
    return Exposure(eps, delta, len(inside), len(outside), auc, points, (x.tolist(), y.tolist()))


def _margins(logits: Tensor, y: Tensor) -> Tensor:
    """The log odds of each record's own label, or their mean over its labels and those that it lacks."""
    if y.ndim == 2:
        return (logits * (2 * y - 1)).mean(1)
    return logits.gather(1, y[:, None])[:, 0] - logits.scatter(1, y[:, None], -torch.inf).logsumexp(1)


def _nearness(features: Tensor, others: Tensor) -> Tensor:
    return torch.cat([(part @ others.T).amax(1) for part in features.split(256)])


def _out_of_fold(measure: Callable[[Tensor, Tensor], Tensor], count: int) -> Tensor:
    """`measure(rows, other rows)` for every record, from folds that ignore membership."""
    found, fold = torch.empty(count), torch.randperm(count) % _FOLDS
    for index in range(_FOLDS):
        found[fold == index] = measure(fold == index, fold != index)
    return found


def _unexpected(score: Tensor, usual: Tensor, y: Tensor) -> Tensor:
    """What is left of a score after its class and its `usual` value: an easy record scores high in any release."""
    known = torch.cat(
        [(F.one_hot(y) if y.ndim == 1 else F.pad(y, (0, 1), value=1)).double(), usual.double()[:, None]], dim=1
    )
    left = score.double() - (known @ torch.linalg.lstsq(known, score.double()[:, None], driver="gelsd").solution)[:, 0]
    return left / left.std().clamp(min=1e-9)


def read_for(released: Coreset | Model, data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """Real records with the release's own shape and classes. `options` are from `options_for`."""
    if released.modality != Modality.TEXT:
        return read_like(_shape(released), data, options, flag)
    if released.multi_label:
        return read_text(data, replace(options, classes=tuple(released.classes)))
    columns, options = scored_columns(labelling_of(released), options)
    if columns != list(labelling_of(released).columns):
        raise InputError("This needs every label column of the release, in order. Leave out --label-column.")
    return read_text(data, options)


def _independent_rows(records: Records) -> Tensor:
    """Rows in a random order. A unit's records stand or fall together, so the intervals need one of each unit."""
    rows = torch.randperm(len(records.y))
    if records.owner is None:
        return rows
    one_of_each = dict(zip(records.owner[rows].tolist(), rows.tolist(), strict=True))
    return torch.tensor(list(one_of_each.values()))


class Membership:
    """The members and non-members, with public features of each. `arch` and `model` are as for `evaluate`."""

    def __init__(
        self,
        released: Coreset | Model,
        sides: tuple[Data, Data],
        options: ReadOptions,
        arch: Arch | None,
        model: StrPath | None,
        device: torch.device,
    ) -> None:
        self._first, self._arch, self._model, self._device = released, arch, model, device
        if isinstance(released, Model):
            released._ready(arch, model, device)
        members, others = (
            read_for(released, side, replace(options, test=test), flag)
            for side, test, flag in zip(sides, (False, True), ("--members", "--non-members"), strict=True)
        )
        others = without_overlap(members, others, "--members", "--non-members")
        if min(members.units, others.units) < LEAST:
            raise InputError(f"--members and --non-members need at least {LEAST} records or people each. Give more.")
        rows = [_independent_rows(side)[:MOST] for side in (members, others)]
        self._inside, self._y = len(rows[0]), torch.cat([members.y[rows[0]], others.y[rows[1]]])
        self._embed: Callable[..., Tensor]
        self._records: Tensor | list[str]
        if released.modality == Modality.TEXT:
            self._records = [
                side.texts[row] for side, some in zip((members, others), rows, strict=True) for row in some
            ]
            self._embed = TextEncoder(model, device).features
        else:
            self._records = torch.cat([members.x[rows[0]], others.x[rows[1]]])
            self._embed = ScatteringHead(members.shape, 1, device).convert
        self._features = z = self._unit_features(self._records)
        self._labelled, y = len(released.classes) > 1, self._y
        self._usual_nearness = _out_of_fold(lambda own, rest: _nearness(z[own], z[rest]), len(y))
        if self._labelled:
            self._usual_margin = _out_of_fold(
                lambda own, rest: _margins(self._probe(z[rest], y[rest])(z[own]), y[own]), len(y)
            )

    def _unit_features(self, records: Tensor | Sequence[str]) -> Tensor:
        return F.normalize(self._embed(records).float())

    def _probe(self, features: Tensor, y: Tensor) -> Probe:
        return Probe.fitted(features, y, len(self._first.classes), _UPDATES)

    def _scores(self, released: Coreset | Model) -> Tensor:
        """A model is surer of its members. Samples lie nearer to them, and train a probe that is surer of them."""
        if isinstance(released, Model):
            learner = released._ready(self._arch, self._model, self._device)
            logits = learner.logits(learner.convert(self._records))
            return _unexpected(_margins(logits, self._y), self._usual_margin, self._y)
        if released.modality != Modality.TEXT:
            samples = self._unit_features(released.x.clamp(0, 1))
        elif released.x.numel():
            encoder = TextTrial(released, None, None, 1, self._device, 0, False).load_encoder(self._model)
            samples = encoder.of_embeddings(encoder.unframed(released.x))
        else:
            samples = self._unit_features(released.texts or ())
        score = _unexpected(_nearness(self._features, samples), self._usual_nearness, self._y)
        if self._labelled:
            margins = _margins(self._probe(samples, released.y)(self._features), self._y)
            score += _unexpected(margins, self._usual_margin, self._y)
        return score

    def attack(self, released: Coreset | Model) -> Exposure:
        with seeded(self._device, "membership"):
            scores = self._scores(released)
        return exposure(scores[: self._inside], scores[self._inside :], released.epsilon, released.delta)


def _shape(released: Coreset | Model) -> list[int]:
    return released.recipe["shape"] if isinstance(released, Model) else list(released.x.shape[1:])


def check_control(released: Coreset | Model, control: Coreset | Model) -> None:
    def kind(item: Coreset | Model) -> object:
        return (
            type(item),
            item.classes,
            item.multi_label,
            item.recipe.get("labels") or item.recipe.get("settings", {}).get("model"),
            item.modality == Modality.TEXT or _shape(item),
        )

    if control.statement.private or kind(control) != kind(released):
        raise InputError("--control must come from the same command and data as the release, with --eps inf.")


def curves_of(release: Exposure, control: Exposure | None) -> Figure:
    least = 1 / max(release.members, release.non_members)
    curves = {f"The release, ε = {release.epsilon:g}: area {release.auc:.3f}": release.curve}
    curves |= {f"The control, ε = inf: area {control.auc:.3f}": control.curve} if control else {}
    rates = np.geomspace(least, 1, 200)
    limits = {
        f"The most that ε = {release.epsilon:g} allows": (rates, most_found(rates, release.epsilon, release.delta))
    }
    return roc_figure(curves, limits if np.isfinite(release.epsilon) else {}, least)
