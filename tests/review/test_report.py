"""`report`, as the privacy officer and the receiver read it."""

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
from privateset.review.results import auc_estimate
from tests.support.data import FIXTURES, contents, stripes
from tests.support.tickets import tickets

HOSTILE = [
    "<script>document.title='run'</script>",
    '"><img src=http://127.0.0.1:9/x onerror=alert(1)>',
    "{{ 7 * 7 }}" + "W" * 200,
]


def words(page):
    """What a reader sees."""
    without_tags = re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text(encoding="utf-8"), flags=re.S)
    return " ".join(unescape(without_tags).split())


def test_the_page_to_send_follows_from_the_release_alone(cli, data, tmp_path):
    out = tmp_path / "ZEBRAQUARTZ"
    flags = ["--eps", 2, "--spc", 2, "--steps", 2, "--unit", "bed", "--owner", "St Mary's & Co", "--purpose", "Triage"]
    assert cli("distill", data, *flags, "--out", out).status == 0
    result = cli("report", out, "--out", tmp_path / "a.html", "--json").json
    fingerprint = hashlib.sha256((out / "privacy.json").read_bytes()).hexdigest()
    assert result["safe_to_send"] is True
    assert result["fingerprint"] == fingerprint

    said = words(tmp_path / "a.html")
    unit = 'all the records that have one "bed"'
    limit = f"at most {math.ceil(10 * math.exp(2)) / 10}%"
    for text in (fingerprint, unit, limit, "St Mary's & Co", "could not check", "nn.Conv2d", "not for diagnosis"):
        assert text in said
    assert re.findall(r"(?i)anonym|complian|PRIVATE\.|ZEBRAQUARTZ", said) == []

    privateset.report(shutil.copytree(out, tmp_path / "elsewhere"), tmp_path / "b.html")
    privateset.report(privateset.load(out), tmp_path / "c.html")
    assert len({(tmp_path / f"{name}.html").read_bytes() for name in "abc"}) == 1


def test_the_holders_page_has_the_scores_the_audit_and_the_ledger(cli, data, tmp_path, brief, source):
    out = tmp_path / "release"
    ledger = tmp_path / "ledger.json"
    page = tmp_path / "a.html"
    privateset.distill(data, 1, spc=2, steps=2, out=out, ledger=ledger, total_eps=3, recipient="A vendor")
    flags = ["--train", data, "--test", data, "--arch", "mlp", "--ledger", ledger]
    result = cli("report", out, *flags, "--out", page, "--json").json
    assert result["safe_to_send"] is False
    assert result["flagged"] == 0
    assert stat.S_IMODE(page.stat().st_mode) == 0o600

    said = words(page)
    [score] = privateset.evaluate(out, data, real=data, arch="mlp")
    rows = {"The release": score, "As many real records": score.real_subset, "All real records": score.real}
    for name, row in rows.items():
        figures = rf"{row.accuracy:.1f} \S+ to \S+ {row.balanced_accuracy:.1f} {row.interval[0]:.1f} to"
        assert re.search(f"{name} {figures}", said)
    of_ledger = ("2 is left", "A vendor", "this release")
    for text in ("CONFIDENTIAL.", "600 training records from 90", *of_ledger, "NIST SP 800-226", "Signature"):
        assert text in said
    assert re.findall("(?i)anonym|complian", said) == []


@pytest.mark.parametrize("eps", [math.inf, 4])
def test_a_planted_record_is_flagged_whether_exact_or_with_noise(data, tmp_path, brief, eps):
    coreset = privateset.distill(data, eps, spc=3, steps=2)
    train = stripes(600)
    # Ten held-out records are too few for the membership audit, which has tests of its own.
    test = stripes(10, seed=1)
    page = tmp_path / "a.html"
    assert privateset.report(coreset, page, train=train, test=test, arch="mlp")["flagged"] == 0

    record = torch.tensor(train[0][7]) / 255
    for deviation in (0, 0.03):
        coreset.x[4] = record + deviation * torch.randn(1, 16, 16)
        result = privateset.report(coreset, page, train=train, test=test, arch="mlp", overwrite=True)
        assert result["flagged"] == 1
        assert result["level"] == "stop"
        assert result["verdict"] == "Do not send this release."
        assert ("NOT PRIVATE" in words(page)) == math.isinf(eps)


