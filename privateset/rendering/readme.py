"""The README that travels with a release. The user's text in it is escaped, and never goes into its code."""

import re
from collections.abc import Mapping
from typing import Any

_CHECKS = """\
`recipe.json` says how it was made and how to train on it. `privacy.json` holds the accounting and the files' hashes,
which `privateset verify` checks.
"""

_IMAGES = """\
## Loading it

```python
import numpy as np

with np.load("coreset.npz") as release:
    x, y = release["x"], release["y"]  # float32 (N, C, H, W), 0 black and 1 white; int64 (N)
    names = release["classes"][y]
```
"""

_FROM_SCRATCH = """\
## Training on it

The samples were made for small networks that train from scratch. They do not suit pretrained networks: a probe or
fine-tuning may learn next to nothing from them. For those, ask the holder to use `--preset pretrained`.
This trains a ConvNet like those that they were made for:

```python
import torch
import torch.nn.functional as F
from torch import nn

images, labels = torch.tensor(x), torch.tensor(y)
std, mean = torch.std_mean(images, (0, 2, 3), keepdim=True)
layers = []
for channels in (images.shape[1], 32, 32):
    layers += [nn.Conv2d(channels, 32, 3, padding=1), nn.GroupNorm(32, 32), nn.ReLU(), nn.AvgPool2d(2, ceil_mode=True)]
features = nn.Sequential(*layers, nn.Flatten())
network = nn.Sequential(features, nn.Linear(features(images[:1]).shape[1], int(y.max()) + 1))
optimiser = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
for step in range(300):
    rows, shift = torch.randperm(len(images))[:256], torch.randint(-1, 2, (2,)).tolist()
    optimiser.param_groups[0]["lr"] = 0.01 if step < 150 else 0.001
    optimiser.zero_grad()
    F.cross_entropy(network((images[rows].roll(shift, (2, 3)) - mean) / std), labels[rows]).backward()
    optimiser.step()


@torch.no_grad()
def predict(real):  # Images given as x is.
    return torch.cat([network((part - mean) / std) for part in torch.as_tensor(real).split(256)]).argmax(1)
```
"""

_NOT_FOR_DIAGNOSIS = """\
## What they are not

The images are synthetic. One may look real, but what it seems to show is no evidence about anyone.
Synthetic scans are not for diagnosis. Test any model that is trained on them on real data before you rely on it.
"""

_PRETRAINED = """\
## Training on it

The samples were made for pretrained networks that see them at SIDE pixels. Those that `recipe.json` names do best, and
others, like the one below, get less. They do not suit networks that train from scratch, nor detection or segmentation.

```python
import timm
import torch
import torch.nn.functional as F

encoder = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
mean, std = (torch.tensor(encoder.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))


def features(images):
    parts = (F.interpolate(part, SIDE, mode="bilinear", antialias=True) for part in torch.as_tensor(images).split(32))
    return F.normalize(torch.cat([encoder((part - mean) / std) for part in parts]))


z = features(x)
centre, spread = z.mean(0), (z - z.mean(0)).norm(dim=1).mean()
head = torch.nn.Linear(z.shape[1], int(y.max()) + 1)
optimiser = torch.optim.Adam(head.parameters(), 0.05)
for _ in range(500):
    optimiser.zero_grad()
    loss = F.cross_entropy(head((z - centre) / spread), torch.tensor(y), reduction="sum")
    (loss + head.weight.square().sum() / 20).backward()
    optimiser.step()


def predict(images):  # Real ones, given as x is.
    return head((features(images) - centre) / spread).argmax(1)
```
"""

_WITH_SEVERAL_LABELS = {
    "int64 (N)": "0 or 1 (N, labels)",
    'release["classes"][y]': '[release["classes"][row == 1] for row in y]',
    "int(y.max()) + 1": "y.shape[1]",
    "F.cross_entropy(": "F.binary_cross_entropy_with_logits(",
    "torch.tensor(y)": "torch.tensor(y).float()",
    "given as x is.": "given as x is. It gives a score for each label.",
    ".argmax(1)": ".sigmoid()",
}

_STATISTICS = """\
## More samples

`statistics.npz` holds the noised statistics that the samples were made from, under the same guarantee. Anyone can make
more from them, at no cost to privacy: `privateset synthesise THIS_FOLDER --spc 50 --out NEW_FOLDER`.
"""

_TEXTS = """\
## Loading it

`coreset.csv` has the texts and their labels. A cell there that a spreadsheet would run as a formula, or that starts
with an apostrophe, has an apostrophe in front. `coreset.npz` has them unchanged:

```python
import numpy as np

with np.load("coreset.npz") as release:
    texts, y = release["texts"].tolist(), release["y"]  # N strings; int64 (N)
    names = release["classes"][y]
```
"""

_WRITTEN = """\
A public language model wrote the texts. Names, places and claims in them come from that model or are invented, and
may be false. They were screened for offensive words, which no list does fully.

## Training on it

They suit any classifier of text, though a large network needs more of them than a linear one. They are shorter and
plainer than real texts, so they do not suit training a model to write. With scikit-learn:

```python
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
predict = make_pipeline(words, LogisticRegression(C=10, class_weight="balanced")).fit(texts, names).predict
```
"""

_MORE_TEXTS = """\
## More texts

The `terms` in `recipe.json` and their noised counts in `statistics.npz` are what the texts were written from, under the
same guarantee. Anyone can write more, or use a better model, at no cost to privacy:
`privateset synthesise THIS_FOLDER --spc 50 --out NEW_FOLDER`.
"""

