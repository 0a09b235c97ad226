"""The `continual` job: check everything, run each learner through the tasks, and draw the result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from privateset.datasets.reading import Data, read
from privateset.jobs.continual.scorer import TaskScorer, read_test
from privateset.jobs.continual.strategies import MERF_SAMPLES, Strategies
from privateset.jobs.continual.tasks import split
from privateset.jobs.distill import Distiller
from privateset.jobs.run import Job
from privateset.methods import merf
from privateset.methods.matching.recipes import MatchingOptions
from privateset.methods.rehearsal import rehearse_descent, rehearse_merf
from privateset.models.architecture import Arch, architectures
from privateset.models.training import protocol_for
from privateset.releases.coreset import Coreset
from privateset.system.devices import seeded
from privateset.system.errors import InputError, check_choice
from privateset.system.files import StrPath, check_writable, resolve, staged
from privateset.system.options import BASELINES, LEARNERS

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Course:
    """What `continual` gives. The accuracies and the plot come from real data, and are not private.

    Attributes:
        coreset: Every task's samples.
        tasks: Each task's class names.
        accuracy: After each task, the mean accuracy over the tasks so far, in percent.
        baselines: The same for each baseline that was run.
        plot: Where the accuracies are drawn, if anywhere.
    """

    coreset: Coreset
    tasks: list[list[str]]
    accuracy: list[float]
    baselines: dict[str, list[float]]
    plot: Path | None


def _baselines(names: str | Sequence[str] | None) -> list[str]:
    listed = [str(name).strip().lower() for name in (names.split(",") if isinstance(names, str) else names or ())]
    for name in listed:
        check_choice("Each of --baselines", name, BASELINES)
    return [name for name in BASELINES if name in listed]


def _plot_path(job: Job, plot: StrPath | None) -> Path | None:
    if plot is None and job.folder is not None:
        plot = f"{job.folder.out}.accuracy.png"
    if plot is None:
        return None
    path = resolve(plot)
    job.check_apart(path, "--plot")
    if path.suffix.lower() != ".png" or path.is_dir() or (path.exists() and not job.replaces):
        raise InputError(f"The plot {path} must be a new file ending in .png. Choose another with --plot.")
    check_writable(path)
    return path


def _draw(job: Job, curves: Mapping[str, Sequence[float]], tasks: Sequence[Sequence[str]], path: Path) -> None:
    from privateset.reports.pictures import draw_course

    title = f"ε = {job.budget.epsilon:g} for each learner. From real test data: not private."
    with staged(path) as draft:
        draw_course({LEARNERS[name]: curve for name, curve in curves.items()}, tasks, title, draft)


def continual(
    data: Data,
    test: Data,
    eps: float,
    *,
    tasks: int = 5,
    order: str | Sequence[object] | None = None,
    baselines: str | Sequence[str] | None = None,
    eval_arch: Arch = "convnet",
    protocol: str = "quick",
    plot: StrPath | None = None,
    spc: int = 10,
    steps: int | None = None,
    batch_size: int | None = None,
    preset: str = "fast",
    prior: str = "pixels",
    arch: Arch = "convnet",
    distance: str | None = None,
    shared_augment: bool = False,
    **shared: Any,
) -> Course:
    """Distil the classes task by task, and after each task score a network that trains on all the samples so far.

    The keywords are the flags of `privateset continual`, and `shared` are those of `distill` for the guarantee,
    reading, the release and the machine. The samples are (eps, delta)-differentially private. Each baseline spends
    that again.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    others = _baselines(baselines)
    job = Job("continual", eps, 1 + len(others), **shared)
    request = MatchingOptions(
        preset, spc, steps, batch_size, prior, distance, shared_augment, job.records, job.seed, job.people
    )
    distiller, [learner, *more] = Distiller(request, architectures(arch)), architectures(eval_arch)
    if more:
        raise InputError("--eval-arch must be one network here. Score others on the release, with evaluate.")
    picture = _plot_path(job, plot)

    held = read(data, job.options)
    shape, classes = held.shape, held.classes
    request.check_size(len(classes))
    groups = split(classes, tasks, order)
    names = [[classes[label] for label in task] for task in groups]
    scorer = TaskScorer(job, read_test(job, test, held, groups), groups, learner, protocol_for(protocol, shape[0]))
    flags = distiller.flags() | {"tasks": names, "baselines": others}
    values = sum(distiller.values(shape, len(task)) for task in groups) + merf.values(len(classes)) * ("merf" in others)
    with seeded(job.device, job.seed, "learner"):
        learner.check(shape, len(classes))
        network = learner.build(shape, len(classes), scorer.protocol.narrow).to(job.device)
    if "dpsgd" in others:
        flags |= {"eval_arch": learner.label, "protocol": protocol}
        values += len(groups) * sum(weight.numel() for weight in network.parameters())
    if others and job.budget.private:
        whole = job.budgets(1 + len(others))
        _log.warning(
            f"Each baseline reads the records again, so this run spends ε = {whole.epsilon:g}, δ = {whole.delta:g} in "
            f"all. The release on its own has ε = {job.budget.epsilon:g}."
        )

    def rehearsal() -> None:
        task = tuple(classes[: max(map(len, groups))])
        if "dpsgd" in others:
            rehearse_descent(learner, shape, classes, job.device)
        if "merf" in others:
            rehearse_merf(shape, task, job.device, MERF_SAMPLES * spc * len(task))
        distiller.rehearse(job, shape, task, len(groups))

    with job.begin(held, flags, values, rehearsal) as run:
        if coreset := run.written():
            samples = [torch.cat([coreset.x[coreset.y == label] for label in task]) for task in groups]
            return Course(coreset, names, scorer.replay("replay", samples), {}, picture)
        learners = Strategies(run, groups, run.measure(by_class=True))
        recipes = learners.recipes(request)
        samples = learners.distil(distiller, recipes)
        curves = {"replay": scorer.replay("replay", samples)}
        for turn, name in enumerate(others, 2):
            if name == "dpsgd":
                curves[name] = scorer.carried_on(learners.descend(turn, network, learner.factory is None))
            else:
                curves[name] = scorer.replay(name, learners.generate(turn, request.spc))
        if picture:
            _draw(job, curves, names, picture)

        y = torch.tensor([label for task in groups for label in task]).repeat_interleave(request.spc)
        settings = [{"classes": task} | distiller.settings(r) for task, r in zip(names, recipes, strict=True)]
        # The baselines' stages come last, and nothing in the release depends on them.
        stages = run.data.journal.ledger()[: -len(others) or None]
        x = torch.cat(samples)[y.argsort(stable=True)]
        coreset = run.release(x, y.sort().values, "continual", {"tasks": settings}, stages)
        return Course(coreset, names, curves.pop("replay"), curves, picture)
