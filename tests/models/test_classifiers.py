from itertools import pairwise

import pytest
import torch
from torch import nn

from privateset.models.classifiers import CLASSIFIERS


def convolution(inputs, outputs, kernel=3, norm=False, bias=True):
    return inputs * outputs * kernel**2 + outputs * bias + 2 * outputs * norm


def chain(widths, **options):
    return sum(convolution(a, b, **options) for a, b in pairwise(widths))


WEIGHTS = {
    "convnet": chain([1, 128, 128, 128], norm=True) + chain([128 * 4 * 4, 10], kernel=1),
    "lenet": 61_706,  # LeNet-5 with full connections.
    "alexnet": chain([1, 128, 192], kernel=5) + chain([192, 256, 192, 192]) + chain([192 * 4 * 4, 10], kernel=1),
    "vgg11": chain([1, 64, 128, 256, 256, 512, 512, 512, 512], norm=True) + chain([512, 10], kernel=1),
    "resnet18": 11_173_962 - 2 * 64 * 9,  # The usual count for CIFAR-10, less two input channels.
    "mlp": chain([784, 128, 128, 10], kernel=1),
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_the_number_of_weights_on_mnist(name):
    with torch.device("meta"):
        network = CLASSIFIERS[name]((1, 28, 28), 10, 1)
    assert sum(weight.numel() for weight in network.parameters()) == WEIGHTS[name]


@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 16, 16), (1, 17, 43), (3, 128, 9)])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_any_shape_gives_outputs_that_depend_on_each_image_alone(name, shape):
    torch.manual_seed(0)
    network = CLASSIFIERS[name](shape, 7, 4)
    x = torch.randn(3, *shape)
    output = network(x)
    assert output.shape == (3, 7)
    assert (output[0] - output[1]).abs().max() > 1e-5
    torch.testing.assert_close(network(x[:1]), output[:1], atol=1e-3, rtol=1e-3)
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in network.modules())
