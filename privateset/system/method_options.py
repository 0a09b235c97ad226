"""The options of each method, and the tables that name the methods. It imports no torch, so that `--help` is quick.

A few fields are typed `Any`. Their types need torch, or change when a file is replaced by its lines.
`jobs/keyword_types.py` has the exact type of each.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from privateset.system.errors import InputError
from privateset.system.files import StrPath
from privateset.system.labelling import Modality, Schema
from privateset.system.options import (
    ENCODER_SIZE,
    ENCODER_SIZES,
    MAX_EPOCHS,
    MIN_MULTIPLIER,
    SCHEDULES,
    Options,
    choice,
    flag_of,
    number,
    option,
    switch,
    text,
    whole,
)

# The class of the method that distils images under each preset.
PRESETS = {
    "fast": "privateset.methods.matching.images:FastMatching",
    "paper": "privateset.methods.matching.images:PaperMatching",
    "pretrained": "privateset.methods.pretrained.preset:PretrainedMatching",
}
SMALL_SIDE = 32  # Larger images get the pretrained preset by default.
_NAME_OR_FOLDER = "NAME_OR_FOLDER"


# Each of these gives a dataclass field that several kinds of options have.
def _image_encoders() -> Any:
    names = "ResNet-18, DINOv2-small and ViT-tiny"
    return option(f"images: public encoders, by hub name or folder (default: {names})", metavar="A,B")


def _encoder_size() -> Any:
    return whole(f"the side at which they see an image (default: {ENCODER_SIZE})", None, *ENCODER_SIZES)


def _text_encoder() -> Any:
    return option("text: the public encoder (default: all-MiniLM-L6-v2)", metavar=_NAME_OR_FOLDER)


def _block() -> Any:
    return option("text: words and names never to release, one a line", metavar="FILE")


def _allow() -> Any:
    return option("text: words to release though they look like names or are rude, one a line", metavar="FILE")


def _describe() -> Any:
    return option("text: a CSV of label and description, for classes named by codes. It is published", metavar="FILE")


def _template() -> Any:
    return option('the prompt, with label columns in braces: "Write a {label} review of a film."')


def refuse_encoders(options: Options, message: str) -> None:
    """Refuse `--encoder` and `--encoder-size`. The `message` has a pair of braces for the flag."""
    for name, value in options.pick("encoder", "encoder_size").items():
        if value is not None:
            raise InputError(message.format(flag_of(name)))


@dataclass(frozen=True)
class MatchingOptions(Options):
    """The options of `distill` on images, and of `continual`."""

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
    encoder: Any = _image_encoders()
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
        if schema.modality == Modality.TEXT or self.arch is not None or self.batch_size is not None:
            return "fast"
        has_encoders = self.encoder is not None or self.encoder_size is not None
        if has_encoders or schema.multi_label or max(schema.shape[1:]) > SMALL_SIDE:
            return "pretrained"
        return "fast"

    def flags(self) -> dict[str, Any]:
        """The options of gradient matching that a resumed run must leave as they were."""
        return self.pick("preset", "spc", "steps", "batch_size", "prior", "distance", "shared_augment")


@dataclass(frozen=True)
class DistillOptions(MatchingOptions):
    """The options of `distill`, with those for text."""

    model: StrPath | None = _text_encoder()
    tokens: int | None = whole("text: the length of a sample (default: 10)", most=128)
    max_tokens: int | None = whole("text: tokens read of each record (default: 128; paper preset, 64)", most=8192)
    describe: Any = _describe()
    block: Any = _block()
    allow: Any = _allow()

    def for_text_only(self) -> dict[str, Any]:
        return self.pick("model", "tokens", "max_tokens", "describe", "block", "allow")


@dataclass(frozen=True)
class PublishOptions(Options):
    """The options of `publish`."""

    arch: Any = option("scattering (the default), probe, a network or FILE.py; for text, probe (the default) or lora")
    batching: str = choice("how batches are drawn, and so how they are accounted", "poisson", ("poisson", "shuffle"))
    schedule: str = choice("how the noise falls", "uniform", SCHEDULES)
    public_validation: Any = option("public data whose accuracy steers --schedule validation", metavar="DATA")
    epochs: int | None = whole("default: 40 for scattering and probe, 8 for lora, 15 for a network", most=MAX_EPOCHS)
    batch_size: int | None = whole("the expected number of units in a step")
    sigma: float | None = number("the first noise multiplier; the run ends at --eps", None, MIN_MULTIPLIER, 1e6)
    learning_rate: float | None = number("Adam's (default: chosen from the number of steps)", None, 1e-8, 10)
    model: StrPath | None = _text_encoder()
    max_tokens: int | None = whole("text: tokens read of each record (default: 128)", most=8192)
    encoder: Any = _image_encoders()
    encoder_size: int | None = _encoder_size()

    def __post_init__(self) -> None:
        super().__post_init__()
        follows_validation = self.schedule == "validation"
        if follows_validation and self.sigma is not None and self.epochs is not None:
            raise InputError("With --sigma, --schedule validation runs until the budget is spent. Leave out --epochs.")
        if follows_validation != (self.public_validation is not None):
            raise InputError("--schedule validation and --public-validation DATA go together. Give both or neither.")


@dataclass(frozen=True)
class GeneratorOptions(Options):
    """The options that every method of `generate` has."""

    samples: int | None = whole("how many to draw (default: 5000 images, 200 texts)")


@dataclass(frozen=True)
class WritingOptions(GeneratorOptions):
    """The options of every method that writes texts."""

    model: StrPath | None = option(
        "the public language model (default: SmolLM2-Instruct, of 360M for keywords and otherwise 135M)",
        metavar=_NAME_OR_FOLDER,
    )
    about: str | None = text('what the texts are, as in "customers\' messages to a bank". It is published')
    describe: Any = _describe()
    block: Any = _block()
    allow: Any = _allow()

    def public_values(self) -> dict[str, Any]:
        """The options by name. The words to block and to allow may be people's names, and so are written nowhere."""
        return {name: value for name, value in vars(self).items() if name not in ("block", "allow")}

    def published_texts(self) -> list[str]:
        """The user's own texts that steer the writer, and that a release shows as they are."""
        values = vars(self)
        texts = [self.about, values.get("template"), *(values.get("examples") or ())]
        texts += (self.describe or {}).values()
        return [published for published in texts if published]


