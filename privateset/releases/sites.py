"""What the releases of several sites, or the tasks of one course, know together: one teacher, and its statistics."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.methods.joining import Site, joined_head, joint_signals, weighted_mean, weights_of
from privateset.methods.pretrained.joining import joined_statistics
from privateset.methods.pretrained.statistics import Statistics
from privateset.methods.pretrained.teacher import teacher_weights
from privateset.methods.resynthesis import reading_statistics
from privateset.methods.shares import stated_sizes
from privateset.methods.state import under
from privateset.methods.text.keywords.profiles import Profiles
from privateset.privacy.accounting import gaussian_signal
from privateset.releases.coreset import Coreset
from privateset.releases.text_teacher import MEAN_SHARPNESS
from privateset.system.labelling import folded

# Past this μ, the sampling of a site's own records is a larger source of error than its noise.
MAX_SIGNAL_PER_UNIT = 3.0
# The settings of a release of images that a teacher and its statistics go with.
_IMAGE_SETTINGS = ("encoders", "encoder_size", "thumbnail", "prior")
_MAX_POOL_SIZE = 3000


@dataclass(frozen=True)
class Knowledge:
    """A teacher's weights, the statistics that go with them, and the settings that describe both."""

    teacher: Mapping[str, Tensor] = field(default_factory=dict)
    statistics: Mapping[str, Tensor] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)


def _labels_among(names: Sequence[str], classes: Sequence[str]) -> Tensor:
    label_of_name = {folded(name): label for label, name in enumerate(classes)}
    return torch.tensor([label_of_name[folded(name)] for name in names])


def site_of(part: Coreset, classes: Sequence[str]) -> Site:
    """A release that does not state its classes' shares is taken to have even ones."""
    spec = part.spec
    labels = _labels_among(part.classes, classes)
    if len(spec.settings.class_signals) == len(labels):
        return Site(labels, torch.tensor(spec.settings.class_signals))
    sizes = torch.tensor(stated_sizes(part.recipe["settings"], len(labels)) or [1] * len(labels)).double()
    signal_per_unit = min(gaussian_signal(part.epsilon, part.delta), MAX_SIGNAL_PER_UNIT)
    return Site(labels, (signal_per_unit * max(1, spec.units) * sizes / sizes.sum()).float().clamp(min=1e-3))


def image_settings_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a run's settings, or of its first task's, that name its encoders. It is empty if it had none."""
    first_run = settings["tasks"][0] if "tasks" in settings else settings
    if first_run.get("preset") != "pretrained":
        return {}
    return {name: first_run[name] for name in _IMAGE_SETTINGS}


def image_statistics(arrays: Mapping[str, Tensor], settings: Mapping[str, Any], classes: Sequence[str]) -> Statistics:
    """The statistics of a `pretrained` release. Those of a course's tasks are joined.

    Raises:
        StatisticsMisfitError: The release is damaged.
    """
    with reading_statistics():
        if "tasks" not in settings:
            return Statistics.of(arrays, settings, len(classes))
        common = image_settings_of(settings)
        sites = []
        by_task = []
        for index, task in enumerate(settings["tasks"]):
            labels = _labels_among(task["classes"], classes)
            sites.append(Site(labels, torch.ones(len(labels))))
            by_task.append(Statistics.of(under(f"{index}/", arrays), common, len(labels)))
        _check_same_blocks(by_task)
        return joined_statistics(sites, by_task, len(classes), len(common["encoders"]))


def _check_same_blocks(all_statistics: Sequence[Statistics]) -> None:
    if any(not torch.equal(statistics.widths, all_statistics[0].widths) for statistics in all_statistics):
        raise ValueError("its blocks have other widths")


def knowledge_of_images(parts: Sequence[Coreset], classes: Sequence[str]) -> Knowledge:
    """The releases must have the same encoders, in the same order."""
    settings = image_settings_of(parts[0].recipe["settings"])
    encoders = len(settings["encoders"])
    sites = [site_of(part, classes) for part in parts]
    by_site = [image_statistics(part.statistics, part.recipe["settings"], part.classes) for part in parts]
    with reading_statistics():
        _check_same_blocks(by_site)
    statistics = joined_statistics(sites, by_site, len(classes), encoders)
    settings |= {"preset": "pretrained", "class_signals": joint_signals(sites, len(classes)).tolist()}
    return Knowledge(teacher_weights(statistics, encoders), statistics.arrays, settings)


def _profiles_and_head(part: Coreset, width: int) -> tuple[Profiles, Tensor]:
    """A release's profiles, and its teacher (classes, `width` + 1) with the bias last."""
    with reading_statistics():
        profiles = Profiles(part.spec.settings.terms, **part.statistics)
        profiles.check(len(part.classes), min(width, part.statistics["features"].shape[-1]))
        weight = part.teacher_weights["head.weight"]
        bias = part.teacher_weights["head.bias"]
        if weight.shape != (len(part.classes), width) or bias.shape != (len(part.classes),):
            raise ValueError("its teacher has another shape")
    return profiles, torch.cat([weight, bias[:, None]], dim=1).float()


