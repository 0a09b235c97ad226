"""Every option's default, check and help. Flags and keywords both fill these. It imports no torch, for `--help`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from privateset.system.errors import InputError, check_choice, check_number, check_text, check_whole
from privateset.system.files import StrPath
from privateset.system.labelling import TEXT, Schema

BASELINES = ("dpsgd", "merf")
STRATEGIES = {"replay": "Private replay", "dpsgd": "DP-SGD", "merf": "DP-MERF replay"}
PROTOCOLS = ("quick", "paper", "dsa")
TEXT_ARCHS = ("probe", "textcnn", "transformer")
TFIDF = "tfidf"
EXPORTS = ("images", "csv", "idx", "pt", "parquet")
SCHEDULES = ("uniform", "time", "step", "exponential", "polynomial", "validation")
AUDITED = ("distill", "publish", "finetune", "evolve", "keywords", "merf")
MOST_EPOCHS = 1000
# Calibration never goes below this. A huge ε then gets more noise than it needs, which is safe.
MIN_MULTIPLIER = 0.1
# The method that distils images under each preset.
PRESETS = {
    "fast": "privateset.methods.matching.images:ImageMatching",
    "paper": "privateset.methods.matching.images:ImageMatching",
    "pretrained": "privateset.methods.pretrained.preset:PretrainedMatching",
}
IMAGE_ENCODERS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small", "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k")
# The side that image encoders see by default, and the least and the most.
ENCODER_SIZE, ENCODER_SIZES = 112, (16, 1024)
# The least and the most side of an image, as it is read or made.
MIN_SIDE, MAX_SIDE = 8, 256
MAX_CLASSES = 1000
# The most clusters that the pretrained preset measures in a class.
MAX_CLUSTERS = 12
# Larger images get the pretrained preset by default.
SMALL_SIDE = 32
_MODEL = "NAME_OR_FOLDER"


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def option(help: str, default: Any = None, check: Callable[[str, Any], Any] | None = None, **flag: Any) -> Any:
    """`check(flag, value)` gives the value to keep, and `flag` goes to argparse."""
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
    """A value of None is left to the method."""

    def __post_init__(self) -> None:
        for known in fields(self):
            if (value := getattr(self, known.name)) is not None and (check := known.metadata.get("check")):
                object.__setattr__(self, known.name, check(flag_of(known.name), value))

    @classmethod
    def names(cls) -> list[str]:
        return [known.name for known in fields(cls)]

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From those keywords that are its own. None stands for the default."""
        return cls(**{name: given[name] for name in cls.names() if given.get(name) is not None})

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


def refuse_unknown(call: str, given: Mapping[str, Any], *kinds: type[Options]) -> None:
    if unknown := given.keys() - {name for kind in kinds for name in kind.names()}:
        raise TypeError(f"{call}() got an unexpected keyword argument {min(unknown)!r}")


# How a dataset is laid out.
LAYOUT = (
    *("image_column", "images", "columns", "label_pattern", "labels", "one_hot", "uncertain", "label_separator"),
    "window",
)
READING = ("size", "channels", "range", "text_column", "label_column", *LAYOUT, "skip_bad")
PEOPLE = ("unit", "unit_pattern")
TRAIL = ("owner", "recipient", "purpose")
UNITS, LEDGER, MACHINE = (*PEOPLE, "classes"), ("ledger", "total_eps", *TRAIL), ("device", "seed")


@dataclass(frozen=True)
class RunOptions(Options):
    """What every command that spends takes. `ReadOptions` checks those about the data."""

    delta: float = option("δ, well under 1 / the number of units", 1e-5, type=float)
    unit: Any = option(
        "whose each record is, or record to protect single records (default: PatientID for DICOM; one record for "
        "data that names no people)",
        metavar="folder|COLUMN|record",
    )
    unit_pattern: str | None = option("the person, as the first group of this in a file's path", metavar="REGEX")
    classes: Any = option("declare the class names as public, or COLUMN=a,b for each", metavar="a,b,c")
    records: int | None = whole("declare the number of units as public, which saves 1%% of ε")
    size: int | Sequence[int] | None = option("resize every image to N × N, or to HxW", metavar="N")
    channels: int | None = option("convert every image to grey or to colour", type=int, choices=(1, 3))
    range: Sequence[float] | None = option("the values that are black and white", metavar="LOW,HIGH")
    window: Sequence[float] | None = option("the same for CT, in Hounsfield units", metavar="CENTRE,WIDTH")
    text_column: Any = option(
        "a table's column of texts (default: text); several are joined in order", action="append", metavar="NAME"
    )
    label_column: Any = option("its labels (default: label); for text it may repeat", action="append", metavar="NAME")
    image_column: str | None = option(
        "its file names, ids or image bytes (default: path, file_name, filename or image)", metavar="NAME"
    )
    images: StrPath | None = option("where its files are, at any depth (default: the table's folder)", metavar="DIR")
    columns: str | Sequence[str] | None = option("names for a table without a header", metavar="a,b")
    label_pattern: str | None = option("the label, as the first group of this in a file's path", metavar="REGEX")
    labels: str | Sequence[str] | None = option("one 0/1 column a label; a record may have several", metavar="a,b,c")
    one_hot: bool = switch("with --labels: each record has exactly one, which is its class")
    uncertain: int | None = option("with --labels: what -1 stands for", type=int, choices=(0, 1))
    label_separator: str | None = option("what stands between several labels in one cell", metavar="'|'")
    no_labels: bool = switch("read a table's texts without any labels")
    skip_bad: bool = switch("leave out bad records, and list them")
    out: StrPath | None = option("the release folder to write", metavar="DIR")
    overwrite: bool = switch("replace an existing release; this refunds nothing")
    resume: bool = switch("finish a run that was stopped")
    data_moved: bool = switch("with --resume: the same data is now at another path")
    ledger: StrPath | None = option("add up the releases from one dataset in this file", metavar="FILE")
    total_eps: float | None = option("refuse a release that would take the ledger past this", type=float, metavar="E")
    owner: str | None = text("who holds the data, for the release's README and the ledger")
    recipient: str | None = text("who the release is for, likewise")
    purpose: str | None = text("what it is for, likewise")
    device: Any = option("auto (a CUDA GPU if there is one), cpu, cuda or cuda:N", "auto")
    seed: int = whole("fixes public randomness only, never noise or sampling", 0, 0, 2**64)
    progress: bool = True


