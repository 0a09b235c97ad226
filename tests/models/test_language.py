"""The language model's prompts and its cache, on a tiny model with random weights."""

import pytest
import torch

from privateset.attacks.canaries import invent_models
from privateset.models import language
from privateset.models.causal import CausalNetwork, Continuation
from privateset.models.writing import Prompt
from tests.support.data import CPU

EACH_MESSAGE = "{% for message in messages %}{{ message.content }} {% endfor %}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        writer, _ = invent_models(tmp_path_factory.mktemp("models"))
    return writer


@pytest.fixture
def model(folder, monkeypatch):
    monkeypatch.setattr(language, "quick_type", lambda _: torch.float32)
    return language.LanguageModel(folder, CPU)


@pytest.mark.parametrize("shared_tokens", [0, 2])
def test_a_continuations_logits_equal_those_of_each_row_read_alone(model, shared_tokens):
    def read_alone(rows):
        return torch.stack([model.network(torch.tensor([row])).logits[0, -1] for row in rows])

    prompts = [[5, 6, 7], [5, 6, 8, 9, 10], [5, 6, 11, 12]]
    continuation = Continuation(CausalNetwork(model.network), prompts, shared_tokens, CPU)
    torch.testing.assert_close(continuation.logits, read_alone(prompts))

    continuation.select([2, 0, 0])
    continuation.append(torch.tensor([[20], [21], [22]]))
    torch.testing.assert_close(continuation.logits, read_alone([[5, 6, 11, 12, 20], [5, 6, 7, 21], [5, 6, 7, 22]]))


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role != 'system' %}w7 w8 w9 {% endif %}" + EACH_MESSAGE,
        "{% if messages[0].role == 'system' %}w7 {% endif %}" + EACH_MESSAGE,
        "{% if messages[0].role == 'system' %}{{ raise_exception('No system role.') }}{% endif %}" + EACH_MESSAGE,
    ],
    ids=["adds a system message of its own", "marks a system message", "refuses a system message"],
)
def test_a_chat_prompt_is_as_short_as_the_template_allows(model, tmp_path, template):
    model.network.save_pretrained(tmp_path)
    model.tokenizer.chat_template = template
    model.tokenizer.save_pretrained(tmp_path)
    chat_model = language.LanguageModel(tmp_path, CPU, chat=True)
    assert chat_model.prompt_ids(Prompt("w1 w2", 5)) == model.tokenizer('w1 w2 "')["input_ids"]
