"""Keeping records apart inside a network that we did not write."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from privateset.errors import InputError


def each_record(function: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """Stack `function` of each record on its own, so that no layer can see two records, whatever the data."""
    try:
        return torch.func.vmap(function)(*batch)
    except (RuntimeError, NotImplementedError):  # Layers that vmap lacks, or that branch on their input.
        return torch.stack([function(*record) for record in zip(*batch, strict=True)])


def check_isolated(network: nn.Module, shape: tuple[int, int, int], name: str) -> None:
    """Refuse a network that mixes records, remembers them or draws randomness in evaluation mode.

    Opacus's validator passes frozen and non-affine BatchNorm, so the network is also probed on invented images.
    """
    from opacus.validators import ModuleValidator

    def refuse(cause: str, fix: str) -> InputError:
        return InputError(f"--arch {name} cannot be shown private records: {cause}. {fix} It can still be evaluated.")

    use_group_norm = "Normalise each record on its own: use torch.nn.GroupNorm(channels, channels) for BatchNorm."
    for layer in network.modules():
        is_norm = "Norm" in type(layer).__name__
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or (is_norm and ModuleValidator.validate(layer.train())):
            raise refuse(f"its {type(layer).__name__} mixes the records of a batch", use_group_norm)

    network.eval()
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, *shape, generator=generator)
    other = torch.cat([x[:2], 5 + 10 * torch.randn(2, *shape, generator=generator)])
    before = [value.clone() for value in (*network.parameters(), *network.buffers())]
    with torch.no_grad():
        first, again, beside_others = network(x.clone()), network(x.clone()), network(other)
        alone = network(x[:1].clone())
    after = (*network.parameters(), *network.buffers())
    if not first.isfinite().all():
        raise refuse("its output is not finite on random images", "Check its initialisation.")
    if not all(torch.equal(a, b) for a, b in zip(before, after, strict=True)):
        raise refuse("a forward pass changes its state", "Remove running statistics and other stored values.")
    tolerance = 1e-4 * first.norm()
    if (first - again).norm() > tolerance:
        raise refuse("it gives two outputs for one image", "Turn randomness off when self.training is False.")
    if not ((first[:2] - beside_others[:2]).norm() <= tolerance and (first[:1] - alone).norm() <= tolerance):
        raise refuse("it mixes records, as one image's output depends on the others in its batch", use_group_norm)
