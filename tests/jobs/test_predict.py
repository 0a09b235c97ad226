"""`predict` gives each record the probabilities that the release's weights give it, and changes nothing else."""

import csv
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from scipy.special import expit, softmax

import privateset
from privateset.jobs import predict as job
from tests.support.data import FIXTURES, picture, stripes, table, write_files
from tests.support.tickets import MOODS, TOPICS, tickets, write_tickets

X = stripes(7, seed=2)[0]
TEXTS = [text for text, *_ in tickets(12, seed=3)]


def linear_network(shape, classes):
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(int(np.prod(shape)), classes))


def published(folder, data, **flags):
    """The learning rate is low, so that no probability is so near 0 or 1 that an error could hide."""
    privateset.publish(data, 8, epochs=2, learning_rate=0.003, out=folder / "model", progress=False, **flags)
    return folder / "model"


@pytest.fixture(scope="module")
def linear(tmp_path_factory):
    return published(tmp_path_factory.mktemp("linear"), stripes(300), arch=linear_network)


@pytest.fixture(scope="module")
def of_text(tmp_path_factory, tiny_encoder):
    """A model of two label columns, whose own texts were in the column `body`."""
    folder = tmp_path_factory.mktemp("text")
    frame = pd.read_csv(write_tickets(folder / "a.csv", 300)).rename(columns={"text": "body", "label": "topic"})
    return published(folder, frame, model=tiny_encoder, text_column="body", label_column=["topic", "mood"])


def linear_logits(release, images):
    """The network sees pixels on 0..1, less a mean of 0.3 and over a deviation of 0.3."""
    weights = {name: value.numpy() for name, value in load_file(release / "model.safetensors").items()}
    return (images.reshape(len(images), -1) / 255 - 0.3) / 0.3 @ weights["1.weight"].T + weights["1.bias"]


