"""The `fast` preset's tuned settings, for each regime of images and samples.

A setting is a number, or a curve that is given by its values at some signals. Most are fields of `FastPlan`, which
explains them. These differ:

- `learning_rate_scale` is the learning rate times the steps. The samples go about as far as the signal can guide them.
- `batch_size` is for records. A larger batch needs less noise per record, which pays at a fair signal.
- `augmented` is a share of the most copies that a step may have.
- `life` is rounded to off or on.
"""

import math
from collections.abc import Mapping

import numpy as np

from privateset.models.classifiers import Shape

Curve = Mapping[int, float]
Tuning = Mapping[str, float | Curve]

FEW_SAMPLES = 50  # Up to this many samples, a step can afford to train its network on them.
MLP_MAX_SIDE = 32  # Matching an MLP as well pays for images up to this size,
MLP_MAX_CLASSES = 20  # and for up to this many classes.
GENERATOR_STEPS = {100: 300, 10_000: 500}

# These are off unless a regime turns them on.
_OFF: Tuning = {"trained": 0, "jitter": 0, "blur": 0, "pooled": 0, "whitening": 0, "smoothing": 0, "mlp_weight": 0}

_COLOUR: Tuning = {
    **_OFF,
    "steps": {100: 300, 10_000: 1300},
    "learning_rate_scale": {100: 1.2, 10_000: 18},
    "batch_size": {700: 512, 1300: 1024, 2200: 1024, 4000: 512},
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
_GREY: Tuning = {
    **_COLOUR,
    "learning_rate_scale": {100: 2, 10_000: 18},
    "batch_size": {700: 512, 1300: 704, 2200: 704, 4000: 512},
    "colour": 1,
    "augmented": {900: 1, 1300: 0},
}
# A strong signal can also serve the MLP, and networks that have learnt the samples as a receiver's will.
_SMALL_GREY: Tuning = {
    **_GREY,
    "steps": {100: 300, 2200: 803, 10_000: 1000},
    "learning_rate_scale": {100: 2, 2200: 8.74, 10_000: 15},
    "trained": {2200: 0, 4000: 0.5},
    "mlp_weight": {2200: 0, 4000: 2.8},
    "blur": {2200: 0, 4000: 1},
    "ridge": {2200: 0.1, 4000: 0.4},
    "temperature": {2200: 8, 4000: 10},
    "mean_weight": {2200: 40, 4000: 70},
    "head_weight": {2200: 8, 4000: 9},
}
_FEW: Tuning = {"steps": {100: 300, 10_000: 800}, "batch_size": 512, "ridge": 0.3}
# In a task of `continual`, a head would learn only what tells that task's own classes apart.
_TASK: Tuning = {"steps": 300, "batch_size": 256, "head_weight": 0}

# A head on many samples would fit each random network's quirks, so it is held back, and its gradient is whitened.
_MANY: Tuning = {
    "steps": {100: 300, 1300: 1000},
    "batch_size": 1024,
    "augmented": 0,
    "ridge": 2,
    "temperature": 14,
    "whitening": 170,
}
_MANY_COLOUR: Tuning = {
    **_MANY,
    "learning_rate_scale": {100: 1.2, 1300: 8, 10_000: 12},
    "colour": {1300: 0.2, 10_000: 0.5},
    "smoothing": 0.1,
    "jitter": 2,
    "blur": 2,
    "pooled": 1,
    "bound": 0.4,
    "head_weight": 10,
}
_MANY_GREY: Tuning = {
    **_MANY,
    "learning_rate_scale": {100: 2, 1300: 5, 10_000: 7},
    "trained": {1300: 0, 4000: 0.5},
    "blur": {1300: 2, 4000: 1},
    "bound": 0.3,
    "mean_weight": 70,
    "head_weight": 20,
}

# A regime's name ends in its tone. The two for many samples hold only what changes, and are never used alone.
REGIMES: Mapping[str, Tuning] = {
    "colour": _COLOUR,
    "grey": _GREY,
    "small grey": _SMALL_GREY,
    "few colour": {**_COLOUR, **_FEW, "learning_rate_scale": {100: 1.2, 10_000: 6}},
    "few grey": {
        **_GREY,
        **_FEW,
        "learning_rate_scale": {100: 2, 10_000: 6},
        "augmented": 1,
        # A network that trains on noisy samples, or on colour ones, which are not augmented, only memorises them.
        "life": {700: 0, 1400: 1},
    },
    "many colour": _MANY_COLOUR,
    "many grey": _MANY_GREY,
    "task colour": {**_COLOUR, **_TASK, "learning_rate_scale": {100: 1.2, 10_000: 4}},
    "task grey": {**_GREY, **_TASK, "learning_rate_scale": {100: 2, 10_000: 4}, "augmented": 0},
}


def regime_for(shape: Shape, classes: int, spc: int, is_task: bool) -> str:
    """The name in `REGIMES` that suits these images and samples."""
    channels, height, width = shape
    tone = "grey" if channels == 1 else "colour"
    if is_task:
        return f"task {tone}"
    if classes * spc <= FEW_SAMPLES:
        return f"few {tone}"
    if tone == "grey" and max(height, width) <= MLP_MAX_SIDE and classes <= MLP_MAX_CLASSES:
        return "small grey"
    return tone


def towards_many(classes: int, spc: int) -> float:
    """How far the settings turn into those for many samples.

    It rises from 0, at 10 samples per class or 100 in all, to 1 at five times both.
    """
    plenty = min(spc / 10, classes * spc / 100)
    return min(max(math.log(plenty, 5), 0), 1)


def on_curve(curve: Curve, signal: float) -> float:
    """The curve's value at `signal`. It is level beyond its ends, and straight between its points on log scales.

    A curve that touches 0 has a linear scale for its values.
    """
    log_signals = np.log(list(curve))
    values = list(curve.values())
    if min(values) == 0:
        value = np.interp(math.log(signal), log_signals, values)
    else:
        value = np.exp(np.interp(math.log(signal), log_signals, np.log(values)))
    return float(f"{value:.12g}")  # Without the round-off of the logarithms, a point's value comes out as written.


def _evaluated(tuning: Tuning, signal: float) -> dict[str, float]:
    settings = {}
    for name, setting in tuning.items():
        settings[name] = on_curve(setting, signal) if isinstance(setting, Mapping) else float(setting)
    return settings


def settings_at(regime: str, signal: float, many: float = 0) -> dict[str, float]:
    """A regime's settings at `signal`, moved the share `many` of the way to those for many samples."""
    settings = _evaluated(REGIMES[regime], signal)
    if many:
        tone = regime.split()[-1]
        for name, for_many in _evaluated(REGIMES[f"many {tone}"], signal).items():
            settings[name] = on_curve({1: settings[name], 2: for_many}, 2**many)
    return settings
