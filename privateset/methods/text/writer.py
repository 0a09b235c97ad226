"""What the methods that write texts from prompts have in common."""

import logging
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from privateset.methods.method import Method, Result, Setup
from privateset.methods.text.prompts import class_prompts
from privateset.system.errors import check_whole
from privateset.system.labelling import TEXT
from privateset.system.options import WritingOptions

SAMPLES, MOST_SAMPLES = 200, 100_000
_ADVICE = "as on any text; weight the classes, whose shares follow the records'"

_Options = TypeVar("_Options", bound=WritingOptions)
_log = logging.getLogger("privateset")


class Writing(Method[_Options]):
    """`samples` is how many texts to write, and `prompts` has each class's."""

    kind = TEXT

    def __init__(self, setup: Setup, options: _Options) -> None:
        super().__init__(setup, options)
        classes = len(setup.schema.classes)
        self.samples = check_whole("--samples", options.samples or max(SAMPLES, classes), classes, MOST_SAMPLES)
        self.by_class, self.prompts = classes > 1, class_prompts(options.template, setup.schema.labelling)
        if options.template is None:
            _log.warning(
                f"The first prompt is {self.prompts[0]!r} A --template that says what the texts are does far better."
            )

    def result(
        self, texts: Sequence[str], labels: Tensor, read: int, unused: Sequence[str] = (), **models: str
    ) -> Result:
        settings = {name: value for name, value in self.flags().items() if name not in ("method", *unused)} | models
        return Result(settings, None, labels, texts, models=list(models.values()), max_tokens=read, advice=_ADVICE)
