"""`python -m tests.crash DRAWS SIGNAL POINT COUNT ARGUMENTS...`: the command line, signalled part way.

It appends each noise draw to the file DRAWS, and sends itself SIGNAL when it reaches POINT for the COUNT-th time.
"""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

from privateset import checkpoint, release, spending
from privateset.cli.main import main
from privateset.privacy import account, door, journal
from tests.support import shorten


def run(draws, number, point, count, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it as ignored.
    reached = Counter()
    shorten(setattr)

    def after(owner, name, label):
        original = getattr(owner, name)

        def wrapped(*values, **options):
            result = original(*values, **options)
            if label == "draw":
                if values[2] == 0:  # The rehearsal has no noise, and no real record.
                    return result
                with Path(draws).open("a") as file:
                    file.write(f"{values[1]}\n")
            reached[label] += 1
            if (label, reached[label]) == (point, int(count)):
                os.kill(os.getpid(), int(number))
            return result

        setattr(owner, name, wrapped)

    after(door, "add_noise", "draw")
    after(journal.Journal, "save", "journal")
    after(account, "write_json", "reserved")
    after(checkpoint.np, "savez", "archive")
    after(release, "seal", "sealed")
    after(spending, "write_release", "written")
    return main(arguments)


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
