"""What a user is told when a run fails behind the door."""

from privateset.jobs.checkpoint import RunFolder
from privateset.system.errors import InputError, StoppedError, is_out_of_memory, reason
from privateset.system.files import is_out_of_room


def explained(error: Exception, folder: RunFolder | None, resumed: bool, spent: bool, on_gpu: bool) -> Exception:
    """What to raise for `error`. `spent` says that this process has reserved or charged something."""
    short = is_out_of_memory(error)
    if isinstance(error, StoppedError) or (isinstance(error, InputError) and not spent):
        return error
    if folder and resumed and not (spent or short or isinstance(error, OSError)):
        return folder.misfit(error)
    if short:
        cause = "it ran out of memory"
        fix = "Free some memory, or move to a machine with more" + ", or add --device cpu" * on_gpu
    elif isinstance(error, OSError):
        cause = f"a write failed: {reason(error)}"
        fix = "Free some space" if is_out_of_room(error) else f"Make {error.filename or 'its folder'} writable"
    else:
        cause, fix = f"of this {type(error).__name__}: {reason(error)}", "Remove the cause"
    if not (spent or resumed):
        return InputError(f"The run could not start, because {cause}. Nothing was spent. {fix}.")
    if folder is None:
        return StoppedError(f"The run stopped, because {cause}. What it spent stays spent. With out, it can resume.")
    return StoppedError(
        f"The run stopped, because {cause}. What it has spent is on record in {folder.path}. "
        f"{fix}, then run the same command with --resume."
    )
