"""The private side of continual learning: replay of distilled samples, and the two baselines."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

import torch
from torch import Tensor, nn

from privateset.jobs.continual.tasks import Tasks
from privateset.jobs.distill import Distiller
from privateset.jobs.progress import bar
from privateset.jobs.run import Run
from privateset.methods import merf
from privateset.methods.dpsgd.descent import Descent, DpSgd
from privateset.methods.matching.recipes import STEPS, MatchingOptions, Recipe, choose_recipe
from privateset.privacy import accounting
from privateset.privacy.door import PrivateData
from privateset.privacy.ledger import Event
from privateset.privacy.size import Size
from privateset.system.options import LEARNERS

# A generator's samples are weaker than distilled ones and cost no more privacy, so DP-MERF replays more of them.
MERF_SAMPLES = 5


@dataclass(frozen=True)
class Strategies:
    """Each learner has one stage of the ledger, and sees each task's records through its own door."""

    run: Run
    tasks: Tasks
    size: Size

    def _doors(
        self, name: str, turn: int, phases: Callable[[int, float], Mapping[str, Event]]
    ) -> Iterator[tuple[int, PrivateData, str, str]]:
        """Plan the `turn`-th budget unless a stopped run has, then yield each task's number, door, title and prefix."""
        data, job = self.run.data, self.run.job
        if not data.has_tasks(name):
            data.plan_tasks(name, data.left_of(job.budgets(turn).epsilon), job.budget.delta, self.tasks, phases)
        for index, labels in enumerate(self.tasks):
            title = f"{LEARNERS[name]}, task {index + 1} of {len(self.tasks)}: "
            yield index, data.task(name, labels), title, f"{name}/{index}/"

    def recipes(self, request: MatchingOptions) -> list[Recipe]:
        data, job, tasks = self.run.data, self.run.job, self.tasks
        if "recipes" not in data.journal.facts:
            delta, sharing = job.budget.delta, len(tasks) if job.people else 1
            eps = accounting.share_of(data.left_of(job.budget.epsilon), delta, sharing)
            chosen = [
                choose_recipe(request, self.size.of_classes(task), data.shape, len(task), eps, delta, one_task=True)
                for task in tasks
            ]
            data.journal.note(recipes=list(map(asdict, chosen)))
        return [
            Recipe.recalled(facts, len(task)) for facts, task in zip(data.journal.facts["recipes"], tasks, strict=True)
        ]

    def distil(self, distiller: Distiller, recipes: Sequence[Recipe]) -> list[Tensor]:
        doors = self._doors("replay", 1, lambda index, eps: recipes[index].events(eps, self.run.job.budget.delta))
        return [distiller.match(self.run, door, recipes[index], title, prefix) for index, door, title, prefix in doors]

    def generate(self, turn: int, spc: int) -> list[Tensor]:
        job, samples = self.run.job, []
        for index, door, title, prefix in self._doors("merf", turn, lambda _, eps: merf.events(eps, job.budget.delta)):
            fitted = merf.Merf(door, job.seed, self.run.saved(prefix))
            self.run.drive(fitted, door, {merf.EMBEDDING: f"{title}Embedding"}, prefix)
            labels = torch.arange(len(door.classes)).repeat_interleave(MERF_SAMPLES * spc)
            with bar(f"{title}Fitting the generator", merf.UPDATES, job.progress) as progress:
                samples.append(fitted.sample(labels, self.size.of_classes(self.tasks[index]).by_class, progress.update))
        return samples

    def descend(self, turn: int, network: nn.Module, built_in: bool) -> list[nn.Module]:
        descents, delta = [Descent(self.size.of_classes(task).units) for task in self.tasks], self.run.job.budget.delta
        networks, first = [], 0
        for index, door, title, prefix in self._doors("dpsgd", turn, lambda i, eps: descents[i].events(eps, delta)):
            outputs = range(first, first := first + len(door.classes))
            trainer = DpSgd(door, descents[index], network, built_in, outputs, self.run.saved(prefix))
            self.run.drive(trainer, door, {STEPS: f"{title}Training"}, prefix)
            networks.append(copy.deepcopy(network))
        return networks
