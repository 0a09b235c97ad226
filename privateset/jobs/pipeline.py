"""One method's whole way from the records to its release."""

import logging
from functools import partial
from typing import TypeVar

from privateset.datasets.findings import holder_log
from privateset.datasets.reading import Data
from privateset.datasets.result import ReadRecords
from privateset.jobs.admission import tell_of_names
from privateset.jobs.run import Run, Work
from privateset.jobs.spending import Spending
from privateset.methods.method import AnyMethod
from privateset.releases.coreset import Coreset
from privateset.releases.model import Model

ReleaseT = TypeVar("ReleaseT", Coreset, Model)

_log = logging.getLogger("privateset")


def _announce_teacher(spending: Spending) -> None:
    message = "The teacher is ready, and no more ε will be spent. The samples come next."
    if spending.folder:
        message += " To do without them, press Ctrl-C, and repeat the command with --resume --teacher-only."
    _log.info(message)


def _plan_run_finish(spending: Spending, method: AnyMethod) -> Coreset | Model:
    size = spending.measure_size(method.needs_class_sizes)
    plan = spending.fix_plan(method, size)
    state = spending.drive(partial(method.run, plan), spending.private_data, method.titles)
    if method.has_teacher_first and len(spending.private_data.classes) > 1 and not method.setup.teacher_only:
        state.save()
        _announce_teacher(spending)
    output = method.finish(plan, state)

    if method.screen and (dropped := method.screen.summary()):
        holder_log.warning(dropped)
    warnings = spending.size_warnings(size, method.units_needed().per_class)
    return spending.deliver(method.name, method.setup, output, warnings)


def run_method(run: Run, data: Data, records: ReadRecords, method: AnyMethod, kind: type[ReleaseT]) -> ReleaseT:
    """Spend the run's budget on the `records` of `data`. The release is of the given `kind`."""
    run.check_size(records, method.units_needed())
    if method.screen:
        tell_of_names(records, method.screen)
    work = Work(
        name=method.name,
        flags=method.flags(),
        learnt_values=method.learnt_values,
        rehearse=partial(method.rehearse, method.setup.assumed_size),
        encoder=method.encoder,
    )
    with run.begin(work, records, data) as spending:
        release = spending.finished_release()
        if release is None:
            release = _plan_run_finish(spending, method)
    assert isinstance(release, kind)
    return release
