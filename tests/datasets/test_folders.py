"""Image files in folders. Each right result comes from the source arrays, never from the files."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.data import picture, write_files
from tests.support.expected import COLOUR, GREY, NAMES, PEOPLE, assert_holds, read_as, tree


def as_palette(x):
    colours, index = np.unique(x.reshape(-1, 3), axis=0, return_inverse=True)
    image = Image.fromarray(index.reshape(x.shape[:2]).astype(np.uint8))
    image.putpalette(colours.tobytes())
    return picture(image)


ENCODINGS = {
    "grey.png": (GREY, picture),
    "colour.PNG": (COLOUR, picture),
    "colour.tif": (COLOUR, lambda x: picture(x, "TIFF")),
    "colour.bmp": (COLOUR, lambda x: picture(x, "BMP")),
    "colour.webp": (COLOUR, lambda x: picture(x, "WEBP", lossless=True)),
    "palette.png": (COLOUR, as_palette),
    "rgba.png": (COLOUR, lambda x: picture(Image.fromarray(x).convert("RGBA"))),
    "grey-alpha.png": (GREY, lambda x: picture(Image.fromarray(x).convert("LA"))),
    "cmyk.TIFF": (COLOUR, lambda x: picture(Image.fromarray(x).convert("CMYK"), "TIFF")),
    "16-bit.png": (GREY, lambda x: picture(x.astype("u2") * 257)),
    "16-bit.tif": (GREY, lambda x: picture((x.astype("u2") * 257).astype(">u2"), "TIFF")),
    "float.tif": (GREY, lambda x: picture((x / 255).astype("f4"), "TIFF")),
    "12-bit.pgm": (GREY, lambda x: b"P5 12 10 4095\n" + np.rint(x / 255 * 4095).astype(">u2").tobytes()),
    "16-bit.pgm": (GREY, lambda x: b"P5 12 10 65535\n" + (x.astype("u2") * 257).astype(">u2").tobytes()),
    "8-bit.pgm": (GREY, lambda x: picture(x, "PPM")),
    "white-is-zero.tif": (GREY, lambda x: picture(65535 - x.astype("u2") * 257, "TIFF", tiffinfo={262: 0})),
    "grey.jp2": (GREY, lambda x: picture(x, "JPEG2000")),
    "misnamed.jpg": (GREY, picture),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_lossless_format_reads_exactly(tmp_path, name):
    x, encode = ENCODINGS[name]
    assert_holds(read_as(write_files(tmp_path, tree(map(encode, x), name=name))), x, NAMES)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg_reads_to_within_its_loss(tmp_path, mode):
    files = tree(
        (picture(Image.fromarray(x).convert(mode), "JPEG", quality=100, subsampling=0) for x in COLOUR), name="a.JPEG"
    )
    found = read_as(write_files(tmp_path, files)).x.permute(0, 2, 3, 1).numpy()
    assert np.abs(found - COLOUR[np.argsort(NAMES, kind="stable")].astype(int)).max() <= 4


# What each EXIF orientation tells a viewer to do, undone.
STORED = {
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).T,
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", STORED)
def test_exif_orientation_is_applied(tmp_path, orientation, kind):
    exif = Image.Exif()
    exif[0x0112] = orientation
    files = tree((picture(STORED[orientation](x), kind, exif=exif) for x in GREY), name=f"a.{kind}")
    assert_holds(read_as(write_files(tmp_path, files)), GREY, NAMES)


@pytest.mark.parametrize("order", ["<u2", ">u2"])
def test_12_bit_data_is_scaled_by_its_type_unless_a_range_is_declared(tmp_path, order):
    deep = GREY.astype(int) * 16 + 5
    write_files(tmp_path, tree((picture(x.astype(order), "TIFF") for x in deep), name="a.tif"))
    assert_holds(read_as(tmp_path), np.rint(deep / 257), NAMES)
    assert "--range 0,4095" in read_as(tmp_path).questions[0]
    assert_holds(read_as(tmp_path, range=(0, 4095)), np.rint(deep / 4095 * 255), NAMES)


def test_a_range_is_not_silently_ignored_for_16_bit_colour(cli, tmp_path):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    def deep_png(x):
        rows = b"".join(b"\0" + (row.astype("u2") * 257).astype(">u2").tobytes() for row in x)
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", x.shape[1], x.shape[0], 16, 2, 0, 0, 0))
        return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")

    assert_holds(read_as(write_files(tmp_path, tree(map(deep_png, COLOUR)))), COLOUR, NAMES)
    cli("inspect", tmp_path, "--range", "0,4095").refused("16-bit colour")


def test_transparency_is_laid_over_white_with_a_notice(tmp_path, caplog):
    ink = np.stack([np.zeros_like(GREY), GREY], axis=-1)
    assert_holds(read_as(write_files(tmp_path, tree(map(picture, ink)))), 255 - GREY, NAMES)
    assert "transparent" in caplog.text


def test_splits_are_never_classes(tmp_path):
    files = tree(map(picture, GREY), under="Train/") | tree(map(picture, 255 - GREY), under="test/")
    write_files(tmp_path, files | tree(map(picture, GREY[:3] // 2), under="val/"))
    assert_holds(read_as(tmp_path), GREY, NAMES)
    assert_holds(read_as(tmp_path, test=True), 255 - GREY, NAMES)


def test_a_class_may_be_called_train(tmp_path):
    names = np.where(NAMES == "oak", "train", NAMES)
    assert_holds(read_as(write_files(tmp_path, tree(map(picture, GREY), names))), GREY, names)


@pytest.mark.parametrize(("under", "other"), [("test/", "val/oak/a.png"), ("train/", "oak/a.png")])
def test_unclear_splits_are_refused(cli, tmp_path, under, other):
    write_files(tmp_path, tree(map(picture, GREY), under=under) | {other: picture(GREY[0])})
    cli("inspect", tmp_path).refused("split")


def test_a_person_under_two_classes_is_one_unit(tmp_path):
    folders = [
        f"{name}/{person.upper() if name == 'oak' else person}" for name, person in zip(NAMES, PEOPLE, strict=True)
    ]
    assert_holds(read_as(write_files(tmp_path, tree(map(picture, GREY), folders)), unit="folder"), GREY, NAMES, PEOPLE)


@pytest.mark.parametrize("below", ["", "/person/study"])
def test_unit_folder_refuses_a_depth_at_which_the_folder_is_not_a_person(cli, tmp_path, below):
    write_files(tmp_path, tree(map(picture, GREY), [name + below for name in NAMES]))
    cli("inspect", tmp_path, "--unit", "folder", "--skip-bad").refused("class/person/image")


def test_clutter_is_ignored_and_other_files_are_counted(tmp_path, caplog, release):
    hidden = [".DS_Store", "oak/Thumbs.db", "oak/._0.png", "__MACOSX/oak/0.png", "ash/.ipynb_checkpoints/0.png"]
    files = dict.fromkeys(hidden, picture(GREY[0])) | {"notes.txt": b"", "elm/more.txt": b""}
    files |= {f"earlier/{path.name}": path.read_bytes() for path in release.iterdir() if path.is_file()}
    assert_holds(read_as(write_files(tmp_path, tree(map(picture, GREY)) | files)), GREY, NAMES)
    assert caplog.messages == ["Skipped 2 files that are not images (.txt)."]


def test_every_problem_is_listed_at_once(cli, tmp_path):
    frames = picture(GREY[0], "TIFF", save_all=True, append_images=[Image.fromarray(GREY[1])])
    bad = {f"oak/empty{n}.png": b"" for n in range(40)} | {
        "ash/cut.png": picture(GREY[0])[:90],
        "elm/pages.tif": frames,
    }
    bad |= {"loose.png": picture(GREY[0])}
    odd = {
        "oak/wide.png": picture(GREY[0].repeat(2, 1)),
        "oak/colour.png": picture(COLOUR[0]),
        "oka/a.png": picture(GREY[0]),
    }
    write_files(tmp_path, tree(map(picture, GREY)) | bad | odd)
    (tmp_path / "ash" / "loop").symlink_to(tmp_path / "ash")
    brief = cli("inspect", tmp_path)
    brief.refused("ash/loop", "--size", "--channels", "--classes", "--skip-bad", "--list-all")
    assert len(brief.err.splitlines()) <= 24  # A refusal is a screenful, so the whole list needs its flag.
    cli("inspect", tmp_path, "--list-all").refused(
        *bad, *odd, "ash/loop", "--size", "--channels", "--classes", "--skip-bad"
    )
    cli("inspect", tmp_path, "--skip-bad").refused("--size", "--channels")
    settled = cli(
        "inspect",
        tmp_path,
        *["--skip-bad", "--list-all", "--size", "10x12", "--channels", "1", "--classes", "oak,elm,ash", "--json"],
    )
    assert settled.json["classes"] == {"ash": 22, "elm": 22, "oak": 24}
    assert all(name in settled.err for name in [*bad, "oka/a.png"])


def test_channels_and_size_convert_each_record_on_its_own(tmp_path):
    write_files(tmp_path, tree(picture(c if i % 2 else g) for i, (c, g) in enumerate(zip(COLOUR, GREY, strict=True))))
    odd = (np.arange(len(GREY)) % 2 == 1)[:, None, None]
    assert_holds(read_as(tmp_path, channels=3), np.where(odd[..., None], COLOUR, GREY[..., None]), NAMES)
    luma = np.floor(COLOUR @ np.array([0.299, 0.587, 0.114]) + 0.5 + 1e-9)
    assert_holds(read_as(tmp_path, channels=1), np.where(odd, luma, GREY), NAMES)
    resized = read_as(tmp_path, channels=1, size=(20, 8))
    assert resized.shape == (1, 20, 8)
    assert resized.x.float().mean().item() == pytest.approx(np.where(odd, luma, GREY).mean(), abs=1)


def test_large_images_need_a_size_and_absurd_ones_are_refused_undecoded(cli, tmp_path):
    huge = bytearray(picture(GREY[0], "BMP"))
    huge[18:26] = struct.pack("<ii", 12_000, 12_000)
    write_files(tmp_path, {"a/big.png": picture(np.zeros((300, 20), np.uint8)), "b/huge.bmp": bytes(huge)})
    cli("inspect", tmp_path).refused("--size", "a/big.png", "80,000,000 pixels", "b/huge.bmp")


def test_spellings_of_a_class_are_merged(tmp_path, caplog):
    spelt = [name.upper() if name == "oak" or i % 2 else f"{name} " for i, name in enumerate(NAMES)]
    write_files(tmp_path, tree(map(picture, GREY), spelt))
    assert read_as(tmp_path).classes == ("OAK", "ash", "elm")
    assert "one class" in caplog.text
    assert read_as(tmp_path, classes="Elm,Ash,oak,Yew").classes == ("Ash", "Elm", "Yew", "oak")


def test_a_name_that_is_not_text_is_refused_and_control_characters_are_escaped(cli, tmp_path):
    write_files(tmp_path, {"caf\udce9/a.png": picture(GREY[0]), "b/\x1b[2J.png": b""})
    cli("inspect", tmp_path).refused("not valid Unicode", "\\x1b[2J.png")


@given(
    st.sampled_from(["PNG", "JPEG", "TIFF", "BMP", "WEBP"]), st.integers(0, 400), st.binary(max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_left_out_and_never_crashes(tmp_path_factory, kind, place, noise, cut):
    sound = picture(COLOUR[0], kind)
    damaged = sound[:place] + noise + (b"" if cut else sound[place + len(noise) :])
    root = write_files(tmp_path_factory.mktemp("damaged"), {"a/good.png": picture(COLOUR[0]), f"b/bad.{kind}": damaged})
    assert read_as(root, classes="a,b", skip_bad=True, size=8, channels=3).y.tolist() in ([0], [0, 1])


@pytest.mark.parametrize("kind", ["AVIF", "HEIF"])
def test_a_phones_photograph_reads_to_within_its_loss(tmp_path, kind):
    pytest.importorskip("pillow_heif").register_heif_opener()
    smooth = (np.indices((32, 32)).sum(0)[..., None] + np.array([120, 60, 0])).astype(np.uint8)
    write_files(tmp_path, {f"a/1.{kind}": picture(smooth, kind, quality=95), "b/2.png": picture(smooth)})
    ours, exact = read_as(tmp_path, classes="a,b").x.int()
    assert (ours - exact).abs().max() <= 5


def test_a_range_is_in_the_values_that_a_deep_pgm_stores(tmp_path):
    write_files(
        tmp_path, tree((b"P5 12 10 4095\n" + (4 * x.astype(">u2")).astype(">u2").tobytes() for x in GREY), name="a.pgm")
    )
    assert_holds(read_as(tmp_path, range=(0, 1020)), GREY, NAMES)
