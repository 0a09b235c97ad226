"""Scoring strategies after each task. It reads real test records, so its figures are not private."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privateset.datasets.reading import Data, read_beside
from privateset.evaluation.evaluate import Trial
from privateset.jobs.continual.tasks import Tasks, mean_over_tasks
from privateset.jobs.run import Run
from privateset.models.architecture import Architecture
from privateset.models.training import FIXED, Protocol, predict
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.options import STRATEGIES


def read_test(run: Run, test: Data, held: Records, tasks: Tasks) -> Records:
    records = read_beside(held, test, run.reading.without_units(), "--test")
    for task in tasks:
        if not torch.isin(records.y, torch.tensor(task)).any():
            names = ", ".join(held.classes[label] for label in task)
            raise InputError(
                f"--test has no record of the task with the classes {names}. Give a test set with every task."
            )
    return records


@dataclass(frozen=True)
class TaskScorer:
    """Scores a strategy after each task, on all classes so far and with no task label."""

    run: Run
    test: Records
    tasks: Tasks
    arch: Architecture
    protocol: Protocol

    def _seen(self, count: int) -> list[int]:
        return [label for task in self.tasks[:count] for label in task]

    def replay(self, name: str, samples: Sequence[Tensor]) -> list[float]:
        """A fresh network trains on all samples so far. `samples` has each task's, as many for each class."""
        run, found = self.run, []
        for count in range(1, len(self.tasks) + 1):
            test, x = self.test.of_classes(self._seen(count)), torch.cat(list(samples[:count]))
            y = torch.arange(len(test.classes)).repeat_interleave(len(x) // len(test.classes))
            trial = Trial(test, self.protocol, None, 1, run.device, run.options.seed, run.options.progress)
            [logits] = trial.predictions(self.arch, x, y, f"{STRATEGIES[name]}: training after task {count}")
            found.append(mean_over_tasks(logits.argmax(1), test.y, self.tasks[:count]))
        return found

    def carried_on(self, networks: Sequence[nn.Module]) -> list[float]:
        """`networks` has the network after each task. Its outputs are the classes in the order learnt."""
        found = []
        for count, network in enumerate(networks, 1):
            test = self.test.of_classes(self._seen(count))
            predicted = predict(network, test.x, FIXED)[:, : len(test.classes)].argmax(1)
            found.append(mean_over_tasks(predicted, test.y, self.tasks[:count]))
        return found
