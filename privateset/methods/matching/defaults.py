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
# `augmented` is a share of the most copies, and `life` is rounded to off or on. `trained` is a share of the steps.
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
    "bound": 0.5,
    "ridge": 0.1,
    "temperature": 8,
    "mean_weight": 40,
    "head_weight": 8,
}
# Receivers augment grey images, so at a weak signal augmented copies pay better than a larger batch.
_GREY: Settings = {
    **_COLOUR,
    "travel": {100: 2, 10_000: 18},
    "batch": {700: 512, 1300: 704, 2200: 704, 4000: 512},
    "colour": 1,
    "augmented": {900: 1, 1300: 0},
}
# A strong signal can also serve the MLP, and networks that have learnt the samples as a receiver's will.
_SMALL_GREY: Settings = {
    **_GREY,
    "steps": {100: 300, 2200: 803, 10_000: 1000},
    "travel": {100: 2, 2200: 8.74, 10_000: 15},
    "trained": {2200: 0, 4000: 0.5},
    "mlp_weight": {2200: 0, 4000: 2.8},
    "blur": {2200: 0, 4000: 1},
    "ridge": {2200: 0.1, 4000: 0.4},
    "temperature": {2200: 8, 4000: 10},
    "mean_weight": {2200: 40, 4000: 70},
    "head_weight": {2200: 8, 4000: 9},
}
_FEW: Settings = {"steps": {100: 300, 10_000: 800}, "batch": 512, "ridge": 0.3}
# A head would learn only what tells a task's own classes apart.
_TASK: Settings = {"steps": 300, "batch": 256, "head_weight": 0}

# A head on many samples would fit each random network's quirks, so it is held back, and its gradient is whitened.
_MANY: Settings = {
    "steps": {100: 300, 1300: 1000},
    "batch": 1024,
    "augmented": 0,
    "ridge": 2,
    "temperature": 14,
    "whitening": 170,
}
_MANY_COLOUR: Settings = {
    **_MANY,
    "travel": {100: 1.2, 1300: 8, 10_000: 12},
    "colour": {1300: 0.2, 10_000: 0.5},
    "smoothing": 0.1,
    "jitter": 2,
    "blur": 2,
    "pooled": 1,
    "bound": 0.4,
    "head_weight": 10,
}
_MANY_GREY: Settings = {
    **_MANY,
    "travel": {100: 2, 1300: 5, 10_000: 7},
    "trained": {1300: 0, 4000: 0.5},
    "blur": {1300: 2, 4000: 1},
    "bound": 0.3,
    "mean_weight": 70,
    "head_weight": 20,
}

RECIPES: Mapping[str, Settings] = {
    "colour": _COLOUR,
    "grey": _GREY,
    "small grey": _SMALL_GREY,
    "few colour": {**_COLOUR, **_FEW, "travel": {100: 1.2, 10_000: 6}},
    # A network that trains on noisy samples, or on colour ones, which are not augmented, only memorises them.
    "few grey": {**_GREY, **_FEW, "travel": {100: 2, 10_000: 6}, "augmented": 1, "life": {700: 0, 1400: 1}},
    "many colour": _MANY_COLOUR,
    "many grey": _MANY_GREY,
    "task colour": {**_COLOUR, **_TASK, "travel": {100: 1.2, 10_000: 4}},
    "task grey": {**_GREY, **_TASK, "travel": {100: 2, 10_000: 4}, "augmented": 0},
}


def recipe_name(shape: Shape, classes: int, spc: int, one_task: bool) -> str:
    tone = "grey" if shape[0] == 1 else "colour"
    if one_task or classes * spc <= FEW_SAMPLES:
        return f"{'task' if one_task else 'few'} {tone}"
    return "small grey" if tone == "grey" and max(shape[1:]) <= SMALL_SIDE and classes <= SMALL_CLASSES else tone


def plenty(classes: int, spc: int) -> float:
    """From 0 at 10 samples a class or 100 in all, to 1 at five times both: how far a recipe turns into its `many`."""
    return min(max(math.log(min(spc / 10, classes * spc / 100), 5), 0), 1)


def on_curve(curve: Mapping[int, float], signal: float) -> float:
    """Level beyond its ends, and straight between its points on logarithmic scales (for the value, unless it is 0)."""
    at, signals, values = math.log(signal), np.log(list(curve)), list(curve.values())
    found = np.interp(at, signals, values) if min(values) == 0 else np.exp(np.interp(at, signals, np.log(values)))
    return float(f"{found:.12g}")


def settings_at(name: str, signal: float, many: float = 0) -> dict[str, float]:
    """`many` is the share of the way to the recipe for many samples of the same tone."""
    settings = RECIPES[name].items()
    found = {key: on_curve(value, signal) if isinstance(value, Mapping) else float(value) for key, value in settings}
    for key, value in settings_at(f"many {name.split()[-1]}", signal).items() if many else ():
        found[key] = on_curve({1: found.get(key, 0), 2: value}, 2**many)
    return found
