"""`report`, as the privacy officer and the receiver read it."""

import copy
import hashlib
import math
import os
import re
import shutil
import stat
from html import unescape

import numpy as np
import pytest
import torch
from scipy.stats import norm

import privateset
from privateset.privacy.limits import most_found_if_gaussian
from privateset.privacy.stages import Event, Stage
from privateset.review.results import area
from tests.support.data import FIXTURES, contents, stripes
from tests.support.tickets import tickets

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=http://127.0.0.1:9/x onerror=alert(1)>',
    "{{ 7 * 7 }}" + "W" * 200,
]


def words(page):
    """What a reader sees."""
    return " ".join(
        unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text(encoding="utf-8"), flags=re.S)).split()
    )


def test_the_page_to_send_follows_from_the_release_alone(cli, data, tmp_path):
    out, provenance = tmp_path / "ZEBRAQUARTZ", ["--owner", "St Mary's & Co", "--purpose", "Triage"]
    assert (
        cli("distill", data, "--eps", 2, "--spc", 2, "--steps", 2, "--unit", "bed", "--out", out, *provenance).status
        == 0
    )
    found = cli("report", out, "--out", tmp_path / "a.html", "--json").json
    fingerprint, said = hashlib.sha256((out / "privacy.json").read_bytes()).hexdigest(), words(tmp_path / "a.html")
    assert (found["safe_to_send"], found["fingerprint"]) == (True, fingerprint)
    unit = 'all the records that have one "bed"'
    expected = [fingerprint, unit, "St Mary's & Co", "could not check", "nn.Conv2d", "not for diagnosis"]
    assert [text for text in (*expected, f"at most {math.ceil(10 * math.exp(2)) / 10}%") if text not in said] == []
    assert re.findall(r"(?i)anonym|complian|PRIVATE\.|ZEBRAQUARTZ", said) == []
    privateset.report(shutil.copytree(out, tmp_path / "elsewhere"), tmp_path / "b.html")
    privateset.report(privateset.load(out), tmp_path / "c.html")
    assert len({(tmp_path / f"{name}.html").read_bytes() for name in "abc"}) == 1


def test_the_holders_page_has_the_scores_the_audit_and_the_ledger(cli, data, tmp_path, brief, source):
    out, ledger, page = tmp_path / "release", tmp_path / "ledger.json", tmp_path / "a.html"
    privateset.distill(data, 1, spc=2, steps=2, out=out, ledger=ledger, total_eps=3, recipient="A vendor")
    sides = ["--train", data, "--test", data, "--arch", "mlp"]
    found = cli("report", out, *sides, "--ledger", ledger, "--out", page, "--json").json
    [score], said = privateset.evaluate(out, data, real=data, arch="mlp"), words(page)
    assert (found["safe_to_send"], found["flagged"], stat.S_IMODE(page.stat().st_mode)) == (False, 0, 0o600)
    for name, row in (
        ("The release", score),
        ("As many real records", score.real_subset),
        ("All real records", score.real),
    ):
        assert re.search(
            rf"{name} {row.accuracy:.1f} \S+ to \S+ {row.balanced_accuracy:.1f} {row.interval[0]:.1f} to", said
        )
    expected = [
        "PRIVATE.",
        "600 training records from 90",
        "2 is left",
        "A vendor",
        "this release",
        "NIST SP 800-226",
        "Signature",
    ]
    assert [text for text in expected if text not in said] == []
    assert re.findall("(?i)anonym|complian", said) == []


@pytest.mark.parametrize("blur", [0, 0.03], ids=["exact", "with noise"])
@pytest.mark.parametrize("eps", [math.inf, 4])
def test_a_planted_record_is_flagged(data, tmp_path, brief, eps, blur):
    made, given = privateset.distill(data, eps, spc=3, steps=2), {"train": data, "test": data, "arch": "mlp"}
    assert privateset.report(made, tmp_path / "a.html", **given)["flagged"] == 0
    made.x[4] = torch.tensor(stripes(600)[0][7]) / 255 + blur * torch.randn(1, 16, 16)
    found = privateset.report(made, tmp_path / "b.html", **given)
    assert (found["flagged"], found["level"], found["verdict"]) == (1, "stop", "Do not send this release.")
    assert ("NOT PRIVATE" in words(tmp_path / "b.html")) == math.isinf(eps)


@pytest.mark.parametrize("retouched", [0, 12])
def test_held_out_images_that_were_saved_again_from_training_ones_are_in_the_verdict(
    release, tmp_path, brief, retouched
):
    x, y = stripes(120)
    held_out, labels = np.r_[x[:retouched] ^ 1, x[90 + retouched :]], np.r_[y[:retouched], y[90 + retouched :]]
    found = privateset.report(release, tmp_path / "a.html", arch="mlp", train=(x[:90], y[:90]), test=(held_out, labels))
    said = re.findall(r"(\d+) of 30 held-out images are nearly the same", " ".join(found["findings"]))
    assert said == ["12"] * bool(retouched)


