"""A transfer set from a release's teacher. It reads no record, and spends nothing."""

from dataclasses import dataclass

import torch

from privateset.jobs.destination import check_out
from privateset.jobs.lines import Lines, with_lines
from privateset.models.encoders.images import Sources
from privateset.releases.coreset import Coreset
from privateset.releases.expansion import expanded
from privateset.releases.loading import open_release
from privateset.releases.teacher import teacher_of
from privateset.releases.transfer_set import MAX_TRANSFER_SAMPLES, TransferRequest
from privateset.system.errors import InputError, check_whole, refuse_text_flags
from privateset.system.feature_cache import caching_features
from privateset.system.files import StrPath
from privateset.system.options import Options


@dataclass(frozen=True)
class _WordLists(Options):
    block: Lines | None
    allow: Lines | None


def expand(
    release: Coreset | StrPath,
    samples: int | None = None,
    *,
    out: StrPath | None = None,
    overwrite: bool = False,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    block: Lines | None = None,
    allow: Lines | None = None,
    device: str | torch.device = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Coreset:
    """Make a transfer set: `samples` images or lists of words, with the teacher's logits, for any model to learn from.

    The result is a release under the unchanged statement, with `logits` (N, classes) beside `y`. The keywords are the
    flags of `privateset expand`. With `out`, it is written there.

    Raises:
        InputError: Bad input. Nothing was overwritten.
    """
    source = release if isinstance(release, Coreset) else open_release(release)
    if not isinstance(source, Coreset):
        raise InputError(
            f"{release} is a published model, with no samples to expand. It can label your own records: use "
            "`privateset predict`."
        )
    if samples is not None:
        samples = check_whole("--samples", samples, len(source.classes), MAX_TRANSFER_SAMPLES)
    if not source.spec.is_text:
        refuse_text_flags(block=block, allow=allow)
    word_lists = with_lines(_WordLists(block, allow))
    request = TransferRequest(
        samples=samples,
        seed=check_whole("--seed", seed, 0, 2**64),
        progress=progress,
        block=_lines_of(word_lists.block),
        allow=_lines_of(word_lists.allow),
    )
    if out is not None:
        check_out(out, release, overwrite)

    teacher = teacher_of(source, model=model, encoder=encoder, device=device)
    with caching_features():  # `evaluate` labels the same set.
        transfer_set = expanded(teacher, request)
    if out is not None:
        transfer_set.save(out, overwrite=overwrite)
    return transfer_set


def _lines_of(lines: Lines | None) -> tuple[str, ...]:
    """`with_lines` leaves a tuple wherever a list was given."""
    return lines if isinstance(lines, tuple) else ()
