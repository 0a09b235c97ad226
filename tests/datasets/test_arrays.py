"""`.npz` archives, IDX folders, benchmarks, arrays and Datasets."""

import gzip
import io
import struct
import urllib.error
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

from privateset.datasets.images import arrays
from privateset.jobs.inspect import digest
from privateset.system.errors import InputError
from tests.support.data import picture, write_files
from tests.support.expected import COLOUR, GREY, NAMES, PEOPLE, Y, assert_holds, read_as, tree


@pytest.fixture
def npz(tmp_path):
    def save(**content):
        np.savez_compressed(tmp_path / "records.npz", **content)
        return tmp_path / "records.npz"

    return save


@pytest.fixture(autouse=True, scope="module")
def _small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "_VALUES_AT_ONCE", 2000)
        yield


@pytest.mark.parametrize("keys", ["x y", "images labels", "X Y"])
def test_an_archive_without_splits_serves_as_either(npz, keys):
    path = npz(**dict(zip(keys.split(), (GREY, Y), strict=True)))
    assert_holds(read_as(path), GREY, Y)
    assert_holds(read_as(path, test=True), GREY, Y)


@pytest.mark.parametrize("keys", ["x_train y_train x_test y_test", "train_images train_labels test_images test_labels"])
def test_an_archive_with_splits_gives_the_one_asked_for(npz, keys):
    path = npz(**dict(zip(keys.split(), (GREY, Y[:, None], 255 - GREY, NAMES), strict=True)))
    assert_holds(read_as(path), GREY, Y)
    assert_holds(read_as(path, test=True), 255 - GREY, NAMES)


def test_the_training_split_is_never_taken_for_the_test_split(npz):
    with pytest.raises(InputError, match="x_test"):
        read_as(npz(x_train=GREY, y_train=Y), test=True)


LAYOUTS = [lambda x: x, lambda x: x[:, None] if x.ndim == 3 else x.transpose(0, 3, 1, 2), np.asfortranarray]
DEPTHS = [
    (lambda x: x, None),
    (lambda x: x.astype("i8"), None),
    (lambda x: (x.astype("u2") * 257).astype(">u2"), None),
    (lambda x: (x / 255).astype("f2"), None),
    (lambda x: x / 127.5 - 1, (-1, 1)),
    (lambda x: x.astype("i2") * 4 - 1000, (-1000, 20)),
]
LABELS = [
    lambda y: (y, y),
    lambda y: (y[:, None] + 1.0, y + 1),
    lambda y: (np.eye(3, dtype=bool)[y], y),
    lambda y: (np.array([-1, 2, 10])[y],) * 2,
    lambda y: (np.array(["007", "7", "NA"])[y],) * 2,
    lambda y: (np.array([b"a", b"b", "é".encode()])[y], np.array(["a", "b", "é"])[y]),
]


@given(st.integers(0, 2**32), st.integers(8, 14), st.booleans(), *map(st.sampled_from, (LAYOUTS, DEPTHS, LABELS)))
def test_any_layout_depth_and_labelling_reads_back(tmp_path_factory, seed, width, colour, layout, depth, labelling):
    random = np.random.default_rng(seed)
    x = random.integers(0, 256, (66, 9, width, *[3] * colour), dtype=np.uint8)
    (stored, range), (y, names) = depth, labelling(random.permutation(Y))
    np.savez(path := tmp_path_factory.mktemp("npz") / "a.npz", x=layout(stored(x)), y=y)
    assert_holds(read_as(path, range=range), x, names)
    assert_holds(read_as((layout(stored(x)), y), range=range), x, names)


def test_classes_are_sorted_with_whole_numbers_in_numeric_order():
    assert read_as((GREY, np.array(["b", "10", "9"])[Y])).classes == ("9", "10", "b")


def changed(array, index, value):
    array = array.astype(float)
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"x": GREY / 127.5 - 1, "y": Y}, ["--range"]),
        ({"x": GREY.astype(int) * 2, "y": Y}, ["--range"]),
        ({"x": changed(GREY / 255, (40, 1, 1), np.nan), "y": Y}, ["NaN", "record 40"]),
        ({"x": GREY, "y": changed(np.eye(3)[Y], 41, 1)}, ["one-hot", "record 41"]),
        ({"x": GREY, "y": changed(Y, 42, 0.5)}, ["whole number", "record 42"]),
        ({"x": GREY.astype(object), "y": Y}, ["object array"]),
        ({"x": GREY.astype(complex), "y": Y}, ["complex"]),
        ({"x": GREY, "y": Y[1:]}, ["66 images and 65 labels"]),
        ({"x": GREY.reshape(66, -1), "y": Y}, ["Reshape"]),
        ({"x": GREY, "y": Y * 0}, ["number of classes is 1"]),
        ({"x": GREY, "y": changed(Y, 0, 7)}, ["'7' has 1", "--classes"]),
        ({"x": GREY[:0], "y": Y[:0]}, ["no usable image"]),
        ({"x": np.uint8(3), "y": Y}, ["shape ()"]),
        ({"pictures": GREY, "y": Y}, ["pictures"]),
    ],
)
def test_a_bad_archive_is_refused_by_name(cli, npz, content, words):
    cli("inspect", npz(**content)).refused("records.npz", *words)


def test_skip_bad_leaves_out_only_the_bad_records(npz):
    found = read_as(npz(x=changed(GREY / 255, (40, 1, 1), np.inf), y=Y), skip_bad=True)
    assert_holds(found, np.delete(GREY, 40, 0), np.delete(Y, 40))


def test_a_range_may_start_with_a_minus_sign(cli, npz):
    found = cli("inspect", npz(x=GREY / 127.5 - 1, y=Y), "--range", "-1,1", "--json").json
    assert found["mean"] == pytest.approx(GREY.mean() / 255)
    assert (found["records"], found["units"], found["shape"]) == (66, 66, [1, 10, 12])


