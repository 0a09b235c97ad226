"""Several processes that hold disjoint units of one dataset, as `torchrun` starts them.

Clipped sums travel between the processes before any noise is added, so the link between them must be trusted.
"""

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

# The rank of the leader.
_LEADER = 0
# How long to wait for a process that is slow to read its shard. One that dies is noticed at once.
_TIMEOUT = datetime.timedelta(hours=2)


class Team:
    """The processes of a run. This class is a process on its own, and `_LinkedTeam` is one among several.

    Every process makes the same calls, in the same order. The leader alone writes to disk and draws noise.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
    """

    rank = _LEADER
    size = 1

    @property
    def leads(self) -> bool:
        return self.rank == _LEADER

    def gather(self, value: _Value) -> list[_Value]:
        """Every process's value, in order of rank, so that the leader's is first."""
        return [value]

    def add(self, exact: Tensor) -> Tensor:
        """The sum of every process's clipped sum, which is private. Only the leader's result may be used."""
        return exact

    def share(self, public: Tensor) -> Tensor:
        """The leader's tensor. The other processes give one of the same shape to receive it in."""
        return public

    def own(self, count: int) -> slice:
        """This process's part of `count` pieces of public work."""
        start = count * self.rank // self.size
        stop = count * (self.rank + 1) // self.size
        return slice(start, stop)

    def joined(self, own: Tensor, count: int) -> Tensor:
        """All `count` rows of a public tensor, of which each process gives its `own` part."""
        return own


class _LinkedTeam(Team):
    """One process among several, linked by `torch.distributed`.

    Attributes:
        has_sent_sums: Whether a query has been answered, so that it is too late to refuse the run.
        has_shared_refusal: Whether all the processes have learnt of a refusal.
    """

    def __init__(self, backend: str) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.has_sent_sums = False
        self.has_shared_refusal = False
        # The default group may never end: some of torch's modules keep it in their default arguments, once imported.
        group = dist.new_group(timeout=_TIMEOUT, backend=backend)
        assert isinstance(group, dist.ProcessGroup)  # Every process is a member.
        self._group = group

    def end(self) -> None:
        """End the threads that carried our tensors. One that lets go of a tensor as Python exits aborts the process."""
        with suppress(RuntimeError):  # The work is done, so a process that has already left does not matter.
            # This holds the last call's tensors until we return. Torch 2.6 deadlocks if a thread frees them meanwhile.
            barrier = dist.barrier(self._group, async_op=True)
            assert barrier is not None
            barrier.wait()
        dist.destroy_process_group()
        del self._group

    def stop(self, cause: str) -> NoReturn:
        """Stop this process, with a message that says how to resume the run."""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's signal would cut the message short.
        raise StoppedError(
            f"Process {self.rank} of {self.size} stopped, because {cause}. What the run has spent stays spent, and is "
            "on record beside --out. Run the same command with --resume, on any number of processes."
        ) from None

    @contextmanager
    def _stopping_if_link_fails(self) -> Iterator[None]:
        try:
            yield
        except StoppedError:  # The signal handler raised this, and it already says why.
            raise
        except RuntimeError:  # Gloo reports a lost link with no narrower type.
            self.stop("another has died or cannot be reached")

    def gather(self, value: _Value) -> list[_Value]:
        """As `Team.gather`. A process that refuses sends its refusal in place of its next value, and all raise it."""
        values: list[Any] = [None] * self.size  # Torch replaces each None.
        with self._stopping_if_link_fails():
            dist.all_gather_object(values, value, group=self._group)
        for received in values:
            if isinstance(received, InputError):
                self.has_shared_refusal = True
                raise received
        return values

    def add(self, exact: Tensor) -> Tensor:
        self.has_sent_sums = True
        with self._stopping_if_link_fails():
            dist.reduce(exact, _LEADER, group=self._group)
        return exact

    def share(self, public: Tensor) -> Tensor:
        with self._stopping_if_link_fails():
            dist.broadcast(public, _LEADER, group=self._group)
        return public

    def joined(self, own: Tensor, count: int) -> Tensor:
        whole = own.new_zeros(count, *own.shape[1:])
        whole[self.own(count)] = own
        with self._stopping_if_link_fails():
            dist.all_reduce(whole, group=self._group)
        return whole


class _Divided(torch.autograd.Function):
    """A function of rows, of which each process computes its own, forwards and backwards.

    `context` is `Any` because autograd's context takes whatever attributes it is given.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, function: Callable[[Tensor], Tensor], team: Team) -> Tensor:
        with torch.enable_grad():
            own_input = x[team.own(len(x))].detach().requires_grad_()
            own_output = function(own_input)
        context.own_input = own_input
        context.own_output = own_output
        context.team = team
        return team.joined(own_output.detach(), len(x))

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        team: Team = context.team
        count = len(grad_output)
        [own_gradient] = torch.autograd.grad(context.own_output, context.own_input, grad_output[team.own(count)])
        return team.joined(own_gradient, count), None, None


def divided(function: Callable[[Tensor], Tensor], x: Tensor, team: Team) -> Tensor:
    """`function(x)`, with the work for it and for its gradient shared out among the team.

    The rows of `x` must be public, and the function must map each of them on its own.
    """
    if team.size == 1 or len(x) < team.size:
        return function(x)
    return _Divided.apply(x, function, team)


_current = Team()


def current() -> Team:
    """This process's team. Outside `joined`, the process is on its own."""
    return _current


def _takes_own_gpu(device: str) -> bool:
    """Whether `--device` gives this process a GPU to itself, as NCCL needs. Any GPU that it gets is made current."""
    if device == "cpu" or not torch.cuda.is_available():
        return False
    gpu_count = torch.cuda.device_count()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % gpu_count)
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return device in ("auto", "cuda") and local_processes <= gpu_count


def _common_backend(has_own_gpu: bool) -> str:
    """How tensors will travel. The processes agree on it over Gloo, since each sees only its own machine."""
    all_have_gpus = torch.tensor(int(has_own_gpu))
    dist.all_reduce(all_have_gpus, dist.ReduceOp.MIN)
    return "cpu:gloo,cuda:nccl" if all_have_gpus else "gloo"


def _link(device: str) -> _LinkedTeam:
    has_own_gpu = _takes_own_gpu(device)
    try:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
        return _LinkedTeam(_common_backend(has_own_gpu))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"Cannot reach the other processes: {reason(error)}. Start them all with torchrun.") from None


def _refuse_together(team: _LinkedTeam, refusal: InputError) -> None:
    """Pass a refusal on, unless it is too late. Once all have it, they part, and only the leader gives the message."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun's signal would cut the message short.
    if not (team.has_shared_refusal or team.has_sent_sums):
        with suppress(InputError, StoppedError):
            team.gather(refusal)
    if team.has_shared_refusal:
        team.end()
        if not team.leads:
            raise SystemExit(2) from None


@contextmanager
def joined(device: str) -> Iterator[Team]:
    """Link up with the processes that the environment names. A refusal in one of them becomes a refusal in all."""
    global _current
    team = _link(device)
    _current = team
    signal.signal(signal.SIGTERM, lambda *_: team.stop("it was told to, as torchrun does when another one dies"))
    try:
        yield team
        team.gather(None)  # No process reports success before the leader has written the release.
        team.end()
    except InputError as refusal:
        _refuse_together(team, refusal)
        raise
    finally:
        _current = Team()
