"""Each record's gradient, for each kind of classifier that can be published."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.methods.dpsgd.balance import with_offsets
from privateset.models.encoders.text import ENCODER, of_equal_length
from privateset.models.predictors import Adapted, AdaptedEncoder, Predictor
from privateset.privacy.gradients import gradient_query, trainable
from privateset.privacy.layerwise import layer_gradients
from privateset.privacy.query import Batch, Layers, Part, Query, Vectors
from privateset.system.devices import full_precision, seeded
from privateset.system.errors import InputError, is_out_of_memory, reason

BOUND = 1.0
TEXT_MICRO_BATCH_SIZE = 1024
TOLERANCE = 1e-3  # How far the gradient from the layers' rules may be from autograd's, relative to its norm.


def _joined(pieces: Sequence[Vectors], order: Tensor) -> Vectors:
    """One layer's gradients for several groups of records, with the rows put in `order`."""
    lefts = [piece.left for piece in pieces if piece.left is not None]
    left = torch.cat(lefts)[order] if lefts else None
    return Vectors(left, torch.cat([piece.right for piece in pieces])[order])


def _adapter_query(predictor: AdaptedEncoder, network: nn.Module) -> Query:
    """Texts go through the encoder in groups of one length, so that no text's gradient depends on another's padding."""

    def vectors(batch: Batch) -> list[Layers]:
        groups = list(of_equal_length(batch.x, predictor.encoder.micro_batch_size))
        batch_order = torch.cat([rows for rows, _ in groups]).argsort()
        by_group = [layer_gradients(network, ids, batch.y[rows]) for rows, ids in groups]
        return [[_joined(layer, batch_order) for layer in zip(*by_group, strict=True)]]

    size = sum(weight.numel() for weight in trainable(network).values())
    return Query((Part((1, size), BOUND),), vectors, micro_batch_size=TEXT_MICRO_BATCH_SIZE)


def predictor_query(predictor: Predictor, offsets: tuple[float, ...] = ()) -> Query:
    """Each record's gradient at the predictor's trainable weights as they are, clipped to `BOUND`.

    The `offsets` are added to the logits in the loss. They must be public.
    """
    network = with_offsets(predictor.network, offsets)
    if isinstance(predictor, AdaptedEncoder):
        return _adapter_query(predictor, network)
    return gradient_query(network, predictor.layout, BOUND, predictor.prepare, predictor.built_in)


def _gradient_of_row(layer: Vectors, row: int) -> Tensor:
    if layer.left is None:
        return layer.right[row]
    return layer.left[row].outer(layer.right[row]).flatten()


def _compare_with_autograd(network: nn.Module, ids: Tensor, y: Tensor) -> None:
    """Raise a `ValueError` unless the layers' rules give the last text of a batch the gradient that it has alone."""
    loss = F.cross_entropy(network(ids[-1:]), y[-1:])
    parts = torch.autograd.grad(loss, list(trainable(network).values()))
    expected = torch.cat([part.flatten() for part in parts])

    layers = layer_gradients(network, ids, y)
    gradient = torch.cat([_gradient_of_row(layer, len(ids) - 1) for layer in layers])
    has_row_per_text = all(len(layer.right) == len(ids) for layer in layers)
    if not has_row_per_text or (gradient - expected).norm() > TOLERANCE * expected.norm():
        raise ValueError("its layers do not keep one row for each text")


def check_adapters(predictor: AdaptedEncoder) -> None:
    """Refuse an encoder in whose layers a row is not one record, as when they share weights or put the tokens first."""
    encoder = predictor.encoder
    device = encoder.device
    with seeded(device, "check"), full_precision(device), torch.enable_grad():
        # The predictor's own head starts at zero, which would hide the adapters' gradients.
        network = Adapted(encoder, nn.Linear(encoder.width, 2, device=device))
        ids = torch.randint(len(encoder.table), (2, 5)).to(device)
        try:
            _compare_with_autograd(network, ids, torch.arange(2, device=device))
        except (RuntimeError, ValueError, LookupError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"--arch lora cannot adapt --model {encoder.name}: {reason(error)}. Use --arch probe, or {ENCODER}."
            ) from None
