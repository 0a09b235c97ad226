"""Text models: tiny invented ones for plumbing, and the smallest real ones, cut to their first layers."""

from itertools import product

import pytest
import torch

from privateset.methods.text import decoding, word_lists, word_pools
from privateset.models.encoders.text import TextEncoder
from tests.support.data import CPU
from tests.support.tickets import ENCODER, MOODS, TOPICS, WRITER, serving, with_its_words, write_tickets


@pytest.fixture(scope="session", autouse=True)
def _few_pooled_words():
    """Encoding a whole vocabulary, or a whole transfer set, takes a real encoder many seconds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(word_pools, "MAX_CANDIDATES", 400)
        patch.setattr(word_lists, "MIN_DEFAULT_LISTS", 300)
        patch.setattr(word_lists, "MAX_DEFAULT_LISTS", 300)
        yield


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


def invent(kind, folder, **config):
    """Save a network with random weights. Its tokenizer knows the tickets' words, and enough others to decode into."""
    import tokenizers
    import transformers

    of_tickets = [word for words in (*TOPICS.values(), *MOODS.values()) for word in words]
    invented = ["q" + "".join(letters) for letters in product("bdghjlmnrtv", repeat=3)]
    words = ["<end>", "<unknown>", "the", "was", "today", *of_tickets, *invented]
    ids = {word: index for index, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unknown>"))
    tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", unk_token="<unknown>")
    wrapped.save_pretrained(folder)

    network = getattr(transformers, kind)
    sizes = {"vocab_size": len(words), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network(network.config_class(**sizes, **config)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return invent("BertModel", tmp_path_factory.mktemp("ZEBRAQUARTZ") / "tiny-encoder", intermediate_size=32)


@pytest.fixture(scope="session")
def tiny_writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ZEBRAQUARTZ") / "tiny-writer"
    return invent("GPT2LMHeadModel", folder, n_inner=32, bos_token_id=0, eos_token_id=0)


def commands(encoder, writer, server):
    """Each method's command, as short as it can be."""
    writing = ["--model", writer, "--samples", 6, "--max-tokens", 4]
    return {
        "fast": ["distill", "--model", encoder, "--spc", 1, "--steps", 4, "--tokens", 3],
        "paper": ["distill", "--model", encoder, "--spc", 2, "--steps", 12, "--preset", "paper", "--batch-size", 8],
        "finetune": ["generate", "--method", "finetune", *writing, "--batch-size", 1, "--epochs", 0.02],
        "evolve": ["generate", "--method", "evolve", *writing, "--encoder", encoder, "--rounds", 3, "--variations", 1],
        "keywords": ["generate", "--method", "keywords", "--endpoint", server, "--encoder", encoder, "--samples", 6],
        "probe": ["publish", "--model", encoder, "--epochs", 2],
        "lora": ["publish", "--model", encoder, "--arch", "lora", "--epochs", 1, "--batch-size", 100],
    }


@pytest.fixture
def methods(shallow, terse, few_words, echo):
    """The commands on real models."""
    return commands(shallow, terse, echo)


@pytest.fixture
def tiny_methods(tiny_encoder, tiny_writer, echo, monkeypatch):
    """The commands on invented models, which decode into few words."""
    monkeypatch.setattr(decoding, "COMMONEST_WORDS", 60)
    return commands(tiny_encoder, tiny_writer, echo)
