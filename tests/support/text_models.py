"""The smallest real models, cut to their first layers where a test needs no more than that."""

import pytest

from privateset.models.encoders.text import TextEncoder
from tests.support.data import CPU
from tests.support.tickets import ENCODER, WRITER, serving, with_its_words, write_tickets


def cut(kind, name, folder, **layers):
    import transformers

    getattr(transformers, kind).from_pretrained(name, **layers).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def shallow(tmp_path_factory):
    return cut("AutoModel", ENCODER, tmp_path_factory.mktemp("ZEBRAQUARTZ") / "shallow", num_hidden_layers=1)


@pytest.fixture(scope="session")
def terse(tmp_path_factory):
    return cut("AutoModelForCausalLM", WRITER, tmp_path_factory.mktemp("ZEBRAQUARTZ") / "terse", n_layer=2)


@pytest.fixture(scope="session")
def encoder(shallow):
    return TextEncoder(shallow, CPU)


@pytest.fixture(scope="session")
def desk(tmp_path_factory):
    """A folder with both splits."""
    folder = tmp_path_factory.mktemp("desk")
    write_tickets(folder / "train.csv", 600)
    write_tickets(folder / "test.csv", 60, seed=1)
    return folder


@pytest.fixture
def few_words(monkeypatch, encoder):
    """Decode into a twentieth of the vocabulary."""
    ids, words = encoder.words
    monkeypatch.setattr(TextEncoder, "words", (ids[::20], words[::20]))


@pytest.fixture(scope="session")
def echo():
    with serving(with_its_words) as server:
        yield server.url


@pytest.fixture
def methods(shallow, terse, few_words, echo):
    """Each method's command, as short as it can be."""
    writing = ["--model", terse, "--samples", 6, "--max-tokens", 4]
    return {
        "fast": ["distill", "--model", shallow, "--spc", 1, "--steps", 4, "--tokens", 3],
        "paper": ["distill", "--model", shallow, "--spc", 2, "--steps", 12, "--preset", "paper", "--batch-size", 8],
        "finetune": ["generate", "--method", "finetune", *writing, "--batch-size", 1, "--epochs", 0.02],
        "evolve": ["generate", "--method", "evolve", *writing, "--encoder", shallow, "--rounds", 3, "--variations", 1],
        "keywords": ["generate", "--method", "keywords", "--endpoint", echo, "--encoder", shallow, "--samples", 6],
        "probe": ["publish", "--model", shallow, "--epochs", 2],
        "lora": ["publish", "--model", shallow, "--arch", "lora", "--epochs", 1, "--batch-size", 100],
    }
