"""The `continual` job: check everything, take each strategy through the tasks, and draw the accuracies."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

import torch
from torch import Tensor

from privateset.datasets.reading import Data, read
from privateset.jobs.continual.scorer import TaskScorer, read_test
from privateset.jobs.continual.strategies import DPSGD, REPLAY, Learners, Strategies
from privateset.jobs.continual.tasks import Order, Tasks, joined_samples, split
from privateset.jobs.distill import with_preset
from privateset.jobs.keyword_types import MatchingKeywords
from privateset.jobs.run import Run
from privateset.jobs.spending import Spending
from privateset.methods.labels import balanced_labels
from privateset.methods.method import MethodOutput
from privateset.methods.pretrained.teacher import teacher_weights
from privateset.methods.state import Tensors, prefixed
from privateset.models.architecture import Arch, Architecture, architectures
from privateset.models.training import protocol_for
from privateset.releases.coreset import Coreset
from privateset.releases.sites import image_statistics
from privateset.system.errors import InputError, check_choice, multi_label_refusal
from privateset.system.files import StrPath, check_writable, resolve, staged
from privateset.system.method_options import MatchingOptions
from privateset.system.options import BASELINES, STRATEGIES, refuse_unknown
from privateset.system.run_options import RunOptions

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


def _baseline_names(requested: str | Sequence[str] | None) -> list[str]:
    """The baselines in the order in which they run."""
    if isinstance(requested, str):
        requested = requested.split(",")
    names = [str(name).strip().lower() for name in requested or ()]
    for name in names:
        check_choice("Each of --baselines", name, BASELINES)
    return [name for name in BASELINES if name in names]


def _one_network(eval_arch: Arch) -> Architecture:
    first, *others = architectures(eval_arch)
    if others:
        raise InputError("--eval-arch must be one network here. Score others on the release, with evaluate.")
    return first


def _plot_path(run: Run, plot: StrPath | None) -> Path | None:
    """Where the plot can be drawn. By default it is beside the release."""
    if plot is None and run.folder is not None:
        plot = f"{run.folder.out}.accuracy.png"
    if plot is None:
        return None
    path = resolve(plot)
    run.check_apart(path, "--plot")
    may_replace = run.options.resume or run.options.overwrite
    if path.suffix.lower() != ".png" or path.is_dir() or (path.exists() and not may_replace):
        raise InputError(f"The plot {path} must be a new file ending in .png. Choose another with --plot.")
    check_writable(path)
    return path


def _draw(curves: Mapping[str, Sequence[float]], task_names: Sequence[Sequence[str]], eps: float, path: Path) -> None:
    from privateset.rendering.pictures import draw_course  # Slow to import, and a course need not be drawn.

    title = f"ε = {eps:g} for each learner. From real test data: not private."
    with staged(path) as draft:
        draw_course({STRATEGIES[name]: curve for name, curve in curves.items()}, task_names, title, draft)


def _samples_by_task(x: Tensor, y: Tensor, tasks: Tasks) -> list[Tensor]:
    return [torch.cat([x[y == label] for label in task]) for task in tasks]


def _joined_output(outputs: Sequence[MethodOutput], tasks: Tasks, classes: Sequence[str]) -> MethodOutput:
    """The tasks' outputs and any teachers as one. The names of a task's statistics start with its number."""
    x, y = joined_samples(outputs, tasks)
    settings = []
    statistics: Tensors = {}
    for index, output in enumerate(outputs):
        settings.append({"classes": [classes[label] for label in tasks[index]], **output.settings})
        statistics |= prefixed(f"{index}/", output.statistics)
    joined = replace(outputs[0], settings={"tasks": settings}, x=x, y=y, statistics=statistics)
    if not joined.teacher:
        return joined
    common = {name: settings[0][name] for name in ("encoders", "encoder_size")}
    teacher = teacher_weights(image_statistics(statistics, joined.settings, classes), len(common["encoders"]))
    return replace(joined, settings={**common, **joined.settings}, teacher=teacher)


def _take_course(
    spending: Spending, learners: Learners, scorer: TaskScorer, baselines: Sequence[str], plot: Path | None
) -> Course:
    tasks = scorer.tasks
    size = spending.measure_size(by_class=True)
    strategies = Strategies(spending, learners, tasks, size)
    outputs = strategies.replay()
    accuracy = scorer.of_replay(REPLAY, [output.x for output in outputs if output.x is not None])

    baseline_accuracies = {}
    for turn, name in enumerate(baselines, start=2):
        if name == DPSGD:
            baseline_accuracies[name] = scorer.of_networks(strategies.dpsgd(turn))
        else:
            baseline_accuracies[name] = scorer.of_replay(name, strategies.merf(turn))
    if plot is not None:
        _draw({REPLAY: accuracy, **baseline_accuracies}, learners.task_names, spending.budget.epsilon, plot)

    # The baselines' stages come last, and nothing in the release depends on them.
    all_stages = spending.private_data.journal.charged_stages()
    stages = all_stages[: len(all_stages) - len(baselines)]
    warnings = spending.size_warnings(size, learners.distillers[0].units_needed().per_class)
    output = _joined_output(outputs, tasks, scorer.setup.schema.classes)
    coreset = spending.deliver("continual", scorer.setup, output, warnings, stages)
    assert isinstance(coreset, Coreset)
    return Course(coreset, learners.task_names, accuracy, baseline_accuracies, plot)


def continual(
    data: Data,
    test: Data,
    eps: float,
    *,
    tasks: int = 5,
    order: Order = None,
    baselines: str | Sequence[str] | None = None,
    eval_arch: Arch = "convnet",
    protocol: str = "quick",
    plot: StrPath | None = None,
    **options: Unpack[MatchingKeywords],
) -> Course:
    """Distil the classes task by task, and after each task score a network that trains on all the samples so far.

    The keywords are the flags of `privateset continual`. The samples are (eps, delta)-differentially private. Each
    baseline spends that budget again.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("continual", options, RunOptions, MatchingOptions)
    baseline_names = _baseline_names(baselines)
    matching = MatchingOptions.of(options)
    run = Run("continual", eps, RunOptions.of(options), times=1 + len(baseline_names))
    arch = _one_network(eval_arch)
    plot_path = _plot_path(run, plot)

    records = run.read(data, read)
    if records.schema.multi_label:
        raise multi_label_refusal("continual, whose tasks must have no record in common,")
    records.options.refuse("continual, whose tasks are learnt apart", "bins", "ordered", "slices")
    matching = with_preset(matching, records.schema, run.stopped_setting("--preset"))
    balanced_labels(len(records.classes), matching.spc)  # Refuses too many samples over all the tasks.
    task_labels = split(records.classes, tasks, order)
    setup = run.setup(records)
    test_records = read_test(test, records, task_labels)
    scorer = TaskScorer(setup, test_records, task_labels, arch, protocol_for(protocol, records.shape[0]))
    learners = Learners(setup, task_labels, matching, baseline_names, arch, scorer.protocol)
    run.check_size(records, learners.distillers[0].units_needed())
    if baseline_names and run.budget.private:
        _log.warning(
            f"Each baseline reads the records again, so this run spends ε = {run.whole_budget.epsilon:g}, "
            f"δ = {run.whole_budget.delta:g} in all. The release on its own has ε = {run.budget.epsilon:g}."
        )

    with run.begin(learners.work(), records, data) as spending:
        finished = spending.finished_release()
        if isinstance(finished, Coreset):
            accuracy = scorer.of_replay(REPLAY, _samples_by_task(finished.x, finished.y, task_labels))
            return Course(finished, learners.task_names, accuracy, {}, plot_path)
        return _take_course(spending, learners, scorer, baseline_names, plot_path)
