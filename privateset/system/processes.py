"""Several processes that hold disjoint units of one dataset, as `torchrun` starts them. The link is trusted."""

import datetime
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from privateset.system.errors import InputError, StoppedError, reason

_Value = TypeVar("_Value")
# A process that dies is noticed at once. This is for one that is slow to read its shard.
_PATIENCE = datetime.timedelta(hours=2)


class Team:
    """A process on its own, and the base of one among several. Every process makes the same calls.

    The leader alone writes to disk, charges the ledger and draws noise.
    """

    rank, size = 0, 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: _Value) -> list[_Value]:
        """Each process's value, with the leader's first."""
        return [value]

    def add(self, exact: Tensor) -> Tensor:
        """The sum of every process's clipped sum. Only the leader's result is used."""
        return exact

    def share(self, public: Tensor) -> Tensor:
        """The leader's tensor."""
        return public

    def own(self, count: int) -> slice:
        """This process's part of so many pieces of public work."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def joined(self, own: Tensor, count: int) -> Tensor:
        """Every process's `own` rows, in order. They are public."""
        return own


class _Linked(Team):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.spending = self.refused = False
        # The default group may never end: some of torch's modules keep it in their default arguments, once imported.
        self._group: Any = dist.new_group(timeout=_PATIENCE)

    def end(self) -> None:
        """End the threads that carried our tensors. One that lets go of a tensor as Python exits aborts the process."""
        with suppress(RuntimeError):
            # It holds the last call's tensors until we return. Torch 2.6 deadlocks if a thread frees them meanwhile.
            barrier: Any = dist.barrier(self._group, async_op=True)
            barrier.wait()
        dist.destroy_process_group()
        del self._group

    def stop(self, cause: str) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's, which would cut the message short.
        raise StoppedError(
            f"Process {self.rank} of {self.size} stopped, because {cause}. What the run has spent stays spent, and is "
            "on record beside --out. Run the same command with --resume, on any number of processes."
        ) from None

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        try:
            yield
        except StoppedError:
            raise
        except RuntimeError:
            self.stop("another has died or cannot be reached")

    def gather(self, value: _Value) -> list[_Value]:
        """A process that refuses sends its refusal in place of its next value, and all of them raise it."""
        values: list[Any] = [None] * self.size
        with self._exchange():
            dist.all_gather_object(values, value, group=self._group)
        if refusals := [found for found in values if isinstance(found, InputError)]:
            self.refused = True
            raise refusals[0]
        return values

    def add(self, exact: Tensor) -> Tensor:
        self.spending = True
        with self._exchange():
            dist.reduce(exact, 0, group=self._group)
        return exact

    def share(self, public: Tensor) -> Tensor:
        with self._exchange():
            dist.broadcast(public, 0, group=self._group)
        return public

    def joined(self, own: Tensor, count: int) -> Tensor:
        whole = own.new_zeros(count, *own.shape[1:])
        whole[self.own(count)] = own
        with self._exchange():
            dist.all_reduce(whole, group=self._group)
        return whole


class _Divided(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable[[Tensor], Tensor], team: Team) -> Tensor:
        with torch.enable_grad():
            rows = x[team.own(len(x))].detach().requires_grad_()
            found = function(rows)
        context.kept = rows, found, team
        return team.joined(found.detach(), len(x))

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        rows, found, team = context.kept
        return team.joined(torch.autograd.grad(found, rows, slope[team.own(len(slope))])[0], len(slope)), None, None


def divided(function: Callable[[Tensor], Tensor], x: Tensor, team: Team) -> Tensor:
    """`function(x)` for public rows that it maps each on its own, with the work and its gradient's shared out."""
    return _Divided.apply(x, function, team) if 1 < team.size <= len(x) else function(x)


_current = Team()


def current() -> Team:
    """This process's team. It is on its own outside `joined`."""
    return _current


@contextmanager
def joined(device: str) -> Iterator[Team]:
    """Link up with the processes that the environment names. A refusal in one becomes a refusal in all."""
    global _current
    on_gpus = device != "cpu" and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
    apart = device in ("auto", "cuda") and int(os.environ.get("LOCAL_WORLD_SIZE", "1")) <= torch.cuda.device_count()
    try:
        # NCCL refuses two processes on one GPU.
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus and apart else "gloo", timeout=_PATIENCE)
        team = _Linked()
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot reach the other processes: {reason(error)}. Start them all with torchrun.") from None
    _current = team
    signal.signal(signal.SIGTERM, lambda *_: team.stop("it was told to, as torchrun does when another one dies"))
    try:
        yield team
        team.gather(None)  # None reports success before the leader has written the release.
        team.end()
    except InputError as error:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if not (team.refused or team.spending):
            with suppress(InputError, StoppedError):
                team.gather(error)
        if team.refused:
            team.end()
            if not team.leads:
                raise SystemExit(2) from None  # The leader gives the message.
        raise
    finally:
        _current = Team()
