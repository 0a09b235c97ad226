"""Opening a release's folder as whatever it holds: samples, a published model, or the samples' teacher."""

import torch

from privateset.models.architecture import Arch
from privateset.models.encoders.images import Sources
from privateset.releases.coreset import Coreset, read_coreset
from privateset.releases.model import Model, read_model
from privateset.releases.teacher import teacher_of
from privateset.releases.verification import read_verified
from privateset.system.devices import choose_device
from privateset.system.files import StrPath


def open_release(path: StrPath) -> Coreset | Model:
    """Read a release of either kind, once it has passed the checks of `privateset verify`."""
    stored = read_verified(path)
    if stored.spec.traits.releases_model:
        return read_model(stored)
    return read_coreset(stored)


def load_model(
    path: StrPath | Coreset | Model,
    *,
    arch: Arch | None = None,
    model: StrPath | None = None,
    encoder: Sources | None = None,
    device: str | torch.device | None = None,
) -> Model:
    """Read the model of `publish`, or the teacher of a release of samples, once it has passed `privateset verify`.

    Args:
        path: The release's folder, or a release that is loaded already.
        arch: The network, if it was the publisher's own.
        model: Where the text encoder is, if it was given as a folder.
        encoder: Where the encoders of `--encoder` are, if they were given as folders.
        device: Where the model runs. By default that is a CUDA GPU if there is one.

    Raises:
        InputError: The path is not a sound release with a model, or the other arguments do not fit it.
    """
    release = path if isinstance(path, Coreset | Model) else open_release(path)
    if isinstance(release, Coreset):
        return teacher_of(release, arch=arch, model=model, encoder=encoder, device=device)
    # With nothing to remember, the network is built only when it is first used.
    if any(argument is not None for argument in (arch, model, encoder, device)):
        release.predictor(arch, model, choose_device(device or "auto"), encoder)
    return release