_ENCODER = """\
## Training on the decoded texts

They are strings of keywords that stand in for the embeddings, not sentences, and they keep less of the signal.
They were chosen for one encoder, and do not suit other classifiers, which get far less from them. For a probe on the
encoder that `recipe.json` names:

```python
import json
import torch
from transformers import AutoModel, AutoTokenizer

with open("recipe.json", encoding="utf-8") as file:
    settings = json.load(file)["settings"]
name, revision = settings["model"], settings.get("revision")
tokenizer = AutoTokenizer.from_pretrained(name, revision=revision)
encoder = AutoModel.from_pretrained(name, revision=revision).requires_grad_(False)


def features(**given):
    hidden = encoder(**given).last_hidden_state
    return torch.nn.functional.normalize(POOLED)


def of_texts(texts):
    return torch.cat([features(**tokenizer(text, truncation=True, return_tensors="pt")) for text in texts])


def fit(z):
    centre, head = z.mean(0), torch.nn.Linear(z.shape[1], int(y.max()) + 1)
    optimiser = torch.optim.Adam(head.parameters(), 0.05)
    for _ in range(500):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(head(z - centre), torch.tensor(y), reduction="sum")
        (loss + head.weight.square().sum() / 20).backward()
        optimiser.step()
    return lambda texts: head(of_texts(texts) - centre).argmax(1)


from_texts = fit(of_texts(texts))  # Call it on a list of real texts.
```

## Training on the embeddings

`embeddings` is float32 (N, L, D). A sample is what that encoder's table would give for a tokenised text, with its
special tokens, so it goes wherever `inputs_embeds` does. It means nothing to another model.

```python
with np.load("coreset.npz") as release:
    embeddings = torch.tensor(release["embeddings"])
```
"""

_PROBE = """\
```python
from_embeddings = fit(features(inputs_embeds=embeddings))
```
"""

_CNN = """\
These keep far more of the signal than their decoded texts. They were made for small networks that train from scratch on
the table alone, such as this one:

```python
table = encoder.get_input_embeddings().weight
mean, std = table.mean(0), (table - table.mean(0)).std()
convolutions = torch.nn.ModuleList(torch.nn.Conv1d(len(mean), 32, width, padding=width // 2) for width in (3, 4, 5))
last = torch.nn.Linear(96, int(y.max()) + 1)


def cnn(tokens):
    x = ((tokens[:, 1:-1] - mean) / std).mT  # Without the special token at each end.
    return last(torch.cat([convolution(x).relu().mean(2) for convolution in convolutions], dim=1))


optimiser = torch.optim.SGD([*convolutions.parameters(), *last.parameters()], 0.01, momentum=0.9)
for _ in range(300):
    optimiser.zero_grad()
    torch.nn.functional.cross_entropy(cnn(embeddings), torch.tensor(y)).backward()
    optimiser.step()


def from_embeddings(texts):
    return torch.cat([cnn(table[tokenizer(text, return_tensors="pt").input_ids]) for text in texts]).argmax(1)
```
"""


def _escaped(text: object) -> str:
    """One line that Markdown shows as it is."""
    return re.sub(r"[\\`*\[\]<>~|$]|&(?=#?\w+;)|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))


def notes(recipe: Mapping[str, Any]) -> str:
    """Who a release is from and for, and what its run warned of."""
    provenance = "".join(f"- {name.capitalize()}: {_escaped(text)}\n" for name, text in recipe.get("trail", {}).items())
    warnings = "".join(f"**Warning.** {_escaped(warning)}\n\n" for warning in recipe.get("warnings", ()))
    return f"{provenance}\n" * bool(provenance) + warnings


def opening(contents: str, classes: int, guarantee: str, recipe: Mapping[str, Any]) -> str:
    summary = f"{contents}{f' in {classes} classes' * (classes > 1)}, made with privateset."
    return f"# A synthetic training set\n\n{summary}\n\n{notes(recipe)}## The guarantee\n\n{guarantee}\n"


def for_text(preset: str | None, pooled: str, statistics: bool, labelled: bool) -> str:
    """How to load and train. Only releases of `distill` have a `preset`, and code for `pooled`."""
    learnt = [_ENCODER.replace("POOLED", pooled), _CNN if preset == "paper" else _PROBE] if preset else [_WRITTEN]
    learnt = learnt if labelled else [_WRITTEN.partition("\n## ")[0]]
    return "\n".join([_TEXTS, *learnt, *[_MORE_TEXTS] * statistics, _CHECKS])


def for_images(side: int | None, statistics: bool, multi_label: bool) -> str:
    """`side` is that at which pretrained encoders saw the images, if any did."""
    suits = _FROM_SCRATCH if side is None else _PRETRAINED.replace("SIDE", str(int(side)))
    text = "\n".join([_IMAGES, suits, _NOT_FOR_DIAGNOSIS, *[_STATISTICS] * statistics, _CHECKS])
    for one, many in _WITH_SEVERAL_LABELS.items() if multi_label else ():
        text = text.replace(one, many)
    return text


def dataset_card(opening: str, table: str, text: bool) -> str:
    """For Hugging Face, whose header says where the table is."""
    return f"""\
---
task_categories: [{"text" if text else "image"}-classification]
tags: [synthetic, differential-privacy]
configs:
- config_name: default
  data_files:
  - split: train
    path: {table}
---

{opening}
## Loading it

```python
import datasets

train = datasets.load_dataset("THIS_FOLDER", split="train")
```

This is an export. The release that it came from has the accounting, and says which models the samples suit.
{"" if text else chr(10) + _NOT_FOR_DIAGNOSIS}"""
