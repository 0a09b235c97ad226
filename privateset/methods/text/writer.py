"""What the methods that write texts from prompts have in common."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from privateset.methods.method import Method, MethodOutput, Settings, Setup
from privateset.methods.plan import PlanT
from privateset.methods.text.descriptions import described, used_descriptions
from privateset.methods.text.prompts import class_prompts
from privateset.methods.text.screen import Screen
from privateset.models.hub import label_of
from privateset.models.writing import Fragment
from privateset.privacy.size import PublicSize
from privateset.system.errors import StoppedError, check_whole, listed
from privateset.system.labelling import Modality
from privateset.system.method_options import WritingOptions

DEFAULT_SAMPLES = 200
MAX_SAMPLES = 100_000

WritingOptionsT = TypeVar("WritingOptionsT", bound=WritingOptions)
_log = logging.getLogger("privateset")


def screen_for(options: WritingOptions, classes: Sequence[str], also_allowed: Iterable[str] = ()) -> Screen:
    """The screen for these options, whose lists must have been read from their files."""
    allowed = [*(options.allow or ()), *also_allowed]
    return Screen(options.block or (), allowed, public=[*classes, *options.published_texts()])


def class_sizes_of(size: PublicSize) -> tuple[float, ...]:
    """The classes' noisy sizes. Text without labels has one class, whose size is not measured and does not matter."""
    return size.by_class or (1.0,)


def models_in(settings: Settings) -> list[str]:
    """The writer and any encoders, as the privacy statement lists them."""
    models = [settings["model"]]
    if "encoder" in settings:
        models.append(label_of(settings["encoder"], settings.get("encoder_revision")))
    for encoder in settings.get("teacher_encoders", ()):
        models.append(label_of(encoder["model"], encoder["revision"]))
    return list(dict.fromkeys(models))


class Writing(Method[WritingOptionsT, PlanT]):
    """A method that writes so many `samples` of text."""

    modality = Modality.TEXT
    advice: ClassVar[str] = "as on any text; weight the classes, whose shares follow the records'"
    screen: Screen

    def __init__(self, setup: Setup, options: WritingOptionsT) -> None:
        options = replace(options, describe=used_descriptions(options.describe, setup.schema.labelling))
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        self.samples = check_whole("--samples", options.samples or max(DEFAULT_SAMPLES, classes), classes, MAX_SAMPLES)
        self.needs_class_sizes = classes > 1
        self.screen = screen_for(options, setup.schema.classes)

    def flags(self) -> dict[str, Any]:
        return {"method": self.name, **self.options.public_values(), "samples": self.samples}

    def _class_prompts(self, template: str | None, needs_labels: bool) -> list[str]:
        labelling = described(self.setup.schema.labelling, self.options.describe)
        prompts = class_prompts(template, labelling, self.options.about, needs_labels)
        if template is None and self.options.about is None:
            _log.warning(
                f"The first prompt is {prompts[0]!r} Saying what the texts are, with --about or --template, does far "
                "better."
            )
        return prompts

    def _settings(self) -> dict[str, Any]:
        """The options, for `recipe.json`."""
        return {name: value for name, value in self.flags().items() if name != "method"}

    def _output(self, texts: Sequence[str], labels: Tensor, settings: Settings, max_tokens: int) -> MethodOutput:
        """The output without the texts that are empty or fail the screen. `settings` must name the models."""
        rows = [row for row, text in enumerate(texts) if text and self.screen.passes(text)]
        labels_written = set(labels[rows].tolist())
        empty_classes = [name for label, name in enumerate(self.setup.schema.classes) if label not in labels_written]
        if not rows:
            raise StoppedError(
                f"The run stopped, because no text that is fit to release was written for {listed(empty_classes)}. "
                "What it spent stays spent. If it had --out, run the same command with --resume, which spends nothing "
                "more. It may have a shorter --block list or an --allow list."
            )

        warnings = []
        fragments = sum(isinstance(text, Fragment) for text in texts)
        if fragments:
            warnings.append(
                f"The model could not finish {fragments:,} of the texts. Raise --max-tokens, or use another --model."
            )
        if empty_classes:
            warnings.append(f"No text that is fit to release was written for {listed(empty_classes)}.")
        if len(rows) < len(texts):
            warnings.append(f"The model wrote only {len(rows):,} of the {len(texts):,} texts fit to release.")
        return MethodOutput(
            settings,
            y=labels[rows],
            texts=[str(texts[row]) for row in rows],
            models=models_in(settings),
            max_tokens=max_tokens,
            advice="as on any text" if self.setup.hides_shares else self.advice,
            warnings=warnings,
        )
