import csv
import shutil
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import linalg, optimize, special

import privateset
from privateset.datasets.options import ReadOptions
from privateset.datasets.reading import read_text
from privateset.evaluation import text_models as learners
from privateset.evaluation.text import frechet
from privateset.methods.text import finetune
from privateset.methods.text.decoding import nearest_words
from privateset.methods.text.evolution import select
from privateset.methods.text.prompts import class_prompts
from privateset.models import language
from privateset.models.encoders.text import TextEncoder
from privateset.models.probe import Probe
from privateset.models.writing import Prompt, tidy
from privateset.privacy.private_data import PrivateData
from privateset.system.labelling import Labelling
from tests.support.data import CPU, FIXTURES, contents, table
from tests.support.readmes import run_readme
from tests.support.tickets import ENCODER, TOPICS, WRITER, tickets

WRITTEN = FIXTURES / "text-release-1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "steps", "arch", "bars"),
    [
        ("fast", 30, "probe", {"embeddings": 90, "text": 70}),
        ("paper", 150, "textcnn", {"embeddings": 70, "text": 50}),
    ],
)
def test_distilling_learns_and_the_releases_readme_trains_on_it(
    cli, desk, few_words, source, tmp_path, monkeypatch, preset, steps, arch, bars
):
    out, small = tmp_path / "out", ["--spc", 2, "--tokens", 4, "--steps", steps, "--batch-size", 128]
    assert cli("distill", desk, "--eps", 8, "--out", out, "--preset", preset, *small).status == 0
    with np.load(out / "coreset.npz") as arrays:
        assert arrays["embeddings"].shape == (6, 6, 384)
        assert arrays["embeddings"].dtype == "f4"
        assert arrays["y"].dtype == "i8"
    assert [len(text.split()) for text in privateset.load(out).texts] == [4] * 6
    learnt, decoded, *outside = cli("evaluate", out, "--test", desk, "--routes", "samples", "--json").json["results"]
    assert [(s["arch"], s["encoder"], s["matched"]) for s in (decoded, *outside)] == [
        (arch, ENCODER, True),
        ("tfidf", None, False),
        ("probe", "intfloat/e5-small-v2", False),
    ]
    assert [(score["arch"], score["trained_on"]) for score in (learnt, decoded)] == [
        (arch, "embeddings"),
        (arch, "text"),
    ]
    assert bars["embeddings"] > learnt["without_data"]["accuracy"]
    assert learnt["majority"] == pytest.approx(100 / 3)

    torch.manual_seed(0)
    found, (texts, topics, *_) = run_readme(out, monkeypatch), zip(*tickets(60, seed=1), strict=True)
    predicted = {"embeddings": found["from_embeddings"](texts), "text": found["from_texts"](texts)}
    truth, scores = (
        torch.tensor([list(TOPICS).index(topic) for topic in topics]),
        {"embeddings": learnt, "text": decoded},
    )
    for samples, bar in bars.items():
        assert scores[samples]["accuracy"] >= bar
        assert 100 * (predicted[samples] == truth).double().mean() >= bar

    coreset, encoder = privateset.load(out), TextEncoder(ENCODER, CPU)
    logits = Probe.fitted(encoder.features(coreset.texts), coreset.y, 3)(encoder.features(texts))
    # The README's probe has no penalty on its bias, so the two may settle a near tie differently.
    clear = -logits.topk(2).values.diff()[:, 0] > 0.15
    assert clear.sum() >= 20
    assert predicted["text"][clear].tolist() == logits.argmax(1)[clear].tolist()


