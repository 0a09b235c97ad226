"""The options of every command that spends. This module imports no torch, so that `--help` is quick."""

from dataclasses import dataclass
from typing import Any

from privateset.system.files import StrPath
from privateset.system.options import option, switch, text, whole
from privateset.system.reading_flags import ReadingFlags

PROVENANCE = ("owner", "recipient", "purpose")
LEDGER = ("ledger", "total_eps", *PROVENANCE)
MACHINE = ("device", "seed")


@dataclass(frozen=True)
class RunOptions(ReadingFlags):
    """The reading flags, with those for the guarantee, the output, the ledger and the machine."""

    delta: float = option("δ, well under 1 / the number of units", 1e-5, type=float)
    records: int | None = whole("declare the number of units as public, which saves 1%% of ε")
    out: StrPath | None = option("the release folder to write", metavar="DIR")
    overwrite: bool = switch("replace an existing release; this refunds nothing")
    resume: bool = switch("finish a run that was stopped")
    data_moved: bool = switch("with --resume: the same data is now at another path")
    hide_shares: bool = switch("keep the classes' shares of the data out of the release")
    ledger: StrPath | None = option("add up the releases from one dataset in this file", metavar="FILE")
    total_eps: float | None = option("refuse a release that would take the ledger past this", type=float, metavar="E")
    owner: str | None = text("who holds the data, for the release's README and the ledger")
    recipient: str | None = text("who the release is for, likewise")
    purpose: str | None = text("what it is for, likewise")
    device: Any = option("auto (a CUDA GPU if there is one), cpu, cuda or cuda:N", "auto")
    seed: int = whole("fixes public randomness only, never noise or sampling", 0, 0, 2**64)
    progress: bool = True
