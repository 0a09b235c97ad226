"""What the methods that write texts from prompts have in common."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from privateset.methods.method import Method, Result, Setup
from privateset.methods.text.calling import NoTextError
from privateset.methods.text.prompts import class_prompts
from privateset.methods.text.screen import Screen, screen_for
from privateset.models.hub import label_of
from privateset.models.writing import Fragment
from privateset.system.errors import check_whole, listed
from privateset.system.labelling import Modality
from privateset.system.method_options import WritingOptions

SAMPLES, MAX_SAMPLES = 200, 100_000

_Options = TypeVar("_Options", bound=WritingOptions)
_log = logging.getLogger("privateset")


class Writing(Method[_Options]):
    """`samples` is how many texts to write."""

    modality = Modality.TEXT
    screen: Screen
    advice = "as on any text; weight the classes, whose shares follow the records'"

    def __init__(self, setup: Setup, options: _Options) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        self.samples = check_whole("--samples", options.samples or max(SAMPLES, classes), classes, MAX_SAMPLES)
        self.by_class, self.screen = classes > 1, screen_for(options, setup.schema.classes)

    def flags(self) -> dict[str, Any]:
        """The words to block and to allow may be names, and so are written nowhere."""
        flags = {name: value for name, value in super().flags().items() if name not in ("block", "allow")}
        return flags | {"samples": self.samples}

    def prompts_for(self, template: str | None, needed: bool) -> list[str]:
        prompts = class_prompts(template, self.setup.schema.labelling, self.options.about, needed)
        if template is None and self.options.about is None:
            _log.warning(
                f"The first prompt is {prompts[0]!r} Saying what the texts are, with --about or --template, does far "
                "better."
            )
        return prompts

    def result(
        self, texts: Sequence[str], labels: Tensor, read: int, own: Mapping[str, Any], unused: Sequence[str] = ()
    ) -> Result:
        """`own` are further settings, which name the models. Texts that are empty or fail the screen are left out."""
        settings = {name: value for name, value in self.flags().items() if name not in ("method", *unused)}
        settings |= own
        kept = [row for row, text in enumerate(texts) if text and self.screen.passes(text)]
        classes = self.setup.schema.classes
        written = set(labels[kept].tolist())
        missing = [name for label, name in enumerate(classes) if label not in written]
        if not kept:
            raise NoTextError(missing)
        warnings = cut_off(texts)
        if missing:
            warnings.append(f"No text that is fit to release was written for {listed(missing)}.")
        if len(kept) < len(texts):
            warnings.append(f"The model wrote only {len(kept):,} of the {len(texts):,} texts fit to release.")
        return Result(
            settings,
            y=labels[kept],
            texts=[str(texts[row]) for row in kept],
            models=writing_models(settings),
            max_tokens=read,
            advice=self.advice,
            warnings=warnings,
        )


def writing_models(settings: Mapping[str, Any]) -> list[str]:
    """The writer and any encoder, as the statement lists them."""
    models = [settings["model"]]
    if "encoder" in settings:
        models.append(label_of(settings["encoder"], settings.get("encoder_revision")))
    return models


def cut_off(texts: Sequence[str]) -> list[str]:
    """A warning, if the model could not finish some texts in any try."""
    count = sum(isinstance(text, Fragment) for text in texts)
    return [f"The model could not finish {count:,} of the texts. Raise --max-tokens, or use another --model."] * bool(
        count
    )
