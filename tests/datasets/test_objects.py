"""Tables, loaders and joined Datasets, as people pass them in Python."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torchvision.datasets import ImageFolder

import privateset
from tests.support.data import picture, write_files
from tests.support.expected import COLOUR, GREY, NAMES, PEOPLE, Y, assert_holds, read_as, tree


def test_a_hugging_face_dataset_gives_its_names_its_rows_and_its_split():
    import datasets

    given = datasets.Dataset.from_dict({"img": list(map(Image.fromarray, GREY)), "label": Y, "who": PEOPLE})
    given = given.cast_column("label", datasets.ClassLabel(names=["oak", "ash", "elm"]))
    assert_holds(read_as(given.shuffle(seed=0).with_format("torch"), unit="who"), GREY, NAMES, PEOPLE)
    assert_holds(read_as(given, unit=PEOPLE), GREY, NAMES, PEOPLE)
    both = datasets.DatasetDict(train=given, test=given.select(range(60)))
    assert_holds(read_as(both, test=True), GREY[:60], NAMES[:60])
    with pytest.raises(privateset.InputError, match="transform"):
        read_as(given.with_transform(dict))


def test_a_data_frame_is_a_table_whatever_its_index_and_types(tmp_path):
    import pandas as pd

    paths = list(tree(map(picture, GREY), ["all"] * 66))
    write_files(tmp_path, tree(map(picture, GREY), ["all"] * 66))
    frame = pd.DataFrame({"path": paths, "image": list(GREY), "label": pd.Categorical(NAMES), "who": PEOPLE})
    shuffled = frame.sample(frac=1, random_state=0)
    assert_holds(read_as(shuffled, images=tmp_path, unit="who"), GREY, NAMES, PEOPLE)
    assert_holds(read_as(shuffled, image_column="image"), GREY, NAMES)
    texts = pd.DataFrame({"text": ["One", "Two", pd.NA], "label": pd.array([1, None, 2], "Int64")})
    with pytest.raises(privateset.InputError, match=r"(?s)label is empty.*row 1.*text is empty.*row 2"):
        privateset.inspect(texts, classes="1,2")


def test_a_loader_gives_each_record_once_and_only_those_that_it_may_draw():
    dataset = TensorDataset(torch.tensor(GREY), torch.tensor(Y))
    loader = DataLoader(dataset, 16, sampler=WeightedRandomSampler(1 + 9.0 * Y, 500), drop_last=True)
    assert_holds(read_as(loader), GREY, Y)
    assert_holds(read_as(DataLoader(dataset, 7, sampler=SubsetRandomSampler([*range(60), 0]))), GREY[:60], Y[:60])


def test_joined_and_subset_folders_are_matched_by_name(tmp_path):
    rows = [np.flatnonzero(Y != 0), np.flatnonzero(Y != 1)]
    north, south = (
        ImageFolder(write_files(tmp_path / str(n), tree(map(picture, COLOUR[some]), NAMES[some])))
        for n, some in enumerate(rows)
    )
    both = np.concatenate(rows)
    assert_holds(read_as(Subset(north + south, range(87, -1, -1))), COLOUR[both], NAMES[both])
    with pytest.raises(privateset.InputError, match="Some of the joined"):
        read_as(north + TensorDataset(torch.tensor(COLOUR), torch.tensor(Y)))


def test_labels_that_a_dataset_renumbers_do_not_take_the_old_names():
    class Plants(TensorDataset):
        classes, class_to_idx = ("ash", "elm", "oak"), {"oak": 0, "ash": 1, "elm": 2}

    class Shifted(Subset):
        __getitems__ = None

        def __getitem__(self, index):
            return {"image": self.dataset[index][0], "label": (self.dataset[index][1] + 1) % 3}

    plants = Plants(torch.tensor(GREY), torch.tensor(Y))
    assert_holds(read_as(plants), GREY, NAMES)
    assert_holds(read_as(Shifted(plants, range(66))), GREY, (Y + 1) % 3)
