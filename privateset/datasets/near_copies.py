"""Records of different units that are nearly the same, which are a sign of a missing unit. It is for the holder.

Each record gets a *sketch*, a vector of length 1. Random hyperplanes give alike sketches alike codes (Charikar, 2002),
and a record is compared only with the next few in the order of the codes. So the time grows about linearly.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from privateset.datasets.records.identity import hashes, owners
from privateset.methods.text.terms import first_words
from privateset.privacy.records import Records
from privateset.system.labelling import Modality
from privateset.system.scratch import room_for

# Two records are near copies if the cosine of their sketches is at least this.
IMAGE_LIKENESS = 0.95
TEXT_LIKENESS = 0.8

SKETCH_SIDE = 24
TEXT_SKETCH_WIDTH = 256
# An image with less detail than this, in levels of 255, and a text of fewer words, are alike too often by chance.
MIN_DETAIL = 0.5
MIN_WORDS = 6

# The search makes so many codes of each sketch, and compares a record with so many that follow it in each order.
ORDERS = 24
CODE_BITS = 24
FOLLOWERS = 3
_RECORDS_AT_ONCE = 1024


@dataclass(frozen=True)
class NearCopy:
    """The rows of a record and of an earlier one that it nearly repeats, with the cosine of their sketches."""

    row: int
    earlier_row: int
    likeness: float


def _image_sketches(images: Tensor) -> Tensor:
    """The fine detail of small grey images. Unrelated scans share their outline and shading, but not their detail."""
    grey = F.adaptive_avg_pool2d(images.float().mean(1, keepdim=True), SKETCH_SIDE)
    detail = (grey - F.avg_pool2d(grey, 3, stride=1, padding=1, count_include_pad=False)).flatten(1)
    return F.normalize(detail) * (detail.std(1, keepdim=True) >= MIN_DETAIL)


def _text_sketches(texts: Sequence[str]) -> Tensor:
    """Each text's words and pairs of words, hashed to a column and a sign."""
    rows = []
    codes = []
    for row, text in enumerate(texts):
        words = first_words(text)
        if len(words) >= MIN_WORDS:
            terms = {*words, *map(" ".join, pairwise(words))}
            rows += [row] * len(terms)
            codes += [zlib.crc32(term.encode()) for term in terms]
    hashed = torch.tensor(codes, dtype=torch.int64)
    signs = 2.0 * (hashed // TEXT_SKETCH_WIDTH % 2) - 1
    places = (torch.tensor(rows, dtype=torch.int64), hashed % TEXT_SKETCH_WIDTH)
    return F.normalize(torch.zeros(len(texts), TEXT_SKETCH_WIDTH).index_put_(places, signs, accumulate=True))


def _sketches(records: Records, rows: Tensor) -> Tensor:
    """The sketches with a byte for each value, and so at any length. `_unpacked` gives them back."""
    is_text = records.modality == Modality.TEXT
    width = TEXT_SKETCH_WIDTH if is_text else SKETCH_SIDE**2
    packed = room_for(len(rows), torch.zeros(1, width, dtype=torch.int8))
    at_once = max(1, _RECORDS_AT_ONCE * 32**2 // max(32**2, records.x[0].numel()))
    for start in range(0, len(rows), at_once):
        batch = rows[start : start + at_once]
        if is_text:
            sketches = _text_sketches([records.texts[row] for row in batch.tolist()])
        else:
            sketches = _image_sketches(records.x[batch])
        packed[start : start + at_once] = (127 * F.normalize(sketches, p=torch.inf)).round()
    return packed


def _unpacked(sketches: Tensor) -> Tensor:
    return F.normalize(sketches.float())


def _codes(sketches: Tensor) -> Tensor:
    """Whole numbers (N, ORDERS), whose bits say on which side of each hyperplane a sketch lies."""
    planes = torch.randn(sketches.shape[1], ORDERS * CODE_BITS, generator=torch.Generator().manual_seed(0))
    centre = _unpacked(sketches[:_RECORDS_AT_ONCE]).mean(0)
    place_values = 2.0 ** torch.arange(CODE_BITS)
    codes = torch.empty(len(sketches), ORDERS, dtype=torch.int32)
    for start in range(0, len(sketches), _RECORDS_AT_ONCE):
        rows = slice(start, start + _RECORDS_AT_ONCE)
        bits = ((_unpacked(sketches[rows]) - centre) @ planes > 0).view(-1, ORDERS, CODE_BITS)
        codes[rows] = bits.float() @ place_values
    return codes


def _alike_pairs(sketches: Tensor, order: Tensor, threshold: float) -> tuple[Tensor, Tensor]:
    """The pairs (2, P) that are alike and stand close together in `order`, and how alike they are (P)."""
    pairs = [torch.zeros(2, 0, dtype=torch.int64)]
    likenesses = [torch.zeros(0)]
    for start in range(0, len(order), _RECORDS_AT_ONCE):
        rows = order[start : start + _RECORDS_AT_ONCE + FOLLOWERS]
        batch = _unpacked(sketches[rows])
        for distance in range(1, FOLLOWERS + 1):
            cosines = torch.linalg.vecdot(batch[:-distance], batch[distance:])
            is_alike = cosines >= threshold
            pairs.append(torch.stack([rows[:-distance][is_alike], rows[distance:][is_alike]]))
            likenesses.append(cosines[is_alike])
    return torch.cat(pairs, dim=1), torch.cat(likenesses)


def find_near_copies(records: Records) -> list[NearCopy]:
    """Each record that nearly repeats an earlier one of another unit, the most alike first, but no exact copy."""
    first_rows: dict[bytes, int] = {}
    for row, content in enumerate(hashes(records)):
        first_rows.setdefault(content, row)
    rows = torch.tensor(list(first_rows.values()))
    units = owners(records)[rows]
    sketches = _sketches(records, rows)
    threshold = TEXT_LIKENESS if records.modality == Modality.TEXT else IMAGE_LIKENESS

    best_likeness = torch.zeros(len(rows))
    best_earlier = torch.zeros(len(rows), dtype=torch.int64)
    for codes in _codes(sketches).T:
        pairs, likeness = _alike_pairs(sketches, codes.argsort(), threshold)
        earlier, later = pairs.sort(0).values
        likeness = likeness.where(units[earlier] != units[later], 0)
        best_likeness.scatter_reduce_(0, later, likeness, "amax")
        is_best = likeness == best_likeness[later]
        best_earlier[later[is_best]] = earlier[is_best]

    found = best_likeness.argsort(descending=True, stable=True)[: int(best_likeness.count_nonzero())]
    columns = rows[found].tolist(), rows[best_earlier[found]].tolist(), best_likeness[found].clamp(max=1).tolist()
    return [NearCopy(*values) for values in zip(*columns, strict=True)]
