"""Tiny encoders with random weights, one from each library. Tests that need trained ones download them."""

import pytest
import torch

import privateset
from privateset.attacks.canaries import invent_encoder

RESNET = "timm/resnet18.a1_in1k"


def tiny_vit(folder, seed=0):
    import timm

    given = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 1, "num_heads": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        model = timm.create_model("vit_tiny_patch16_224", **given)
    timm.models._hub.save_for_hf(model, folder, model_args=given, safe_serialization=True)
    return folder


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("ZEBRAQUARTZ")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return [invent_encoder(root), tiny_vit(root / "vit")]


@pytest.fixture(scope="session")
def tiny(folders):
    """As keywords."""
    return {"encoder": ",".join(map(str, folders)), "encoder_size": 16}


@pytest.fixture(scope="session")
def flags(tiny):
    return ["--encoder", tiny["encoder"], "--encoder-size", 16]


@pytest.fixture(scope="session")
def made(data, tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("made") / "release"
    privateset.distill(data, 8, preset="pretrained", spc=3, steps=30, out=out, progress=False, **tiny)
    return out