def _joined_profiles(sites: Sequence[Site], by_site: Sequence[Profiles], classes: int) -> Profiles:
    """Each site's words have had their own noise taken out, so only their shares are joined."""
    terms = sorted({term for profiles in by_site for term in profiles.terms})
    column_of_term = {term: column for column, term in enumerate(terms)}
    counts_by_site = []
    for profiles in by_site:
        columns = torch.tensor([column_of_term[term] for term in profiles.terms], dtype=torch.int64)
        counts = torch.zeros(len(profiles.counts), len(terms))
        counts_by_site.append(counts.index_add(1, columns, profiles.without_shares().counts))
    if len({profiles.features.shape[1] for profiles in by_site}) > 1:
        raise ValueError("its features have another width")
    features = weighted_mean(sites, [profiles.features for profiles in by_site], classes)
    return Profiles(terms, weighted_mean(sites, counts_by_site, classes), torch.ones(()), features)


def _joined_pools(sites: Sequence[Site], parts: Sequence[Coreset], classes: int) -> list[dict[str, int]]:
    pools: list[Counter[str]] = [Counter() for _ in range(classes)]
    for site, weights, part in zip(sites, weights_of(sites, classes).tolist(), parts, strict=True):
        for label, pool in zip(site.labels.tolist(), part.spec.settings.word_pools, strict=False):
            pools[label].update({word: round(weights[label] * draws) for word, draws in pool.items()})
    return [dict((+pool).most_common(_MAX_POOL_SIZE)) for pool in pools]


def knowledge_of_texts(parts: Sequence[Coreset], classes: Sequence[str]) -> Knowledge:
    """The releases must be of `keywords`, and store teachers on the same encoders."""
    sites = [site_of(part, classes) for part in parts]
    with reading_statistics():
        width = parts[0].teacher_weights["head.weight"].shape[-1]
        by_site, heads = zip(*(_profiles_and_head(part, width) for part in parts), strict=True)
        profiles = _joined_profiles(sites, by_site, len(classes))

    directions = F.normalize(profiles.features)
    by_means = F.pad(MEAN_SHARPNESS * (directions - directions.mean(0)), (0, width + 1 - directions.shape[1]))
    head = joined_head(sites, heads, by_means)
    teacher = {"head.weight": head[:, :-1].contiguous(), "head.bias": head[:, -1].contiguous()}

    first = parts[0].recipe["settings"]
    own_keys = ("parts", "disjoint", "origins", "class_sizes", "samples", "seed")
    settings = {name: value for name, value in first.items() if name not in own_keys}
    descriptions = {label: text for part in parts for label, text in (part.spec.settings.describe or {}).items()}
    settings |= {
        "terms": list(profiles.terms),
        "word_pools": _joined_pools(sites, parts, len(classes)),
        "describe": descriptions or None,
        "class_signals": joint_signals(sites, len(classes)).tolist(),
    }
    return Knowledge(teacher, profiles.arrays, settings)
