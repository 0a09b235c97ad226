import pytest
import torch
import torch.nn.functional as F

from privateset.models import winograd
from privateset.models.architecture import CONVNET
from privateset.models.rearranged import RearrangedConvNet
from tests.support import CPU


@pytest.mark.parametrize("sides", [(16, 16), (2, 2), (6, 13)])
def test_winograd_equals_a_plain_convolution_and_its_gradients(sides):
    x, weight = torch.randn(3, 4, *sides).double().requires_grad_(), torch.randn(5, 4, 3, 3).double().requires_grad_()
    ours, plain = (
        winograd.convolve(x.permute(2, 3, 0, 1), winograd.transformed(weight)).permute(2, 3, 0, 1),
        F.conv2d(x, weight, padding=1),
    )
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), (x, weight)) for y in (ours, plain)))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32), (1, 8, 8), (3, 12, 40)])
def test_the_rearranged_convnet_has_the_plain_ones_outputs_and_gradients(shape):
    torch.manual_seed(0)
    network = CONVNET.build_to_train(shape, 4, True, CPU).double()
    assert isinstance(network, RearrangedConvNet)
    weights = list(network.parameters())
    for weight in weights:  # The norms start at 1 and 0, which would hide a mistake in them.
        weight.data += 0.1 * torch.randn_like(weight)
    x = torch.cat([torch.randn(6, *shape), torch.zeros(1, *shape)]).double()
    outputs = network(x), network.layers(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), weights, materialize_grads=True) for y in outputs))


def test_in_tiles_it_has_the_plain_ones_gradient_of_a_gradient(monkeypatch):
    monkeypatch.setattr("privateset.models.rearranged.TILE", 20_000)
    network, x = CONVNET.build_to_train((3, 12, 16), 4, True, CPU).double(), torch.randn(7, 3, 12, 16).double()

    def second(function):
        loss = function(x.requires_grad_()).sin().sum()
        first = torch.autograd.grad(loss, list(network.parameters()), create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(part.square().sum() for part in first), x)

    torch.testing.assert_close(second(network), second(network.layers))


@pytest.mark.parametrize("shape", [(1, 27, 28), (3, 128, 128)])
def test_other_shapes_get_the_plain_network(shape):
    assert isinstance(CONVNET.build_to_train(shape, 4, True, CPU), torch.nn.Sequential)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 8, 16)])
def test_each_records_gradient_equals_autograd_on_that_record(shape):
    network = CONVNET.build_to_train(shape, 4, True, CPU).double()
    for weight in network.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    x, y = torch.randn(4, *shape).double(), torch.arange(4)
    for row, image, label in zip(torch.cat(network.record_gradients(x, y), dim=1), x, y, strict=True):
        slow = torch.autograd.grad(F.cross_entropy(network.layers(image[None])[0], label), network.parameters())
        torch.testing.assert_close(row, torch.cat([part.flatten() for part in slow]))
