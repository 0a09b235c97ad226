"""The model card that travels with a published model."""

import textwrap
from collections.abc import Mapping
from typing import Any

from torch import nn

from privateset.models.architecture import Architecture
from privateset.models.encoders.pooling import POOLINGS, pooling_of
from privateset.models.encoders.scattering import MAX_WORKING_SIDE
from privateset.models.predictors import LENGTH, LORA, PROBE, SCATTERING
from privateset.models.training import GREY
from privateset.releases.release import MULTI_LABEL
from privateset.rendering.readme import notes
from privateset.system.devices import choose_device, seeded

_KINDS = {
    SCATTERING: "A linear classifier on fixed wavelet features of an image",
    PROBE: "A linear classifier on the features of a public text encoder, which `recipe.json` names",
    LORA: "A linear classifier on a public text encoder, which `recipe.json` names, with some of its matrices adapted",
}

_OPENING = """\
import json

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
{imports}
weights = load_file("model.safetensors")
with open("recipe.json", encoding="utf-8") as file:
    recipe = json.load(file)
"""

_SCATTERING = f"""

def logits(x):
    def waves(maps, kernels, stride):
        padded = F.pad(maps, [kernels.shape[2] // 2] * 4, "replicate").flatten(0, 1)[:, None]
        real, imaginary = F.conv2d(padded, kernels, stride=stride).chunk(2, dim=1)
        return (real**2 + imaginary**2).sqrt().unflatten(0, (len(x), -1)).flatten(1, 2)

    fine, coarse, rows, columns = (weights[f"scattering.{{name}}"] for name in ("fine", "coarse", "rows", "columns"))
    x = F.adaptive_avg_pool2d(x, [min(side, {MAX_WORKING_SIDE}) for side in x.shape[2:]])
    first = torch.cat([x, waves(x, fine, 1)], dim=1)
    maps = torch.cat([F.avg_pool2d(first, 2, ceil_mode=True), waves(first, coarse, 2)], dim=1)
    cells = (rows @ maps @ columns.T).sqrt()
    features = F.normalize(F.group_norm(cells, cells.shape[1] // 3, eps=1e-6).flatten(1))
    return F.linear({LENGTH} * features, weights["head.weight"], weights["head.bias"])
"""

_ENCODER = f"""\
name = recipe["settings"]["model"]  # If model_is_folder is true there, give that folder's path.
revision = recipe["settings"].get("revision")
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
encoder = AutoModel.from_pretrained(name, revision=revision, dtype=torch.float32)
encoder.load_state_dict({{k.removeprefix("encoder."): v for k, v in weights.items()}}, strict=False)
most = recipe["preprocessing"]["max_tokens"] + tokenizer.num_special_tokens_to_add()


@torch.no_grad()
def logits(texts):
    given = (tokenizer(text, truncation=True, max_length=most, return_tensors="pt") for text in texts)
    states = (encoder(**tokens).last_hidden_state for tokens in given)
    features = F.normalize(torch.cat([POOLED for hidden in states]))
    return F.linear({LENGTH} * features, weights["head.weight"], weights["head.bias"])
"""

_IMAGE_ENCODERS = """\
settings = recipe["settings"]


def load(known):
    name, revision = known["name"], known["revision"]  # With no revision it was a folder: give its path as the name.
    if known["output"] == "timm":
        source = f"hf-hub:{name}@{revision}" if revision else f"local-dir:{name}"
        try:
            return timm.create_model(source, True, num_classes=0, dynamic_img_size=True, dynamic_img_pad=True).eval()
        except TypeError:  # Only a transformer takes those.
            return timm.create_model(source, True, num_classes=0).eval()
    model = AutoModel.from_pretrained(name, revision=revision, dtype=torch.float32)
    model = getattr(model, "vision_model", model)
    if known["output"] == "pooler":
        return lambda x: model(x, interpolate_pos_encoding=True).pooler_output.flatten(1)
    return lambda x: model(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]


encoders = [(load(it), torch.tensor([it["mean"], it["std"]])[..., None, None]) for it in settings["encoders"]]


@torch.no_grad()
def logits(x):
    x = F.interpolate(x, settings["encoder_size"], mode="bilinear", antialias=True).expand(-1, 3, -1, -1)
    features = [F.normalize(encoder((x - mean) / std)) for encoder, (mean, std) in encoders]
    return F.linear(F.normalize(torch.cat(features, dim=1)), weights["head.weight"], weights["head.bias"])
"""

