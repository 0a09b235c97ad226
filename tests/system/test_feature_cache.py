"""The cache of features: shared between commands, private, and never stale."""

import signal
import sqlite3
import stat
import subprocess
import sys

import pytest
import torch

import privateset
from privateset.models.encoders.images import ImageEncoder
from privateset.models.encoders.text import TextEncoder
from privateset.system import feature_cache
from privateset.system.feature_cache import cached_rows, caching_features
from tests.support.data import CPU, ROOT, stripes
from tests.support.image_encoders import tiny_vit

RECORDS = torch.arange(12).view(4, 3)


@pytest.fixture
def encoded(monkeypatch):
    """How many images go through each call of an encoder."""
    counts = []
    encode = ImageEncoder._encoded
    monkeypatch.setattr(
        ImageEncoder, "_encoded", lambda self, images: counts.append(len(images)) or encode(self, images)
    )
    return counts


def rows(records, factor):
    with caching_features():
        return cached_rows(lambda: "one identity", records, 3, lambda new: factor * new.float())


def test_evaluate_encodes_no_record_that_distill_did(data, tiny, encoded):
    release = privateset.distill(data, 8, spc=1, steps=1, progress=False, **tiny)
    assert sum(encoded) >= 2 * 600
    encoded.clear()
    privateset.evaluate(release, data, real=data, routes="samples,teacher", progress=False, **tiny)
    assert sum(encoded) == 2 * (90 + 3)


def test_cached_features_equal_fresh_ones_whatever_changes(folders, tmp_path):
    x = torch.tensor(stripes(6)[0])[:, None]
    changed = x.clone()
    changed[2, 0, 5, 5] += 1
    encoders = [ImageEncoder(folders[1], side, CPU) for side in (16, 24)]
    encoders.append(ImageEncoder(tiny_vit(tmp_path / folders[1].name, seed=1), 16, CPU))
    for encoder in encoders:
        for images in (x, changed, x / 255, x.view(6, 1, 8, 32)):
            with caching_features():
                cached = encoder.features(images)
            assert torch.equal(cached, encoder.features(images))


def test_a_text_encoder_with_another_pooling_gets_its_own_rows(tiny_encoder):
    for pooling in ("mean", "cls"):
        encoder = TextEncoder(tiny_encoder, CPU, pooling=pooling)
        with caching_features():
            cached = encoder.features(["the fee was awful"])
        assert torch.equal(cached, encoder.features(["the fee was awful"]))


def test_only_the_owner_can_read_it_and_one_command_clears_it(cli, cache):
    rows(RECORDS, 1)
    assert torch.equal(rows(RECORDS, 2), RECORDS.float())
    [folder] = cache.iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    assert cli("cache", "--json").json["bytes"] > 0
    assert cli("cache", "--clear").status == 0
    assert list(cache.iterdir()) == []
    assert torch.equal(rows(RECORDS, 2), 2 * RECORDS.float())


def test_old_rows_are_deleted(monkeypatch):
    rows(RECORDS, 1)
    today = feature_cache._today()
    monkeypatch.setattr(feature_cache, "_today", lambda: today + 31)
    assert torch.equal(rows(RECORDS, 2), 2 * RECORDS.float())


def test_it_is_never_put_in_a_release_and_damage_loses_only_time(cache, tmp_path, monkeypatch, caplog):
    rows(RECORDS, 1)
    next(cache.rglob("*.sqlite")).write_bytes(b"damaged" * 999)
    assert torch.equal(rows(RECORDS, 2), 2 * RECORDS.float())
    assert "cache --clear" in caplog.text

    (tmp_path / "privacy.json").touch()
    monkeypatch.setenv("PRIVATESET_CACHE", str(tmp_path / "inside"))
    assert torch.equal(rows(RECORDS, 3), 3 * RECORDS.float())
    assert not (tmp_path / "inside").exists()


def test_a_killed_write_leaves_no_row(cache):
    code = """
import os
from privateset.system.feature_cache import _Cache, cache_folder
def rows():
    yield from ((bytes([number]), bytes(100_000)) for number in range(100))
    os.kill(os.getpid(), 9)
_Cache(cache_folder()).write(rows())
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == -signal.SIGKILL
    [file] = cache.rglob("*.sqlite")
    assert sqlite3.connect(file).execute("SELECT COUNT(*) FROM features").fetchall() == [(0,)]
