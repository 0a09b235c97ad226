"""Membership inference on a release: how well its training records can be told from others like them.

The attack reads real records without noise, so its figures are not private.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binom, binomtest
from torch import Tensor

from privateset.datasets.copies import without_overlap
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import Data, read_like, read_text
from privateset.datasets.result import ReadRecords
from privateset.evaluation.columns import scored_columns
from privateset.evaluation.features import FeatureCache
from privateset.evaluation.metrics import AUC_DECIMALS, MAX_LOGIT, metrics_for
from privateset.evaluation.published import load_predictor
from privateset.evaluation.text import load_text_encoder
from privateset.evaluation.text_trials import has_embeddings
from privateset.models.architecture import Arch
from privateset.models.encoders.text import TextEncoder
from privateset.models.label_tasks import is_multi_label
from privateset.models.predictors import ScatteringHead
from privateset.models.probe import Probe
from privateset.privacy.limits import most_found
from privateset.privacy.records import Records
from privateset.releases.coreset import Coreset, labelling_of
from privateset.releases.model import Model
from privateset.releases.teacher import Teacher
from privateset.rendering.plots import roc_figure
from privateset.system.devices import seeded
from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Modality

# The fewest units that each side needs, members and non-members alike. Fewer would give no rate worth reporting.
MIN_UNITS = 20
# No more records of each side are attacked, since each is compared with all the others.
MAX_RECORDS_PER_SIDE = 5000
# The false positive rates at which the attack is reported. Low ones show whether it is ever sure of a member.
FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
# A record's usual score is measured against the records of the other folds.
FOLDS = 3
# The attack's probes only rank records, so they need not converge.
PROBE_UPDATES = 40
# Similarities are computed for so many records at once, which bounds their memory.
ROWS_AT_ONCE = 256
# An attack clearly beats guessing if it surely finds this many times as many members as guessing would.
CLEAR_ADVANTAGE = 2

# What an attack can be made on.
ON_SAMPLES = "samples"
ON_TEACHER = "teacher"
ON_MODEL = "model"


@dataclass(frozen=True)
class Point:
    """The share of members found at a false positive rate, its 95% interval, and the most that ε allows."""

    false_positive_rate: float
    true_positive_rate: float
    interval: tuple[float, float]
    bound: float

    @property
    def exceeds_bound(self) -> bool:
        """Whether the whole interval lies above what ε allows."""
        return self.interval[0] > self.bound


@dataclass(frozen=True)
class Exposure:
    """What an attack achieved against a release that claims (`epsilon`, `delta`).

    Attributes:
        members: How many members were attacked.
        non_members: How many non-members were attacked.
        auc: The area under the ROC curve, where guessing gives 0.5.
        points: One for each of `FALSE_POSITIVE_RATES` that the number of non-members can measure.
        curve: The false and the true positive rates at every threshold.
        target: What was attacked: "samples", "teacher" or a published "model".
    """

    epsilon: float
    delta: float
    members: int
    non_members: int
    auc: float
    points: list[Point]
    curve: tuple[list[float], list[float]]
    target: str = ON_SAMPLES

    @property
    def exceeds_bound(self) -> bool:
        """Whether the attack found more members than ε allows, at any of its points."""
        return any(point.exceeds_bound for point in self.points)

    @property
    def beats_guessing(self) -> bool:
        """Whether the attack surely found far more members than guessing would, at any of its points."""
        return any(point.interval[0] > CLEAR_ADVANTAGE * point.false_positive_rate for point in self.points)

    @property
    def strength(self) -> tuple[bool, bool, float]:
        """What attacks are ranked by. One that is sure of a few members comes before one with a larger area."""
        return self.exceeds_bound, self.beats_guessing, self.auc


def exposure(member_scores: Tensor, non_member_scores: Tensor, eps: float, delta: float) -> Exposure:
    """Summarise an attack from its scores, where a higher one says "member". Tied scores share a threshold."""
    from sklearn.metrics import auc, roc_curve  # scikit-learn is slow to import.

    members = len(member_scores)
    non_members = len(non_member_scores)
    is_member = np.arange(members + non_members) < members
    # scikit-learn refuses scores that are not finite, which a model with huge weights can give.
    scores = torch.cat([member_scores, non_member_scores]).double().nan_to_num(0, MAX_LOGIT, -MAX_LOGIT)
    false_rates, true_rates, _ = roc_curve(is_member, scores.numpy(), drop_intermediate=False)

    false_positives = np.rint(false_rates * non_members)
    true_positives = np.rint(true_rates * members)
    points = [
        _point_at(rate, false_positives, true_positives, eps, delta)
        for rate in FALSE_POSITIVE_RATES
        if rate * non_members >= 1
    ]
    area = round(float(auc(false_rates, true_rates)), AUC_DECIMALS)
    return Exposure(eps, delta, members, non_members, area, points, (false_rates.tolist(), true_rates.tolist()))


def _point_at(
    rate: float, false_positives: NDArray[np.float64], true_positives: NDArray[np.float64], eps: float, delta: float
) -> Point:
    """The attack at one false positive rate. The counts are for each threshold, and the last takes every record."""
    members = int(true_positives[-1])
    non_members = int(false_positives[-1])

    def members_found(allowed_false_positives: float) -> int:
        return int(true_positives[false_positives <= allowed_false_positives].max(initial=0))

    # The threshold for a rate is itself an estimate, so the interval spans the counts of alarms that it may give.
    fewest_alarms, most_alarms = binom.interval(0.95, non_members, rate)
    low = binomtest(members_found(fewest_alarms - 1), members).proportion_ci().low
    high = binomtest(members_found(most_alarms), members).proportion_ci().high
    return Point(
        false_positive_rate=rate,
        true_positive_rate=members_found(rate * non_members) / members,
        interval=(float(low), float(high)),
        bound=float(most_found(rate, eps, delta)),
    )


def curves_of(
    attacks: Sequence[Exposure], control: Exposure | None, limit: Callable[[ArrayLike], ArrayLike] | None = None
) -> Figure:
    """The ROC curves of the attacks on a release and on its control, under a `limit` or else the one that ε sets."""
    release = attacks[0]
    curves = {f"The {attack.target}, ε = {attack.epsilon:g}: area {attack.auc:.3f}": attack.curve for attack in attacks}
    if control is not None:
        curves[f"The control, ε = inf: area {control.auc:.3f}"] = control.curve

    lowest_rate = 1 / max(release.members, release.non_members)
    limits = {}
    if np.isfinite(release.epsilon):
        rates = np.geomspace(lowest_rate, 1, 200)
        bounds = limit(rates) if limit else most_found(rates, release.epsilon, release.delta)
        limits[f"The most that ε = {release.epsilon:g} allows"] = (rates, bounds)
    return roc_figure(curves, limits, lowest_rate)


def read_for(release: Coreset | Model, data: Data, options: ReadOptions, flag: str) -> ReadRecords:
    """Read real records with the release's own shape and classes. `options` are from `options_for`."""
    if release.modality != Modality.TEXT:
        return read_like(_image_shape(release), data, options, flag)
    if release.multi_label:
        return read_text(data, replace(options, classes=tuple(release.classes)))
    labelling = labelling_of(release)
    columns, options = scored_columns(labelling, options)
    if [column.name for column in columns] != list(labelling.columns):
        raise InputError("This needs every label column of the release, in order. Leave out --label-column.")
    return read_text(data, options)


