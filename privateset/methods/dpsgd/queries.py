"""Each record's gradient, for each kind of classifier that can be published."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from privateset.models.encoders.text import ENCODER, of_equal_length
from privateset.models.predictors import Adapted, AdaptedEncoder, Predictor
from privateset.privacy.gradients import gradient_query, trainable
from privateset.privacy.layerwise import layer_gradients
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors
from privateset.system.devices import full_precision, seeded
from privateset.system.errors import InputError, is_out_of_memory, reason

BOUND = 1.0


def predictor_query(predictor: Predictor) -> Query:
    network = predictor.network
    if not isinstance(predictor, AdaptedEncoder):
        return gradient_query(network, predictor.layout, BOUND, predictor.prepare, predictor.built_in)

    def vectors(batch: Batch) -> list[Layers]:
        groups = list(of_equal_length(batch.x, predictor.encoder.micro_batch_size))
        order = torch.cat([rows for rows, _ in groups]).argsort()

        def joined(parts: list[Any]) -> Any:
            return None if parts[0] is None else torch.cat(parts)[order]

        layers = zip(*(layer_gradients(network, ids, batch.y[rows]) for rows, ids in groups), strict=True)
        return [[Vectors(joined([v.left for v in layer]), joined([v.right for v in layer])) for layer in layers]]

    size = sum(weight.numel() for weight in trainable(network).values())
    return Query((Part((1, size), BOUND),), vectors, micro_batch_size=1024)


def check_adapters(predictor: AdaptedEncoder) -> None:
    """Refuse an encoder whose layers share weights or put the tokens first, where a row is not one record."""
    encoder, y = predictor.encoder, torch.arange(2, device=predictor.encoder.device)
    with seeded(encoder.device, "check"), full_precision(encoder.device), torch.enable_grad():
        network = Adapted(encoder, nn.Linear(encoder.width, 2, device=encoder.device))
        ids = torch.randint(len(encoder.table), (2, 5)).to(encoder.device)
        try:
            slow = torch.autograd.grad(F.cross_entropy(network(ids[1:]), y[1:]), list(trainable(network).values()))
            layers = layer_gradients(network, ids, y)
            fast = [v.right[1] if v.left is None else v.left[1].outer(v.right[1]).flatten() for v in layers]
            ours, theirs = torch.cat(fast), torch.cat([part.flatten() for part in slow])
            if any(len(v.right) != 2 for v in layers) or (ours - theirs).norm() > 1e-3 * theirs.norm():
                raise ValueError("its layers do not keep one row for each text")
        except (RuntimeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"--arch lora cannot adapt --model {encoder.name}: {reason(error)}. Use --arch probe, or {ENCODER}."
            ) from None
