"""Layers on oneDNN give what torch's own do, and keep the rows of a batch apart."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from privateset.models.encoders.onednn import on_onednn

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(isinstance(on_onednn(CPU), nullcontext), reason="oneDNN serves x86 processors")


@pytest.fixture
def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 8, (3, 5), stride=(2, 1), padding=(1, 0)),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8, bias=False),
        nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(8, 20, 3, padding="same"),
        nn.Linear(8, 33),
        nn.GELU(),
        nn.Linear(33, 5, bias=False),
    )


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_layers_agree_with_float64_at_each_size_of_batch(network, layout):
    exact = copy.deepcopy(network).double()
    with torch.no_grad(), torch.profiler.profile() as profile, on_onednn(CPU):
        for count in (7, 1, 40, 0):
            x = torch.randn(count, 3, 12, 12).contiguous(memory_format=layout)
            torch.testing.assert_close(network(x).double(), exact(x.double()), atol=1e-6, rtol=0)
    assert {"mkldnn::_linear_pointwise", "mkldnn::_convolution_pointwise"} <= {event.name for event in profile.events()}


def test_no_bit_of_a_row_depends_on_the_other_rows(network):
    x = torch.randn(10, 3, 12, 12)
    others = torch.full_like(x, torch.nan)
    others[3] = x[3]
    with torch.no_grad(), on_onednn(CPU):
        assert torch.equal(network(x)[3], network(others)[3])


def test_gradients_still_flow_and_a_later_block_sees_the_new_weights(network):
    x = torch.randn(2, 3, 12, 12)
    with on_onednn(CPU):
        network(x).sum().backward()
        with torch.no_grad():
            before = network(x)
    torch.optim.SGD(network.parameters(), 0.01).step()
    expected = network(x)
    with torch.no_grad(), on_onednn(CPU):
        torch.testing.assert_close(network(x), expected)
    assert not torch.allclose(before, expected)
