"""The command line in a process of its own, signalled part way.

It appends each noise draw to the file `draws`, and signals itself on reaching `point` for the `count`-th time.
"""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import torch

from privateset.cli.main import main
from privateset.jobs import checkpoint, spending
from privateset.privacy import journal, ledger, private_data
from privateset.releases import release
from tests.support.data import shorten

# Importing takes far longer than a short run, so the processes are forked from one that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.support.crash", "tests.support.warm_up"])


def started(folder, number, point, count, arguments, environment=None):
    """Returns a function that waits for the process."""
    (folder / "draws").touch()
    log = folder.with_name(f"{folder.name}{(environment or {}).get('RANK', '')}.log")
    given = log, environment or {}, folder / "draws", number, point, count, *map(str, arguments)
    process = FORKS.Process(target=_child, args=given)
    process.start()

    def finish():
        process.join(200)
        process.kill()
        return SimpleNamespace(returncode=process.exitcode, stderr=log.read_text())

    return finish


def crash(*arguments):
    return started(*arguments)()


def _child(log, environment, *arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with log.open("w", buffering=1) as sys.stderr:
        status = run(*arguments)
    os._exit(status)


def run(draws, number, point, count, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    reached = Counter()
    shorten(setattr)

    def after(owner, name, label):
        original = getattr(owner, name)

        def wrapped(*values, **options):
            result = original(*values, **options)
            # The rehearsal has no noise, no real record and no file.
            if (label == "draw" and values[2] == 0) or (label == "answer" and not values[0].budget.private):
                return result
            if label == "journal" and values[0].path is None:
                return result
            if label == "draw":
                with Path(draws).open("a") as file:
                    file.write(f"{values[1]}\n")
            reached[label] += 1
            if (label, reached[label]) == (point, int(count)):
                os.kill(os.getpid(), int(number))
            return result

        setattr(owner, name, wrapped)

    after(private_data, "add_noise", "draw")
    after(private_data.PrivateData, "release", "answer")
    after(journal.Journal, "save", "journal")
    after(ledger, "write_json", "reserved")
    after(checkpoint.np, "savez", "archive")
    after(release, "seal", "sealed")
    after(spending, "write_release", "written")
    return main(arguments)
