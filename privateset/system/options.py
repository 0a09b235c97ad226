"""How an option is declared, with its default, its check and its help, and the limits that several options share.

Flags and keywords both fill the same dataclasses. This module imports no torch, so that `--help` is quick.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from privateset.system.errors import check_choice, check_number, check_text, check_whole

BASELINES = ("dpsgd", "merf")
STRATEGIES = {"replay": "Private replay", "dpsgd": "DP-SGD", "merf": "DP-MERF replay"}
PROTOCOLS = ("quick", "paper", "dsa")
TFIDF = "tfidf"
EXPORTS = ("images", "csv", "idx", "pt", "parquet")
SCHEDULES = ("uniform", "time", "step", "exponential", "polynomial", "validation")
MAX_EPOCHS = 1000
MAX_STEPS = 10**6  # Of gradient matching. It is the limit of --steps.
# Calibration never goes below this. A huge ε then gets more noise than it needs, which is safe.
MIN_MULTIPLIER = 0.1
IMAGE_ENCODERS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
# The side that image encoders see by default.
ENCODER_SIZE = 112
# The least and the most that `--encoder-size` may be.
ENCODER_SIZES = (16, 1024)
# The least and the most side of an image, as it is read or made.
MIN_SIDE = 8
MAX_SIDE = 256
MAX_SLICES = 256  # Of one volume.
MAX_CLASSES = 1000
MAX_CLASS_NAME = 1000
MAX_ENCODERS = 16
# The most clusters that the pretrained preset measures in a class.
MAX_CLUSTERS = 32


def flag_of(name: str) -> str:
    """The flag for an option's name, such as `--batch-size` for `batch_size`."""
    return f"--{name.replace('_', '-')}"


def option(help: str, default: Any = None, check: Callable[[str, Any], Any] | None = None, **flag: Any) -> Any:
    """Declare a field of an `Options` class. The functions below declare the usual kinds.

    `check(flag, value)` gives the value to keep, or refuses it. The keywords `flag` say how the command line reads it.
    """
    return field(default=default, metadata={"help": help, "check": check, "flag": flag})


def whole(help: str, default: int | None = None, least: int = 1, most: int = 10**9) -> Any:
    return option(help, default, lambda flag, value: check_whole(flag, value, least, most), type=int, metavar="N")


def number(help: str, default: float | None, least: float, most: float) -> Any:
    return option(help, default, lambda flag, value: check_number(flag, value, least, most), type=float)


def choice(help: str, default: str | None, choices: Collection[str]) -> Any:
    return option(help, default, lambda flag, value: check_choice(flag, value, choices), choices=choices)


def text(help: str) -> Any:
    return option(help, None, check_text, metavar="TEXT")


def switch(help: str) -> Any:
    return option(help, False, action="store_true")


@dataclass(frozen=True)
class Options:
    """A set of options, which are checked as it is made. Where a value is None, the method or the data decides."""

    def __post_init__(self) -> None:
        for known in fields(self):
            value = getattr(self, known.name)
            check = known.metadata.get("check")
            if check and value is not None and value is not known.default:
                object.__setattr__(self, known.name, check(flag_of(known.name), value))

    @classmethod
    def names(cls) -> list[str]:
        return [known.name for known in fields(cls)]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The options from a call's keywords, of which it takes only its own. None stands for the default."""
        return cls(**{name: given[name] for name in cls.names() if given.get(name) is not None})

    def is_given(self, name: str) -> bool:
        """Whether an option has another value than None, False or an empty list."""
        value = getattr(self, name)
        return not (value is None or value is False or (isinstance(value, tuple) and not value))

    def pick(self, *names: str) -> dict[str, Any]:
        """The values of these options, by name."""
        return {name: getattr(self, name) for name in names}


def refuse_unknown(call: str, given: Mapping[str, Any], *kinds: type[Options]) -> None:
    """Refuse, as Python would, a keyword of `call` that is no option of these `kinds`."""
    unknown = given.keys() - {name for kind in kinds for name in kind.names()}
    if unknown:
        raise TypeError(f"{call}() got an unexpected keyword argument {min(unknown)!r}")
