import copy

import pytest
import torch
import torch.nn.functional as F

from privateset.models.architecture import Architecture
from privateset.models.fused.classifier import FusedConvNet, quickest
from tests.support.data import CPU

SHAPES = [(1, 28, 28), (3, 32, 32), (1, 8, 8), (3, 17, 41), (1, 3, 70), (3, 96, 80)]


def fused_and_slow(shape, width=32):
    torch.manual_seed(0)
    network = Architecture(f"convnet-{width}").build_to_train(shape, 4, False, CPU)
    assert isinstance(network, FusedConvNet)
    for weight in network.parameters():  # The norms start at 1 and 0, which would hide a mistake in them.
        weight.data += (0.7 if weight.ndim == 1 else 0.01) * torch.randn_like(weight)
    return network, copy.deepcopy(network.layers).double()


def assert_near(ours, theirs, within=2e-3):
    """Round-off can flip a ReLU, so gradients are compared as wholes."""
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() <= within * b.norm() + 1e-9


def outcome(network, x):
    y = network(x.requires_grad_())
    return y, *torch.autograd.grad(y.sin().sum(), [x, *network.parameters()], materialize_grads=True)


@pytest.mark.parametrize(("shape", "width"), [*((shape, 32) for shape in SHAPES), (SHAPES[0], 16), (SHAPES[2], 128)])
def test_outputs_and_gradients_equal_those_of_the_plain_layers_in_float64(shape, width):
    network, slow = fused_and_slow(shape, width)
    x = torch.randn(7, *shape)
    ours = outcome(network, x)
    theirs = outcome(slow, x.detach().double())
    assert_near(ours[:1], theirs[:1], 2e-5)
    assert_near(ours, theirs)


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_each_records_gradient_equals_autograd_on_that_record(shape):
    network, slow = fused_and_slow(shape)
    x = torch.randn(4, *shape)
    y = torch.arange(4)
    below, grad_logits, features = network.record_gradients(x, y)
    for n in range(4):
        theirs = torch.autograd.grad(F.cross_entropy(slow(x[n, None].double())[0], y[n]), slow.parameters())
        ours = [*(rows[n] for rows in below), grad_logits[n].outer(features[n]).flatten(), grad_logits[n]]
        assert_near(ours, [part.flatten() for part in theirs])


def test_an_image_gets_the_same_bits_whatever_is_beside_it():
    network, _ = fused_and_slow((1, 12, 20))
    x = torch.randn(23, 1, 12, 20)
    x[3] = torch.nan
    x[4] = 1e30
    x[5] = 0
    together = network.backbone()(x)
    for n in (2, 5, 6, 22):
        assert torch.equal(together[n], network.backbone()(x[n, None])[0])
    assert network.backbone()(x[:0]).shape == (0, 2, 3, 32)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


@pytest.mark.parametrize("count", [1, 2])
def test_a_failed_allocation_is_an_error_and_never_a_wrong_result(monkeypatch, threads, count):
    threads(count)
    monkeypatch.setattr("privateset.models.fused.backbone._GROUP_PIXELS", 2**50)
    with pytest.raises((MemoryError, SystemError)):
        fused_and_slow((1, 8, 8))[0](torch.zeros(2, 1, 8, 8))


def test_threads_change_nothing_and_are_left_as_they_were(threads):
    network, _ = fused_and_slow((1, 16, 16))
    x = torch.randn(11, 1, 16, 16)
    alone = outcome(network, x)
    per_image = network.record_gradients(x, torch.arange(11) % 4)[0]
    threads(3)
    assert_near(outcome(network, x), alone, 1e-5)
    assert_near(network.record_gradients(x, torch.arange(11) % 4)[0], per_image, 1e-5)
    assert torch.get_num_threads() == 3


def test_images_that_do_not_fit_are_refused_and_other_networks_are_left_plain():
    with pytest.raises(ValueError, match="cannot take"):
        fused_and_slow((1, 8, 8))[0](torch.zeros(2, 3, 8, 8))
    for name in ("convnet-24", "lenet"):
        network = Architecture(name).build((1, 28, 28), 4)
        assert quickest(network) is network
