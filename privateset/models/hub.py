"""Public models on the Hugging Face hub: fetching only what was named, and never any code that comes with a model."""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict

from torch import nn

from privateset.system.errors import InputError

# A model's name as the hub spells it, with or without its owner.
HUB_NAME = r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"
COMMIT = r"[0-9a-f]{40}"
# The hexadecimal digits of a hash that a release stores.
FINGERPRINT_LENGTH = 16

# For any other value, transformers may fetch a kernel's code from the hub, whatever `trust_remote_code` says.
_BUILT_IN_KERNELS = (None, "eager", "sdpa")
# Any value of these keys of a model's config could have code fetched.
_KEYS_THAT_FETCH_CODE = ("quantization_config", "kernel_config", "use_kernels")

_log = logging.getLogger("privateset")
_fetched_folders: ContextVar[dict[str, Path] | None] = ContextVar("fetched folders", default=None)


def label_of(name: str, revision: str | None) -> str:
    """Return a model's name as `name@revision`, or alone if it has no revision."""
    if revision:
        return f"{name}@{revision}"
    return name


def named_by_release(name: str, revision: str | None, flag: str) -> str:
    """Return the source from which to load a model that a release names, and tell the user that it will be fetched.

    A release may come from a stranger, so a name that would be read from this machine is refused. `flag` is how the
    user can give the model instead.
    """
    source = label_of(name, revision)
    is_hub_name = re.fullmatch(HUB_NAME, name, re.ASCII)
    is_hub_revision = revision is None or re.fullmatch(COMMIT, revision)
    if not is_hub_name or not is_hub_revision or os.path.lexists(name) or os.path.lexists(source):
        raise InputError(
            f"The release names the model {name[:200]!r}, which would be read from this machine and not from the "
            f"Hugging Face hub. If that is the model that you want, give it with {flag}."
        )
    _log.warning(f"The release names the model {source}. It is fetched from the Hugging Face hub, if it is not cached.")
    return source


def fetch_config(name: str, revision: str | None) -> Path:
    """Return the path of a hub model's config.json. The folder that holds it is named for the commit."""
    from huggingface_hub import hf_hub_download  # Slow to import.

    path = Path(hf_hub_download(name, "config.json", revision=revision))
    folders = _fetched_folders.get()
    if folders is not None:
        folders[name] = path.parent
    return path


@contextmanager
def noting_fetches() -> Iterator[None]:
    """Within the block, `fetched_models` knows of each model that is loaded from the hub."""
    token = _fetched_folders.set({})
    try:
        yield
    finally:
        _fetched_folders.reset(token)


def fetched_models() -> dict[str, int]:
    """The bytes that each model's files take in the hub's cache."""
    folders = _fetched_folders.get() or {}
    return {
        name: sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
        for name, folder in folders.items()
    }


def fetch_optional_file(name: str, revision: str | None, filename: str) -> Path | None:
    """Return the path of one of a hub model's files, or None if neither the cache nor the hub supplies it."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    cached = try_to_load_from_cache(name, filename, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    if cached is not None:  # The cache remembers that this commit has no such file.
        return None
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except EntryNotFoundError:
        return None


class LoadingOptions(TypedDict):
    """Keywords of a transformers model's `from_pretrained`."""

    revision: str | None
    trust_remote_code: bool
    use_kernels: bool


def safe_loading(source: str | Path, revision: str | None) -> LoadingOptions:
    """Return the keywords with which transformers loads the model at `source` and nothing else.

    Raises `ValueError` if the model's files would have code or another model fetched in spite of them.
    """
    from transformers import PreTrainedConfig
    from transformers.utils.peft_utils import find_adapter_config_file

    config, _ = PreTrainedConfig.get_config_dict(source, revision=revision)
    _check_fetches_no_code(config)
    if find_adapter_config_file(str(source), revision=revision):
        raise ValueError("its adapter_config.json would have another model loaded")
    return LoadingOptions(revision=revision, trust_remote_code=False, use_kernels=False)


def _check_fetches_no_code(config: object) -> None:
    """Raise `ValueError` if a model's config, or any config nested in it, asks for a kernel that is not built in."""
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        if "attn_implementation" in key or "experts_implementation" in key:
            kernels = value.values() if isinstance(value, dict) else [value]
            if any(kernel not in _BUILT_IN_KERNELS for kernel in kernels):
                raise ValueError(f"its config has {key} = {value!r}, which could fetch code")
        elif key in _KEYS_THAT_FETCH_CODE and value:
            raise ValueError(f"its config has {key}, which could fetch code")
        _check_fetches_no_code(value)


def _is_in_pooler(weight_name: str) -> bool:
    """Whether a weight is the pooler's. Many checkpoints leave the pooler out, and it then gets random values."""
    return "pooler" in weight_name


def essential_weights(names: Iterable[str]) -> list[str]:
    """Return, sorted, those of the weights' names that a checkpoint must not lack."""
    return sorted(name for name in names if not _is_in_pooler(name))


def fingerprint_of_weights(network: nn.Module) -> str:
    """Hash a frozen network's weights, apart from its pooler.

    Their names and order do not enter, so the fingerprint outlives a library's renaming them.
    """
    digests = [
        hashlib.sha256(weight.cpu().contiguous().numpy().data).digest()
        for name, weight in network.named_parameters()
        if not _is_in_pooler(name)
    ]
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:FINGERPRINT_LENGTH]