@pytest.mark.slow
def test_features_equal_the_models_own_recipe():
    """Mean pooling under the attention mask, then unit length, as its model card says."""
    encoder, texts = TextEncoder(ENCODER, CPU), ["Where is my card?", "no", "It was a long and dull film, I thought."]
    batch = encoder.tokenizer(texts, padding=True, return_tensors="pt")
    summed = (encoder.network(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
    torch.testing.assert_close(encoder.features(texts), summed / summed.norm(dim=1, keepdim=True), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_real_tokens_decode_to_themselves(encoder):
    texts = ["my card is late", "the film was dull"]
    assert nearest_words(encoder, encoder.table[encoder.tokens(texts, 4)], encoder.words[1]) == texts


def test_the_probe_minimises_its_stated_objective():
    random = np.random.default_rng(0)
    y = np.repeat([0, 1, 2], [20, 6, 4])
    x, weights = (random.normal(size=(30, 4)) + np.eye(4)[y]) / 3, 10 / np.bincount(y)[y]
    z = np.c_[x - weights @ x / 30, np.full(30, 0.3)]

    def objective(head):
        return head @ head / 2 - 10 * weights @ special.log_softmax(z @ head.reshape(5, 3), axis=1)[range(30), y]

    best = optimize.minimize(objective, np.zeros(15)).x.reshape(5, 3)
    np.testing.assert_allclose(Probe.fitted(torch.tensor(x).float(), torch.tensor(y), 3).head, best, atol=0.02)


def test_the_distance_equals_its_formula():
    a, b = np.random.default_rng(0).normal(size=(2, 40, 5)) * np.array([1, 2])[:, None, None]
    first, second = np.cov(a.T), np.cov(b[:30].T)
    expected = ((a.mean(0) - b[:30].mean(0)) ** 2).sum() + np.trace(first + second - 2 * linalg.sqrtm(first @ second))
    assert frechet(torch.tensor(a), torch.tensor(b[:30])) == pytest.approx(expected.real)


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_sampling_cold_equals_the_librarys_greedy_search_on_each_prompt_alone(terse, monkeypatch, chat):
    monkeypatch.setattr(language, "quick_type", lambda _: torch.float32)
    for name, value in (
        ("SENTENCE_END_BONUS", 0),
        ("LATE_SHARE", 0.999),
        ("MIN_SHARED_TOKENS", 1),
    ):  # Greedy search ends no sentence.
        monkeypatch.setattr(language, name, value)
    model = language.LanguageModel(terse, CPU)
    model.tokenizer.chat_template, model._chat = "{% for m in messages %}{{ m.content }}\n{% endfor %}Reply: ", chat
    prompts = [
        Prompt("Once", 2),
        Prompt("A longer prompt, about a film:", 8, "It was"),
        Prompt("Once", 6),
        Prompt("No", 1),
    ]
    expected = []
    for prompt in prompts:
        ids = torch.tensor([model.prompt_ids(prompt)])
        new = model.network.generate(ids, attention_mask=ids * 0 + 1, max_new_tokens=prompt.tokens, do_sample=False)
        expected.append(prompt.opening + model.tokenizer.decode(new[0, ids.shape[1] :]))
    monkeypatch.setattr(language, "tidy", lambda text, cut: text)
    assert model.write(prompts, 1e-4) == expected
    alike = [Prompt("A longer prompt, about a film:", 5, "It"), prompts[1]]  # Their common start is read once.
    assert model.write(alike, 1e-4)[1] == expected[1]
    assert model.tokenizer.decode(model.prompt_ids(prompts[1])).endswith('Reply: "It was' if chat else ":\nIt was")


@pytest.mark.slow
def test_fine_tuning_teaches_each_class_its_own_texts(monkeypatch):
    texts, labels = ["Tea and cake."] * 3 + ["Rain all day."] * 3, list("aaabbb")
    monkeypatch.setattr(finetune, "LABEL_LEARNING_RATE_SCALE", 1.0)
    options = {"classes": "a,b", "model": WRITER, "max_tokens": 5, "guidance": 1, "temperature": 0.1, "samples": 4}
    made = privateset.generate((texts[2:4], labels[2:4]), float("inf"), method="finetune", epochs=12, **options)
    assert [text.split()[0] for text in made.texts] == ["Tea", "Tea", "Rain", "Rain"]


def test_selection_keeps_each_classes_quota():
    votes, labels = torch.tensor([5.0, -2, 9, 0, 30, -1]), torch.tensor([0, 0, 0, 1, 1, 1])
    assert select(votes, labels, [2, 1], "top") == [2, 0, 4]
    drawn = torch.tensor(select(votes, labels, [7000, 2], "resample")).bincount(minlength=6)
    assert drawn.tolist() == pytest.approx([2500, 0, 4500, 0, 2, 0], abs=200)


def test_prompts_are_filled_from_the_labels():
    labelling = Labelling({"Kind": ["card_fee", "{stars}"], "stars": ["1", "5"]})
    assert class_prompts("{{{ kind }}} at {STARS}", labelling)[1:3] == ["{card fee} at 5", "{{stars}} at 1"]
    assert class_prompts("A {label} film", Labelling({"mood": ["sad"]})) == ["A sad film"]
    assert class_prompts(None, Labelling({})) == ["Write a short text."]
    assert tidy('He said "no" and "yes"', cut=False) == 'He said "no" and "yes"'
    assert tidy('"I saw "Up" twice.', cut=False) == 'I saw "Up" twice.'


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "flags", "words"),
    [
        ("fast", ["--prior", "generator"], ["for images"]),
        ("fast", ["--arch", "mlp"], ["for images"]),
        ("fast", ["--max-tokens", 600], ["512", "--max-tokens"]),
        ("fast", ["--tokens", 0], ["--tokens"]),
        ("fast", ["--model", "."], ["Cannot load --model"]),
        ("finetune", ["--template", "A {colour} text"], ["{colour}", "{label}"]),
        ("finetune", ["--template", "A text"], ["must have each of {label}"]),
        ("finetune", ["--model", ENCODER], ["--model"]),
        ("finetune", ["--max-tokens", 2000], ["1,024"]),
        ("finetune", ["--prompt-variance", "nan"], ["--prompt-variance"]),
        ("finetune", ["--samples", 2], ["--samples"]),
        ("finetune", ["--endpoint", "http://localhost"], ["--endpoint does not apply"]),
        ("evolve", ["--epochs", 1], ["--epochs does not apply"]),
        ("evolve", ["--timeout", 5], ["--endpoint"]),
        ("evolve", ["--selection", "resample"], ["--variations"]),
    ],
)
def test_bad_flags_are_refused_with_nothing_spent(cli, tiny_methods, desk, tmp_path, monkeypatch, method, flags, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(PrivateData, "release", lambda *_: pytest.fail("a query was made"))
    cli(tiny_methods[method][0], desk, "--eps", 1, "--out", "out", *tiny_methods[method][1:], *flags).refused(*words)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_images_and_text_are_not_taken_for_each_other(cli, data, release, desk, tmp_path):
    spend = ["--eps", 1, "--out", tmp_path / "out"]
    cli("generate", data, "--method", "evolve", *spend).refused("Text is needed")
    cli("generate", desk, "--method", "merf", *spend).refused("images are needed")
    cli("continual", desk, "--test", desk, *spend).refused("images are needed")
    cli("distill", data, "--model", ENCODER, *spend).refused("--model is for text")
    cli("evaluate", release, "--test", desk).refused()
    cli("evaluate", WRITTEN, "--test", data).refused("Text is needed")
    cli("evaluate", WRITTEN, "--test", desk, "--arch", "convnet").refused("probe")
    cli("export", WRITTEN, "--to", "images", *spend[2:]).refused("--to csv")
    cli("combine", WRITTEN, release, *spend[2:]).refused("only releases of --method keywords")


def test_without_the_extra_the_message_says_how_to_install_it(cli, desk, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    cli("distill", desk, "--eps", 1, "--out", tmp_path / "out").refused('pip install ".[text]"')
    assert cli("inspect", desk, "--json").json["records"] == 600


@pytest.mark.slow
def test_inspect_shows_the_plan(cli, tiny_methods, desk):
    plan = cli(
        "inspect", desk, "--eps", 4.3772 / 0.97, "--delta", 1e-5 / 0.7, "--json", *tiny_methods["fast"][1:]
    ).json["plan"]
    assert plan["samples"] == 3
    assert plan["steps"] == 4
    assert plan["sample_rate"] == 1
    # One query at σ = 1 costs ε = 4.3772. The histogram of words takes 12% of it and 30% of δ, and the teacher 15%.
    assert plan["noise_multiplier"] == pytest.approx(2 / 0.73**0.5, rel=2e-3)


def test_texts_stay_text_in_a_spreadsheet_and_read_back_unchanged(cli, tmp_path, monkeypatch):
    coreset = privateset.load(WRITTEN)
    coreset.texts[:7] = ["=SUM(A1)", "+1 for this", "-2 stars", "@you", "'tis", 'a,"b"\nc', "null"]
    coreset.save(out := tmp_path / "out")
    with (out / "coreset.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["text", "label", "mood"]
    assert [row[0] for row in rows[:5]] == ["'=SUM(A1)", "'+1 for this", "'-2 stars", "'@you", "''tis"]
    again = read_text(out / "coreset.csv", ReadOptions.of({"classes": list(TOPICS)}))
    assert again.texts == privateset.load(out).texts == run_readme(out, monkeypatch)["texts"] == coreset.texts
    assert cli("export", out, "--to", "csv", "--out", tmp_path / "a.csv").status == 0
    assert (tmp_path / "a.csv").read_bytes() == (out / "coreset.csv").read_bytes()
    assert cli("export", out, "--to", "pt", "--out", tmp_path / "a.pt").status == 0
    assert torch.load(tmp_path / "a.pt", weights_only=True)["texts"] == coreset.texts


@pytest.mark.slow
def test_a_control_says_so_in_every_file(cli, tiny_methods, tiny_writer, desk, tmp_path):
    assert cli("distill", desk, "--eps", "inf", "--out", tmp_path / "out", *tiny_methods["fast"][1:]).status == 0
    for content in contents(tmp_path / "out").values():
        assert b"NOT PRIVATE" in content or "NOT PRIVATE".encode("utf-32-le") in content
    cli("evaluate", tmp_path / "out", "--test", desk).refused("folder, tiny-encoder", "--model")
    other = cli("evaluate", tmp_path / "out", "--test", desk, "--model", tiny_writer, "--arch", "probe", "--json")
    assert [score["trained_on"] for score in other.json["results"]] == ["text"]


@pytest.mark.slow
def test_text_releases_and_runs_written_by_version_1_still_open(cli, desk, tmp_path):
    written, learnt = privateset.load(WRITTEN), privateset.load(FIXTURES / "embeddings-release-1")
    assert len(written) == 24
    assert written[0] == (written.texts[0], 0)
    assert written.classes[1] == "k1 | m2"
    assert learnt[2][0].shape == (4, 384)
    assert learnt[2][1] == 2
    assert len(learnt.texts) == 3
    assert [
        cli("verify", FIXTURES / f"{name}-release-1", "--json").json["epsilon"] for name in ("text", "embeddings")
    ] == pytest.approx([8, 8])
    shutil.copytree(FIXTURES / "evolve-1.unfinished", tmp_path / "out.unfinished")
    options = {"method": "evolve", "model": WRITER, "samples": 3, "rounds": 2, "variations": 1, "max_tokens": 6}
    resumed = privateset.generate(desk, 8, out=tmp_path / "out", resume=True, **options)
    assert len(resumed) == 3
    assert resumed.statement.stages[-1].branches[0][0].count == 2


@pytest.mark.slow
def test_each_column_is_scored_with_its_baselines_a_distance_and_plots(cli, desk, shallow, tmp_path, monkeypatch):
    monkeypatch.setitem(learners.SCHEDULES, "textcnn", (64, 1, 60))
    monkeypatch.setitem(learners.SCHEDULES, "transformer", (8, 0, 5))
    out, flags = shutil.copytree(WRITTEN, tmp_path / "out"), ["--test", desk, "--model", shallow]
    found = cli(
        "evaluate", out, *flags, "--arch", "all", "--real", desk, "--confusion", tmp_path / "c.png", "--json"
    ).json
    pairs = [(column, arch) for column in ("label", "mood") for arch in ("probe", "textcnn", "transformer")]
    assert [(score["column"], score["arch"]) for score in found["results"]] == pairs
    for score in found["results"]:
        assert min(score["accuracy"], score["real"]["accuracy"]) > score["majority"] + 20
        assert score["majority"] == pytest.approx(100 / len(score["per_class"]))
    assert all(Image.open(tmp_path / name).width > 400 for name in ("out.lengths.png", "c.png"))
    assert contents(out) == contents(WRITTEN)

    rows = [[f"Chapter {n} of the treaty", topic, mood] for n, (_, topic, mood, _) in enumerate(tickets(60))]
    (tmp_path / "far.csv").write_bytes(table([["Body", "Team", "Tone"], *rows]))
    columns = ["--text-column", "body", "--label-column", "team", "--label-column", "tone"]
    far = cli("evaluate", out, *flags, "--test", tmp_path / "far.csv", *columns, "--json").json["distance"]
    # The release's texts have no ticket numbers, so those that are like them have none either.
    rows = [[text.rpartition(" ")[0], topic, mood] for text, topic, mood, _ in tickets(60, seed=1)]
    (tmp_path / "near.csv").write_bytes(table([["Body", "Team", "Tone"], *rows]))
    near = cli("evaluate", out, *flags, "--test", tmp_path / "near.csv", *columns, "--json").json["distance"]
    assert far > 3 * near
    shown = cli("evaluate", out, *flags, "--label-column", "Mood").out
    assert "class names alone" in shown
    assert "m1" in shown
    assert "k1" not in shown
    assert "Fréchet" in shown


@pytest.mark.slow
def test_text_without_labels_is_generated_and_scored_by_next_words(
    cli, tiny_methods, desk, shallow, tmp_path, monkeypatch
):
    monkeypatch.setitem(learners.SCHEDULES, "next-word", (1, 1, 25))
    name, *flags = tiny_methods["evolve"]
    assert cli(name, desk, "--no-labels", "--eps", 8, "--out", tmp_path / "out", *flags, "--rounds", 1).status == 0
    assert (tmp_path / "out" / "coreset.csv").read_text().splitlines()[0] == "text"
    coreset = privateset.load(tmp_path / "out")
    coreset.texts = ["The fee was bad"] * 6
    test = ["The fee was bad", "The fee was lovely"] * 2, None
    [score] = privateset.evaluate(coreset, test, encoder=shallow)
    assert score.arch == "next-word"
    assert score.accuracy == 100 * 5 / 8
    assert score.without_data.accuracy == 0