def _encoders() -> Any:
    names = "ResNet-18, DINOv2-small and ViT-tiny"
    return option(f"images: public encoders, by hub name or folder (default: {names})", metavar="A,B")


def _encoder_size() -> Any:
    return whole(f"the side at which they see an image (default: {ENCODER_SIZE})", None, *ENCODER_SIZES)


def refuse_encoders(options: Options, message: str) -> None:
    """`message` has a place for the flag."""
    if given := [name for name, value in options.pick("encoder", "encoder_size").items() if value is not None]:
        raise InputError(message.format(flag_of(given[0])))


def _block() -> Any:
    return option("text: words and names never to release, one a line", metavar="FILE")


def _allow() -> Any:
    return option("text: words to release though they look like names or are rude, one a line", metavar="FILE")


@dataclass(frozen=True)
class MatchingOptions(Options):
    preset: str | None = choice(
        "fast, for small networks; pretrained, for pretrained ones; or paper, the published algorithm (default: "
        f"pretrained for images over {SMALL_SIDE} pixels, and otherwise fast)",
        None,
        PRESETS,
    )
    spc: int = whole("samples per class", 10)
    steps: int | None = whole(
        "private steps (default: from ε and the size); pretrained preset: of synthesis (120)", most=10**6
    )
    batch_size: int | None = whole("the expected number of units in a step")
    prior: str = choice("what is optimised: the pixels, or a generator of them", "pixels", ("pixels", "generator"))
    arch: Any = option("the networks matched: names between commas, or FILE.py (default: convnet)")
    distance: str | None = choice("paper preset: of gradients (default: rows)", None, ("rows", "cosine", "squared"))
    shared_augment: bool = switch("paper preset: augment records and samples alike")
    encoder: Any = _encoders()
    encoder_size: int | None = _encoder_size()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preset == "pretrained":
            if self.arch not in (None, "convnet"):
                raise InputError("The pretrained preset matches the networks that --encoder names. Leave out --arch.")
            if self.batch_size:
                raise InputError("Each query of the pretrained preset takes all the units. Leave out --batch-size.")
        elif self.preset is not None:
            refuse_encoders(self, "{} is for images under --preset pretrained. Add that, or leave it out.")
        if self.preset != "paper" and (self.distance or self.shared_augment):
            raise InputError("--distance and --shared-augment belong to the paper preset. Add --preset paper.")

    def preset_for(self, schema: Schema) -> str:
        """The preset that was given, or else the one that suits the kind of data and the other flags."""
        if self.preset is not None:
            return self.preset
        if schema.kind == TEXT or self.arch is not None or self.batch_size is not None:
            return "fast"
        has_encoders = self.encoder is not None or self.encoder_size is not None
        if has_encoders or schema.several or max(schema.shape[1:]) > SMALL_SIDE:
            return "pretrained"
        return "fast"

    def flags(self) -> dict[str, Any]:
        return self.pick("preset", "spc", "steps", "batch_size", "prior", "distance", "shared_augment")


@dataclass(frozen=True)
class DistillOptions(MatchingOptions):
    model: StrPath | None = option("text: the public encoder (default: all-MiniLM-L6-v2)", metavar=_MODEL)
    tokens: int | None = whole("text: the length of a sample (default: 10)", most=128)
    max_tokens: int | None = whole("text: tokens read of each record (default: 128; paper preset, 64)", most=8192)
    block: Any = _block()
    allow: Any = _allow()


