"""Whether the images have one shape. None is resized to suit the others."""

from collections import Counter
from collections.abc import Mapping

from privateset.datasets.findings import Findings

Shape = tuple[int, ...]


def check_shapes(shapes: Counter[Shape], examples: Mapping[Shape, str], findings: Findings) -> None:
    """`shapes` counts the images of each shape (C, H, W), and `examples` names the first of each."""
    places = [
        f"{count:,} of {' × '.join(map(str, shape))}, such as {examples[shape]}"
        for shape, count in shapes.most_common()
    ]
    if len({shape[1:] for shape in shapes}) > 1:
        findings.refuse("The images differ in size. Give them one with --size, as in --size 64.", *places)
    if len({shape[0] for shape in shapes}) > 1:
        findings.refuse("Some images are grey and some are colour. Choose with --channels 1 or --channels 3.", *places)
