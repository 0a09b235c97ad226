"""The fast preset's named recipes. A setting is a number, or a curve given by its values at some signals."""

import math
from collections.abc import Mapping

import numpy as np

from privateset.models.classifiers import Shape

Settings = Mapping[str, float | Mapping[int, float]]

# Up to this many samples, a step can afford to train its network on them.
FEW_SAMPLES = 50
# The MLP pays for images and labels up to these sizes.
SMALL_SIDE, SMALL_CLASSES = 32, 20
GENERATOR_STEPS = {100: 300, 10_000: 500}

# `travel` is the learning rate times the steps: the samples go about as far as the signal can guide them.
# `augmented` is a share of the most copies, and `life` is rounded to off or on.
# A larger batch needs less noise a record, which pays at a fair signal.
_COLOUR: Settings = {
    "steps": {100: 300, 10_000: 1300},
    "travel": {100: 1.2, 10_000: 18},
    "batch": {700: 512, 1300: 1024, 2200: 1024, 4000: 512},
    "start_rounds": {200: 6, 450: 10},
    "start_share": {100: 0.25, 10_000: 0.1},
    "colour": {100: 0.3, 10_000: 1},
    "augmented": 0,
    "life": 0,
}
# Receivers augment grey images, so at a weak signal augmented copies pay better than a larger batch.
_GREY: Settings = {
    **_COLOUR,
    "travel": {100: 2, 10_000: 18},
    "batch": {700: 512, 1300: 704, 2200: 704, 4000: 512},
    "colour": 1,
    "augmented": {900: 1, 1300: 0},
}
# A strong signal can also serve the MLP, and a network that cares less about where a feature is than a random one.
_SMALL_GREY: Settings = {
    **_GREY,
    "steps": {100: 300, 2200: 803, 10_000: 1200},
    "mlp_weight": {2200: 0, 4000: 2.8},
    "blur": {2200: 0, 4000: 2},
    "ridge": {2200: 0.1, 4000: 0.2},
    "temperature": {2200: 8, 4000: 9},
    "mean_weight": {2200: 40, 4000: 70},
    "head_weight": {2200: 8, 4000: 9},
}
_FEW: Settings = {"steps": {100: 300, 10_000: 800}, "batch": 512, "ridge": 0.3}
# A head would learn only what tells a task's own classes apart.
_TASK: Settings = {"steps": 300, "batch": 256, "head_weight": 0}

RECIPES: Mapping[str, Settings] = {
    "colour": _COLOUR,
    "grey": _GREY,
    "small grey": _SMALL_GREY,
    "few colour": {**_COLOUR, **_FEW, "travel": {100: 1.2, 10_000: 6}},
    # A network that trains on noisy samples, or on colour ones, which are not augmented, only memorises them.
    "few grey": {**_GREY, **_FEW, "travel": {100: 2, 10_000: 6}, "augmented": 1, "life": {700: 0, 1400: 1}},
    "task colour": {**_COLOUR, **_TASK, "travel": {100: 1.2, 10_000: 4}},
    "task grey": {**_GREY, **_TASK, "travel": {100: 2, 10_000: 4}, "augmented": 0},
}


def recipe_name(shape: Shape, classes: int, spc: int, one_task: bool) -> str:
    tone = "grey" if shape[0] == 1 else "colour"
    if one_task or classes * spc <= FEW_SAMPLES:
        return f"{'task' if one_task else 'few'} {tone}"
    return "small grey" if tone == "grey" and max(shape[1:]) <= SMALL_SIDE and classes <= SMALL_CLASSES else tone


def on_curve(curve: Mapping[int, float], signal: float) -> float:
    """Level beyond its ends, and straight between its points on logarithmic scales (for the value, unless it is 0)."""
    at, signals, values = math.log(signal), np.log(list(curve)), list(curve.values())
    found = np.interp(at, signals, values) if min(values) == 0 else np.exp(np.interp(at, signals, np.log(values)))
    return float(f"{found:.12g}")


def settings_at(name: str, signal: float) -> dict[str, float]:
    settings = RECIPES[name].items()
    return {key: on_curve(value, signal) if isinstance(value, Mapping) else float(value) for key, value in settings}
