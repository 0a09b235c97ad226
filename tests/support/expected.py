"""Source arrays, and a comparison of what was read with them that ignores order."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read

Y = np.arange(66) % 3
NAMES = np.array(["oak", "ash", "elm"])[Y]
# Each class has 22 people, most of whom are in the other classes too.
PEOPLE = [f"p{index // 3 + label}" for index, label in enumerate(Y)]
COLOUR = np.random.default_rng(0).integers(0, 250, (66, 10, 12, 3), dtype=np.uint8)
GREY = COLOUR[..., 0].copy()


def tree(images, folders=NAMES, under="", name="scan.png"):
    return {
        f"{under}{folder}/{i:02}-{name}": image for i, (folder, image) in enumerate(zip(folders, images, strict=False))
    }


def read_as(data, test=False, **options):
    return read(data, replace(ReadOptions.of(options), test=test))


def _by_unit(x, names, units):
    groups = defaultdict(list)
    for image, name, unit in zip(x, names, range(len(x)) if units is None else units, strict=True):
        groups[unit].append((str(name), image.shape, image.astype(np.uint8).tobytes()))
    return sorted(map(sorted, groups.values()))


def assert_holds(records, x, names, units=None):
    """`x` is NHW or NHWC, on 0..255."""
    found = records.x.permute(0, 2, 3, 1).squeeze(3).numpy()
    owner = None if records.owner is None else records.owner.tolist()
    assert _by_unit(found, [records.classes[label] for label in records.y], owner) == _by_unit(x, names, units)
