"""How a pretrained encoder of images or of text is fine-tuned: from a probe that was first fitted on its features.

A random head would distort the pretrained features before it had learnt anything (Kumar and others, 2022).
"""

import torch
from torch import nn

from privateset.models.probe import Probe

# The pretrained layers move far more slowly than the head, so that they keep what they have learnt.
ENCODER_LEARNING_RATE = 3e-5
HEAD_LEARNING_RATE = 1e-2


def start_finetuning(network: nn.Module, fitted: Probe, device: torch.device) -> tuple[Probe, torch.optim.Optimizer]:
    """Make the `fitted` probe trainable on `device`, and return it with the optimiser for it and the `network`."""
    probe = Probe(fitted.centre.to(device), nn.Parameter(fitted.head.to(device)))
    parameter_groups = [
        {"params": list(network.parameters()), "lr": ENCODER_LEARNING_RATE},
        {"params": [probe.head], "lr": HEAD_LEARNING_RATE},
    ]
    return probe, torch.optim.AdamW(parameter_groups)
