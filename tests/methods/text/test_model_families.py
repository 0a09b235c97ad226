"""Other families of pretrained models, as tiny random ones."""

import json
import logging
import math
import re

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import privateset
from privateset.models.encoders.text import TextEncoder
from privateset.models.language import LanguageModel
from privateset.models.writing import Prompt
from tests.support.data import CPU

pytestmark = pytest.mark.slow

WORDS = [f"w{n}" for n in range(60)]
DATA = [" ".join(WORDS[n % 2 :: 2][n % 7 :][:5]) for n in range(40)], ["ab"[n % 2] for n in range(40)]
# Copies count once, which leaves these classes too small to be named by the data.
EXACT = {"eps": math.inf, "classes": "a,b", "epochs": 1, "progress": False}


def tiny(folder, kind, loader="AutoModel", **settings):
    vocabulary = {word: index for index, word in enumerate(["?", "_", ".", *WORDS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="_", eos_token=".").save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    ids = {"vocab_size": len(vocabulary), "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes | ids | settings)
    getattr(transformers, loader).from_config(config).save_pretrained(folder)
    return folder


def test_a_short_text_neither_changes_big_birds_attention_nor_is_logged(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    folder = tiny(tmp_path, "big_bird", block_size=2, num_random_blocks=1, initializer_range=0.5)
    caplog.clear()
    alone, beside = (TextEncoder(folder, CPU).features([" ".join(WORDS), *more]) for more in ([], ["w1"]))
    dense = transformers.AutoModel.from_pretrained(folder, attention_type="original_full")
    expected = F.normalize(dense(torch.arange(3, 63)[None]).last_hidden_state.mean(1))
    torch.testing.assert_close(torch.cat([alone, beside[:1]]), expected.expand(2, -1))
    assert [record for record in caplog.records if "length" in record.getMessage()] == []


def test_an_encoder_that_mixes_the_texts_of_a_batch_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.LayerNorm, "forward", lambda _, x: x - 0.01 * x.mean(0))
    with pytest.raises(privateset.InputError, match="depend on the other"):
        TextEncoder(tiny(tmp_path, "bert"), CPU)


def declare(folder, config):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("config", "weights"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [1, 0, 0]),
        ({"pooling_mode_mean_tokens": True, "include_prompt": True}, [1, 1, 1]),
        ({"pooling_mode": "lasttoken"}, [0, 0, 1]),
        ({"pooling_mode_weightedmean_tokens": True}, [1, 2, 3]),
    ],
)
def test_an_encoder_pools_as_declared_and_so_does_its_release(tmp_path, monkeypatch, config, weights):
    declare(folder := tiny(tmp_path / "model", "bert"), config)
    hidden = transformers.AutoModel.from_pretrained(folder)(torch.tensor([[4, 5, 6]])).last_hidden_state
    expected = F.normalize(torch.tensor(weights).float() @ hidden)
    torch.testing.assert_close(TextEncoder(folder, CPU).features(["w1 w2 w3"]), expected)

    logits = privateset.publish(DATA, model=folder, out=tmp_path / "out", **EXACT).logits(DATA[0])
    declare(folder, {"pooling_mode_max_tokens": True})  # The release keeps the pooling that it was made with.
    torch.testing.assert_close(privateset.load_model(tmp_path / "out", model=folder).logits(DATA[0]), logits)
    monkeypatch.chdir(tmp_path / "out")
    code = re.search(r"```python\n(.*?)```", (tmp_path / "out" / "README.md").read_text(encoding="utf-8"), re.S)[1]
    exec(code.replace('recipe["settings"]["model"]', repr(str(folder))), found := {})
    torch.testing.assert_close(found["logits"](DATA[0]), logits)


def test_several_poolings_at_once_are_refused(tmp_path):
    declare(tiny(tmp_path, "bert"), {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True})
    with pytest.raises(privateset.InputError, match="cls_token and max_tokens"):
        TextEncoder(tmp_path, CPU)


SHARED_KEY = {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}


@pytest.mark.parametrize("kind", ["mpnet", "distilbert", "modernbert", "deberta-v2"])
def test_lora_adapts_the_upper_half_of_other_encoders(tmp_path, kind):
    folder = tiny(tmp_path, kind, **SHARED_KEY if kind == "deberta-v2" else {})
    weights = privateset.publish(DATA, arch="lora", model=folder, **EXACT | {"epochs": 3}).weights
    before = transformers.AutoModel.from_pretrained(folder).state_dict(prefix="encoder.")
    adapted = [name for name in weights if name in before]
    assert adapted and all(".1." in name and not torch.equal(weights[name], before[name]) for name in adapted)


def test_lora_refuses_an_encoder_that_puts_the_tokens_first(tmp_path):
    with pytest.raises(privateset.InputError, match="cannot adapt"):
        privateset.publish(DATA, arch="lora", model=tiny(tmp_path, "longformer", attention_window=8), **EXACT)


@pytest.mark.parametrize("kind", ["phi3", "smollm3"])
def test_other_language_models_are_fine_tuned(tmp_path, kind):
    folder = tiny(tmp_path, kind, "AutoModelForCausalLM", num_key_value_heads=2)
    assert len(privateset.generate(DATA, method="finetune", model=folder, samples=2, **EXACT | {"epochs": 0.1})) == 2


def test_a_text_ends_at_any_end_token(tmp_path):
    model = LanguageModel(tiny(tmp_path, "llama", "AutoModelForCausalLM", eos_token_id=list(range(2, 13))), CPU)
    torch.manual_seed(0)
    texts = [text.split() for text in model.write([Prompt("w20", 30)] * 20, 1.0)]
    assert set().union(*texts).isdisjoint(WORDS[:10])
    assert 10 <= min(map(len, texts)) < 20  # None ends before two fifths of its length.
