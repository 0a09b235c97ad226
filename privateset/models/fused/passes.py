"""The three blocks, forward and backward, on a few images at a time, so that no activation leaves the cache."""

from typing import NamedTuple

import numba
import numpy as np

from privateset.models.fused import convolutions, pixels, pooling
from privateset.models.fused.compiling import entry, inner, parallel_entry
from privateset.models.fused.convolutions import CHUNK, Work
from privateset.models.fused.simd import LANES, Array, load, store

Three = tuple[Array, Array, Array]


class Job(NamedTuple):
    """A pass goes backward if it has `slopes`, and fills those of the three kinds of gradient that are not empty."""

    images: Array
    padding: tuple[int, int]
    group: int
    kernels: Three
    mirrored: Three
    norms: Three
    features: Array
    slopes: Array
    image_gradients: Array
    # These two have one more axis, of threads or with `apart` of images.
    kernel_gradients: Three
    norm_gradients: Three
    apart: bool


class _Block(NamedTuple):
    sides: tuple[int, int]
    convolved: Array
    moments: Array
    pooled: Array
    above: Array
    slope: Array


@inner
def _zeros(a: int, b: int, c: int, d: int) -> Array:
    """Aligned to a cache line."""
    whole = np.zeros(a * b * c * d + LANES, np.float32)
    skip = -(np.int64(whole.ctypes.data) // 4) % LANES
    return whole[skip : skip + a * b * c * d].reshape(a, b, c, d)


@inner
def _room(side: int) -> int:
    return (side + 3) // 4 * 4


@inner
def _block(job: Job, height: int, width: int, norm: Array) -> _Block:
    count, back, channels = job.group, job.group if len(job.slopes) else 0, norm.shape[3]
    return _Block(
        (height, width),
        _zeros(count, _room(height), _room(width), channels),
        _zeros(count, 1, 2, channels),
        _zeros(count, _room(height // 2) + 2, _room(width // 2) + 2, channels),
        _zeros(back, _room(height // 2), _room(width // 2), channels),
        _zeros(back, _room(height) + 2, _room(width) + 2, channels),
    )


@inner
def _copy(source: Array, n: int, border: int, target: Array, m: int, shape: tuple[int, int, int, int]) -> None:
    for i in range(shape[1]):
        for j in range(shape[2]):
            for c in range(0, shape[3], LANES):
                store(target, (m, i, j, c), load(source, (n, i + border, j + border, c)))


@inner
def _forward(job: Job, first: int, count: int, planes: Array, blocks: tuple[_Block, ...], work: Work) -> None:
    images, (top, left) = job.images, job.padding
    for place in range(3):
        block = blocks[place]
        if place:
            convolutions.convolve(blocks[place - 1].pooled, count, job.kernels[place], block.convolved, work)
        for n in range(count):
            if not place:
                for c in range(images.shape[1]):
                    for i in range(images.shape[2]):
                        for j in range(images.shape[3]):
                            planes[n, c, top + 1 + i, left + 1 + j] = images[first + n, c, i, j]
                pixels.convolve(planes, n, job.kernels[0], block.convolved)
            pooling.pool(block.convolved, n, block.sides, job.norms[place], block.moments, block.pooled)


@inner
def _backward(
    job: Job, first: int, count: int, slot: int, planes: Array, blocks: tuple[_Block, ...], work: Work
) -> None:
    weights, (top, left) = len(job.kernel_gradients[0]), job.padding
    for place in range(2, -1, -1):
        block, sums = blocks[place], job.norm_gradients[place][slot]
        for n in range(count):
            pooling.unpool(
                block.convolved, n, block.sides, job.norms[place], block.moments, block.above, block.slope, sums
            )
            if not place and weights:
                pixels.add_kernel_gradient(planes, n, block.slope, job.kernel_gradients[0][slot])
            if not place and len(job.image_gradients):
                pixels.add_image_gradient(block.slope, n, job.kernels[0], top, left, job.image_gradients[first + n])
        if place:
            below = blocks[place - 1]
            convolutions.convolve(block.slope, count, job.mirrored[place], below.above, work)
            if weights:
                convolutions.add_kernel_gradient(
                    below.pooled, count, block.slope, job.kernel_gradients[place][slot], work
                )


@entry
def run_share(job: Job, thread: int, threads: int) -> int:
    """One thread's images. Returns 1."""
    total, channels, height, width = job.images.shape
    height, width = height + 2 * job.padding[0], width + 2 * job.padding[1]
    planes = _zeros(job.group, channels, _room(height) + 2, _room(width) + 2)
    blocks = (
        _block(job, height, width, job.norms[0]),
        _block(job, height // 2, width // 2, job.norms[1]),
        _block(job, height // 4, width // 4, job.norms[2]),
    )
    # One tile more than a chunk keeps the points out of each other's cache sets.
    points = job.features.shape[3] // LANES, 36, CHUNK + 1, LANES
    work = _zeros(*points), _zeros(*points), _zeros(6, 6, 1, LANES), _zeros(1, 36, LANES + 1, LANES)
    end = total * (thread + 1) // threads
    for first in range(total * thread // threads, end, job.group):
        count = min(job.group, end - first)
        _forward(job, first, count, planes, blocks, work)
        for n in range(count):
            if len(job.slopes):
                _copy(job.slopes, first + n, 0, blocks[2].above, n, job.features.shape)
            else:
                _copy(blocks[2].pooled, n, 1, job.features, first + n, job.features.shape)
        if len(job.slopes):
            _backward(job, first, count, first if job.apart else thread, planes, blocks, work)
    return 1


@parallel_entry
def run_shares(job: Job, threads: int) -> int:
    """Returns how many threads finished, since a parallel loop can lose an exception."""
    boxed, finished = [job], 0  # Such a loop cannot take nested tuples.
    for thread in numba.prange(threads):
        finished += run_share(boxed[0], numba.int64(thread), threads)
    return finished
