"""The one-run audit (Steinke, Nasr and Jagielski, 2023): a real job, on canaries that are each included by a coin."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from privateset.attacks import canaries
from privateset.attacks.attacker import Attacker
from privateset.attacks.bounds import lower_bound
from privateset.jobs.distill import distill_in
from privateset.jobs.generate import generate_in
from privateset.jobs.publish import publish_in
from privateset.jobs.run import Run, log
from privateset.methods.method import Method
from privateset.models.classifiers import as_pixels
from privateset.privacy.journal import Journal
from privateset.privacy.noise import Source
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import KeyQuery, Query
from privateset.privacy.records import Records
from privateset.system.devices import seeded
from privateset.system.errors import InputError, StoppedError, check_choice, check_whole
from privateset.system.method_options import PRESETS, DistillOptions, PublishOptions
from privateset.system.options import AUDITED, MAX_CLASSES
from privateset.system.run_options import RunOptions

CANARIES = 1000
# The attack does not weaken with fewer steps, as the same ε is spread over them. Every canary is in every batch,
# since it gains most from that.
STEPS, EVERYONE = 4, 2 * MAX_CLASSES


@dataclass(frozen=True)
class Finding:
    """`verdict` is "failed" if the lower bound passes the claim, and "no power" if not even `best_possible` would."""

    epsilon_claimed: float
    epsilon_lower_bound: float
    best_possible: float
    delta: float
    canaries: int
    guesses: int
    correct: int
    answers: int

    @property
    def verdict(self) -> str:
        if self.epsilon_lower_bound > self.epsilon_claimed:
            return "failed"
        return "passed" if self.best_possible > self.epsilon_claimed else "no power"


class _PlanSpentError(StoppedError):
    """Ends the job after its last query. What follows is a function of the answers, and may take minutes."""


class _WatchedDoor(PrivateData):
    attacker: Attacker

    def release(self, query: Query | KeyQuery, phase: str) -> tuple[Tensor, ...]:
        answers = super().release(query, phase)
        self.attacker.observe(query, self.event(phase), answers)
        if query.mechanism == "gaussian" and not any(map(self.remaining, self.journal)):
            raise _PlanSpentError
        return answers


class _PlantedRun(Run):
    """The job converts every canary as it would a record. Only those whose coin says so go behind the door."""

    def _rehearse(self, values: int, rehearsal: Callable[[], tuple[float, str]]) -> None:
        """Nothing real is at stake, and a model with random weights cannot write a sentence."""

    def check_size(self, method: Method[Any]) -> None:
        """Each canary is alone in its class on purpose."""

    def _open_door(self, held: Records, journal: Journal | None) -> PrivateData:
        if held.x.ndim == 4:
            held = replace(held, x=canaries.GAIN * (2 * as_pixels(held.x) - 1))
        self.included = torch.zeros(len(held.y), dtype=torch.bool).index_fill(0, Source().poisson(len(held.y), 0.5), 1)
        texts = list(compress(held.texts, self.included.tolist()))
        inside = replace(held, x=held.x[self.included], y=held.y[self.included], texts=texts)
        private_data = _WatchedDoor(inside, self.budget, self.device, journal)
        private_data.attacker = self.attacker = Attacker(held, self.device)
        return private_data


def _run(run: Run, method: str, preset: str, count: int, scratch: Path) -> None:
    labels = list(map(str, range(count)))
    if preset == "pretrained":
        options = DistillOptions(preset, spc=1, steps=1, encoder=canaries.invent_encoder(scratch), encoder_size=16)
        distill_in(run, (canaries.images(count), labels), options)
    elif method == "distill":
        # One network's whole gradients overlap too much for a sure attack. The paper preset changes it every 10 steps.
        steps, arch = (STEPS, "convnet") if preset == "fast" else (10 * STEPS, "mlp")
        options = DistillOptions(preset, spc=1, steps=steps, batch_size=EVERYONE, arch=arch)
        distill_in(run, (canaries.images(count), labels), options)
    elif method == "publish":
        publish_in(run, (canaries.images(count), labels), PublishOptions(epochs=STEPS, batch_size=EVERYONE))
    elif method == "merf":
        generate_in(run, (canaries.images(count), labels), method, {"samples": count})
    elif method == "keywords":
        writer, encoder = canaries.invent_models(scratch)
        texts = canaries.with_shared_words(canaries.texts(count))
        generate_in(run, (texts, labels), method, {"model": writer, "encoder": encoder, "samples": count})
    else:
        writer, encoder = canaries.invent_models(scratch)
        given: dict[str, Any] = {"model": writer, "template": "w0 {label}", "max_tokens": canaries.LENGTH}
        if method == "finetune":
            given |= {"epochs": 1, "batch_size": EVERYONE}
        else:
            given |= {"encoder": encoder, "rounds": 2, "variations": 1}
        generate_in(run, (canaries.texts(count), labels), method, given | {"samples": count})


@contextmanager
def _unheard(logger: logging.Logger) -> Iterator[None]:
    """The job's advice is about data that nobody holds."""
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _guesses(count: int, eps: float, perfect: Callable[[int], float]) -> int:
    """The fewest that could refute the claim with room for a few mistakes. Few guesses are surer ones."""
    choices = [count // parts // 2 * 2 for parts in (10, 5, 2, 1)]
    return next((guesses for guesses in choices if perfect(guesses) > eps + 1), choices[-1])


def audit(
    method: str,
    eps: float,
    delta: float = 1e-5,
    preset: str | None = None,
    count: int = CANARIES,
    device: str = "auto",
    seed: int = 0,
) -> Finding:
    """`seed` fixes the canaries and the method's public randomness, never the coins or the noise."""
    check_choice("--method", method, AUDITED)
    check_choice("--preset", preset or "fast", PRESETS)
    if preset and method != "distill":
        raise InputError("--preset belongs to --method distill. Leave it out.")
    count = check_whole("--canaries", count, 20, MAX_CLASSES)
    run = _PlantedRun(
        "audit", eps, RunOptions(delta=delta, classes=range(count), device=device, seed=seed, progress=False)
    )
    guesses = _guesses(count, eps, lambda guesses: lower_bound(count, guesses, guesses, delta))
    log.info(f"Running {method} on {count:,} canaries, each included by a fair coin. {guesses:,} will be guessed.")
    with TemporaryDirectory() as scratch, seeded(run.device, seed, "audit"), _unheard(log), suppress(_PlanSpentError):
        _run(run, method, preset or "fast", count, Path(scratch))
    correct = run.attacker.right_guesses(run.included, guesses)
    found, best = (lower_bound(count, guesses, right, delta) for right in (correct, guesses))
    return Finding(run.budget.epsilon, found, best, run.budget.delta, count, guesses, correct, run.attacker.answers)
