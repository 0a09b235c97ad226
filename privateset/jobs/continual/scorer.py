"""Scoring a strategy after each task. It reads real test records, so its figures are not private."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from privateset.datasets.reading import Data, read_beside
from privateset.datasets.result import ReadRecords
from privateset.evaluation.scratch import Trial
from privateset.jobs.continual.tasks import Tasks, mean_over_tasks
from privateset.methods.method import Setup
from privateset.models.architecture import Architecture
from privateset.models.training import FIXED, Protocol, predict
from privateset.privacy.records import Records
from privateset.system.errors import InputError
from privateset.system.options import STRATEGIES


def read_test(test: Data, records: ReadRecords, tasks: Tasks) -> Records:
    """The test records, read as the training `records` were. Every task must have some."""
    test_records = read_beside(records, test, records.options.without_units(), "--test")
    for task in tasks:
        if not torch.isin(test_records.y, torch.tensor(task)).any():
            names = ", ".join(records.classes[label] for label in task)
            raise InputError(
                f"--test has no record of the task with the classes {names}. Give a test set with every task."
            )
    return test_records


@dataclass(frozen=True)
class TaskScorer:
    """Gives the accuracy after each task, on all the classes so far and without telling which task a record is from."""

    setup: Setup
    test: Records
    tasks: Tasks
    arch: Architecture
    protocol: Protocol

    def _test_records(self, tasks_seen: int) -> Records:
        return self.test.of_classes([label for task in self.tasks[:tasks_seen] for label in task])

    def of_replay(self, strategy: str, samples: Sequence[Tensor]) -> list[float]:
        """After each task, a fresh network trains on all the samples so far.

        `samples` has each task's images, class by class and with as many for each class.
        """
        setup = self.setup
        accuracies = []
        for tasks_seen in range(1, len(self.tasks) + 1):
            test = self._test_records(tasks_seen)
            x = torch.cat(list(samples[:tasks_seen]))
            y = torch.arange(len(test.classes)).repeat_interleave(len(x) // len(test.classes))
            trial = Trial(test, self.protocol, None, 1, setup.device, setup.seed, setup.progress)
            [logits] = trial.predictions(self.arch, x, y, f"{STRATEGIES[strategy]}: training after task {tasks_seen}")
            accuracies.append(mean_over_tasks(logits.argmax(1), test.y, self.tasks[:tasks_seen]))
        return accuracies

    def of_networks(self, networks: Sequence[nn.Module]) -> list[float]:
        """`networks` has one network as it was after each task. Its outputs are the classes in the order learnt."""
        accuracies = []
        for tasks_seen, network in enumerate(networks, start=1):
            test = self._test_records(tasks_seen)
            logits = predict(network, test.x, FIXED)[:, : len(test.classes)]
            accuracies.append(mean_over_tasks(logits.argmax(1), test.y, self.tasks[:tasks_seen]))
        return accuracies
