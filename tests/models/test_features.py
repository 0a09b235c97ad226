import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from privateset.models.classifiers import first_padding
from privateset.models.features import RandomConvNets, random_weights
from tests.support import CPU, ROOT


def assert_equals_torchs_layers(networks, shape, count):
    x, weights = torch.randn(count, *shape, requires_grad=True), random_weights(shape[0], CPU)
    slow, padding = x, [extra + 1 for extra in first_padding(shape)]
    for kernel in weights:
        slow = F.avg_pool2d(F.relu(F.instance_norm(F.conv2d(slow, kernel, padding=padding))), 2)
        padding = 1
    slow = slow.permute(0, 2, 3, 1).flatten(1)
    with torch.no_grad():
        torch.testing.assert_close(networks.run(x, weights), slow, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(slow)
    ours, theirs = (torch.autograd.grad(y, x, direction)[0] for y in (networks.run(x, weights), slow))
    assert (ours - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 17, 30), (1, 8, 8)])
def test_the_features_equal_torchs_own_layers(shape):
    torch.manual_seed(0)
    assert_equals_torchs_layers(RandomConvNets(shape, CPU), shape, 60)


@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
def test_compiled_features_are_the_same_and_no_batch_size_recompiles_them():
    torch.manual_seed(0)
    networks = RandomConvNets((1, 28, 28), CPU)
    assert networks.compile()
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in (1, 50, 117):
            assert_equals_torchs_layers(networks, (1, 28, 28), count)


def test_without_a_compiler_it_says_so_and_computes_the_same(tmp_path):
    script = (
        "from tests.models.test_features import *; networks = RandomConvNets((1, 8, 8), CPU); torch.manual_seed(0);"
        "assert not networks.compile(); assert_equals_torchs_layers(networks, (1, 8, 8), 5)"
    )
    environment = os.environ | {"CXX": str(tmp_path / "none"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Falling back to plain torch" in done.stderr
    assert "Traceback" not in done.stderr


def test_blurring_adds_the_mean_of_each_cells_neighbours():
    cells = torch.zeros(1, 2, 4, 64)
    cells[0, 0, 1, 5] = 12
    found = RandomConvNets((1, 13, 28), CPU).blurred(cells.flatten(1), 2).view_as(cells)
    assert found[0, :, :, 5].tolist() == [[6, 16, 4, 0], [6, 4, 4, 0]]
    assert found.count_nonzero() == 6
