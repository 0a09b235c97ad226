"""The private side of continual learning: replay of distilled samples, and the two baselines."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from privateset.jobs.catalogue import preset_class
from privateset.jobs.continual.tasks import Tasks
from privateset.jobs.encoding import with_progress
from privateset.jobs.run import Work, multiplied
from privateset.jobs.spending import TASK_PLANS, Spending
from privateset.methods.dpsgd.baseline import Baseline, BaselinePlan, rehearse_baseline
from privateset.methods.dpsgd.trainer import STEPS
from privateset.methods.merf import Merf, MerfPlan
from privateset.methods.method import AnyMethod, Estimate, MethodOutput, Setup
from privateset.methods.plan import Plan, restore_plan
from privateset.methods.shares import evened
from privateset.methods.state import State
from privateset.models.architecture import Architecture
from privateset.models.training import Protocol
from privateset.privacy import accounting
from privateset.privacy.private_data import Encoder, PrivateData
from privateset.privacy.size import PublicSize
from privateset.system.devices import seeded
from privateset.system.method_options import GeneratorOptions, MatchingOptions
from privateset.system.options import STRATEGIES

REPLAY = "replay"
DPSGD = "dpsgd"
MERF = "merf"
# A generator's samples are weaker than distilled ones and cost no more privacy, so DP-MERF replays more of them.
MERF_SAMPLES_SCALE = 5


class Learners:
    """What each strategy learns with, built and checked before anything is spent.

    Attributes:
        task_names: Each task's class names.
        distillers: Each task's method for replay.
        generators: Each task's DP-MERF, if that baseline is run.
        dpsgd: The network for the DP-SGD baseline.
    """

    def __init__(
        self,
        setup: Setup,
        tasks: Tasks,
        options: MatchingOptions,
        baselines: Sequence[str],
        arch: Architecture,
        protocol: Protocol,
    ) -> None:
        schema = setup.schema
        self._setup = setup
        self._baselines = baselines
        self._arch = arch
        self._protocol = protocol
        self.task_names = [[schema.classes[label] for label in task] for task in tasks]

        setups = [replace(setup, schema=replace(schema, classes=tuple(names))) for names in self.task_names]
        self.distillers = preset_class(options.preset_for(schema)).for_tasks(setups, options)
        self.generators: list[Merf] = []
        if MERF in baselines:
            for task_setup in setups:
                samples = MERF_SAMPLES_SCALE * options.spc * len(task_setup.schema.classes)
                self.generators.append(Merf(task_setup, GeneratorOptions(samples)))
        with seeded(setup.device, setup.seed, "learner"):
            arch.check(schema.shape, len(schema.classes))
            network = arch.build(schema.shape, len(schema.classes), protocol.narrow).to(setup.device)
        self.dpsgd = Baseline(network, is_built_in=arch.factory is None)

    def work(self) -> Work:
        flags = self.distillers[0].flags() | {"tasks": self.task_names, "baselines": list(self._baselines)}
        learnt_values = sum(method.learnt_values for method in (*self.distillers, *self.generators))
        if DPSGD in self._baselines:
            flags |= {"eval_arch": self._arch.label, "protocol": self._protocol.name}
            learnt_values += len(self.task_names) * sum(weight.numel() for weight in self.dpsgd.network.parameters())
        return Work("continual", flags, learnt_values, self._rehearse)

    def _rehearse(self) -> Estimate:
        """Rehearse the first task, which has the most classes."""
        if DPSGD in self._baselines:
            rehearse_baseline(self._setup, self._arch)
        size = self.distillers[0].setup.assumed_size
        replay = self.distillers[0].rehearse(size)
        seconds = replay.seconds
        if self.generators:
            seconds += self.generators[0].rehearse(size).seconds
        tasks = len(self.task_names)
        return Estimate(tasks * seconds, f"{tasks} tasks, each of {replay.work}")


@dataclass(frozen=True)
class Strategies:
    """Takes each strategy through the tasks. A task sees only its own records, through a `PrivateData` of its own.

    Each strategy spends one release's budget, in a stage of its own. Its `turn` is its place among them, from 1.
    """

    spending: Spending
    learners: Learners
    tasks: Tasks
    size: PublicSize

    def replay(self) -> list[MethodOutput]:
        """Distil each task."""
        methods = self.learners.distillers
        plans = self._replay_plans()
        self._fix_stage(REPLAY, 1, plans)
        outputs = []
        for index, (method, plan) in enumerate(zip(methods, plans, strict=True)):
            outputs.append(method.finish(plan, self._run_method(REPLAY, index, method, plan)))
        return outputs

    def merf(self, turn: int) -> list[Tensor]:
        """Each task's images from DP-MERF, with as many for each class."""
        plans = [MerfPlan(size.by_class) for size in self._task_sizes()]
        self._fix_stage(MERF, turn, plans)
        images = []
        for index, (method, plan) in enumerate(zip(self.learners.generators, plans, strict=True)):
            classes = len(self.tasks[index])
            labels = torch.arange(classes).repeat_interleave(method.samples // classes)
            images.append(method.sample(plan, self._run_method(MERF, index, method, plan), labels))
        return images

    def dpsgd(self, turn: int) -> list[nn.Module]:
        """The one network, as it is after each task."""
        baseline = self.learners.dpsgd
        plans = [BaselinePlan(size.units) for size in self._task_sizes()]
        self._fix_stage(DPSGD, turn, plans)
        networks = []
        first_output = 0
        for index, (task, plan) in enumerate(zip(self.tasks, plans, strict=True)):
            outputs = range(first_output, first_output + len(task))
            self._drive(DPSGD, index, partial(baseline.train, plan, outputs), {STEPS: "Training"})
            networks.append(copy.deepcopy(baseline.network))
            first_output += len(task)
        return networks

    def _task_sizes(self) -> list[PublicSize]:
        return [self.size.of_classes(task) for task in self.tasks]

    def _replay_plans(self) -> list[Plan]:
        """Each task's plan. A stopped run keeps the plans that it had."""
        methods = self.learners.distillers
        budget = self.spending.budget
        private_data = self.spending.private_data
        if self.spending.has_stored(TASK_PLANS):
            by_task = zip(methods, private_data.journal.facts[TASK_PLANS], self.tasks, strict=True)
            return [restore_plan(method.plan_type, stored, len(task)) for method, stored, task in by_task]

        # A person may be in every task, so the tasks then share the budget.
        sharing_tasks = len(self.tasks) if methods[0].setup.has_people else 1
        eps = accounting.share_of(private_data.left_of(budget.epsilon), budget.delta, sharing_tasks)
        sizes = self._task_sizes()
        if methods[0].setup.hides_shares:  # A task's number of units would show its share.
            sizes = [
                replace(size, units=evened(self.size).of_classes(task).units)
                for size, task in zip(sizes, self.tasks, strict=True)
            ]
        plans = [method.plan_to_publish(size, eps, budget.delta) for method, size in zip(methods, sizes, strict=True)]
        private_data.journal.note(**{TASK_PLANS: [plan.to_json() for plan in plans]})
        return plans

    def _fix_stage(self, strategy: str, turn: int, plans: Sequence[Plan]) -> None:
        private_data = self.spending.private_data
        if private_data.has_tasks(strategy):
            return
        budget = self.spending.budget
        eps = private_data.left_of(multiplied(budget, turn).epsilon)
        private_data.plan_tasks(
            strategy, eps, budget.delta, self.tasks, lambda index, task_eps: plans[index].events(task_eps, budget.delta)
        )

    def _run_method(self, strategy: str, index: int, method: AnyMethod, plan: Plan) -> State:
        encoder = None
        if method.encoder is not None:
            encoder = with_progress(method.encoder, method.setup.schema, method.setup.progress)
        return self._drive(strategy, index, partial(method.run, plan), method.titles, encoder)

    def _drive(
        self,
        strategy: str,
        index: int,
        run: Callable[[PrivateData, State], Iterator[str]],
        titles: Mapping[str, str],
        encoder: Encoder | None = None,
    ) -> State:
        heading = f"{STRATEGIES[strategy]}, task {index + 1} of {len(self.tasks)}"
        task_titles = {phase: f"{heading}: {title}" for phase, title in titles.items()}
        task_data = self.spending.private_data.task(strategy, self.tasks[index], encoder)
        return self.spending.drive(run, task_data, task_titles, prefix=f"{strategy}/{index}/")
