"""What a user is told when a run fails once it has its journal."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from privateset.jobs.checkpoint import RunFolder
from privateset.privacy.journal import Journal
from privateset.system.errors import InputError, StoppedError, is_out_of_memory, reason
from privateset.system.files import is_out_of_room


def _cause_and_fix(error: Exception, device: torch.device) -> tuple[str, str]:
    if is_out_of_memory(error):
        fix = "Free some memory, or move to a machine with more"
        if device.type != "cpu":
            fix += ", or add --device cpu"
        return "it ran out of memory", fix
    if isinstance(error, OSError):
        fix = "Free some space" if is_out_of_room(error) else f"Make {error.filename or 'its folder'} writable"
        return f"a write failed: {reason(error)}", fix
    return f"of this {type(error).__name__}: {reason(error)}", "Remove the cause"


def _explained(
    error: Exception, folder: RunFolder | None, is_resumed: bool, has_spent: bool, device: torch.device
) -> Exception:
    """The error to show for `error`. `has_spent` says that this process has reserved or charged something."""
    is_machines_fault = is_out_of_memory(error) or isinstance(error, OSError)
    if folder and is_resumed and not has_spent and not is_machines_fault:
        return folder.misfit(error)
    cause, fix = _cause_and_fix(error, device)
    if not has_spent and not is_resumed:
        return InputError(f"The run could not start, because {cause}. Nothing was spent. {fix}.")
    if folder is None:
        return StoppedError(f"The run stopped, because {cause}. What it spent stays spent. With out, it can resume.")
    return StoppedError(
        f"The run stopped, because {cause}. What it has spent is on record in {folder.path}. "
        f"{fix}, then run the same command with --resume."
    )


@contextmanager
def explaining_failures(
    journal: Journal, folder: RunFolder | None, is_resumed: bool, device: torch.device
) -> Iterator[None]:
    """Turn any failure into an `InputError` if nothing more was spent, and otherwise into a `StoppedError`.

    Every error is caught, because the user must learn what was spent and how to go on, whatever the cause was.
    """
    charges_before = journal.charges
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if folder and journal.begun:
            interrupt.add_note(f"What was spent stays spent. To finish the run, add --resume --out {folder.out}")
        raise
    except StoppedError:
        raise
    except Exception as error:
        has_spent = journal.charges > charges_before or (journal.begun and not is_resumed)
        if isinstance(error, InputError) and not has_spent:
            raise
        raise _explained(error, folder, is_resumed, has_spent, device) from error