def check_control(release: Coreset | Model, control: Coreset | Model) -> None:
    """Refuse a control that is private, or that is not the same kind of release for the same kind of data."""
    is_alike = (
        type(control) is type(release)
        and control.modality == release.modality
        and control.classes == release.classes
        and control.multi_label == release.multi_label
        and control.spec.labels == release.spec.labels
    )
    if is_alike and not release.spec.labels:
        is_alike = control.spec.settings.model == release.spec.settings.model
    if is_alike and release.modality != Modality.TEXT:
        is_alike = _image_shape(control) == _image_shape(release)
    if control.statement.private or not is_alike:
        raise InputError("--control must come from the same command and data as the release, with --eps inf.")


def _image_shape(release: Coreset | Model) -> list[int]:
    if isinstance(release, Model):
        return release.spec.shape
    return list(release.x.shape[1:])


class Membership:
    """The attack on one set of members and non-members, which can be run against a release and against its control.

    Each record is scored by how sure a classifier is of its label and, for samples, by how near it lies to one. An
    easy record scores high in any release, so what its class and the other records explain is taken off.

    `sides` are the members and the non-members, and `options` are from `options_for`. `arch` and `model` are as for
    `evaluate`. `cache` has any features that are known already. The choice of records and of folds draws on torch's
    generator, which the caller seeds.
    """

    def __init__(
        self,
        release: Coreset | Model,
        sides: tuple[Data, Data],
        options: ReadOptions,
        arch: Arch | None,
        model: StrPath | None,
        device: torch.device,
        cache: FeatureCache,
    ) -> None:
        self._cache = cache
        self._arch = arch
        self._model = model
        self._device = device
        self._class_count = len(release.classes)
        if isinstance(release, Model):
            # A model that cannot be loaded is refused before any data is read.
            load_predictor(release, arch, model, device)

        members, non_members = _read_sides(release, sides, options)
        member_rows = _independent_rows(members)[:MAX_RECORDS_PER_SIDE]
        non_member_rows = _independent_rows(non_members)[:MAX_RECORDS_PER_SIDE]
        self._member_count = len(member_rows)

        # In all that follows, the members come first.
        self._y = torch.cat([members.y[member_rows], non_members.y[non_member_rows]])
        self._records: Tensor | list[str]
        self._embed: Callable[..., Tensor]
        if release.modality == Modality.TEXT:
            self._records = [members.texts[row] for row in member_rows]
            self._records += [non_members.texts[row] for row in non_member_rows]
            self._embed = TextEncoder(model, device).features
        else:
            self._records = torch.cat([members.x[member_rows], non_members.x[non_member_rows]])
            self._embed = ScatteringHead(members.shape, 1, device).convert

        self._features = self._normalised_features(self._records)
        self._usual_nearness = _out_of_fold(self._nearness_to_other_records, len(self._y))
        if self._has_labels:
            self._usual_margins = self._margins_out_of_fold(self._features, self._y)

    def attacks(
        self, release: Coreset | Model, teacher: Teacher | None, max_teacher_members: int = MAX_RECORDS_PER_SIDE
    ) -> list[Exposure]:
        """Attack the release and any `teacher` of it, and return the strongest attack first.

        The release is the one that the records were read for, or a control that has passed `check_control`. A teacher's
        encoders are slow, so it may be attacked with fewer members.
        """
        with seeded(self._device, "membership"):
            if isinstance(release, Model):
                exposures = [_exposure_of(release, ON_MODEL, self._scores_from_model(release), self._member_count)]
            else:
                exposures = [_exposure_of(release, ON_SAMPLES, self._scores_from_samples(release), self._member_count)]
            if teacher is not None:
                members = min(self._member_count, max_teacher_members)
                scores = self._scores_from_teacher(teacher, members)
                exposures.append(_exposure_of(release, ON_TEACHER, scores, members))
        return sorted(exposures, key=lambda attack: attack.strength, reverse=True)

    @property
    def _has_labels(self) -> bool:
        return self._class_count > 1

    def _scores_from_model(self, release: Model) -> Tensor:
        """A model is surer of its members' labels."""
        predictor = load_predictor(release, self._arch, self._model, self._device)
        logits = predictor.logits(self._cache.converted(predictor, self._records))
        return _residuals(_margins(logits, self._y), self._usual_margins, self._y)

    def _scores_from_teacher(self, teacher: Teacher, members: int) -> Tensor:
        """A teacher is surer of its members' labels than a probe that other records trained on the same features.

        The scores are those of the first `members`, and then of all the non-members.
        """
        rows = [*range(members), *range(self._member_count, len(self._y))]
        y = self._y[rows]
        records = self._records[rows] if isinstance(self._records, Tensor) else [self._records[row] for row in rows]
        predictor = teacher.predictor(None, None, None)
        features = self._cache.converted(predictor, records)
        on_same_features = self._margins_out_of_fold(_standardised(features), y)
        usual_margins = torch.stack([self._usual_margins[rows], on_same_features], dim=1)
        return _residuals(_margins(predictor.logits(features), y), usual_margins, y)

    def _scores_from_samples(self, release: Coreset) -> Tensor:
        """Samples lie nearer to their members, and train a probe that is surer of their members' labels."""
        sample_features = self._features_of_samples(release)
        scores = _residuals(_nearness(self._features, sample_features), self._usual_nearness, self._y)
        if self._has_labels:
            probe = self._fit_probe(sample_features, release.y)
            scores += _residuals(_margins(probe(self._features), self._y), self._usual_margins, self._y)
        return scores

    def _features_of_samples(self, release: Coreset) -> Tensor:
        if release.modality != Modality.TEXT:
            return self._normalised_features(release.x.clamp(0, 1))
        if has_embeddings(release):
            encoder = load_text_encoder(release, self._model, self._device)
            return encoder.of_embeddings(encoder.unframed(release.x))
        return self._normalised_features(release.texts or ())

    def _normalised_features(self, records: Tensor | Sequence[str]) -> Tensor:
        return F.normalize(self._embed(records).float())

    def _fit_probe(self, features: Tensor, y: Tensor) -> Probe:
        return Probe.fitted(features, y, self._class_count, PROBE_UPDATES)

    def _nearness_to_other_records(self, rows: Tensor, other_rows: Tensor) -> Tensor:
        return _nearness(self._features[rows], self._features[other_rows])

    def _margins_out_of_fold(self, features: Tensor, y: Tensor) -> Tensor:
        """Each record's margin (N) under a probe that was trained without it."""

        def margins_from_other_records(rows: Tensor, other_rows: Tensor) -> Tensor:
            probe = self._fit_probe(features[other_rows], y[other_rows])
            return _margins(probe(features[rows]), y[rows])

        return _out_of_fold(margins_from_other_records, len(y))


