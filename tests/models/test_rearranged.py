import pytest
import torch
import torch.nn.functional as F

from privateset.models import winograd
from privateset.models.architecture import CONVNET
from privateset.models.rearranged import logits


@pytest.mark.parametrize("sides", [(16, 16), (2, 2), (6, 13)])
def test_winograd_equals_a_plain_convolution_and_its_gradients(sides):
    x = torch.randn(3, 4, *sides).double().requires_grad_()
    weight = torch.randn(5, 4, 3, 3).double().requires_grad_()
    ours = winograd.convolve(x.permute(2, 3, 0, 1), winograd.transformed(weight)).permute(2, 3, 0, 1)
    plain = F.conv2d(x, weight, padding=1)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (ours, plain)))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 12, 16), (1, 8, 8), (1, 9, 12)])
def test_in_micro_batches_it_has_the_plain_ones_output_and_gradient_of_a_gradient(monkeypatch, shape):
    monkeypatch.setattr("privateset.models.rearranged.MICRO_BATCH_VALUES", 20_000)
    network = CONVNET.build(shape, 4, narrow=True).double()
    x = torch.randn(7, *shape).double().requires_grad_()
    for weight in network.parameters():  # The norms start at 1 and 0, which would hide a mistake in them.
        weight.data += 0.1 * torch.randn_like(weight)

    def second(y):
        first = torch.autograd.grad(
            y.sin().sum(), list(network.parameters()), create_graph=True, materialize_grads=True
        )
        return y, first, torch.autograd.grad(sum(part.square().sum() for part in first), x)

    torch.testing.assert_close(second(logits(network, x)), second(network(x)))
