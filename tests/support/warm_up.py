"""What the fork server does once, so that no process that a test forks from it has to do it again.

`scripts/check` also imports this module before the tests, so that what it compiles is on disk for every worker.
"""

import gc
import math
from importlib import import_module

import torch

import privateset
from privateset.methods.text.screen import Screen
from tests.support.data import hurry, stripes

SLOW_IMPORTS = (
    "privateset.jobs.continual.course",
    "privateset.methods.pretrained.preset",
    "privateset.rendering.pictures",
    "torch._dynamo",
    "openai.resources",
    "peft",
    "timm",
    "transformers.models.bert.modeling_bert",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.resnet.modeling_resnet",
)

torch.set_num_threads(1)  # A pool of threads would not survive a fork.
hurry(setattr)
for module in SLOW_IMPORTS:
    import_module(module)
Screen().passes("Ask Jennifer Maplethwack about the parcel.")  # This loads the lists of names and the dictionary.
privateset.distill(stripes(90), math.inf, spc=1, steps=1, device="cpu", progress=False)  # This loads the kernels.
gc.freeze()
