"""The forward and backward passes through the three blocks.

Each thread takes its own images, a small group at a time, through all the blocks, so no activation leaves the cache.
State is held in named tuples because Numba cannot compile dataclasses.
"""

from typing import NamedTuple

import numba
import numpy as np

from privateset.models.fused import LANES, convolutions, pixels, pooling
from privateset.models.fused.compiling import entry, inner, parallel_entry
from privateset.models.fused.convolutions import CHUNK_TILES, POINTS, TILE_SIDE, Scratch
from privateset.models.fused.simd import Array, load, store

# One array for each block. Numba can index such a tuple by a variable only if all three have as many axes.
PerBlock = tuple[Array, Array, Array]


class Job(NamedTuple):
    """The inputs and outputs of one pass. The pass goes backward if `grad_features` is not empty.

    Attributes:
        images: The input (N, C, H, W).
        padding: The rows and columns of zeros to add on each side of an image.
        group_size: How many images go through the blocks together.
        kernels: The first as `pixels` takes it, and the others as `convolutions` does.
        norms: The gains and shifts, as `pooling` takes them.
        features: Receives a forward pass's output (N, H′, W′, C′). In a backward pass N is 0, and the rest still holds.
        adjoint_kernels: The kernels that carry a gradient back through the second and third blocks.
        grad_features: The gradient at the output (N, H′, W′, C′).
        grad_images: Receives the gradient for the images, unless it is empty.
        grad_kernels: Receive partial sums (sums, 3, 3, C, C′) of the kernels' gradients, unless they are empty.
        grad_norms: Receive partial sums (sums, 1, 1, 2, C′) of the norms' gradients.
        per_image: Whether each image has a partial sum of its own, which needs groups of 1. Otherwise each thread has.
    """

    images: Array
    padding: tuple[int, int]
    group_size: int
    kernels: PerBlock
    norms: PerBlock
    features: Array
    adjoint_kernels: PerBlock
    grad_features: Array
    grad_images: Array
    grad_kernels: PerBlock
    grad_norms: PerBlock
    per_image: bool


class _Block(NamedTuple):
    """One block's activations and gradients (group, H, W, C) for a group of images, rounded up to whole tiles.

    Attributes:
        sides: The true height and width of the convolution's output.
        convolved: The convolution's output.
        moments: The norm's statistics.
        pooled: The block's output, with a border.
        grad_pooled: The gradient at the block's output.
        grad_convolved: The gradient at the convolution's output, with a border.
    """

    sides: tuple[int, int]
    convolved: Array
    moments: Array
    pooled: Array
    grad_pooled: Array
    grad_convolved: Array


_Blocks = tuple[_Block, _Block, _Block]


@inner
def _aligned_zeros(first: int, second: int, third: int, fourth: int) -> Array:
    """Allocate an array with axes of these lengths. It starts on a cache line, which is as long as one vector."""
    size = first * second * third * fourth
    memory = np.zeros(size + LANES, np.float32)
    address_in_floats = np.int64(memory.ctypes.data) // 4
    start = -address_in_floats % LANES
    return memory[start : start + size].reshape(first, second, third, fourth)


@inner
def _whole_tiles(side: int) -> int:
    """Round a side up to a whole number of tiles."""
    return (side + TILE_SIDE - 1) // TILE_SIDE * TILE_SIDE