def _exposure_of(release: Coreset | Model, target: str, scores: Tensor, members: int) -> Exposure:
    """Summarise an attack whose first `members` scores are those of members."""
    return replace(exposure(scores[:members], scores[members:], release.epsilon, release.delta), target=target)


def _standardised(features: Tensor) -> Tensor:
    """Features (N, D) at a mean distance of 1 from their centre, so that a probe's one penalty suits any encoder."""
    centred = features.float() - features.float().mean(0)
    return centred / centred.norm(dim=1).mean().clamp(min=1e-6)


def _read_sides(
    release: Coreset | Model, sides: tuple[Data, Data], options: ReadOptions
) -> tuple[ReadRecords, ReadRecords]:
    """Read the members and the non-members, and leave out of the non-members whatever is also a member."""
    member_data, non_member_data = sides
    members = read_for(release, member_data, replace(options, test=False), "--members")
    non_members = read_for(release, non_member_data, replace(options, test=True), "--non-members")
    non_members = without_overlap(members, non_members, "--members", "--non-members")
    if min(members.units, non_members.units) < MIN_UNITS:
        raise InputError(f"--members and --non-members need at least {MIN_UNITS} records or people each. Give more.")
    return members, non_members


def _independent_rows(records: Records) -> Tensor:
    """Rows in a random order. A unit's records stand or fall together, so the intervals need one of each unit."""
    rows = torch.randperm(len(records.y))
    if records.owner is None:
        return rows
    row_of_unit = dict(zip(records.owner[rows].tolist(), rows.tolist(), strict=True))
    return torch.tensor(list(row_of_unit.values()))


