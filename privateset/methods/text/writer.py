"""What the methods that write texts from prompts have in common."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from privateset.methods.method import Method, Result, Setup
from privateset.methods.text.prompts import class_prompts
from privateset.methods.text.screen import Screen
from privateset.models.writing import Fragment
from privateset.system.errors import check_whole
from privateset.system.labelling import TEXT
from privateset.system.options import WritingOptions

SAMPLES, MOST_SAMPLES = 200, 100_000
_ADVICE = "as on any text; weight the classes, whose shares follow the records'"

_Options = TypeVar("_Options", bound=WritingOptions)
_log = logging.getLogger("privateset")


class Writing(Method[_Options]):
    """`samples` is how many texts to write."""

    kind = TEXT

    def __init__(self, setup: Setup, options: _Options) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        self.samples = check_whole("--samples", options.samples or max(SAMPLES, classes), classes, MOST_SAMPLES)
        self.by_class, self.screen = classes > 1, Screen(options.block or ())

    def flags(self) -> dict[str, Any]:
        """The words to block may be names, and so are written nowhere."""
        return {name: value for name, value in super().flags().items() if name != "block"} | {"samples": self.samples}

    def prompts_for(self, template: str | None, needed: bool) -> list[str]:
        prompts = class_prompts(template, self.setup.schema.labelling, self.options.about, needed)
        if template is None and self.options.about is None:
            _log.warning(
                f"The first prompt is {prompts[0]!r} Saying what the texts are, with --about or --template, does far "
                "better."
            )
        return prompts

    def result(
        self, texts: Sequence[str], labels: Tensor, read: int, unused: Sequence[str] = (), **models: str
    ) -> Result:
        settings = {name: value for name, value in self.flags().items() if name not in ("method", *unused)} | models
        kept = [row for row, text in enumerate(texts) if self.screen.passes(text)] or range(len(texts))
        found = Result(settings, None, labels[kept], [str(texts[row]) for row in kept], max_tokens=read, advice=_ADVICE)
        return replace(found, models=list(models.values()), warnings=cut_off(texts))


def cut_off(texts: Sequence[str]) -> list[str]:
    """A warning, if the model could not finish some texts in any try."""
    count = sum(isinstance(text, Fragment) for text in texts)
    return [f"The model could not finish {count:,} of the texts. Raise --max-tokens, or use another --model."] * bool(
        count
    )
