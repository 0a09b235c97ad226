"""A small convolutional text classifier over a frozen table of token embeddings (after Kim, 2014)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from privateset.models.pretrained import PAD

# How many neighbouring tokens each of the three convolutions reads.
KERNEL_SIZES = (3, 4, 5)
# How many tokens of a text the classifier is given.
CNN_TOKENS = 64


class Standardised:
    """An embedding table (vocabulary, D), less its mean row and divided by its standard deviation."""

    def __init__(self, table: Tensor) -> None:
        self.mean = table.mean(0)
        self.std = (table - self.mean).std()
        self.table = (table - self.mean) / self.std

    def scaled(self, embeddings: Tensor) -> Tensor:
        """Standardise any embeddings as the table's rows were."""
        return (embeddings.to(self.mean) - self.mean) / self.std

    def __call__(self, tokens: Tensor) -> Tensor:
        """Look up token ids (N, L), as far as the longest text goes. Padding gives rows of zeros."""
        longest = int((tokens != PAD).sum(1).max())
        tokens = tokens[:, : max(1, longest)].to(self.table.device)
        embeddings = F.embedding(tokens.clamp(min=0), self.table)
        return embeddings.mul_((tokens != PAD)[..., None])


class TextCnn(nn.Module):
    """Three convolutions side by side, ReLU, the mean over the tokens, and a linear layer.

    It maps embeddings (N, tokens, depth), in which rows of zeros are padding, to logits (N, classes). The mean, unlike
    the usual maximum, does not grow with a text's length, so short samples can stand for long records.
    """

    def __init__(self, depth: int, classes: int, filters: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(nn.Conv1d(depth, filters, size) for size in KERNEL_SIZES)
        self.last = nn.Linear(len(KERNEL_SIZES) * filters, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(_mean_over_tokens(x, self._convolve(x)))

    def _convolve(self, x: Tensor) -> list[Tensor]:
        return [_convolve(layer, x) for layer in self.convolutions if isinstance(layer, nn.Conv1d)]

    def record_gradients(self, x: Tensor, y: Tensor) -> Tensor:
        """Return each record's cross-entropy gradient, as one row over all the parameters in their order."""
        with torch.no_grad():
            outputs = [output.requires_grad_() for output in self._convolve(x)]
        with torch.enable_grad():
            pooled = _mean_over_tokens(x, outputs)
            logits = self.last(pooled)
            loss = F.cross_entropy(logits, y, reduction="sum")
            *grad_outputs, grad_logits = torch.autograd.grad(loss, [*outputs, logits])

        gradients = []
        for grad_output, kernel_size in zip(grad_outputs, KERNEL_SIZES, strict=True):
            gradients.append(_kernel_gradients(x, grad_output, kernel_size).flatten(1))
            gradients.append(grad_output.sum(2))
        last_weight_gradients = grad_logits[:, :, None] * pooled.detach()[:, None]
        gradients.append(last_weight_gradients.flatten(1))
        gradients.append(grad_logits)
        return torch.cat(gradients, dim=1)


def _convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """Return the layer's output (N, filters, tokens), padded to keep the number of tokens.

    One matrix product applies all the kernel's taps to every token. The taps' outputs are then shifted and added up.
    """
    assert layer.bias is not None
    kernel_size = layer.kernel_size[0]
    tokens = x.shape[1]
    by_tap = torch.einsum("ntd,fdw->nwft", x, layer.weight)
    by_tap = F.pad(by_tap, ((kernel_size - 1) // 2, kernel_size // 2))
    output = layer.bias[:, None]
    for tap in range(kernel_size):
        output = output + by_tap[:, tap, :, tap : tap + tokens]
    return output


def _kernel_gradients(x: Tensor, grad_output: Tensor, kernel_size: int) -> Tensor:
    """Return each record's gradient (N, filters, depth, kernel_size) for the weight that `_convolve` applied."""
    padded = F.pad(grad_output, (kernel_size // 2, (kernel_size - 1) // 2))
    by_tap = padded.unfold(2, x.shape[1], 1).flip(2)
    return torch.einsum("nfwt,ntd->nfdw", by_tap, x)


def _mean_over_tokens(x: Tensor, outputs: list[Tensor]) -> Tensor:
    """Apply ReLU to the convolutions' outputs, and average them over the tokens of `x` that are not padding."""
    is_token = (x != 0).any(2)[:, None]
    activations = torch.cat(outputs, 1).relu()
    return (activations * is_token).sum(2) / is_token.sum(2).clamp(min=1)