@inner
def _allocate_block(job: Job, height: int, width: int, channels: int) -> _Block:
    images = job.group_size
    gradients = images if len(job.grad_features) else 0
    rows = _whole_tiles(height)
    columns = _whole_tiles(width)
    pooled_rows = _whole_tiles(height // 2)
    pooled_columns = _whole_tiles(width // 2)
    return _Block(
        sides=(height, width),
        convolved=_aligned_zeros(images, rows, columns, channels),
        moments=_aligned_zeros(images, 1, 2, channels),
        pooled=_aligned_zeros(images, pooled_rows + 2, pooled_columns + 2, channels),
        grad_pooled=_aligned_zeros(gradients, pooled_rows, pooled_columns, channels),
        grad_convolved=_aligned_zeros(gradients, rows + 2, columns + 2, channels),
    )


@inner
def _allocate_scratch(max_channels: int) -> Scratch:
    # One tile or channel more than is needed keeps the points out of each other's cache sets.
    return Scratch(
        inputs=_aligned_zeros(max_channels // LANES, POINTS * POINTS, CHUNK_TILES + 1, LANES),
        outputs=_aligned_zeros(max_channels // LANES, POINTS * POINTS, CHUNK_TILES + 1, LANES),
        halfway=_aligned_zeros(POINTS, POINTS, 1, LANES),
        products=_aligned_zeros(1, POINTS * POINTS, LANES + 1, LANES),
    )


@inner
def _copy_image(images: Array, index: int, padding: tuple[int, int], planes: Array, n: int) -> None:
    """Copy `images[index]` into `planes[n]`, inside the padding and the border."""
    top, left = padding
    for channel in range(images.shape[1]):
        for i in range(images.shape[2]):
            for j in range(images.shape[3]):
                planes[n, channel, top + 1 + i, left + 1 + j] = images[index, channel, i, j]


@inner
def _copy_features(
    source: Array, source_index: int, border: int, target: Array, target_index: int, shape: tuple[int, int, int, int]
) -> None:
    """Copy one image's map, of the sides and channels of `shape`, from inside the source's `border`."""
    for i in range(shape[1]):
        for j in range(shape[2]):
            for channel in range(0, shape[3], LANES):
                value = load(source, (source_index, i + border, j + border, channel))
                store(target, (target_index, i, j, channel), value)


@inner
def _forward(job: Job, start: int, count: int, planes: Array, blocks: _Blocks, scratch: Scratch) -> None:
    """Fill the blocks' activations for `count` images, from image number `start` on."""
    for depth in range(3):
        block = blocks[depth]
        if depth > 0:
            convolutions.convolve(blocks[depth - 1].pooled, count, job.kernels[depth], block.convolved, scratch)
        for n in range(count):
            # The first convolution's output is the largest, so each image's is pooled while it is still in the cache.
            if depth == 0:
                _copy_image(job.images, start + n, job.padding, planes, n)
                pixels.convolve(planes, n, job.kernels[0], block.convolved)
            pooling.forward(block.convolved, n, block.sides, job.norms[depth], block.moments, block.pooled)


@inner
def _backward(
    job: Job, start: int, count: int, sum_index: int, planes: Array, blocks: _Blocks, scratch: Scratch
) -> None:
    """Carry the last block's `grad_pooled` back to the images. The weights' gradients go to partial sum `sum_index`."""
    for_kernels = len(job.grad_kernels[0]) > 0
    for_images = len(job.grad_images) > 0
    for depth in range(2, -1, -1):
        block = blocks[depth]
        grad_output = block.grad_convolved
        norm = job.norms[depth]
        grad_norm = job.grad_norms[depth][sum_index]
        for n in range(count):
            pooling.backward(
                block.convolved, n, block.sides, norm, block.moments, block.grad_pooled, grad_output, grad_norm
            )
            if depth == 0 and for_kernels:
                pixels.add_kernel_gradient(planes, n, grad_output, job.grad_kernels[0][sum_index])
            if depth == 0 and for_images:
                pixels.add_image_gradient(grad_output, n, job.kernels[0], job.padding, job.grad_images[start + n])
        if depth > 0:
            below = blocks[depth - 1]
            convolutions.convolve(grad_output, count, job.adjoint_kernels[depth], below.grad_pooled, scratch)
            if for_kernels:
                grad_kernel = job.grad_kernels[depth][sum_index]
                convolutions.add_kernel_gradient(below.pooled, count, grad_output, grad_kernel, scratch)


@entry
def run_thread(job: Job, thread: int, threads: int) -> int:
    """Do the part of a job that falls to one of so many threads. Returns 1, the number of threads that finished."""
    images, channels, image_height, image_width = job.images.shape
    height = image_height + 2 * job.padding[0]
    width = image_width + 2 * job.padding[1]
    planes = _aligned_zeros(job.group_size, channels, _whole_tiles(height) + 2, _whole_tiles(width) + 2)
    blocks = (
        _allocate_block(job, height, width, job.norms[0].shape[3]),
        _allocate_block(job, height // 2, width // 2, job.norms[1].shape[3]),
        _allocate_block(job, height // 4, width // 4, job.norms[2].shape[3]),
    )
    # The last block is the widest.
    scratch = _allocate_scratch(job.features.shape[3])

    thread_start = images * thread // threads
    thread_end = images * (thread + 1) // threads
    for start in range(thread_start, thread_end, job.group_size):
        count = min(job.group_size, thread_end - start)
        _forward(job, start, count, planes, blocks, scratch)
        if len(job.grad_features):
            for n in range(count):
                _copy_features(job.grad_features, start + n, 0, blocks[2].grad_pooled, n, job.features.shape)
            sum_index = start if job.per_image else thread
            _backward(job, start, count, sum_index, planes, blocks, scratch)
        else:
            for n in range(count):
                _copy_features(blocks[2].pooled, n, 1, job.features, start + n, job.features.shape)
    return 1


@parallel_entry
def run_in_parallel(job: Job, threads: int) -> int:
    """Do a job on so many threads. Returns how many finished, since a parallel loop can lose an exception."""
    # A parallel loop cannot take nested tuples, but it can take a list that holds them.
    boxed_job = [job]
    finished = 0
    for thread in numba.prange(threads):
        finished += run_thread(boxed_job[0], numba.int64(thread), threads)
    return finished
