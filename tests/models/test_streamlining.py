"""The copies of an encoder that synthesis and the records use, against the network as its library runs it."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from privateset.models.encoders import images
from privateset.models.encoders.backbones import Backbone
from privateset.models.encoders.images import ImageEncoder
from privateset.models.encoders.streamlining import streamlined, with_bfloat16_weights
from privateset.models.encoders.texture import texture
from privateset.system.errors import InputError
from privateset.system.options import IMAGE_ENCODERS
from tests.support.data import CPU


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Wired(Backbone):
    def __init__(self, wiring, **layers):
        super().__init__()
        self.model = nn.ModuleDict(layers)
        self._wiring = wiring
        self.train()(3 * torch.randn(4, 3, 12, 12) + 1)  # The norms' statistics leave their defaults.
        self.eval().requires_grad_(False)

    def forward(self, x):
        return self._wiring(self.model, x).flatten(1), []


def compare(original, quick, x, tolerance=1e-3):
    """Returns the share of the multiplications that is left."""
    results = []
    flops = []
    for encode in (original, quick):
        with FlopCounterMode(display=False) as counter:
            features, stages = encode(x.requires_grad_())
        output = torch.cat([features, *texture(stages)], dim=1)
        results.append((output, *torch.autograd.grad(output.square().sum() + output[:, ::2].sum(), x)))
        flops.append(counter.get_total_flops())
    for right, ours in zip(*results, strict=True):
        assert (ours - right).norm() < tolerance * right.norm()
    return flops[1] / flops[0]


def kinds(network):
    return {type(layer) for layer in network.modules()}


@pytest.mark.parametrize(("kernel", "stride", "padding"), [(7, 2, 3), (3, 2, 1), (4, 4, 0), (5, 5, 0), (2, 3, 0)])
@pytest.mark.parametrize("side", [12, 13])
def test_a_convnets_layers_are_replaced_and_the_original_is_left_alone(kernel, stride, padding, side):
    layers = nn.Conv2d(3, 128, kernel, stride, padding), nn.BatchNorm2d(128), nn.Tanh(), nn.Conv2d(128, 8, 3, padding=1)
    network = Wired(lambda model, x: model.all(x), all=nn.Sequential(*layers))
    x = torch.randn(2, 3, side, side)
    before = copy.deepcopy(network)
    quick = streamlined(network, torch.randn_like(x))
    compare(network, quick, x)
    assert kinds(quick).isdisjoint({nn.Conv2d, nn.BatchNorm2d})
    assert kinds(network) == kinds(before)
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda model, x: (maps := model.conv(x)) + model.norm(maps),
        lambda model, x: model.norm(model.conv(x).relu_()),
        lambda model, x: model.mlp(model.conv(x).flatten(2).mT).mean(1),
        lambda model, x: model.mlp(model.conv(x).flatten(2).mT).view(len(x), 100, 4),
    ],
    ids=["a branch before the norm", "a change in place", "patches that are read", "patches that are counted"],
)
def test_a_change_that_does_not_suit_the_wiring_is_left_out(wiring):
    network = Wired(wiring, conv=nn.Conv2d(3, 4, 3), norm=nn.BatchNorm2d(4), mlp=nn.Linear(4, 4))
    compare(network, streamlined(network, torch.randn(2, 3, 12, 12)), torch.randn(2, 3, 12, 12))


@pytest.mark.parametrize(
    "geometry",
    [
        {"kernel_size": (3, 5), "stride": 2},
        {"kernel_size": 3, "stride": (2, 3)},
        {"kernel_size": 3, "stride": 2, "padding": (0, 1)},
        {"kernel_size": 3, "stride": 2, "padding": "valid"},
        {"kernel_size": 3, "stride": 2, "padding": 1},
    ],
    ids=str,
)
def test_a_first_convolution_of_any_geometry_gives_the_same_on_oblong_maps(geometry):
    network = Wired(lambda model, x: model.conv(x[:, :, :9]), conv=nn.Conv2d(3, 4, **geometry))
    compare(network, streamlined(network, torch.randn(2, 3, 12, 12)), torch.randn(2, 3, 12, 12))


class ScaledMlp(nn.Linear):
    def forward(self, tokens, scale):
        return scale * super().forward(tokens)


def test_the_last_mlp_skips_the_patches_only_if_it_is_given_tokens_alone():
    def tokens(x):
        return x.flatten(2).mT

    x = torch.randn(2, 3, 12, 12)
    plain = Wired(lambda model, x: model.mlp(tokens(x))[:, 0], mlp=nn.Linear(3, 4))
    assert compare(plain, streamlined(plain, x), x) == pytest.approx(1 / 144)
    scaled = Wired(lambda model, x: model.mlp(tokens(x), 2)[:, 0], mlp=ScaledMlp(3, 4))
    assert compare(scaled, streamlined(scaled, x), x) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_ENCODERS)
def test_the_default_encoders_give_the_same_gradient_for_less_work(name, monkeypatch):
    monkeypatch.setattr(images, "has_bfloat16", lambda _: False)
    encoder = ImageEncoder(name, 112, CPU)
    # Round-off can turn a ReLU off or on, which shows in the gradient.
    assert compare(encoder.with_stages, encoder.for_samples.with_stages, torch.rand(2, 3, 64, 64), 2e-2) < 0.96


@pytest.mark.slow
@pytest.mark.parametrize("name", IMAGE_ENCODERS)
def test_records_get_the_features_and_texture_of_the_librarys_own_network(name):
    encoder = ImageEncoder(name, 32, CPU)
    x = torch.rand(3, 3, 40, 40)
    features, stages = encoder.with_stages(x)
    expected = torch.cat([features, *texture(stages)], dim=1)
    torch.testing.assert_close(encoder.features_and_texture(x), expected, atol=1e-5, rtol=1e-4)


def test_a_streamlined_network_that_mixes_its_images_sees_no_record(folders, monkeypatch):
    def mixing(*_):
        return Wired(lambda _, x: (x - x.mean(0)).mean((2, 3)))

    monkeypatch.setattr(images, "streamlined", mixing)
    with pytest.raises(InputError, match="depend on the other"):
        ImageEncoder(folders[0], 16, CPU).features(torch.rand(2, 3, 16, 16))


def test_weights_that_are_converted_once_give_what_autocast_does_and_leave_the_original():
    layers = {"convolution": nn.Conv2d(3, 4, 3), "norm": nn.LayerNorm(10), "linear": nn.Linear(10, 2)}
    network = Wired(lambda model, x: model.linear(model.norm(model.convolution(x))), **layers)
    converted = with_bfloat16_weights(network)
    x = torch.randn(2, 3, 12, 12)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(converted(x)[0], network(x)[0])
    assert converted.model.linear.weight.dtype == torch.bfloat16
    assert {weight.dtype for weight in network.parameters()} == {torch.float32}


def test_a_texture_and_its_gradient_are_those_of_torchs_mean_and_variance():
    maps = torch.randn(3, 20, 5).mT.requires_grad_()
    grad_output = torch.randn(3, 10)
    [ours] = texture([maps, torch.zeros(3, 5, 4)])
    theirs = torch.cat([maps.mean(2), (maps.var(2, correction=0) + 1e-6).sqrt()], dim=1)
    torch.testing.assert_close(*((y, torch.autograd.grad(y, maps, grad_output)) for y in (ours, theirs)))
