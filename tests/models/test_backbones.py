"""Loading timm's networks for images of another size than they were made for."""

import json

import pytest
import torch
from safetensors.torch import save_file

from privateset.models.encoders.images import ImageEncoder
from privateset.system.errors import InputError
from tests.support.data import CPU

TINY_TRANSFORMER = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 1, "num_heads": 2}


def save(folder, architecture, model_args, named_as):
    import timm

    model = timm.create_model(architecture, num_classes=0, **model_args)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": named_as, "model_args": model_args, "pretrained_cfg": {"num_classes": 0}}
    (folder / "config.json").write_text(json.dumps(config))
    return model


@pytest.mark.filterwarnings("ignore:Mapping deprecated model name")
@pytest.mark.parametrize(
    ("architecture", "model_args", "named_as"),
    [
        ("vit_tiny_patch16_224", TINY_TRANSFORMER, "vit_tiny_patch16_224"),
        ("vit_tiny_patch16_224", TINY_TRANSFORMER, "vit_tiny_patch16_224_in21k"),
        ("deit_tiny_distilled_patch16_224", TINY_TRANSFORMER, "deit_tiny_distilled_patch16_224"),
        ("test_resnet", {}, "test_resnet"),
    ],
    ids=["a transformer", "a deprecated name", "a subclass that passes keywords on", "a convnet"],
)
def test_a_network_takes_a_side_that_is_no_multiple_of_its_patches(tmp_path, architecture, model_args, named_as):
    model = save(tmp_path, architecture, model_args, named_as)
    features = ImageEncoder(tmp_path, 20, CPU)(torch.rand(2, 1, 8, 8))
    assert features.shape == (2, model.num_features)


def test_an_unknown_architecture_is_refused_by_name(tmp_path):
    save(tmp_path, "test_resnet", {}, named_as="no_such_network")
    with pytest.raises(InputError, match=r"Unknown model.*no_such_network"):
        ImageEncoder(tmp_path, 20, CPU)