def test_copies_overlap_a_stray_file_and_an_unlisted_release_are_in_the_verdict(release, tmp_path, brief):
    (x, y), out = stripes(60), shutil.copytree(release, tmp_path / "release")
    (out / "notes.txt").write_text("A patient's name")
    given = {"train": (np.r_[x, x[:5]], np.r_[y, y[:5]]), "test": (x[:9], y[:9]), "ledger": FIXTURES / "ledger-1.json"}
    found = privateset.report(out, tmp_path / "a.html", arch="mlp", **given)
    said = " ".join(found["findings"] + found["unchecked"])
    assert found["level"] == "stop"
    assert all(text in said for text in ("notes.txt", "overlaps", "does not list", "too few"))


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("*-1") if (path / "privacy.json").exists()))
def test_every_earlier_release_gets_a_page(tmp_path, name):
    privateset.report(FIXTURES / name, tmp_path / "a.html")
    assert "times more or less likely" not in (said := words(tmp_path / "a.html"))
    assert privateset.verify(FIXTURES / name)["fingerprint"] in said


def test_a_model_gets_the_holders_page(data, tmp_path):
    model = privateset.publish(data, 4, epochs=3)
    found = privateset.report(model, tmp_path / "a.html", train=data, test=data)
    assert f"{privateset.evaluate(model, data)[0].balanced_accuracy:.1f}%" in " ".join(found["findings"])
    assert "flagged" not in found


def test_a_page_is_refused_where_it_could_leak_or_replace(cli, release, data, tmp_path):
    before, out = contents(release), ["--out", tmp_path / "a.html"]
    cli("report", release, "--train", data, "--test", data, "--out", release / "a.html").refused("inside the release")
    cli("report", release, "--train", data, *out).refused("both --train and --test")
    cli("report", release, "--ledger", FIXTURES / "ledger-1.json", *out).refused("holder's page")
    cli("report", release, "--out", tmp_path / "a.csv").refused(".html")
    assert cli("report", release, *out).status == 0
    cli("report", release, *out).refused("--overwrite")
    assert contents(release) == before


def test_the_gaussian_limit_equals_its_formula():
    stages = (
        Stage(0.1, 0, "pure", ((Event("laplace", 10, 1, 1),),)),
        Stage(4.3772, 1e-5, "pld", ((Event("gaussian", 1, 1, 1),),)),
    )
    assert most_found_if_gaussian(0.01, stages) == pytest.approx(norm.cdf(norm.ppf(0.01 * math.exp(0.1)) + 1), rel=1e-3)


def test_the_interval_of_an_area_covers_the_truth():
    inside, outside = np.random.default_rng(0).normal(size=(2, 1000, 50)) + np.array([1, 0])[:, None, None]
    found = [area(float((a[:, None] > b).mean()), 50, 50) for a, b in zip(inside, outside, strict=True)]
    assert 0.93 < np.mean([e.low <= norm.cdf(2**-0.5) <= e.high for e in found]) < 0.98


@pytest.mark.slow
def test_in_a_browser_hostile_text_stays_text_and_every_printed_page_is_marked(tmp_path):
    from playwright.sync_api import sync_playwright
    from pypdf import PdfReader

    if not (browser := shutil.which("chromium")) and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    made = copy.deepcopy(privateset.load(FIXTURES / "keywords-release-1"))
    names = dict(zip(made.classes, HOSTILE, strict=True))
    made.classes = made.statement.public["classes"] = made.recipe["labels"]["label"] = HOSTILE
    made.recipe["trail"] = {"owner": HOSTILE[0]}
    train, test = (
        [(f"{t} {n} {HOSTILE[n % 3]}", names[y]) for n, (t, y, *_) in enumerate(tickets(60, s))] for s in (0, 1)
    )
    made.texts[:3] = [train[0][0], *HOSTILE[1:]]
    given = {"train": tuple(zip(*train, strict=True)), "test": tuple(zip(*test, strict=True)), "arch": "tfidf"}
    assert privateset.report(made, tmp_path / "a.html", **given)["flagged"] >= 1
    with sync_playwright() as driver:
        page, asked = driver.chromium.launch(executable_path=browser).new_page(bypass_csp=True), []
        page.route("http*://**", lambda route: (asked.append(route.request.url), route.abort()))
        page.goto((tmp_path / "a.html").as_uri())
        assert (asked, page.locator("script, [onerror]").count(), page.title()[:7]) == ([], 0, "PRIVATE")
        assert [name for name in HOSTILE if name not in page.inner_text("main")] == []
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.pdf(path=tmp_path / "a.pdf")
    printed = [sheet.extract_text() for sheet in PdfReader(tmp_path / "a.pdf").pages]
    assert len(printed) > 3
    assert all("PRIVATE" in text for text in printed)
