import gc
import json
import uuid
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

import privateset
from privateset.cli.main import main
from privateset.models.encoders import images
from privateset.privacy import private_data
from tests.support.data import SeededSource, hurry, shorten, stripes

pytest_plugins = ["tests.support.text_models", "tests.support.image_encoders"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="module", autouse=True)
def _spare_the_collector():
    """Keep the imported libraries out of garbage collection, which otherwise takes a twentieth of the time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_cache_between_tests():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PRIVATESET_CACHE", "off")
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Syncing guards against a loss of power, which no test causes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", lambda _: None)
        yield


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path_factory):
    """Each test has an empty cache of features, and leaves the user's alone."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv("PRIVATESET_CACHE", str(folder))
    return folder


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, *words):
        assert self.status == 2, self.err
        assert self.out == "", self.err
        assert sum(line.startswith("Error: ") for line in self.err.splitlines()) == 1
        for word in words:
            assert word in self.err


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The ids are in `bed`. Under a name such as `patient`, every run would have to say what its unit is."""
    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    (x, y), (x_test, y_test) = stripes(600), stripes(90, seed=1)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test, bed_train=np.arange(600) // 4)
    return path


@pytest.fixture(scope="session")
def release(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("made") / "release"
    privateset.distill(data, eps=8, spc=2, steps=10, out=out, progress=False)
    return out


@pytest.fixture(scope="session")
def four(tmp_path_factory):
    """Four classes, which make two tasks."""
    path = tmp_path_factory.mktemp("data") / "four.npz"
    (x, y), (x_test, y_test) = stripes(400, shape=(8, 8), classes=4), stripes(40, 1, shape=(8, 8), classes=4)
    np.savez(path, x_train=x, y_train=y, x_test=x_test, y_test=y_test, bed_train=np.arange(400) // 4)
    return path


@pytest.fixture
def brief(monkeypatch):
    shorten(monkeypatch.setattr)


@pytest.fixture(scope="session", autouse=True)
def _hurried():
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch.setattr)
        yield


@pytest.fixture(scope="session", autouse=True)
def _small_micro_batches():
    """Every micro-batch is filled up with blanks, which would be most of the work on the tests' few images."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(images, "_MAX_CPU_MICRO_BATCH_SIZE", 40)
        yield


@pytest.fixture
def source(monkeypatch):
    source = SeededSource()
    monkeypatch.setattr(private_data, "Source", lambda: source)
    return source


def pytest_collection_modifyitems(items):
    """The modules with the longest tests go first, so that neither worker is left with one at the end."""
    longest = ("test_gpu_check.py", "test_manual.py", "test_received.py")
    items.sort(key=lambda item: item.path.name not in longest)
