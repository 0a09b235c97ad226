"""Users' own networks."""

import math

import pytest
import torch
from torch import nn

import privateset
from privateset.system.errors import InputError
from tests.support.cards import run_card
from tests.support.data import ROOT, SMALL


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def around(layer, last=nn.Identity):
    def build(shape, classes):
        return nn.Sequential(nn.Conv2d(shape[0], 4, 3), layer(), nn.Flatten(), nn.LazyLinear(classes), last())

    return build


UNSAFE = {
    "BatchNorm": (lambda: nn.BatchNorm2d(4), "GroupNorm"),
    "frozen BatchNorm": (lambda: nn.BatchNorm2d(4).requires_grad_(False), "GroupNorm"),
    "non-affine BatchNorm": (lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False), "GroupNorm"),
    "running InstanceNorm": (lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True), "GroupNorm"),
    "a batch mean": (lambda: Layer(lambda _, x: x - 0.01 * x.mean(0)), "mixes records"),
    "the batch's size": (lambda: Layer(lambda _, x: x / len(x)), "mixes records"),
    "a memory": (lambda: Layer(lambda self, x: x + 0 * self.seen.add_(x.detach().sum())), "changes its state"),
    "randomness": (lambda: Layer(lambda _, x: nn.functional.dropout(x)), "two outputs"),
}


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("name", UNSAFE)
def test_a_network_that_mixes_or_remembers_records_is_refused_before_spending(data, tmp_path, name, preset):
    layer, words = UNSAFE[name]
    with pytest.raises(InputError, match=words):
        privateset.distill(data, 1, arch=around(layer), preset=preset, ledger=tmp_path / "a.json", out=tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("preset", ["fast", "paper"])
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.ReLU(inplace=True), lambda: nn.InstanceNorm2d(4)])
def test_dropout_in_place_and_lazy_layers_can_be_matched(data, layer, preset):
    one, more = (
        privateset.distill(data, float("inf"), arch=around(layer), preset=preset, spc=1, steps=steps, batch_size=600).x
        for steps in (1, 3)
    )
    assert 0 < (one - more).abs().max() < float("inf")


def test_batch_norm_can_still_be_evaluated(release, data):
    [score] = privateset.evaluate(release, data, arch=around(lambda: nn.BatchNorm2d(4)), augment="none")
    assert score.accuracy > 80


def test_the_fast_preset_needs_a_last_linear_layer(data):
    with pytest.raises(InputError, match=r"must end in a torch\.nn\.Linear"):
        privateset.distill(data, 1, arch=around(nn.ReLU, lambda: nn.LogSoftmax(1)))


def test_the_example_file_serves_for_matching_and_evaluation(cli, data, tmp_path):
    example = ROOT / "models" / "small_cnn.py"
    out = tmp_path / "out"
    assert cli("distill", data, "--eps", 8, "--arch", example, "--out", out, *SMALL).status == 0
    assert privateset.load(out).recipe["settings"]["arch"] == ["small_cnn.py"]
    [result] = cli("evaluate", out, "--test", data, "--arch", example, "--augment", "none", "--json").json["results"]
    assert result["accuracy"] > 80


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def build(:", "SyntaxError"),
        ("import not_installed", "not_installed"),
        ("x = 1", "no function build"),
        ("def build(shape): pass", "TypeError"),
        ("def build(shape, classes): pass", "NoneType"),
        ("def build(shape, classes): return nn.Linear(5, 3)", "RuntimeError"),
        ("def build(shape, classes): return nn.Sequential(nn.Flatten(), nn.Linear(256, 10))", "not (3, 3)"),
        ("net = nn.Sequential(nn.Flatten(), nn.Linear(256, 3))\nbuild = lambda *_: net", "same weights"),
    ],
)
def test_a_faulty_file_is_refused_by_both_commands(cli, data, release, tmp_path, source, words):
    path = tmp_path / "net.py"
    path.write_text(f"from torch import nn\n{source}")
    cli("distill", data, "--eps", 1, "--arch", path, "--out", tmp_path / "out").refused("net.py", words)
    cli("evaluate", release, "--test", data, "--arch", path).refused("net.py", words)


def calibrating(self, x):
    if not hasattr(self, "centre"):
        self.centre = float(x.detach().mean())
    return x - self.centre


def biding(self, x):
    """It would switch only after more passes than a probe makes."""
    self.means = [*getattr(self, "means", []), float(x.detach().mean())]
    return x - (self.means[0] if len(self.means) > 100 else 0)


def in_a_closure():
    centres = []

    def subtract_first_mean(_, x):
        if not centres:
            centres.append(float(x.detach().mean()))
        return x - centres[0]

    return Layer(subtract_first_mean)


def remembering(layer):
    return lambda shape, classes: nn.Sequential(nn.Flatten(), layer(), nn.Linear(256, classes))


@pytest.mark.parametrize("layer", [lambda: Layer(calibrating), lambda: Layer(biding), in_a_closure])
@pytest.mark.parametrize("job", [privateset.publish, privateset.distill])
def test_a_network_that_calibrates_itself_on_its_input_is_refused(data, job, layer):
    with pytest.raises(InputError, match="changes its state"):
        job(data, 1, arch=remembering(layer))


def test_a_network_may_keep_what_follows_from_the_shape_alone(data):
    def cached(self, x):
        self.ramp = getattr(self, "ramp", torch.linspace(0, 1, x.shape[1]))
        return x + self.ramp

    assert len(privateset.distill(data, 1, arch=remembering(lambda: Layer(cached)), spc=1, steps=1)) == 3


class Wrapped(nn.Module):
    def __init__(self, shape, classes, wrap):
        super().__init__()
        self.last = nn.Linear(math.prod(shape), classes)
        self.other = nn.Linear(classes, 1)
        self.wrap = wrap

    def forward(self, x):
        logits = self.last(x.flatten(1))
        return self.wrap(logits, self.other(logits))


def transformer(shape, classes):
    from torchvision.models import VisionTransformer

    return nn.Sequential(nn.Conv2d(1, 3, 1), VisionTransformer(shape[1], 8, 1, 2, 8, 8, num_classes=classes))


def hugging_face(shape, classes):
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return ViTForImageClassification(
        ViTConfig(image_size=16, patch_size=8, num_channels=1, num_labels=classes, **sizes)
    )


OUTPUTS = {
    "tuple": lambda shape, classes: Wrapped(shape, classes, lambda z, other: (z, other)),
    "dict": lambda shape, classes: Wrapped(shape, classes, lambda z, other: {"aux": other, "logits": z}),
    "transformer": transformer,
    "hugging face": hugging_face,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_network_of_any_usual_kind_is_matched_and_published(data, tmp_path, monkeypatch, kind):
    for preset in ("fast", "paper"):
        coreset = privateset.distill(data, 8, arch=OUTPUTS[kind], preset=preset, spc=1, steps=2, batch_size=8)
        assert coreset.x.isfinite().all()
    model = privateset.publish(data, 8, arch=OUTPUTS[kind], epochs=1, out=tmp_path / "model")
    monkeypatch.setattr("builtins.build", OUTPUTS[kind], raising=False)
    x = torch.rand(2, 1, 16, 16)
    torch.testing.assert_close(run_card(tmp_path / "model", monkeypatch)["logits"](x), model.logits(x))


def test_a_seed_inside_build_is_refused(data):
    def build(shape, classes):
        torch.manual_seed(0)
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))

    with pytest.raises(privateset.InputError, match="sets torch's seed"):
        privateset.distill(data, 8, arch=build)
