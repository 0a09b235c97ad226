"""The private side of continual learning: replay of distilled samples, and the two baselines."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from privateset.jobs.continual.tasks import Tasks
from privateset.jobs.encoding import in_parts
from privateset.jobs.run import Run
from privateset.methods.dpsgd.descent import Descent, DpSgd
from privateset.methods.matching.recipes import STEPS
from privateset.methods.merf import Merf
from privateset.methods.method import Method, Result, example
from privateset.methods.state import State, stepping
from privateset.privacy import accounting
from privateset.privacy.private_data import Encoder, PrivateData
from privateset.privacy.size import PublicSize
from privateset.privacy.stages import Event
from privateset.system.options import STRATEGIES

Steps = Callable[[PrivateData, State], Iterator[str]]


@dataclass(frozen=True)
class Strategies:
    """Each has one stage of the ledger, which is its `turn`, and sees each task's records through its own door."""

    run: Run
    tasks: Tasks
    size: PublicSize

    def _size(self, index: int) -> PublicSize:
        return self.size.of_classes(self.tasks[index])

    def _plan(self, name: str, turn: int, phases: Callable[[int, float], Mapping[str, Event]]) -> None:
        private_data, run = self.run.private_data, self.run
        if not private_data.has_tasks(name):
            private_data.plan_tasks(
                name, private_data.left_of(run.budgets(turn).epsilon), run.budget.delta, self.tasks, phases
            )

    def _drive(
        self, name: str, index: int, steps: Steps, titles: Mapping[str, str], encoder: Encoder | None = None
    ) -> State:
        titles = {
            phase: f"{STRATEGIES[name]}, task {index + 1} of {len(self.tasks)}: {t}" for phase, t in titles.items()
        }
        return self.run.drive(
            steps, self.run.private_data.task(name, self.tasks[index], encoder), titles, f"{name}/{index}/"
        )

    def _encoder(self, method: Method[Any]) -> Encoder | None:
        like = method.encode(example(method.setup.schema))
        return in_parts(method.encode, like, method.setup.progress) if method.pretrained else None

    def _through(self, name: str, turn: int, methods: Sequence[Method[Any]]) -> Iterator[State]:
        self._plan(name, turn, lambda index, eps: methods[index].plan(self._size(index), eps, self.run.budget.delta))
        return (self._drive(name, index, m.run, m.titles, self._encoder(m)) for index, m in enumerate(methods))

    def distil(self, methods: Sequence[Method[Any]]) -> list[Result]:
        private_data, budget = self.run.private_data, self.run.budget
        if "recipes" not in private_data.journal.facts:
            sharing = len(self.tasks) if methods[0].setup.people else 1
            eps = accounting.share_of(private_data.left_of(budget.epsilon), budget.delta, sharing)
            private_data.journal.note(
                recipes=[method.choose(self._size(index), eps) for index, method in enumerate(methods)]
            )
        for method, chosen in zip(methods, private_data.journal.facts["recipes"], strict=True):
            method.adopt(chosen)
        states = enumerate(self._through("replay", 1, methods))
        return [methods[index].finish(state, self._size(index)) for index, state in states]

    def generate(self, turn: int, methods: Sequence[Merf]) -> list[Tensor]:
        samples = []
        for index, state in enumerate(self._through("merf", turn, methods)):
            method, classes = methods[index], len(self.tasks[index])
            labels = torch.arange(classes).repeat_interleave(method.samples // classes)
            samples.append(method.sample(state, labels, self._size(index).by_class))
        return samples

    def descend(self, turn: int, network: nn.Module, built_in: bool) -> list[nn.Module]:
        descents, networks = [Descent(self._size(index).units) for index in range(len(self.tasks))], []
        self._plan("dpsgd", turn, lambda index, eps: descents[index].events(eps, self.run.budget.delta))
        for index, task in enumerate(self.tasks):
            first = sum(map(len, self.tasks[:index]))
            given = descents[index], network, built_in, range(first, first + len(task))

            def steps(private_data: PrivateData, state: State, given: Any = given) -> Iterator[str]:
                return stepping(DpSgd(private_data, *given, state=state), state)  # type: ignore[misc]

            self._drive("dpsgd", index, steps, {STEPS: "Training"})
            networks.append(copy.deepcopy(network))
        return networks