@pytest.mark.parametrize(("retouched", "counts_in_verdict"), [(0, []), (12, ["12"])])
def test_held_out_images_that_were_saved_again_from_training_ones_are_in_the_verdict(
    release, tmp_path, brief, retouched, counts_in_verdict
):
    x, y = stripes(120)
    held_out = np.r_[x[:retouched] ^ 1, x[90 + retouched :]]
    labels = np.r_[y[:retouched], y[90 + retouched :]]
    page = tmp_path / "a.html"
    result = privateset.report(release, page, arch="mlp", train=(x[:90], y[:90]), test=(held_out, labels))
    counts = re.findall(
        r"(\d+) of 30 test images, which were kept apart, are nearly the same", " ".join(result["findings"])
    )
    assert counts == counts_in_verdict


def test_copies_overlap_a_stray_file_and_an_unlisted_release_are_in_the_verdict(release, tmp_path, brief):
    out = shutil.copytree(release, tmp_path / "release")
    (out / "notes.txt").write_text("A patient's name")
    x, y = stripes(60)
    train = np.r_[x, x[:5]], np.r_[y, y[:5]]
    test = x[:9], y[:9]
    ledger = FIXTURES / "ledger-1.json"
    result = privateset.report(out, tmp_path / "a.html", arch="mlp", train=train, test=test, ledger=ledger)
    assert result["level"] == "stop"
    said = " ".join(result["findings"] + result["unchecked"])
    for text in ("notes.txt", "overlaps", "does not list", "too few"):
        assert text in said


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.glob("*-1") if (path / "privacy.json").exists()))
def test_every_earlier_release_gets_a_page(tmp_path, name):
    privateset.report(FIXTURES / name, tmp_path / "a.html")
    said = words(tmp_path / "a.html")
    assert "times more or less likely" not in said
    assert privateset.verify(FIXTURES / name)["fingerprint"] in said


def test_a_model_gets_the_holders_page(data, tmp_path):
    model = privateset.publish(data, 4, epochs=3)
    result = privateset.report(model, tmp_path / "a.html", train=data, test=data)
    [score] = privateset.evaluate(model, data)
    assert f"{score.balanced_accuracy:.1f}%" in " ".join(result["findings"])
    assert "flagged" not in result


def test_a_page_is_refused_where_it_could_leak_or_replace(cli, release, data, tmp_path):
    before = contents(release)
    out = ["--out", tmp_path / "a.html"]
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
    estimates = [auc_estimate(float((a[:, None] > b).mean()), 50, 50) for a, b in zip(inside, outside, strict=True)]
    assert 0.93 < np.mean([e.low <= norm.cdf(2**-0.5) <= e.high for e in estimates]) < 0.98


@pytest.mark.slow
def test_in_a_browser_hostile_text_stays_text_and_every_printed_page_is_marked(tmp_path, shallow):
    from playwright.sync_api import sync_playwright
    from pypdf import PdfReader

    browser = shutil.which("chromium")
    if not browser and not os.environ.get("CI"):
        pytest.skip("needs chromium")
    coreset = privateset.load(FIXTURES / "keywords-release-1")
    new_names = dict(zip(coreset.classes, HOSTILE, strict=True))
    coreset.classes = HOSTILE
    coreset.statement.public["classes"] = HOSTILE
    coreset.recipe["labels"]["label"] = HOSTILE
    coreset.recipe["trail"] = {"owner": HOSTILE[0]}

    def hostile_tickets(seed):
        rows = tickets(60, seed)
        texts = [f"{row[0]} {number} {HOSTILE[number % 3]}" for number, row in enumerate(rows)]
        return texts, [new_names[row[1]] for row in rows]

    train = hostile_tickets(0)
    coreset.texts[:3] = [train[0][0], *HOSTILE[1:]]
    test = hostile_tickets(1)
    result = privateset.report(coreset, tmp_path / "a.html", train=train, test=test, arch="tfidf", model=shallow)
    assert result["flagged"] >= 1
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_page(bypass_csp=True)
        requested = []

        def note_and_abort(route):
            requested.append(route.request.url)
            route.abort()

        page.route("http*://**", note_and_abort)
        page.goto((tmp_path / "a.html").as_uri())
        assert requested == []
        assert page.locator("script, [onerror]").count() == 0
        assert page.title().startswith("Confidential")
        assert [name for name in HOSTILE if name not in page.inner_text("main")] == []
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        page.pdf(path=tmp_path / "a.pdf")
    printed = [sheet.extract_text() for sheet in PdfReader(tmp_path / "a.pdf").pages]
    assert len(printed) > 3
    assert all("CONFIDENTIAL" in text for text in printed)
