"""Classes that have an order: grades, and the bins into which a number is cut."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise

_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")


def as_number(label: str) -> float | None:
    """The finite number that a label is, or None if it is not one."""
    text = label.strip().replace("\N{MINUS SIGN}", "-")
    if _NUMBER.fullmatch(text) and math.isfinite(float(text)):
        return float(text)
    return None


def in_numeric_order(names: Sequence[str]) -> tuple[str, ...] | None:
    """The names from the least to the greatest, or None unless they are all numbers."""
    numbers = {name: number for name in names if (number := as_number(name)) is not None}
    if len(numbers) < len(set(names)):
        return None
    return tuple(sorted(names, key=lambda name: (numbers[name], name)))


def bin_names(edges: Sequence[float]) -> tuple[str, ...]:
    """The classes that rising `edges` make. A number at an edge is in the bin above it."""
    texts = [repr(float(edge)).removesuffix(".0") for edge in edges]
    inner = [f"{low} to under {high}" for low, high in pairwise(texts)]
    return (f"under {texts[0]}", *inner, f"{texts[-1]} and over")


def bin_middles(edges: Sequence[float]) -> list[float]:
    """A value for each bin. An open one is taken to be as wide as its neighbour, or as an only edge is large."""
    if len(edges) == 1:
        first_width = last_width = abs(edges[0]) or 1
    else:
        first_width = edges[1] - edges[0]
        last_width = edges[-1] - edges[-2]
    return [(low + high) / 2 for low, high in pairwise([edges[0] - first_width, *edges, edges[-1] + last_width])]