def _margins(logits: Tensor, y: Tensor) -> Tensor:
    return metrics_for(y).margins(logits, y)


def _nearness(features: Tensor, others: Tensor) -> Tensor:
    """Each row's highest cosine similarity (N) to any row of `others`. All rows have length 1."""
    return torch.cat([(part @ others.T).amax(1) for part in features.split(ROWS_AT_ONCE)])


def _out_of_fold(measure: Callable[[Tensor, Tensor], Tensor], count: int) -> Tensor:
    """Apply `measure(rows, other rows)` to each of `count` records, in random folds that ignore membership."""
    folds = torch.randperm(count) % FOLDS
    values = torch.empty(count)
    for fold in range(FOLDS):
        in_fold = folds == fold
        values[in_fold] = measure(in_fold, ~in_fold)
    return values


def _residuals(scores: Tensor, usual_scores: Tensor, y: Tensor) -> Tensor:
    """What a linear regression on the records' labels and usual scores leaves of `scores`, with a deviation of 1.

    The usual scores are (N), or (N, kinds).
    """
    # One-hot columns add up to a constant, and multi-hot columns need one added as the intercept.
    label_columns = F.pad(y, (0, 1), value=1) if is_multi_label(y) else F.one_hot(y)
    covariates = torch.cat([label_columns.double(), usual_scores.double().view(len(y), -1)], dim=1)
    scores = scores.double()
    coefficients = torch.linalg.lstsq(covariates, scores[:, None], driver="gelsd").solution
    residuals = scores - (covariates @ coefficients)[:, 0]
    return residuals / residuals.std().clamp(min=1e-9)
