"""The manual's commands and the notebook run as they are printed. Only the default models are made smaller."""

import ast
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

import privateset
from privateset.evaluation import encoder_students, forecast, text
from privateset.jobs import foresight
from privateset.methods.pretrained import preset
from privateset.methods.text.keywords import method as keywords
from privateset.models.encoders import images
from privateset.releases import transfer_size
from tests.support.data import ROOT, picture, stripes, table, write_files
from tests.support.image_encoders import RESNET
from tests.support.tickets import ENCODER, tickets
from tests.support.volumes import body, nifti

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _small_defaults(monkeypatch, tmp_path, folders, tiny_encoder, source):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(images, "IMAGE_ENCODERS", (RESNET,))
    monkeypatch.setattr(images, "ENCODER_SIZE", 16)
    monkeypatch.setattr(preset, "DEFAULT_STEPS", 1)
    monkeypatch.setattr(transfer_size, "DEFAULT_IMAGES", 50)
    monkeypatch.setattr(transfer_size, "MIN_DEFAULT_IMAGES", 50)
    monkeypatch.setattr(encoder_students, "UNSEEN_ENCODERS", (str(folders[0]),))
    monkeypatch.setattr(text, "UNSEEN_ENCODERS", (str(tiny_encoder),))
    monkeypatch.setattr(keywords, "ENCODERS", (ENCODER,))
    monkeypatch.setattr(foresight, "ENCODERS", (ENCODER,))
    monkeypatch.setattr(forecast, "MAX_TRIAL_RECORDS", 200)
    monkeypatch.setattr(forecast, "ROUNDS_SECONDS", 0)
    monkeypatch.setattr(forecast, "MIN_ROUNDS", 1)


def blocks(page, language, heading=""):
    """The page's blocks of code, or those under one heading."""
    content = (ROOT / page).read_text(encoding="utf-8")
    if heading:
        content = re.search(rf"(?ms)^#+ {heading}$(.*?)(^#+ |\Z)", content)[1]
    return re.findall(rf"(?s)```{language}\n(.*?)```", content)


def run(cli, *printed):
    for line in "".join(printed).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "privateset"
        done = cli(*arguments)
        assert done.status == 0, done.err
    return done


def scans(folder, count, seed=0):
    x, y = stripes(count, seed, shape=(40, 40))
    write_files(Path(folder), {f"{'abc'[y[row]]}/{row}.png": picture(x[row]) for row in range(count)})


@pytest.mark.parametrize("kind", ["images", "text"])
def test_the_guide_is_five_commands_and_one_file(cli, echo, kind):
    commands = "".join(blocks("docs/guide.md", "sh")).splitlines(keepends=True)
    assert len(commands) == 10
    [decisions] = blocks("docs/guide.md", "toml")
    if kind == "images":
        scans("brain", 300)
        first, *others = commands[:5]
        writer = ""
    else:
        rows = [[words, topic, customer] for words, topic, _, customer in tickets(600)]
        Path("tickets.csv").write_bytes(table([["text", "label", "customer"], *rows]))
        first, *others = commands[5:]
        writer = f'endpoint = "{echo}"\nsamples = 6\n'

    assert "ε = 4" in run(cli, first).out
    [settings] = Path().glob("*.toml")
    settings.write_text(decisions + settings.read_text(encoding="utf-8") + writer, encoding="utf-8")
    run(cli, *others)
    found = privateset.verify("release")
    assert (found["epsilon"], found["unit"]) == (pytest.approx(4), "record" if kind == "images" else "customer")
    assert privateset.ledger("ledger.json")["left"] == 4
    page = Path("signing.html").read_text(encoding="utf-8")
    assert found["fingerprint"] in page
    assert "An imaging vendor" in page


def test_the_example_of_several_sites(cli):
    scans("north", 150)
    scans("south", 150, seed=1)
    run(cli, *blocks("docs/images.md", "sh", "Several sites"))
    assert privateset.load_model("both").epsilon == 4


def test_the_example_of_grades(cli):
    x, y = stripes(150, shape=(40, 40))
    write_files(Path(), {f"{row}.png": picture(x[row]) for row in range(150)})
    Path("ages.csv").write_bytes(
        table([["path", "age"], *([f"{row}.png", 20 * y[row] + row / 9] for row in range(150))])
    )
    run(cli, *blocks("docs/inputs.md", "sh", "Grades and numbers"))
    assert Path("labels.csv").read_text(encoding="utf-8-sig").startswith("path,age,label,value,p_under 20,")


def test_the_example_of_volumes(cli):
    names = [f"{'ab'[n % 2]}/{chr(97 + n // 26)}{chr(97 + n % 26)}.nii.gz" for n in range(60)]
    write_files(Path("volumes"), {name: nifti(body(n), zipped=True) for n, name in enumerate(names)})
    run(cli, *blocks("docs/inputs.md", "sh", "Volumes"))
    assert len(Path("labels.csv").read_text(encoding="utf-8-sig").splitlines()) == 61


def test_the_notebook_shows_pictures_and_trains_a_student(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT / "examples")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    notebook = json.loads(Path("first_release.ipynb").read_text(encoding="utf-8"))
    settings, *cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    names = {}
    exec(settings, names)
    names["quick"]["encoder_size"] = 32
    names |= {"synthesis": {"spc": 2, "steps": 2}, "transfer_size": 200, "count": 750}

    shown = []
    for cell in cells:
        *statements, last = ast.parse(cell).body
        exec(ast.unparse(statements), names)
        if isinstance(last, ast.Expr):
            shown.append(eval(ast.unparse(last), names))
        else:
            exec(ast.unparse(last), names)
    inspection, release, scores, transfer = (value for value in shown if value is not None)
    assert "data:image/png" in inspection._repr_html_()
    assert "<table" in scores._repr_html_()
    assert [value._repr_png_()[1:4] for value in (release, transfer)] == [b"PNG"] * 2
    assert names["accuracy"] > np.bincount(names["test"]["label"]).max() / len(names["test"]) + 0.1