@dataclass(frozen=True)
class PublishOptions(Options):
    arch: Any = option("scattering (the default), probe, a network or FILE.py; for text, probe (the default) or lora")
    batching: str = choice("how batches are drawn, and so how they are accounted", "poisson", ("poisson", "shuffle"))
    schedule: str = choice("how the noise falls", "uniform", SCHEDULES)
    public_validation: Any = option("public data whose accuracy steers --schedule validation", metavar="DATA")
    epochs: int | None = whole("default: 40 for scattering and probe, 8 for lora, 15 for a network", most=MOST_EPOCHS)
    batch_size: int | None = whole("the expected number of units in a step")
    sigma: float | None = number("the first noise multiplier; the run ends at --eps", None, MIN_MULTIPLIER, 1e6)
    learning_rate: float | None = number("Adam's (default: chosen from the number of steps)", None, 1e-8, 10)
    model: StrPath | None = option("text: the public encoder (default: all-MiniLM-L6-v2)", metavar=_MODEL)
    max_tokens: int | None = whole("text: tokens read of each record (default: 128)", most=8192)
    encoder: Any = _encoders()
    encoder_size: int | None = _encoder_size()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule == "validation" and None not in (self.sigma, self.epochs):
            raise InputError("With --sigma, --schedule validation runs until the budget is spent. Leave out --epochs.")
        if (self.public_validation is None) == (self.schedule == "validation"):
            raise InputError("--schedule validation and --public-validation DATA go together. Give both or neither.")


@dataclass(frozen=True)
class GeneratorOptions(Options):
    samples: int | None = whole("how many to draw (default: 5000 images, 200 texts)")


@dataclass(frozen=True)
class WritingOptions(GeneratorOptions):
    model: StrPath | None = option(
        "the public language model (default: SmolLM2-Instruct, of 360M for keywords and otherwise 135M)", metavar=_MODEL
    )
    about: str | None = text('what the texts are, as in "customers\' messages to a bank". It is published')
    block: Any = _block()
    allow: Any = _allow()


def _template() -> Any:
    return option('the prompt, with label columns in braces: "Write a {label} review of a film."')


@dataclass(frozen=True)
class CallingOptions(WritingOptions):
    """For a model that is only called, and never trained."""

    examples: Any = option("a few public texts of the kind, one a line. They are published", metavar="FILE")
    endpoint: str | None = option("an OpenAI-compatible server, with its key in OPENAI_API_KEY", metavar="URL")
    timeout: float = number("seconds for each call to the server", 120.0, 0.01, 86_400)
    encoder: StrPath | None = option("the model that texts are compared in (default: all-MiniLM-L6-v2)", metavar=_MODEL)
    max_tokens: int = whole("the longest text", 32, 4, 4096)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if given.get("timeout") is not None and given.get("endpoint") is None:
            raise InputError("--timeout is for a server. Add --endpoint URL, or leave it out.")
        return super().of(given)


@dataclass(frozen=True)
class KeywordOptions(CallingOptions):
    drafts: int = whole("written for each text that is kept", 3, 1, 100)
    temperature: float = number("for sampling", 0.7, 0.01, 5)


@dataclass(frozen=True)
class FinetuneOptions(WritingOptions):
    template: str | None = _template()
    epochs: float | None = number("default: as many as visit 1,500 units, up to 5; 0 tunes nothing", None, 0, 1000)
    batch_size: int = whole("the expected number of units in a step", 250)
    prompt_variance: float = number("the weight of the wrong prompts' loss", 0.2, 0, 1)
    guidance: float = number("how much to exaggerate what tells the classes apart; 1 is none", 4.0, 0, 10)
    max_tokens: int = whole("the longest text", 48, 4, 4096)
    temperature: float = number("for sampling", 0.9, 0.01, 5)


@dataclass(frozen=True)
class EvolutionOptions(CallingOptions):
    """In the paper of Xie and others, T is `rounds` and L is `variations` + 1."""

    template: str | None = _template()
    rounds: int = whole("rounds of votes; 0 gives the model's first texts", 5, 0, 49)
    variations: int = whole("made of each text in each round", 2, 1, 100)
    variation: str = choice("how a text is varied", "blanks", ("blanks", "paraphrase"))
    selection: str = choice("keep the most voted for, or resample as the older method", "top", ("top", "resample"))
    temperature: float = number("for sampling", 1.0, 0.01, 5)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        if given.get("selection") == "resample" and given.get("variations") is not None:
            raise InputError("--selection resample makes one variation of each text. Leave out --variations.")
        return super().of(given)


# Each method of `generate`, and its options.
GENERATORS: dict[str, tuple[str, type[GeneratorOptions]]] = {
    "merf": ("privateset.methods.merf:Merf", GeneratorOptions),
    "keywords": ("privateset.methods.text.keywords:Keywords", KeywordOptions),
    "finetune": ("privateset.methods.text.finetune:Finetuning", FinetuneOptions),
    "evolve": ("privateset.methods.text.evolution:Evolution", EvolutionOptions),
}