def test_units_come_from_a_named_array_or_from_a_list(cli, npz):
    assert_holds(read_as(npz(x=GREY, y=Y, Patient=PEOPLE), unit="patient"), GREY, Y, PEOPLE)
    assert_holds(read_as((GREY, Y), unit=PEOPLE), GREY, Y, PEOPLE)
    assert_holds(read_as(TensorDataset(torch.tensor(GREY), torch.tensor(Y)), unit=PEOPLE), GREY, Y, PEOPLE)
    cli("inspect", npz(x=GREY, y=Y, who=np.arange(66) // 6), "--unit", "who").refused("fewer than 20 people")


@pytest.mark.parametrize(("data", "unit"), [("mnist", "folder"), ((GREY, Y), "folder"), ((GREY, Y), PEOPLE[1:])])
def test_a_unit_that_cannot_apply_is_refused_and_never_ignored(data, unit):
    with pytest.raises(InputError, match="unit"):
        read_as(data, unit=unit)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.astype("u1").tobytes()


IDX = {"train-images-idx3-ubyte": idx(GREY), "train-labels-idx1-ubyte": idx(Y)}


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("under", ["", "raw/"])
def test_idx_folders(tmp_path, pack, under):
    files = IDX | {"t10k-images.idx3-ubyte": idx(255 - GREY), "t10k-labels.idx1-ubyte": idx(Y)}
    write_files(tmp_path, {under + name + ".gz" * (pack is not bytes): pack(data) for name, data in files.items()})
    assert_holds(read_as(tmp_path), GREY, Y)
    assert_holds(read_as(tmp_path, test=True), 255 - GREY, Y)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: b"",
        lambda data: b"<html>" + data,
        lambda data: gzip.compress(data)[:-9],
        lambda data: gzip.compress(data)[:-8] + bytes(8),
        lambda data: data[:4] + b"\xff" * 12,
    ],
)
def test_a_damaged_idx_file_is_named(cli, tmp_path, damage):
    write_files(tmp_path, IDX | {"train-images-idx3-ubyte": damage(idx(GREY))})
    cli("inspect", tmp_path).refused("train-images-idx3-ubyte", "damaged")


@given(st.booleans(), st.integers(0, 9000), st.binary(min_size=1, max_size=6))
def test_a_damaged_archive_is_refused_or_reads_as_the_sound_one(tmp_path_factory, compress, place, noise):
    (np.savez_compressed if compress else np.savez)(buffer := io.BytesIO(), x=GREY, y=Y)
    sound = buffer.getvalue()
    place = -1 - place % 200 - len(noise) if place % 2 else place % len(sound)  # The directory at the end, too.
    (path := tmp_path_factory.mktemp("npz") / "a.npz").write_bytes(sound[:place] + noise + sound[place + len(noise) :])
    try:
        assert_holds(read_as(path), GREY, Y)
    except InputError as error:
        assert "a.npz" in str(error)


def test_datasets_keep_their_class_names(tmp_path):
    write_files(tmp_path, tree(map(picture, COLOUR)))
    for transform in (None, torchvision.transforms.ToTensor()):
        assert_holds(read_as(Subset(torchvision.datasets.ImageFolder(tmp_path, transform), range(66))), COLOUR, NAMES)


def test_the_digest_sees_pixels_and_labels_but_not_order_container_or_units(tmp_path):
    same = digest(read_as((COLOUR, NAMES)))
    assert digest(read_as(write_files(tmp_path, tree(map(picture, COLOUR))))) == same
    assert digest(read_as((list(COLOUR[::-1] / 255), NAMES[::-1]), unit=PEOPLE)) == same
    others = [
        (COLOUR[..., ::-1], NAMES),
        (COLOUR, np.roll(NAMES, 1)),
        (COLOUR, Y),
        (COLOUR.reshape(66, 12, 10, 3), NAMES),
    ]
    assert len({same, *(digest(read_as(other)) for other in others)}) == 5


def test_the_checkout_has_mnist_as_published():
    train, test = read_as("mnist"), read_as("mnist", test=True)
    assert train.y.bincount().tolist() == [5923, 6742, 5958, 6131, 5842, 5421, 5918, 6265, 5851, 5949]
    assert train.x.numpy().mean() / 255 == pytest.approx(0.1307, abs=1e-4)
    assert (len(test.y), test.y[:5].tolist()) == (10_000, [7, 2, 1, 0, 4])


def test_a_benchmark_comes_through_torchvision(monkeypatch, tmp_path):
    calls = []

    def cifar(root, train, download):
        calls.append((root, train, download))
        return SimpleNamespace(data=COLOUR, targets=Y.tolist(), classes=["oak", "ash", "elm"])

    monkeypatch.setattr(torchvision.datasets, "CIFAR10", cifar)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cifar-10-batches-py").mkdir()
    assert_holds(read_as("cifar10", test=True), COLOUR, NAMES)
    assert_holds(read_as(tmp_path), COLOUR, NAMES)
    assert calls == [(tmp_path / "cache" / "privateset", False, True), (tmp_path, True, False)]


def test_a_failed_download_says_how_to_give_a_path(cli, monkeypatch):
    def offline(*arguments, **options):
        raise urllib.error.URLError("no route")

    monkeypatch.setattr(torchvision.datasets, "FashionMNIST", offline)
    cli("inspect", "fashion-mnist").refused("Could not download fashion-mnist", "Give the path")


def test_cifar_batches_that_are_not_the_published_ones_are_refused(cli, tmp_path):
    write_files(tmp_path, {"cifar-10-batches-py/data_batch_1": b"not the real file"})
    cli("inspect", tmp_path).refused("Could not read")
