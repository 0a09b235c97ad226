"""A public language model that is only called, here or on a server, and the encoder that its texts are compared in."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from privateset.methods.method import Settings
from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.endpoint import Endpoint, EndpointError
from privateset.models.language import LanguageModel
from privateset.system.errors import InputError, StoppedError
from privateset.system.method_options import CallingOptions


class SilentModelError(RuntimeError):
    """The model answered with nothing that can be used, again and again."""


@contextmanager
def as_refusals() -> Iterator[None]:
    """Report a failure of the model as bad input. This is for calls that come before any spending, or without it."""
    try:
        yield
    except EndpointError as error:
        raise InputError(str(error)) from None
    except SilentModelError as error:
        raise InputError(
            f"In a trial, {error}. Change --about, --template or --model, or raise --max-tokens."
        ) from None


@contextmanager
def as_stops(is_resumable: bool) -> Iterator[None]:
    """Report a failure of the model as a stop. This is for calls after the spending has begun."""
    what_next = "Then run the same command with --resume." if is_resumable else "What it spent stays spent."
    try:
        yield
    except EndpointError as error:
        raise StoppedError(f"{error} {what_next}") from None
    except SilentModelError as error:
        raise StoppedError(f"The run stopped, because {error}. {what_next}") from None


class CalledModels:
    """The `encoder` and the `writer` that the options name. `default_writer` is for a local one."""

    def __init__(self, options: CallingOptions, device: torch.device, default_writer: str | None = None) -> None:
        self._options = options
        self.encoder = TextEncoder(options.encoder, device, "--encoder")
        self.encoder.check_room(READ_TOKENS + self.encoder.specials, "Choose another --encoder.")

        self.writer: Endpoint | LanguageModel
        if options.endpoint is None:
            self.writer = LanguageModel(options.model or default_writer, device, chat=True)
        else:
            with as_refusals():
                self.writer = Endpoint(options.endpoint, os.fspath(options.model or ""), options.timeout)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.writer, Endpoint)

    def settings(self) -> dict[str, Any]:
        """What names the two models in `recipe.json`."""
        return {
            "model": self.writer.name,
            "encoder": self.encoder.name,
            "encoder_revision": self.encoder.revision,
            "encoder_is_folder": self.encoder.local,
            "encoder_fingerprint": self.encoder.fingerprint,
            "encoder_weights": self.encoder.weights_fingerprint,
        }

    def in_flags(self, flags: Settings) -> dict[str, Any]:
        """A method's flags, with the models' names in place of where the models are.

        The server may move and its timeout may change, but a resumed run must ask for the same model by its whole name.
        """
        model = self.writer.name
        if self.is_remote and self._options.model:
            model = os.fspath(self._options.model)
        kept = {name: value for name, value in flags.items() if name != "timeout"}
        return kept | {
            "model": model,
            "encoder": self.encoder.name,
            "encoder_weights": self.encoder.weights_fingerprint,
            "endpoint": self.is_remote,
        }
