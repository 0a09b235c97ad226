"""Scientific TIFF, and `--bands`. Each right result comes from the source arrays."""

import io

import numpy as np
import pytest
import tifffile

import privateset
from tests.support.data import picture, write_files
from tests.support.expected import COLOUR, GREY, NAMES, Y, assert_holds, read_as, tree


def tiff(x, **options):
    tifffile.imwrite(file := io.BytesIO(), x, **options)
    return file.getvalue()


def planes(x):
    return np.moveaxis(x, -1, 0)


def with_overview(x):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        writer.write(x, metadata=None)
        writer.write(x[::2, ::2], subfiletype=1, metadata=None)
    return file.getvalue()


def in_bits(x, bits):
    return np.rint(x / 255 * (2**bits - 1)).astype("u2")


def with_more_bands(x, count):
    """Blue, green and red first, as a satellite has them."""
    return np.dstack([x[..., ::-1], *[x[..., 0] // 2] * (count - 3)])


LAYOUTS = {
    "16-bit planes": (COLOUR, lambda x: tiff(planes(in_bits(x, 16)), photometric="rgb", planarconfig="separate"), {}),
    "big-endian, packed": (GREY, lambda x: tiff(in_bits(x, 16), byteorder=">", compression="zlib"), {}),
    "big-endian, signed": (
        GREY,
        lambda x: tiff(x.astype("i2") - 99, byteorder=">", compression="lzw"),
        {"range": (-99, 156)},
    ),
    "bands marked grey": (COLOUR, lambda x: tiff(x, photometric="minisblack", planarconfig="contig"), {}),
    "doubles": (GREY, lambda x: tiff(x / 255), {}),
    "float colour": (COLOUR, lambda x: tiff((x / 255).astype("f4"), photometric="rgb"), {}),
    "12-bit colour": (COLOUR, lambda x: tiff(in_bits(x, 12), photometric="rgb", bitspersample=12), {}),
    "16-bit colour in a range": (COLOUR, lambda x: tiff(x.astype("u2") * 4, photometric="rgb"), {"range": (0, 1020)}),
    "BigTIFF in tiles": (COLOUR, lambda x: tiff(x, bigtiff=True, tile=(16, 16), compression="zstd"), {}),
    "an overview": (COLOUR, with_overview, {}),
    "ImageJ's channels": (COLOUR, lambda x: tiff(planes(x), imagej=True, metadata={"axes": "CYX"}), {}),
    "13 bands": (
        COLOUR,
        lambda x: tiff(with_more_bands(x, 13), photometric="minisblack", planarconfig="contig"),
        {"bands": "3,2,1"},
    ),
    "13 pages": (COLOUR, lambda x: tiff(planes(with_more_bands(x, 13))), {"bands": (3, 2, 1)}),
    "a fourth band marked as alpha": (COLOUR, lambda x: tiff(with_more_bands(x, 4)), {"bands": "3,2,1"}),
    "a PNG's bands": (COLOUR, lambda x: picture(with_more_bands(x, 4)), {"bands": "3,2,1"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_source_pixels(tmp_path, layout):
    x, encode, options = LAYOUTS[layout]
    assert_holds(read_as(write_files(tmp_path, tree(map(encode, x), name="a.tif")), **options), x, NAMES)


@pytest.mark.parametrize("alpha", ["unassalpha", "assocalpha"])
def test_deep_transparency_is_laid_over_white(tmp_path, alpha):
    opacity = 51  # A fifth.
    colour = COLOUR // 5 * 5
    stored = colour // 5 if alpha == "assocalpha" else colour
    pixels = np.concatenate([stored, np.full_like(COLOUR[..., :1], opacity)], 3).astype("u2") * 257
    write_files(tmp_path, tree((tiff(x, photometric="rgb", extrasamples=[alpha]) for x in pixels), name="a.tif"))
    assert_holds(read_as(tmp_path), 204 + colour // 5, NAMES)


@pytest.mark.parametrize(
    ("flags", "words"), [([], "13 bands"), (["--bands", "14"], "band 14"), (["--bands", "1,2"], "one band or three")]
)
def test_many_bands_are_never_chosen_among_unasked(cli, tmp_path, flags, words):
    write_files(tmp_path, tree(map(LAYOUTS["13 bands"][1], COLOUR), name="a.tif"))
    cli("inspect", tmp_path, "--skip-bad", *flags).refused(words, "--bands")


@pytest.mark.parametrize("axis", [1, 3])
def test_an_arrays_bands_are_chosen(axis):
    x = np.moveaxis(np.stack([with_more_bands(image, 6) for image in COLOUR]), 3, axis)
    assert_holds(read_as((x, NAMES), bands=2), COLOUR[..., 1], NAMES)


def test_a_split_and_a_release_keep_the_bands(tmp_path):
    write_files(tmp_path / "data", tree(map(LAYOUTS["13 bands"][1], COLOUR), name="a.tif"))
    privateset.split(tmp_path / "data", tmp_path / "split", bands="3,2,1")
    assert read_as(tmp_path / "split").shape == (3, 10, 12)
    model = privateset.publish(tmp_path / "split", 8, arch="mlp", epochs=1, progress=False)
    [score] = privateset.evaluate(model, tmp_path / "data")
    assert np.sum(score.confusion) == len(Y)