_RESIDUAL = """

class Residual(nn.Module):
    def __init__(self, main, shortcut):
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x):
        return torch.relu(self.main(x) + self.shortcut(x))

"""

_NETWORK = f"""
network = {{layers}}
network.eval().load_state_dict(weights)


@torch.no_grad()
def logits(x):
    return network((x - {GREY}) / {GREY})
"""

_UNWRAP = """\
    if isinstance(found, dict):
        found = [found[key] for key in ("logits", "out", "output", *found) if key in found]
    return getattr(found, "logits", found[0] if isinstance(found, (tuple, list)) else found)
"""

_PREDICT_SEVERAL = """

def predict(records):
    return [[name for name, found in zip(recipe["classes"], row > 0) if found] for row in logits(records)]
"""

_PREDICT = """

def predict(records):
    return [recipe["classes"][label] for label in logits(records).argmax(1)]
"""


def _source(layer: nn.Module) -> str:
    """Python that builds a built-in network."""
    if not (parts := list(layer.children())):
        return f"nn.{layer!r}".replace(", bias=True", "")  # Not every version of GroupNorm takes that keyword.
    inside = textwrap.indent("".join(f"{_source(part)},\n" for part in parts), "    ")
    return f"{'nn.Sequential' if isinstance(layer, nn.Sequential) else 'Residual'}(\n{inside})"


def _loading(recipe: Mapping[str, Any]) -> tuple[str, str]:
    """What the model is, and the code that defines `logits`."""
    name = recipe["settings"]["arch"]
    if recipe["settings"].get("arch_is_yours"):
        code = _NETWORK.format(layers='build(tuple(recipe["shape"]), len(recipe["classes"]))')
        code = code.replace("return network(", "found = network(") + _UNWRAP
        kind = "The publisher's own network. A release holds no code, so ask them for its function `build`"
        return kind, _OPENING.format(imports="") + code
    if name == SCATTERING:
        return _KINDS[name], _OPENING.format(imports="") + _SCATTERING
    if "encoders" in recipe["settings"]:
        kind = "A linear classifier on the features of public image encoders, which `recipe.json` names"
        return kind, _OPENING.format(imports="import timm\nfrom transformers import AutoModel\n") + _IMAGE_ENCODERS
    if name in _KINDS:
        code = _ENCODER.replace("POOLED", POOLINGS[pooling_of(recipe["settings"])].source)
        return _KINDS[name], _OPENING.format(imports="from transformers import AutoModel, AutoTokenizer\n") + code
    with seeded(choose_device("cpu"), "card"):
        layers = _source(Architecture(name).build(tuple(recipe["shape"]), len(recipe["classes"])))
    code = _RESIDUAL * ("Residual" in layers) + _NETWORK.format(layers=layers)
    return f"A `{name}` network, trained from scratch", _OPENING.format(imports="from torch import nn\n") + code


def card(recipe: Mapping[str, Any], guarantee: str) -> tuple[str, str]:
    """Its opening, and how to use the model."""
    (kind, code), settings = _loading(recipe), recipe["settings"]
    takes = (
        f"float32 images (N, {', '.join(map(str, recipe['shape']))}), where 0 is black and 1 is white"
        if "shape" in recipe
        else "a list of texts"
    )
    gives, predict = "their class names", _PREDICT
    if recipe.get(MULTI_LABEL):
        gives, predict = "a list of labels for each. Each logit is the log odds of its own label", _PREDICT_SEVERAL
    batching = "Poisson" if settings["batching"] == "poisson" else "shuffled"
    opening = f"""\
# A classifier for {len(recipe["classes"])} classes

{kind}. It was made with privateset, by DP-SGD: {settings["epochs_run"]:,} epochs of {batching} batches, with the \
`{settings["schedule"]}` schedule of noise.

{notes(recipe)}## The guarantee

{guarantee}
"""
    return (
        opening,
        f"""\
## Loading it

`predict` takes {takes}, and gives {gives}.

```python
{code}{predict}```

## Limits

This card gives no accuracy, since a score on the holder's records would not be private. Measure it on your own data,
as with `privateset evaluate`. Look at each class: noise and clipping cost rare ones the most. The logits are not
calibrated probabilities. It is not for diagnosis.

`recipe.json` says how it was made. `privacy.json` holds the accounting and the files' hashes, which
`privateset verify` checks.
""",
    )
