from dataclasses import replace

import pytest
import torch

from privateset.models.augment import DSA, OPERATIONS, paper_augmentation


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def where_a_dot_goes(augmentation, operation):
    """(down, across) from the centre of a 33 × 41 image, for a dot that starts 10 pixels to its right."""
    x = torch.zeros(3000, 1, 33, 41)
    x[:, 0, 16, 30] = 1
    moved = replace(augmentation, operations=(operation,))(x)[:, 0]
    mass = moved.sum((1, 2))
    return (moved.sum(2) @ torch.arange(-16.0, 17)) / mass, (moved.sum(1) @ torch.arange(-20.0, 21)) / mass


@pytest.mark.parametrize(
    ("augmentation", "shifts", "scales", "degrees"),
    [(paper_augmentation(1), (4, 4), (0.8, 1.2), 45), (DSA, (4, 5), (1 / 1.2, 1.2), 15)],
)
def test_each_warp_spans_the_protocols_range(augmentation, shifts, scales, degrees):
    down, across = where_a_dot_goes(augmentation, "shift")
    for moved, most in zip((down, across - 10), shifts, strict=True):
        assert sorted(set(moved.round(decimals=2).tolist())) == list(range(-most, most + 1))
    _, across = where_a_dot_goes(augmentation, "scale")
    assert (across.min() / 10, across.max() / 10) == pytest.approx(scales, abs=0.02)
    down, across = where_a_dot_goes(augmentation, "rotate")
    angles = torch.atan2(down, across).rad2deg()
    assert (angles.min(), angles.max()) == pytest.approx((-degrees, degrees), abs=1.5)
    assert (down.hypot(across) - 10).abs().max() < 0.3


def test_flip_mirrors_half_the_images():
    _, across = where_a_dot_goes(DSA, "flip")
    assert set(across.round().tolist()) == {-10, 10}
    assert abs(across.mean()) < 1


def test_cutout_blanks_at_most_a_quarter():
    blank = (replace(DSA, operations=("cutout",))(torch.ones(500, 3, 16, 24)) == 0).float().mean((1, 2, 3))
    assert 1 / 20 < blank.min() < blank.max() == 1 / 4


def test_the_paper_protocol_leaves_colour_images_alone():
    x = torch.randn(4, 3, 8, 8)
    assert torch.equal(paper_augmentation(3)(x), x)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_a_shared_change_is_differentiable_and_the_same_for_any_batch(operation):
    augmentation = replace(DSA, operations=(operation,))
    x = torch.randn(5, 3, 16, 16, requires_grad=True)
    torch.manual_seed(3)
    whole = augmentation(x, shared=True)
    torch.manual_seed(3)
    torch.testing.assert_close(augmentation(x[3:], shared=True), whole[3:])
    assert torch.autograd.grad(whole.square().sum(), x)[0].abs().sum() > 0
