"""Checking `--out` for a command that makes one release from another, before its work begins."""

from privateset.releases.coreset import Coreset
from privateset.releases.release import check_destination, check_outside_releases
from privateset.system.errors import InputError
from privateset.system.files import StrPath, check_writable, resolve, writing
from privateset.system.workspaces import recover


def check_out(out: StrPath, source: Coreset | StrPath, overwrite: bool) -> None:
    """Refuse a folder that could not be written, or whose writing would lose something."""
    folder = resolve(out)
    if not isinstance(source, Coreset) and folder == resolve(source):
        raise InputError(f"--out {out} is the release itself. Choose another.")
    recover(folder)
    with writing(folder):
        check_destination(folder, overwrite)
        check_outside_releases(folder, "--out")
        check_writable(folder)
