"""The second phase of every command that spends: the size, the plan, the queries and the release."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from privateset.datasets.options import ReadOptions
from privateset.jobs.checkpoint import Checkpoint, RunFolder
from privateset.jobs.metadata import RunFacts, release_of
from privateset.jobs.progress import Progress
from privateset.methods.method import Method, MethodOutput, Setup
from privateset.methods.plan import Plan, PlanT, check_fits_settings, restore_plan
from privateset.methods.shares import evened
from privateset.methods.signal import release_warnings
from privateset.methods.state import State
from privateset.privacy.ledger import Ledger
from privateset.privacy.private_data import PrivateData
from privateset.privacy.size import PublicSize, measure_size
from privateset.privacy.stages import Budget, Stages
from privateset.releases.coreset import Coreset
from privateset.releases.loading import open_release
from privateset.releases.model import Model
from privateset.releases.release import fingerprint_of, write_release
from privateset.system.errors import InputError, StoppedError
from privateset.system.run_options import RunOptions

# The journal's keys for the plan of a method, and for the plans of the tasks of `continual`.
PLAN = "recipe"
TASK_PLANS = "recipes"

_log = logging.getLogger("privateset")


def _record_fingerprint(ledger: Ledger, run_id: str, fingerprint: str) -> None:
    try:
        ledger.record(run_id, fingerprint)
    except InputError as error:  # The release is whole and paid for, so this is no reason to fail.
        _log.warning(f"The release is written, but the ledger did not get its fingerprint {fingerprint}. {error}")


@dataclass(frozen=True)
class Spending:
    """A run whose budget is reserved. It holds no record outside `private_data`.

    Attributes:
        budget: The release's.
        reading: How the records were read.
        provenance: The owner, the recipient and the purpose, as far as they were given.
    """

    private_data: PrivateData
    budget: Budget
    options: RunOptions
    reading: ReadOptions
    provenance: Mapping[str, str]
    folder: RunFolder | None
    ledger: Ledger | None
    checkpoint: Checkpoint

    def finished_release(self) -> Coreset | Model | None:
        """The release, if the run had written it and was stopped only as it cleared up after itself."""
        journal = self.private_data.journal
        out = None
        if self.folder and self.checkpoint.is_empty and self.folder.holds_release_of(journal):
            out = self.folder.out
            if self.ledger:
                _record_fingerprint(self.ledger, journal.run, fingerprint_of(out))
        leaders_out = self.private_data.team.gather(out)[0]
        return None if leaders_out is None else open_release(leaders_out)

    def measure_size(self, by_class: bool) -> PublicSize:
        """Spend a small share of ε on the noisy size, unless a stopped run has done so."""
        return measure_size(self.private_data, self.budget.epsilon, self.options.records, by_class)

    def size_warnings(self, size: PublicSize, needed_per_class: float) -> list[str]:
        """The release's own warning of too little signal, if it has one."""
        shown_size = evened(size) if self.options.hide_shares else size
        return release_warnings(shown_size, len(self.private_data.classes), needed_per_class, self.budget)

    def has_stored(self, key: str) -> bool:
        """Whether a stopped run left its plan or plans under this key.

        Raises:
            ValueError: What it left is damaged.
        """
        journal = self.private_data.journal
        if key not in journal.facts:
            if journal.planned:
                raise ValueError("it has the events of a plan, but not the plan")
            return False
        plans = journal.facts[key] if key == TASK_PLANS else [journal.facts[key]]
        for plan in plans:
            check_fits_settings(plan, journal.facts["settings"])
        return True

    def fix_plan(self, method: Method[Any, PlanT], size: PublicSize) -> PlanT:
        """Give the rest of the budget to the method's plan. A stopped run keeps the plan that it had."""
        private_data = self.private_data
        journal = private_data.journal
        eps = private_data.left_of(self.budget.epsilon)
        if self.has_stored(PLAN):
            plan = restore_plan(method.plan_type, journal.facts[PLAN], len(private_data.classes))
        else:
            # A plan may depend on the device, so the leader's holds for every process.
            plan = private_data.team.gather(method.plan_to_publish(size, eps, self.budget.delta))[0]
            journal.note(**{PLAN: plan.to_json()})

        if not journal.planned:
            events = plan.events(eps, self.budget.delta)
            if not events:  # Some options ask no query at all.
                return plan
            private_data.plan(eps, self.budget.delta, events, plan.adaptive)
        self._log_plan(plan, size)
        return plan

    def _log_plan(self, plan: Plan, size: PublicSize) -> None:
        journal = self.private_data.journal
        [last_stage_events] = journal.stages[-1].branches
        phases = list(journal)[-len(last_stage_events) :]
        description = plan.describe({phase: journal.event(phase) for phase in phases}, size)
        dataset = f"about {size.units:,.0f} units"
        if len(self.private_data.classes) > 1:
            dataset += f" in {len(self.private_data.classes)} classes"
        _log.info(f"Plan for {dataset}: {description}.")

    def drive(
        self,
        run: Callable[[PrivateData, State], Iterator[str]],
        private_data: PrivateData,
        titles: Mapping[str, str],
        prefix: str = "",
    ) -> State:
        """Take a method's `run` to its end, with checkpoints and a bar for each phase that has a title.

        `private_data` is the run's own or that of one task. A task's part of the checkpoint has its own `prefix`.
        """
        state = self.checkpoint.state(prefix)
        with (
            closing(Progress(private_data, titles, self.options.progress)) as progress,
            closing(run(private_data, state)) as phases,  # type: ignore[type-var]
        ):
            for phase in phases:
                if not private_data.prepaid(phase):  # A crash loses prepaid queries, so saving sooner gains nothing.
                    state.save()
                progress.update(phase)
        return state

    def deliver(
        self, method: str, setup: Setup, output: MethodOutput, warnings: Sequence[str], stages: Stages | None = None
    ) -> Coreset | Model:
        """Make the release, and write it if the run has a folder. By default it states all the run's `stages`."""
        journal = self.private_data.journal
        facts = RunFacts(
            method=method,
            setup=setup,
            reading=self.reading,
            stages=journal.charged_stages() if stages is None else stages,
            units=journal.facts["size"]["units"],
            version_that_read=journal.facts["version"],
            provenance=self.provenance,
            warnings=warnings,
        )
        release = release_of(output, facts)
        for warning in output.warnings:
            _log.warning(warning)
        if self.ledger:
            release.on_written = partial(_record_fingerprint, self.ledger, journal.run)
        if self.folder:
            self.folder.check_again(journal)
            self._shut_out_copies()
            journal.note(writing=True)
            write_release(release, self.folder.out, scratch=self.folder.path)
        return release

    def _shut_out_copies(self) -> None:
        """Only one copy of an unfinished run may write a release. Reserving again makes any other copy stale."""
        if self.ledger is None:
            return
        try:
            self.ledger.reserve(self.private_data.journal)
        except InputError as error:
            raise StoppedError(f"{error} The release was not written. Its work is kept for --resume.") from None
