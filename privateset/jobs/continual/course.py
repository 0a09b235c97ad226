"""The `continual` job: check everything, run each learner through the tasks, and draw the result."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Unpack

import torch

from privateset.datasets.reading import Data, read
from privateset.jobs.continual.scorer import TaskScorer, read_test
from privateset.jobs.continual.strategies import Strategies
from privateset.jobs.continual.tasks import split
from privateset.jobs.distill import with_preset
from privateset.jobs.keywords import MatchingKeywords
from privateset.jobs.run import Run
from privateset.methods.dpsgd.descent import rehearse_descent
from privateset.methods.merf import Merf
from privateset.methods.method import sample_labels
from privateset.models.architecture import Arch, architectures
from privateset.models.training import protocol_for
from privateset.releases.coreset import Coreset
from privateset.system.devices import seeded
from privateset.system.errors import InputError, check_choice, multi_label_refusal
from privateset.system.files import StrPath, check_writable, resolve, staged
from privateset.system.method_options import PRESETS, GeneratorOptions, MatchingOptions
from privateset.system.options import BASELINES, STRATEGIES, refuse_unknown
from privateset.system.run_options import RunOptions

# A generator's samples are weaker than distilled ones and cost no more privacy, so DP-MERF replays more of them.
MERF_SAMPLES = 5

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


def _plot_path(run: Run, plot: StrPath | None) -> Path | None:
    if plot is None and run.folder is not None:
        plot = f"{run.folder.out}.accuracy.png"
    if plot is None:
        return None
    path = resolve(plot)
    run.check_apart(path, "--plot")
    if (
        path.suffix.lower() != ".png"
        or path.is_dir()
        or (path.exists() and not (run.options.resume or run.options.overwrite))
    ):
        raise InputError(f"The plot {path} must be a new file ending in .png. Choose another with --plot.")
    check_writable(path)
    return path


def _draw(run: Run, curves: Mapping[str, Sequence[float]], tasks: Sequence[Sequence[str]], path: Path) -> None:
    from privateset.rendering.pictures import draw_course

    title = f"ε = {run.budget.epsilon:g} for each learner. From real test data: not private."
    with staged(path) as draft:
        draw_course({STRATEGIES[name]: curve for name, curve in curves.items()}, tasks, title, draft)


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
    **options: Unpack[MatchingKeywords],
) -> Course:
    """Distil the classes task by task, and after each task score a network that trains on all the samples so far.

    The keywords are the flags of `privateset continual`.
    The samples are (eps, delta)-differentially private. Each baseline spends
    that again.

    Raises:
        InputError: Bad input or a refusal. Nothing was spent or overwritten.
        StoppedError: The run failed after spending began. `resume=True` goes on from there.
    """
    refuse_unknown("continual", options, RunOptions, MatchingOptions)
    others, matching = _baselines(baselines), MatchingOptions.of(options)
    run = Run("continual", eps, RunOptions.of(options), times=1 + len(others))
    learner, *more = architectures(eval_arch)
    if more:
        raise InputError("--eval-arch must be one network here. Score others on the release, with evaluate.")
    picture = _plot_path(run, plot)
    held = run.read(data, read)
    if held.schema.multi_label:
        raise multi_label_refusal("continual, whose tasks must have no record in common,")
    matching = with_preset(matching, held.schema, run.resumed_setting("--preset"))
    setup, shape, classes = run.setup(held), held.shape, held.classes
    sample_labels(len(classes), matching.spc)
    groups = split(classes, tasks, order)
    names = [[classes[label] for label in task] for task in groups]
    scorer = TaskScorer(run, read_test(run, test, held, groups), groups, learner, protocol_for(protocol, shape[0]))

    setups = [replace(setup, schema=replace(setup.schema, classes=tuple(task))) for task in names]
    distillers = resolve_name(PRESETS[matching.preset_for(held.schema)]).of_tasks(setups, matching)
    run.check_size(distillers[0])
    counts = [GeneratorOptions(MERF_SAMPLES * matching.spc * len(task)) for task in names]
    generators = list(map(Merf, setups, counts)) if "merf" in others else []
    flags = distillers[0].flags() | {"tasks": names, "baselines": others}
    values = sum(method.values for method in (*distillers, *generators))
    with seeded(run.device, setup.seed, "learner"):
        learner.check(shape, len(classes))
        network = learner.build(shape, len(classes), scorer.protocol.narrow).to(run.device)
    if "dpsgd" in others:
        flags |= {"eval_arch": learner.label, "protocol": protocol}
        values += len(groups) * sum(weight.numel() for weight in network.parameters())
    if others and run.budget.private:
        whole = run.budgets(1 + len(others))
        _log.warning(
            f"Each baseline reads the records again, so this run spends ε = {whole.epsilon:g}, δ = {whole.delta:g} in "
            f"all. The release on its own has ε = {run.budget.epsilon:g}."
        )

    def rehearsal() -> tuple[float, str]:
        """The first task has the most classes."""
        if "dpsgd" in others:
            rehearse_descent(setup, learner)
        found = [methods[0].rehearse() for methods in (distillers, generators) if methods]
        return len(groups) * sum(seconds for seconds, _ in found), f"{len(groups)} tasks, each of {found[0][1]}"

    with run.begin(held, flags, values, rehearsal) as private_data:
        if coreset := run.written():
            samples = [torch.cat([coreset.x[coreset.y == label] for label in task]) for task in groups]
            return Course(coreset, names, scorer.replay("replay", samples), {}, picture)
        strategies = Strategies(run, groups, run.measure(by_class=True))
        results = strategies.distil(distillers)
        samples = [result.x for result in results if result.x is not None]
        curves = {"replay": scorer.replay("replay", samples)}
        for turn, name in enumerate(others, 2):
            if name == "dpsgd":
                curves[name] = scorer.carried_on(strategies.descend(turn, network, learner.factory is None))
            else:
                curves[name] = scorer.replay(name, strategies.generate(turn, generators))
        if picture:
            _draw(run, curves, names, picture)

        y = torch.tensor([label for task in groups for label in task]).repeat_interleave(matching.spc)
        settings = [{"classes": task, **result.settings} for task, result in zip(names, results, strict=True)]
        joined = replace(results[0], settings={"tasks": settings}, x=torch.cat(samples)[y.argsort(stable=True)])
        kept = {f"{i}/{name}": value for i, result in enumerate(results) for name, value in result.statistics.items()}
        # The baselines' stages come last, and nothing in the release depends on them.
        stages = private_data.journal.ledger()[: -len(others) or None]
        coreset = run.deliver("continual", replace(joined, y=y.sort().values, statistics=kept), stages)
        return Course(coreset, names, curves.pop("replay"), curves, picture)
