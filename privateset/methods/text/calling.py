"""A public model that is only called, here or on a server, and the encoder that its texts are compared in."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from privateset.models.encoders.text import READ_TOKENS, TextEncoder
from privateset.models.endpoint import Endpoint, EndpointError
from privateset.models.language import LanguageModel
from privateset.system.errors import InputError, StoppedError, listed
from privateset.system.method_options import CallingOptions


class SilentModelError(RuntimeError):
    """The model answered with nothing that can be used, again and again."""


class NoTextError(StoppedError):
    """The budget is spent, and these classes have no text that can be released."""

    def __init__(self, classes: Sequence[str]) -> None:
        super().__init__(
            f"The run stopped, because no text that is fit to release was written for {listed(classes)}. What it spent "
            "stays spent. If it had --out, run the same command with --resume, which spends nothing more. It may have "
            "a shorter --block list or an --allow list."
        )


@contextmanager
def as_refusals() -> Iterator[None]:
    """For calls before anything is spent."""
    try:
        yield
    except EndpointError as error:
        raise InputError(str(error)) from None
    except SilentModelError as error:
        raise InputError(
            f"In a trial, {error}. Change --about, --template or --model, or raise --max-tokens."
        ) from None


@contextmanager
def as_stops(resumable: bool) -> Iterator[None]:
    try:
        yield
    except (EndpointError, SilentModelError) as error:
        cause = error if isinstance(error, EndpointError) else f"The run stopped, because {error}."
        later = "Then run the same command with --resume." if resumable else "What it spent stays spent."
        raise StoppedError(f"{cause} {later}") from None


def encoder_for(options: CallingOptions, device: torch.device) -> TextEncoder:
    encoder = TextEncoder(options.encoder, device, "--encoder")
    encoder.check_room(READ_TOKENS + encoder.specials, "Choose another --encoder.")
    return encoder


def writer_for(options: CallingOptions, device: torch.device, default: str | None = None) -> Endpoint | LanguageModel:
    if options.endpoint is None:
        return LanguageModel(options.model or default, device, chat=True)
    with as_refusals():
        return Endpoint(options.endpoint, os.fspath(options.model or ""), options.timeout)


def called_models(writer: Endpoint | LanguageModel, encoder: TextEncoder) -> dict[str, Any]:
    """For `recipe.json`."""
    return {
        "model": writer.name,
        "encoder": encoder.name,
        "encoder_revision": encoder.revision,
        "encoder_is_folder": encoder.local,
        "encoder_fingerprint": encoder.fingerprint,
        "encoder_weights": encoder.weights_fingerprint,
    }


def calling_flags(flags: Mapping[str, Any], writer: Endpoint | LanguageModel, encoder: TextEncoder) -> dict[str, Any]:
    """The server may move, but a resumed run must ask for the same model, by its whole name."""
    remote = isinstance(writer, Endpoint)
    model = os.fspath(flags["model"]) if remote and flags["model"] else writer.name
    own = {"model": model, "encoder": encoder.name, "encoder_weights": encoder.weights_fingerprint, "endpoint": remote}
    return {name: value for name, value in (dict(flags) | own).items() if name != "timeout"}