@dataclass(frozen=True)
class CallingOptions(WritingOptions):
    """The options for a model that is only called, and never trained."""

    examples: Any = option("a few public texts of the kind, one a line. They are published", metavar="FILE")
    endpoint: str | None = option("an OpenAI-compatible server, with its key in OPENAI_API_KEY", metavar="URL")
    timeout: float = number("seconds for each call to the server", 120.0, 0.01, 86_400)
    encoder: Any = option(
        "the model that texts are compared in (default: all-MiniLM-L6-v2). The teacher of keywords may have a second, "
        "after a comma (default: paraphrase-multilingual-MiniLM-L12-v2)",
        metavar=_NAME_OR_FOLDER,
    )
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
    """In the paper of Xie and others (2024), T is `rounds` and L is `variations` + 1."""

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


class GeneratorMethod(NamedTuple):
    """A method of `generate`. Its class is named as "module:Class", and is imported only when it is used."""

    class_name: str
    options_type: type[GeneratorOptions]


GENERATORS = {
    "merf": GeneratorMethod("privateset.methods.merf:Merf", GeneratorOptions),
    "keywords": GeneratorMethod("privateset.methods.text.keywords.method:Keywords", KeywordOptions),
    "finetune": GeneratorMethod("privateset.methods.text.finetune:Finetuning", FinetuneOptions),
    "evolve": GeneratorMethod("privateset.methods.text.evolution:Evolution", EvolutionOptions),
}


def audited_methods() -> list[str]:
    """What `audit --method` takes."""
    return ["distill", "publish", *GENERATORS]


def inspected_methods() -> list[str]:
    """What `inspect --method` takes. A preset's name stands for `distill` with that preset."""
    return [*audited_methods(), *PRESETS]


METHOD_OPTIONS: tuple[type[Options], ...] = (
    DistillOptions,
    PublishOptions,
    *(generator.options_type for generator in GENERATORS.values()),
)


def options_of(method: str, keywords: Mapping[str, Any]) -> Options:
    """The options of what `--method` names, from all the methods' `keywords`. Those of other methods are refused."""
    kind: type[Options] = DistillOptions
    if method in PRESETS:
        if keywords.get("preset") not in (None, method):
            raise InputError(f"--method {method} is a preset, and --preset names another. Leave out one.")
        keywords = {**keywords, "preset": method}
    elif method == "publish":
        kind = PublishOptions
    elif method in GENERATORS:
        kind = GENERATORS[method].options_type
    for name, value in keywords.items():
        if value is not None and value is not False and name not in kind.names():
            raise InputError(f"{flag_of(name)} does not apply to --method {method}. Leave it out, or choose another.")
    return kind.of(keywords)
