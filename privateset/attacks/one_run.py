"""The one-run audit (Steinke, Nasr and Jagielski, 2023): a real job, on canaries that are each included by a coin."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from privateset.attacks import canaries
from privateset.attacks.attacker import Attacker
from privateset.attacks.bounds import lower_bound
from privateset.jobs.catalogue import generator_class, preset_class
from privateset.jobs.distill import run_distill
from privateset.jobs.generate import run_generate
from privateset.jobs.publish import run_publish
from privateset.jobs.run import Run, Work
from privateset.methods.auditing import AuditCase
from privateset.methods.dpsgd.publication import Publication
from privateset.methods.signal import UnitsNeeded
from privateset.privacy.journal import Journal
from privateset.privacy.noise import Source
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import KeyQuery, Query
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget
from privateset.system.devices import seeded
from privateset.system.errors import InputError, StoppedError, check_choice, check_whole
from privateset.system.labelling import Modality
from privateset.system.logs import silenced
from privateset.system.method_options import GENERATORS, PRESETS, DistillOptions, PublishOptions, audited_methods
from privateset.system.options import MAX_CLASSES
from privateset.system.run_options import RunOptions

CANARIES = 1000
MIN_CANARIES = 20
GUESSED_PARTS = (10, 5, 2, 1)  # The attacker guesses a tenth, a fifth, a half or all of the canaries.
ROOM_FOR_MISTAKES = 1  # In ε: how far perfect guesses should pass the claim.

_log = logging.getLogger("privateset")


@dataclass(frozen=True)
class Finding:
    """The outcome of an audit.

    Attributes:
        epsilon_lower_bound: What the attack shows ε to be at least, with 95% confidence.
        best_possible: What it would show if every guess were right.
        answers: How many queries the attacker saw.
    """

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
        """It is "failed" if the lower bound passes the claim, and "no power" if not even perfect guesses would."""
        if self.epsilon_lower_bound > self.epsilon_claimed:
            return "failed"
        return "passed" if self.best_possible > self.epsilon_claimed else "no power"


class _PlanSpentError(StoppedError):
    """Ends the job after its last query. What follows is a function of the answers, and may take minutes."""


class _WatchedData(PrivateData):
    """Holds the canaries whose coin says so, and shows each query and its answer to the `attacker`."""

    def __init__(self, all_canaries: Records, budget: Budget, device: torch.device, journal: Journal | None) -> None:
        count = len(all_canaries.y)
        self.is_included = torch.zeros(count, dtype=torch.bool).index_fill(0, Source().poisson(count, 0.5), 1)
        self.attacker = Attacker(all_canaries, device)
        included = replace(
            all_canaries,
            x=all_canaries.x[self.is_included],
            y=all_canaries.y[self.is_included],
            texts=list(compress(all_canaries.texts, self.is_included.tolist())),
        )
        super().__init__(included, budget, device, journal)

    def release(self, query: Query | KeyQuery, phase: str) -> tuple[Tensor, ...]:
        answers = super().release(query, phase)
        self.attacker.observe(query, self.event(phase), answers)
        # The Laplace queries are for the size, and come before there is a plan.
        if query.mechanism == "gaussian" and not any(map(self.remaining, self.journal)):
            raise _PlanSpentError
        return answers


class _AuditedRun(Run):
    """A run that reads and encodes every canary as it would a record, and then protects only the included ones."""

    def __init__(self, eps: float, options: RunOptions) -> None:
        super().__init__("audit", eps, options)
        self.watched: _WatchedData | None = None

    def check_size(self, records: Records, needed: UnitsNeeded) -> None:
        """Each canary is alone in its class on purpose."""

    def rehearse(self, work: Work) -> None:
        """Nothing real is at stake, and a model with random weights cannot write a sentence."""

    def protect(self, records: Records, journal: Journal | None) -> PrivateData:
        are_pixels = records.x.ndim == 4
        if are_pixels:
            records = replace(records, x=canaries.amplified(records.x))
        elif records.modality == Modality.IMAGE:
            records = replace(records, x=canaries.GAIN * records.x)  # An encoder's features have a length of 1.
        self.watched = _WatchedData(records, self.budget, self.device, journal)
        return self.watched


def _labelled_canaries(modality: Modality, case: AuditCase, count: int) -> tuple[Tensor | list[str], list[str]]:
    labels = [str(index) for index in range(count)]
    if modality == Modality.IMAGE:
        return canaries.images(count), labels
    if case.releases_words:
        return canaries.with_shared_words(canaries.texts(count)), labels
    return canaries.texts(count), labels


def _run_job(run: Run, method: str, preset: str, kit: canaries.Kit) -> None:
    """Run the real job, with the options that the method declares for its audit."""
    if method == "distill":
        case = preset_class(preset).audit_case(kit)
        data = _labelled_canaries(Modality.IMAGE, case, kit.canaries)
        run_distill(run, data, DistillOptions.of({"preset": preset, **case.options}))
    elif method == "publish":
        case = Publication.audit_case(kit)
        data = _labelled_canaries(Modality.IMAGE, case, kit.canaries)
        run_publish(run, data, PublishOptions.of(case.options))
    else:
        method_class = generator_class(method)
        case = method_class.audit_case(kit)
        data = _labelled_canaries(method_class.modality, case, kit.canaries)
        run_generate(run, data, method, GENERATORS[method].options_type.of(case.options))


def _number_of_guesses(count: int, eps: float, delta: float) -> int:
    """The fewest that could refute the claim with room for a few mistakes, since few guesses are surer ones."""
    even_choices = [count // parts // 2 * 2 for parts in GUESSED_PARTS]
    for guesses in even_choices:
        if lower_bound(count, guesses, guesses, delta) > eps + ROOM_FOR_MISTAKES:
            return guesses
    return even_choices[-1]


def audit(
    method: str,
    eps: float,
    delta: float = 1e-5,
    preset: str | None = None,
    count: int = CANARIES,
    device: str = "auto",
    seed: int = 0,
) -> Finding:
    """Run a method on `count` canaries, and find a lower bound on its ε. A pass is evidence, and no proof.

    `seed` fixes the canaries and the method's public randomness, never the coins or the noise.
    """
    check_choice("--method", method, audited_methods())
    check_choice("--preset", preset or "fast", PRESETS)
    if preset and method != "distill":
        raise InputError("--preset belongs to --method distill. Leave it out.")
    count = check_whole("--canaries", count, MIN_CANARIES, MAX_CLASSES)
    run = _AuditedRun(eps, RunOptions(delta=delta, classes=range(count), device=device, seed=seed, progress=False))
    guesses = _number_of_guesses(count, eps, delta)  # This is fixed before any answer is seen.

    _log.info(f"Running {method} on {count:,} canaries, each included by a fair coin. {guesses:,} will be guessed.")
    with (
        TemporaryDirectory() as scratch,
        seeded(run.device, seed, "audit"),
        silenced("privateset"),  # The job's advice would be about data that nobody holds.
        suppress(_PlanSpentError),
    ):
        _run_job(run, method, preset or "fast", canaries.Kit(count, Path(scratch)))

    assert run.watched is not None
    attacker = run.watched.attacker
    correct = attacker.right_guesses(run.watched.is_included, guesses)
    return Finding(
        epsilon_claimed=run.budget.epsilon,
        epsilon_lower_bound=lower_bound(count, guesses, correct, delta),
        best_possible=lower_bound(count, guesses, guesses, delta),
        delta=run.budget.delta,
        canaries=count,
        guesses=guesses,
        correct=correct,
        answers=attacker.answers,
    )
