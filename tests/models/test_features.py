import pytest
import torch
import torch.nn.functional as F

from privateset.models.classifiers import first_padding
from privateset.models.features import blurred, convnet_cells, random_kernels, unfused_cells
from tests.support.data import CPU


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 17, 30), (1, 8, 8)])
@pytest.mark.parametrize("cells", [lambda x, kernels: convnet_cells(kernels)(x), unfused_cells], ids=["fused", "torch"])
def test_the_features_equal_torchs_own_layers(shape, cells):
    torch.manual_seed(0)
    x = torch.randn(11, *shape, requires_grad=True)
    kernels = random_kernels(shape[0], CPU)
    slow = x
    padding = [extra + 1 for extra in first_padding(shape)]
    for kernel in kernels:
        slow = F.avg_pool2d(F.relu(F.instance_norm(F.conv2d(slow, kernel, padding=padding))), 2)
        padding = 1
    both = cells(x, kernels), slow.permute(0, 2, 3, 1)
    torch.testing.assert_close(*both, atol=1e-4, rtol=1e-4)
    ours, theirs = (torch.autograd.grad(y.sin().sum(), x)[0] for y in both)
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_default_type_of_float64_gives_the_same_features():
    x = torch.randn(2, 1, 8, 8)
    kernels = random_kernels(1, CPU)
    torch.set_default_dtype(torch.float64)
    try:
        wide = convnet_cells([kernel.double() for kernel in kernels])(x.double())
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(convnet_cells(kernels)(x), wide.float(), atol=1e-4, rtol=1e-4)


def test_blurring_adds_the_mean_of_each_cells_neighbours():
    cells = torch.zeros(1, 2, 4, 64)
    cells[0, 0, 1, 5] = 12
    result = blurred(cells, 2)
    torch.testing.assert_close(result[0, :, :, 5], torch.tensor([[6.0, 16, 4, 0], [6, 4, 4, 0]]))
    assert result.count_nonzero() == 6
