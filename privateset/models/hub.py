"""Public models: fetching only what was named, and never any code that comes with them."""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from torch import nn

from privateset.system.errors import InputError

# As the Hugging Face hub spells a model's name, and a commit.
HUB_NAME = r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}"
COMMIT = r"[0-9a-f]{40}"
# For any other value, transformers may fetch a kernel's code from the hub, whatever `trust_remote_code` says.
_BUILT_IN_KERNELS = (None, "eager", "sdpa")
_ADAPTER_CONFIG = "adapter_config.json"

_log = logging.getLogger("privateset")


def label_of(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def named_by_release(name: str, revision: str | None, flag: str) -> str:
    """The source of a model that a release names. It is announced, and is never a folder on this machine."""
    source = label_of(name, revision)
    is_on_hub = re.fullmatch(HUB_NAME, name, re.ASCII) and (revision is None or re.fullmatch(COMMIT, revision))
    if not is_on_hub or any(map(os.path.lexists, (name, source))):
        raise InputError(
            f"The release names the model {name[:200]!r}, which would be read from this machine and not from the "
            f"Hugging Face hub. If that is the model that you want, give it with {flag}."
        )
    _log.warning(f"The release names the model {source}. It is fetched from the Hugging Face hub, if it is not cached.")
    return source


def fetch_config(name: str, revision: str | None) -> Path:
    """A hub model's config.json. Its folder is named for the commit."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision))


def _check_kernels(config: Any) -> None:
    if not isinstance(config, dict):
        return
    for key, value in config.items():
        if "attn_implementation" in key or "experts_implementation" in key:
            choices = value.values() if isinstance(value, dict) else [value]
            if any(choice not in _BUILT_IN_KERNELS for choice in choices):
                raise ValueError(f"its config has {key} = {value!r}, which could fetch code")
        elif key in ("quantization_config", "kernel_config", "use_kernels") and value:
            raise ValueError(f"its config has {key}, which could fetch code")
        _check_kernels(value)


def safe_loading(source: str | Path, revision: str | None) -> dict[str, Any]:
    """Keywords for a transformers model's `from_pretrained`. Raises `ValueError` if it would fetch anything else."""
    from transformers import PreTrainedConfig
    from transformers.utils.peft_utils import find_adapter_config_file

    _check_kernels(PreTrainedConfig.get_config_dict(source, revision=revision)[0])
    if find_adapter_config_file(str(source), revision=revision):
        raise ValueError(f"its {_ADAPTER_CONFIG} would have another model loaded")
    return {"revision": revision, "trust_remote_code": False, "use_kernels": False}


def fingerprint_of_weights(network: nn.Module) -> str:
    """Of the values alone, so that it outlives a library's renaming them. A pooler may be untrained."""
    weights = (weight for key, weight in network.named_parameters() if "pooler" not in key)
    hashes = sorted(hashlib.sha256(weight.cpu().numpy().tobytes()).digest() for weight in weights)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:16]
