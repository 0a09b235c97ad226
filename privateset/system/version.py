"""The package's version, and comparing it with those that stored files name."""

VERSION = "0.3.0"
VERSION_PATTERN = r"^[0-9]{1,4}\.[0-9]{1,4}\.[0-9]{1,4}$"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in version.split("."))


def is_before(version: str, other: str) -> bool:
    """Whether `version` is older than `other`. Both must match `VERSION_PATTERN`."""
    return _numbers(version) < _numbers(other)
