"""The PNG files of a release, as other libraries open them, and as `verify` and `--overwrite` treat them."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import privateset
from privateset.releases import sample_files
from privateset.releases.sample_files import write_sample_files
from tests.support.data import contents
from tests.support.readmes import first_blocks


@pytest.fixture
def copy(release, tmp_path):
    return shutil.copytree(release, tmp_path / "copy")


def renamed(release, classes):
    coreset = privateset.load(release)
    coreset.classes = classes
    coreset.statement = replace(coreset.statement, public={**coreset.statement.public, "classes": classes})
    return coreset


def test_image_folder_and_datasets_open_the_release_as_it_is_sent(release, tmp_path):
    """Folders with these names would be taken for splits, were it not for the README's header."""
    import datasets

    coreset = renamed(release, ["lorry", "test", "train"])
    coreset.save(tmp_path / "sent")
    expected = (255 * coreset.x.clamp(0, 1)).round()[:, 0].numpy()

    folder = ImageFolder(tmp_path / "sent" / "samples", loader=Image.open)
    assert folder.classes == coreset.classes
    assert folder.targets == coreset.y.tolist()
    assert np.array_equal([np.asarray(image) for image, _ in folder], expected)

    [table] = datasets.load_dataset(str(tmp_path / "sent"), cache_dir=tmp_path / "cache").values()
    assert table.features["label"].names == coreset.classes
    assert list(table["label"]) == coreset.y.tolist()
    assert np.array_equal([np.asarray(image) for image in table["image"]], expected)


def test_the_readme_reads_a_file_as_the_holders_were_read(release, tmp_path, monkeypatch):
    from privateset.datasets.options import ReadOptions
    from privateset.datasets.unlabelled.reading import read_unlabelled

    colours = np.random.default_rng(0).integers(256, size=(37, 50, 3), dtype=np.uint8)
    Image.fromarray(colours).save(tmp_path / "own.png")
    shape = privateset.load(release).x.shape[1:]
    ours = read_unlabelled(tmp_path / "own.png", ReadOptions.of({"size": tuple(shape[1:]), "channels": 1}), shape)
    theirs = first_blocks(release, monkeypatch, 2)["read"]([tmp_path / "own.png"])
    assert theirs.dtype == np.float32
    np.testing.assert_allclose(theirs, ours.numpy() / 255, atol=1e-6)


def test_any_class_name_gives_a_folder_inside_the_release(release, tmp_path):
    renamed(release, ["../up", "a/b:c\u00a0d", "metadata.csv"]).save(tmp_path / "sent")
    folders = sorted(path.name for path in (tmp_path / "sent" / "samples").iterdir())
    assert folders == ["%2E.%2Fup", "a%2Fb%3Ac\u00a0d", "metadata.csv%%2"]
    assert privateset.verify(tmp_path / "sent")["faults"] == []


def test_several_labels_are_in_a_table_that_datasets_reads(tmp_path):
    import datasets

    y = torch.tensor([[1, 0], [1, 1], [0, 0]])
    write_sample_files(tmp_path / "samples", torch.rand(3, 1, 8, 8), y, ["common", "file_name"], {})
    pictures = ["%%none/00002.png", "common/00000.png", "file_name/00001.png"]
    assert sorted(contents(tmp_path / "samples")) == [*pictures, "metadata.csv"]
    table = datasets.load_dataset("imagefolder", data_dir=tmp_path / "samples", cache_dir=tmp_path / "cache")["train"]
    assert [[row["common"], row["file_name_2"]] for row in table] == y.tolist()


def test_a_very_large_set_has_evenly_spaced_pictures_and_each_holds_the_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_files, "MAX_PICTURES", 3)
    write_sample_files(tmp_path, torch.rand(8, 3, 8, 8), torch.arange(8) // 4, "ab", {"warning": "NOT PRIVATE"})
    assert sorted(contents(tmp_path)) == ["a/00000.png", "a/00003.png", "b/00006.png"]
    assert Image.open(tmp_path / "b" / "00006.png").info["warning"] == "NOT PRIVATE"


@pytest.mark.parametrize("name", ["samples/0/real.png", "samples/real.png", "samples/new/00000.png"])
def test_a_file_among_the_pictures_fails_verification_and_is_never_overwritten(copy, release, name):
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_bytes(b"a record")
    [fault] = privateset.verify(copy)["faults"]
    assert name.startswith(fault.split()[0])
    with pytest.raises(privateset.InputError, match="would delete samples/"):
        privateset.load(release).save(copy, overwrite=True)
    assert (copy / name).read_bytes() == b"a record"


def test_what_a_file_manager_leaves_among_the_pictures_is_no_fault(copy):
    for name in ("samples/.DS_Store", "samples/0/Thumbs.db", "samples/0/._00000.png", "._samples"):
        (copy / name).touch()
    assert privateset.verify(copy)["faults"] == []


def test_a_changed_picture_or_a_linked_folder_fails_verification(copy, release):
    (copy / "samples/0/00000.png").write_bytes(b"")
    shutil.rmtree(copy / "samples/1")
    (copy / "samples/1").symlink_to(release / "samples/1")
    changed, linked = privateset.verify(copy)["faults"]
    assert "samples/0/00000.png is damaged" in changed
    assert "samples/1 is a link" in linked


@pytest.mark.parametrize("name", ["samples/../../x", "other/a/b.png", "samples/a/b/c.png", "/x", "samples/C:/x"])
def test_a_manifest_cannot_name_a_file_elsewhere(cli, copy, name):
    manifest = copy / "privacy.json"
    manifest.write_text(manifest.read_text().replace('"preview.png"', f'"{name}"'))
    cli("verify", copy).refused("not plain names")
