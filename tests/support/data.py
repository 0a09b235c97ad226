"""Invented data, and `PrivateData` with their randomness replaced."""

import csv
import io
import math
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from privateset.jobs import progress
from privateset.methods import merf
from privateset.methods.dpsgd import publication
from privateset.methods.matching import backbones, images, priors
from privateset.methods.text import embeddings
from privateset.models import training
from privateset.privacy.noise import Source
from privateset.privacy.private_data import PrivateData
from privateset.privacy.records import Records
from privateset.privacy.stages import Budget, Event

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
CPU = torch.device("cpu")
SMALL = ("--spc", 2, "--steps", 4)


def stripes(count, seed=0, shape=(16, 16), classes=3):
    """Noisy bytes (N, H, W[, C]) with a bright band whose direction is the class."""
    random = np.random.default_rng(seed)
    y = np.arange(count) % classes
    down, across = np.meshgrid(np.linspace(-1, 1, shape[0]), np.linspace(-1, 1, shape[1]), indexing="ij")
    angle = (math.pi * y / classes)[:, None, None]
    band = np.abs(np.cos(angle) * down + np.sin(angle) * across - random.uniform(-0.2, 0.2, (count, 1, 1))) < 0.3
    band = band.reshape(band.shape + (1,) * (len(shape) - 2))
    return (160 * band + random.integers(0, 90, (count, *shape))).astype(np.uint8), y


def grains(count, seed=0, shape=(16, 16), classes=3):
    """Bytes (N, H, W[, C]) with no layout: noise whose grain and brightness are the class."""
    random, y = np.random.default_rng(seed), np.arange(count) % classes
    noise = random.normal(size=(count, *shape))
    for label in range(1, classes):
        noise[y >= label] = (noise + np.roll(noise, 1, 1) + np.roll(noise, 1, 2))[y >= label] / 2
    each = (count,) + (1,) * len(shape)
    level, contrast = 90 + 30 * y + random.normal(0, 8, count), random.uniform(8, 20, count)
    return (level.reshape(each) + contrast.reshape(each) * noise).clip(0, 255).astype(np.uint8), y


class SeededSource(Source):
    """The real samplers over repeatable bytes, counting the noise that they draw."""

    def __init__(self, seed=0):
        self._random = np.random.default_rng(seed)
        self.draws = []

    def _bytes(self, count):
        return self._random.bytes(count)

    def gaussian(self, count):
        self.draws.append("gaussian")
        return super().gaussian(count)

    def laplace(self, count):
        self.draws.append("laplace")
        return super().laplace(count)


def private_data(records, mechanism="gaussian", multiplier=0.0, rate=1.0, count=1, **options):
    data = PrivateData(records, Budget(math.inf, 1e-5), CPU, **options)
    data.plan(math.inf, 1e-5 if mechanism == "gaussian" else 0.0, {"query": Event(mechanism, multiplier, rate, count)})
    return data


def noiseless(records, query):
    return private_data(records, query.mechanism).release(query, "query")


def random_records(count, owner=None, shape=(1, 8, 8), classes=3, seed=0):
    x = torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))
    return Records(x, torch.arange(count) % classes, tuple("abcdefgh"[:classes]), owner)


def picture(pixels, kind="PNG", **options):
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def dicom(pixels, patient="someone", kind="MONOCHROME2", bits=8, **tags):
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.PatientID = pydicom.uid.SecondaryCaptureImageStorage, patient
    dataset.set_pixel_data(pixels, kind, bits)
    dataset.update(tags)
    dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
    return buffer.getvalue()


def table(rows, delimiter=",", end="\n", encoding="utf-8", **options):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, lineterminator=end, **options).writerows(rows)
    return buffer.getvalue().encode(encoding)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def shorten(replace):
    """Cut short the training that reads no record. `replace` is a `setattr`."""
    replace(merf, "UPDATES", 3)
    replace(priors, "FITTING_UPDATES", 3)
    replace(training.Protocol, "updates", lambda *_: 3)


def hurry(replace):
    """Cut short the work that changes no release: a rehearsal's batch, and how often a bar's ε is worked out.

    A test's few steps also get the fused kernels, as a real run's do.
    """
    replace(backbones, "MIN_PIXELS_TO_FUSE", 0)
    replace(images, "MAX_REHEARSAL_RECORDS", 16)
    replace(embeddings, "MAX_REHEARSAL_RECORDS", 16)
    replace(progress, "SPENDING_UPDATES", 1)
    replace(publication, "SPENDING_UPDATES", 1)