def text_logits(release, encoder, texts):
    """The head sees the mean of the tokens' states, at a length of 10."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder)
    with torch.no_grad():
        means = torch.cat([network(torch.tensor([tokenizer.encode(text)]))[0].mean(1) for text in texts])
    weights = load_file(release / "model.safetensors")
    return (10 * torch.nn.functional.normalize(means) @ weights["head.weight"].T + weights["head.bias"]).numpy()


def rows_in(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def predicted(release, data, out=None, **flags):
    return privateset.predict(release, data, out, arch=linear_network, progress=False, **flags)


def test_a_folder_gets_the_probabilities_of_the_weights_in_sorted_order(linear, tmp_path, monkeypatch):
    monkeypatch.setattr(job._Labeller, "_batch_size", 3)
    large = [Image.fromarray(image).resize((40, 24)).convert("RGB") for image in X]
    names = ["10.png", "9.png", "=a.png", "b/1.png", "c.png", "d.png", "é.png"]
    folder = write_files(tmp_path / "scans", dict(zip(names, map(picture, large), strict=True)))
    result = predicted(linear, folder, tmp_path / "out.csv")

    small = np.stack([image.convert("L").resize((16, 16), Image.Resampling.BILINEAR) for image in large])
    expected = softmax(linear_logits(linear, small), axis=1)
    header, *rows = rows_in(tmp_path / "out.csv")
    assert header == ["path", "label", "p_0", "p_1", "p_2"]
    assert [row[0] for row in rows] == [name.replace("=", "'=") for name in names]
    assert [int(row[1]) for row in rows] == expected.argmax(1).tolist()
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, atol=1e-4)
    assert list(result["counts"].values()) == np.bincount(expected.argmax(1), minlength=3).tolist()
    assert (tmp_path / "out.csv").stat().st_mode & 0o077 == 0


def test_without_a_file_the_rows_are_returned(linear):
    frame = pd.DataFrame(predicted(linear, X)["rows"])
    assert list(frame.record) == list("0123456")
    np.testing.assert_allclose(frame[["p_0", "p_1", "p_2"]], softmax(linear_logits(linear, X), axis=1), atol=1e-4)


def test_several_labels_each_have_their_own_probability(tmp_path):
    x, y = stripes(300)
    marks = np.stack([y == 0, y > 0, y == 2], axis=1)
    release = published(tmp_path, (x, marks), arch=linear_network, labels=["a", "b|c", "d"])
    frame = pd.DataFrame(predicted(release, X)["rows"])
    expected = expit(linear_logits(release, X))
    np.testing.assert_allclose(frame[["p_a", "p_b|c", "p_d"]], expected, atol=1e-4)
    assert list(frame.label) == [";".join(np.array(["a", "b|c", "d"])[row > 0.5]) for row in expected]


def test_the_range_of_the_release_is_used_unless_another_is_given(tmp_path):
    x, y = stripes(300)
    release = published(tmp_path, (x.astype(np.uint16) * 4, y), arch=linear_network, range=(0, 1020))
    expected = softmax(linear_logits(release, X), axis=1)[:, 0]
    for scale, flags in ((4, {}), (8, {"range": (0, 2040)})):
        rows = predicted(release, X.astype(np.uint16) * scale, **flags)["rows"]
        np.testing.assert_allclose([row["p_0"] for row in rows], expected, atol=1e-4)


def test_a_teacher_labels_from_the_command_line(cli, made, tiny, tmp_path):
    np.save(tmp_path / "x.npy", X)
    outcome = cli("predict", made, tmp_path / "x.npy", "--out", tmp_path / "out.csv", "--encoder", tiny["encoder"])
    assert "as private as the data" in outcome.out
    assert "Labelling 100%" in outcome.err
    expected = privateset.load_model(made, encoder=tiny["encoder"]).logits(X[:, None]).softmax(1)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")[["p_0", "p_1", "p_2"]], expected, atol=1e-5)


def test_several_label_columns_are_each_predicted(cli, of_text, tiny_encoder, tmp_path):
    write_files(tmp_path, {"a.csv": table([["text", "body"], *(["no", text] for text in TEXTS)])})
    flags = ["--out", tmp_path / "out.csv", "--model", tiny_encoder, "--json"]
    assert cli("predict", of_text, tmp_path / "a.csv", *flags).json["records"] == 12

    frame = pd.read_csv(tmp_path / "out.csv")
    classes = [f"{topic} | {mood}" for topic in TOPICS for mood in MOODS]
    expected = softmax(text_logits(of_text, tiny_encoder, TEXTS), axis=1)
    np.testing.assert_allclose(frame[[f"p_{name}" for name in classes]], expected, atol=1e-4)
    assert list(frame.label) == [classes[place] for place in expected.argmax(1)]
    by_value = expected.reshape(12, 3, 2)
    assert list(frame.predicted_topic) == [list(TOPICS)[place] for place in by_value.sum(2).argmax(1)]
    assert list(frame.predicted_mood) == [list(MOODS)[place] for place in by_value.sum(1).argmax(1)]


def test_a_table_keeps_its_columns_and_its_cells_as_they_were_typed(of_text, tiny_encoder, tmp_path):
    cells = ["007", "NA", "1.50", "-0.25", "'tis", "  padded ", "two\nlines", 'a "b", c', "", "2024-01-02", "胸", "1e5"]
    own = [["", "Text", "Label", "p_k1 | m1", "note", "note"]]
    own += [[str(row), TEXTS[0], "mine", "0.5", cell, "=1+1"] for row, cell in enumerate(cells)]
    write_files(tmp_path, {"a.csv": table(own, ";")})
    result = privateset.predict(of_text, tmp_path / "a.csv", tmp_path / "out.csv", model=tiny_encoder, progress=False)

    header, *rows = rows_in(tmp_path / "out.csv")
    assert header[:10] == [*own[0], "predicted_label", "predicted_topic", "predicted_mood", "p_k1 | m1_2"]
    assert result["label_column"] == "predicted_label"
    assert [row[:6] for row in rows] == [[*row[:5], "'=1+1"] for row in own[1:]]


def test_a_bad_record_is_named_before_any_is_labelled(linear, tmp_path, monkeypatch):
    files = {f"{number}.png": picture(image) for number, image in enumerate(X)}
    folder = write_files(tmp_path / "scans", files | {"3b.png": files["0.png"][:60]})
    with monkeypatch.context() as patch:
        patch.setattr(job._Labeller, "_batch_size", 2)
        patch.setattr(privateset.Model, "logits", lambda *_: pytest.fail("A record was labelled."))
        with pytest.raises(privateset.InputError, match=r"(?s)--skip-bad.*3b\.png"):
            predicted(linear, folder, tmp_path / "out.csv")
    assert list(tmp_path.iterdir()) == [folder]

    assert predicted(linear, folder, tmp_path / "out.csv", skip_bad=True)["skipped"] == ["3b.png"]
    _, *rows = rows_in(tmp_path / "out.csv")
    assert rows.pop(4) == ["3b.png", "", "", "", ""]
    expected = softmax(linear_logits(linear, X), axis=1)
    np.testing.assert_allclose(np.array([row[2:] for row in rows], float), expected, atol=1e-4)


def test_a_stream_is_labelled_as_it_comes_and_a_failure_leaves_the_old_file(linear, tmp_path, monkeypatch):
    monkeypatch.setattr(job._Labeller, "_batch_size", 2)
    batches = []
    logits = privateset.Model.logits
    monkeypatch.setattr(privateset.Model, "logits", lambda model, x: batches.append(len(x)) or logits(model, x))

    def stream():
        yield from X[:5]
        raise KeyboardInterrupt

    out = write_files(tmp_path, {"out.csv": b"old"}) / "out.csv"
    with pytest.raises(KeyboardInterrupt):
        predicted(linear, stream(), out, overwrite=True)
    assert batches == [2, 2]
    assert list(tmp_path.iterdir()) == [out]
    assert out.read_bytes() == b"old"


def test_what_would_lose_or_leak_something_is_refused(cli, tmp_path):
    model = shutil.copytree(FIXTURES / "model-1", tmp_path / "model")
    write_files(
        tmp_path, {"0.png": picture(X[0]), "a.csv": b"path\n0.png\n", "old.csv": b"old", "t.csv": b"text\nhi\n"}
    )
    command = ["predict", model, tmp_path / "a.csv", "--out"]
    cli(*command, tmp_path / "old.csv").refused("already exists", "--overwrite")
    cli(*command, tmp_path / "a.csv", "--overwrite").refused("the data itself")
    cli(*command, model / "out.csv").refused("inside the release")
    cli(*command, tmp_path / "out.xlsx").refused("ends in .csv")
    cli("predict", model, tmp_path / "t.csv", "--out", tmp_path / "out.csv").refused("classifies images")
    cli("predict", FIXTURES / "release-1", *command[2:], tmp_path / "out.csv").refused("no model")
    assert (tmp_path / "old.csv").read_bytes() == b"old"
    assert cli(*command, tmp_path / "old.csv", "--overwrite", "--json").json["records"] == 1


def test_a_model_of_text_refuses_images_their_flags_and_a_missing_column(cli, of_text, tiny_encoder, tmp_path):
    write_files(tmp_path, {"scans/0.png": picture(X[0]), "a.csv": b"text\nhello\n"})
    flags = ["--out", tmp_path / "out.csv", "--model", tiny_encoder]
    cli("predict", of_text, tmp_path / "scans", *flags).refused("classifies text")
    cli("predict", of_text, tmp_path / "a.csv", *flags, "--range", "0,1").refused("--range converts images")
    cli("predict", of_text, tmp_path / "a.csv", *flags, "--text-column", "note").refused("needs the column note")
