"""Each method's real job on a device: its sums beside the CPU's, how far one record moves them, and their noise."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

import privateset
from gpu_check.inputs import Inputs, digits, texts
from privateset.jobs.run import Run
from privateset.models.language import LanguageModel
from privateset.privacy.journal import Journal
from privateset.privacy.noise import Source
from privateset.privacy.private_data import PrivateData
from privateset.privacy.query import KeyQuery, Query
from privateset.privacy.records import Records
from privateset.system.errors import StoppedError

RECORDS = 240
EPSILON = 30  # With so few records, a smaller one would leave out some of the methods' queries.
MAX_DIFFERENCE = 0.03  # Public work on a GPU, such as a proxy's training, keeps only 10 bits.
NOISE_DEVIATIONS = 5  # The noise's measured size may be this many standard errors from the stated one.
EXTREME_FACTORS = (1, 1e3, 1e30, math.nan)


def _distil_images(inputs: Inputs, device: str, **options: Any) -> object:
    return privateset.distill(digits(RECORDS), EPSILON, spc=1, steps=2, device=device, progress=False, **options)


def _distil_texts(inputs: Inputs, device: str) -> object:
    return privateset.distill(
        texts(RECORDS), EPSILON, spc=1, steps=2, model=inputs.text_encoder, device=device, progress=False
    )


def _generate_texts(inputs: Inputs, device: str, method: str, **options: Any) -> object:
    writing: dict[str, Any] = {"model": inputs.writer, "samples": 8, "max_tokens": 12, "about": "words"}
    return privateset.generate(
        texts(RECORDS), EPSILON, method=method, device=device, progress=False, **writing, **options
    )


JOBS: dict[str, Callable[[Inputs, str], object]] = {
    "fast": lambda inputs, device: _distil_images(inputs, device, preset="fast"),
    "paper": lambda inputs, device: _distil_images(inputs, device, preset="paper", arch="convnet-8"),
    "pretrained": lambda inputs, device: _distil_images(
        inputs, device, encoder=inputs.image_encoders, encoder_size=inputs.encoder_size
    ),
    "publish": lambda _, device: privateset.publish(digits(RECORDS), EPSILON, epochs=1, device=device, progress=False),
    "merf": lambda _, device: privateset.generate(
        digits(RECORDS), EPSILON, method="merf", device=device, progress=False
    ),
    "embeddings": _distil_texts,
    "keywords": lambda inputs, device: _generate_texts(inputs, device, "keywords", encoder=inputs.text_encoder),
    "finetune": lambda inputs, device: _generate_texts(inputs, device, "finetune", epochs=0.1, batch_size=12),
    "evolve": lambda inputs, device: _generate_texts(inputs, device, "evolve", encoder=inputs.text_encoder, rounds=1),
}


class _RepeatableSource(Source):
    """Gives two devices the same noise and batches, on invented or public records."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def _bytes(self, count: int) -> bytes:
        return self._random.bytes(count)


class _PlanSpentError(StoppedError):
    """Ends a job after its last query."""


@dataclass
class _Observations:
    """What a job's queries gave.

    Attributes:
        first_sums: For each phase, its first query's sums with no noise.
        moves: How far each extreme record moved each of those sums, as a share of its bound.
        noise: Each part's Gaussian noise, divided by the deviation that the plan states.
    """

    first_sums: dict[str, Tensor] = field(default_factory=dict)
    moves: list[float] = field(default_factory=list)
    noise: list[Tensor] = field(default_factory=list)


class _WatchedData(PrivateData):
    seen: _Observations
    _exact_sums: Sequence[Tensor] = ()

    def _clipped_sums(self, query: Query, units: Tensor) -> list[Tensor]:
        sums = super()._clipped_sums(query, units)
        self._exact_sums = [total.clone() for total in sums]
        return sums

    def release(self, query: Query | KeyQuery, phase: str) -> tuple[Tensor, ...]:
        answers = super().release(query, phase)
        if isinstance(query, Query) and query.mechanism == "gaussian":
            for part, answer, exact in zip(query.parts, answers, self._exact_sums, strict=True):
                deviation = self.event(phase).noise_multiplier * part.bound / math.sqrt(part.share)
                self.seen.noise.append((answer - exact).flatten().cpu() / deviation)
            if phase not in self.seen.first_sums:
                self.seen.first_sums[phase] = torch.cat([total.flatten().cpu() for total in self._exact_sums])
                self._try_neighbours(query)
            if not any(map(self.remaining, self.journal)):
                raise _PlanSpentError
        return answers

    def _sums_with(self, query: Query, x: Tensor) -> list[Tensor]:
        """The noiseless sums of the last rows `x`, with their labels."""
        records = replace(self._records, x=x, y=self._records.y[-len(x) :], texts=self._records.texts[-len(x) :])
        return PrivateData(records, self.budget, self.device)._clipped_sums(query, torch.arange(len(x)))

    def _try_neighbours(self, query: Query) -> None:
        """One more record is put before a few others. Tokens cannot be made extreme."""
        x = self._records.x[-9:]
        if x.dtype == torch.uint8:
            x = x / 255
        before = self._sums_with(query, x[1:])
        for factor in EXTREME_FACTORS if x.is_floating_point() else (1,):
            after = self._sums_with(query, torch.cat([factor * x[:1], x[1:]]))
            for part, old, new in zip(query.parts, before, after, strict=True):
                self.seen.moves.append(float((new - old).norm() / part.bound))


def _observe(name: str, inputs: Inputs, device: str) -> _Observations:
    seen = _Observations()

    def protect(run: Run, records: Records, journal: Journal | None) -> PrivateData:
        watched = _WatchedData(records, run.whole_budget, run.device, journal, _RepeatableSource())
        watched.seen = seen
        return watched

    def write(_model: LanguageModel, prompts: Sequence[object], *_: object) -> list[str]:
        """Random weights write no sentence, and each device would draw other words."""
        return texts(len(prompts))[0]

    with (
        patch.object(Run, "protect", protect),
        patch.object(Run, "rehearse"),
        patch.object(Run, "check_size"),
        patch.object(LanguageModel, "write", write),
        suppress(_PlanSpentError),
    ):
        JOBS[name](inputs, device)
    return seen


def check(name: str, inputs: Inputs) -> dict[str, Any]:
    """On a CPU there is no other device to agree with, so the job is compared with its own repeat."""
    seen = _observe(name, inputs, inputs.device)
    on_cpu = _observe(name, inputs, "cpu")
    differences = {}
    for phase, expected in on_cpu.first_sums.items():
        differences[phase] = float((seen.first_sums[phase] - expected).norm() / expected.norm().clamp(min=1e-9))
    noise = torch.cat(seen.noise)
    noise_size = float(noise.square().mean().sqrt())
    largest_move = float(torch.tensor(seen.moves).max())  # A NaN wins.

    faults = []
    if not all(difference <= MAX_DIFFERENCE for difference in differences.values()):
        faults.append("Its sums differ from the CPU's.")
    if not largest_move <= 1:
        faults.append("One record moves a sum by more than its bound.")
    if not abs(noise_size - 1) <= NOISE_DEVIATIONS / math.sqrt(2 * len(noise)):
        faults.append("Its noise is not of the stated size.")
    return {
        "difference_from_cpu": differences,
        "largest_move": largest_move,
        "noise": noise_size,
        "draws": len(noise),
        "faults": faults,
    }
