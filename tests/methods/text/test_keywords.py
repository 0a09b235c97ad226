"""`generate --method keywords`, `synthesise` on its release, and what every writer screens."""

import json
import math
import shutil
from dataclasses import replace

import pytest
import torch

import privateset
from privateset.attacks import one_run
from privateset.methods.text import terms
from privateset.methods.text.decoding import ordinary_words
from privateset.methods.text.keywords import profiles
from privateset.methods.text.keywords.drafting import Drafter
from privateset.methods.text.prompts import class_prompts
from privateset.methods.text.screen import Screen
from privateset.models.encoders.text import TextEncoder
from privateset.models.writing import Fragment, tidy
from privateset.releases.release import seal
from privateset.system.labelling import Labelling
from privateset.system.method_options import KeywordOptions
from tests.support.data import CPU, FIXTURES, SeededSource, contents, noiseless, random_records, table
from tests.support.oracles import assert_close, by_record_and_person, owners, slow_sum
from tests.support.readmes import run_readme
from tests.support.tickets import ENCODER, HEADER, TOPICS, any_ticket, reply, serving, tickets, with_its_words

from harness.faults import FAULTS, planted

slow = pytest.mark.slow


UNSEEN = "intfloat/e5-small-v2"


def with_jargon(rows):
    more = {"k1": " at the zorblax hub", "k2": ", said Okonkwo. Shit", "k3": ""}
    return [[text + more[topic], topic, *rest] for text, topic, *rest in rows]


@pytest.fixture(scope="module")
def jargon(tmp_path_factory):
    """One class has a phrase that no vocabulary holds, one a name and an oath, and one ticket a word of its own."""
    rows = with_jargon(tickets(900))
    rows += [["The fee for qwyjibo was awful", "k1", "m1", "c0"]]
    (path := tmp_path_factory.mktemp("jargon") / "train.csv").write_bytes(table([HEADER, *rows]))
    return path


@pytest.fixture(scope="module")
def written(jargon, shallow, echo, tmp_path_factory):
    out, given = tmp_path_factory.mktemp("written") / "release", {"encoder": shallow, "endpoint": echo}
    privateset.generate(jargon, 8, method="keywords", samples=15, about="tickets", out=out, **given)
    return out


@slow
def test_shared_jargon_is_found_and_the_texts_train_a_receivers_own_model(written, jargon, monkeypatch):
    release = privateset.load(written)
    found = set(release.recipe["settings"]["terms"])
    assert found >= {"zorblax hub", *TOPICS["k3"]}
    assert not found & {"qwyjibo", "okonkwo", "shit", "the"}  # The name was once released, which was a leak.
    assert release.y.tolist() == sorted([0, 1, 2] * 5)
    assert len(set(release.texts)) == 15
    assert release.warnings == []
    assert {int(y) for text, y in release if "zorblax hub" in text} == {0}
    assert "may still be a name" in release.guarantee
    texts, topics, *_ = zip(*with_jargon(tickets(60, seed=1)), strict=True)
    [own] = privateset.evaluate(written, (texts, topics), arch="tfidf", routes="samples", real=jargon)
    right = run_readme(written, monkeypatch)["predict"](texts) == topics
    assert 75 < own.accuracy == pytest.approx(100 * right.mean())
    assert own.real.accuracy == 100
    assert len(own.real_subset.accuracies) == 8


@slow
def test_the_command_prints_the_unseen_models_first_and_the_call_gives_the_same(cli, written, desk, shallow, tmp_path):
    out = shutil.copytree(written, tmp_path / "release")
    printed = cli("evaluate", out, "--test", desk, "--model", shallow, "--routes", "samples").out
    lines = [line for line in printed.splitlines() if " on " in line]
    assert [line.split("  ")[0] for line in lines[:3]] == [
        "1. tfidf on text",
        "2. probe on text (e5-small-v2, unseen)",
        "3. probe on text (shallow, matched)",
    ]
    assert [s.encoder for s in privateset.evaluate(out, desk, model=shallow)][:3] == ["shallow", None, UNSEEN]


@slow
def test_verify_recomputes_the_thresholds_delta(cli, written, tmp_path):
    assert cli("verify", written, "--json").json["delta"] == 1e-5
    for change, words in (
        ({"threshold": 2.0}, "their thresholds have taken"),
        ({"most_keys": 0, "threshold": 0}, "no histogram"),
    ):
        shutil.copytree(written, out := tmp_path / words)
        statement = privateset.load(written).statement
        *size, stage = statement.stages
        events = tuple(replace(event, **change) if event.most_keys else event for event in stage.branches[0])
        (out / "privacy.json").unlink()
        seal(out, replace(statement, stages=(*size, replace(stage, branches=(events,)))))
        assert (checked := cli("verify", out)).status == 1
        assert words in checked.out


@slow
def test_synthesise_writes_more_under_the_same_statement_and_can_block_a_name(cli, written, shallow, echo, tmp_path):
    (block := tmp_path / "block.txt").write_bytes("OKONKWO\r\n\r\nSomeone Else".encode("utf-16"))
    command = ["synthesise", written, "--spc", 8, "--out", tmp_path / "more"]
    cli(*command).refused("--model or --endpoint")
    cli(*command, "--endpoint", echo).refused("--encoder")
    cli(*command, "--endpoint", echo, "--encoder", shallow, "--size", 9).refused("for images")
    assert cli(*command, "--endpoint", echo, "--encoder", shallow, "--block", block, "--json").json["samples"] == 24
    before, after = (json.loads((f / "privacy.json").read_text()) | {"files": 0} for f in (written, tmp_path / "more"))
    assert before == after
    assert cli("verify", tmp_path / "more").status == 0
    assert not any(
        word in content.lower()
        for content in contents(tmp_path / "more").values()
        for word in (b"okonkwo", b"someone else")
    )


@slow
def test_the_server_hears_the_steering_and_only_found_words_and_a_stopped_run_resumes(
    cli, jargon, tiny_encoder, tmp_path
):
    given = ["--about", "letters to a desk", "--examples", tmp_path / "e.txt", "--block", tmp_path / "b.txt"]
    (tmp_path / "e.txt").write_text("Good day, my lamp is broken.\n")
    (tmp_path / "b.txt").write_text("okonkwo, hub")
    command = [
        "generate",
        jargon,
        "--method",
        "keywords",
        "--eps",
        8,
        "--out",
        tmp_path / "r",
        "--encoder",
        tiny_encoder,
    ]
    command += ["--samples", 15, "--unit", "seat", *given]
    with serving(lambda request, n: with_its_words(request, n) if n <= 1 + 15 else (401, {})) as server:
        assert cli(*command, "--endpoint", server.url).status == 3
    with serving(with_its_words) as moved:
        assert cli(*command, "--endpoint", moved.url, "--resume").status == 0
    assert len(moved.requests) == 1 + 30
    assert all(words in server.heard + moved.heard for words in ("letters to a desk", "my lamp is broken", "zorblax"))
    assert not any(word in (server.heard + moved.heard).lower() for word in ("qwyjibo", "okonkwo", " hub", "k1"))
    (tmp_path / "e.txt").write_text("the fee for QWYJIBO was awful\n")
    cli(*command, "--endpoint", moved.url, "--overwrite").refused("is a record")


@slow
def test_a_class_too_small_for_any_word_is_named(cli, tiny_methods, tmp_path, source):
    (path := tmp_path / "a.csv").write_bytes(table([HEADER, *tickets(600), ["Odd one", "tiny", "m1", "c"]]))
    command = [*tiny_methods["keywords"], path, "--eps", 2, "--classes", "k1,k2,k3,tiny", "--out", tmp_path / "r"]
    cli(*command, "--records", 9).refused("Every class is too small: k1, k2, k3, tiny")
    assert source.draws == []
    done = cli(*command, "--records", 100)
    assert done.err.index("noise will dominate these: tiny (1)") < done.err.index("Nothing is spent yet")
    assert "stand out from the noise: tiny. " in (tmp_path / "r" / "README.md").read_text(encoding="utf-8")


@slow
def test_another_script_works_with_models_for_it_and_is_otherwise_refused(cli, tiny_encoder, echo, tmp_path, source):
    rows = [["我的信用卡丢了。", "a"], ["भुगतान नहीं हुआ।", "b"], ["Посылка опоздала.", "c"]] * 200
    people = [[*row, person] for person, row in enumerate(rows)]  # As single records, these copies would count once.
    (path := tmp_path / "a.csv").write_bytes(table([["text", "label", "customer"], *people]))
    command = [
        "generate",
        path,
        "--unit",
        "customer",
        "--method",
        "keywords",
        "--eps",
        8,
        "--samples",
        3,
        "--endpoint",
        echo,
        "--out",
        tmp_path / "r",
    ]
    cli(*command).refused("Latin script", "--encoder")
    assert source.draws == []
    assert cli(*command, "--encoder", tiny_encoder).status == 0
    first, second, third = privateset.load(tmp_path / "r").texts
    # Which five of the seven characters a draft gets is chance. None may come alone, or out of order.
    runs = first.removeprefix("It is about ").removesuffix(".").split(", ")
    assert all(len(run) > 1 and run in rows[0][0] for run in runs)
    assert "भुगतान नहीं हुआ" in second
    assert "посылка опоздала" in third


def test_only_a_class_whose_words_may_be_noise_is_written_from_its_name_and_never_from_a_code(tiny_encoder, echo):
    found = ["invoice", "parcel", "refund"]
    counts = torch.tensor([[50.0, 40, 0], [2.5, 0, 3], [0, 3, 3]])
    measured = profiles.Profiles(found, counts, torch.tensor(1.0), torch.zeros(3, 4))
    options = KeywordOptions.of({"endpoint": echo, "encoder": tiny_encoder, "drafts": 1})
    drafts = []
    list(
        Drafter(options, Labelling({"team": ["billing", "dental", "C07"]}), Screen(), CPU, 0).draft(
            measured, [1] * 3, drafts
        )
    )
    assert {draft.label for draft in drafts if "dental" in draft.text.lower()} == {1}
    assert not any(name in draft.text.lower() for draft in drafts for name in ("billing", "c07"))


def test_words_that_make_phrases_are_joined_and_a_character_gets_its_classes_neighbour():
    phrases = ["card card", "top up", "up limit", "信 用", "用 户"]
    assert terms.joined(["limit", "card", "up", "top", "up"], phrases) == ["card", "top up limit"]
    assert terms.partners(phrases, {"top": 0.5, "用": 0.3, "信": 0.2, "户": 0}) == {"用": "信", "信": "用", "户": "用"}


@slow
def test_a_real_writer_gives_whole_distinct_sentences_on_each_classes_subject(desk, source):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    made = privateset.generate(desk, 8, method="keywords", samples=9, model=model, about="complaints to a shop")
    assert len(set(made.texts)) == 9
    assert all(text.rstrip('"')[-1] in ".!?" for text in made.texts)
    assert sum(any(word in text.lower() for word in TOPICS[made.classes[y]]) for text, y in made) >= 8


@slow
def test_a_keywords_release_from_an_earlier_version_still_gives_texts(cli, echo):
    assert cli("verify", FIXTURES / "keywords-release-1").status == 0
    more = privateset.synthesise(FIXTURES / "keywords-release-1", 4, endpoint=echo)
    assert all(any(word in text for word in TOPICS[more.classes[y]]) for text, y in more)


@by_record_and_person
def test_the_counts_and_the_features_equal_loops_over_the_records(owner, micro_batch_size):
    texts = ["Top up, top UP!", "up we go", "nothing", "the top card"] * 3
    records = replace(random_records(12, owner), texts=texts)
    records, people = replace(records, x=records.x.flatten(1)), owners(records)
    # A phrase is not counted, and a word once a text.
    bags = torch.tensor([[0, 2**-0.5, 0, 2**-0.5], [0, 0, 0, 1], [0, 0, 0, 0], [2**-0.5, 2**-0.5, 0, 0]] * 3)
    for query, rows in (
        (profiles.counts_query([], ["card", "top", "top up", "up"], 3, Screen()), bags),
        (profiles.features_query(64, 3), records.x),
    ):
        placed = [
            torch.eye(3)[y].outer(row) / math.sqrt(people.count(p))
            for y, row, p in zip(records.y, rows, people, strict=True)
        ]
        assert_close(
            noiseless(records, replace(query, micro_batch_size=micro_batch_size))[0], slow_sum(placed, people, 1.0)
        )


def test_words_are_read_alike_however_they_are_typed():
    assert terms.content_words("I CAN’T pay my Ｆee: £20, fee_2, 3D-café") == ["can't", "pay", "fee", "3d", "café"]


@slow
@pytest.mark.parametrize("fault", [None, *FAULTS, "no threshold"])
def test_the_audit_passes_and_sees_a_planted_fault(source, monkeypatch, fault):
    monkeypatch.setattr(one_run, "Source", lambda: SeededSource(1))
    if fault == "no clipping":  # Rows of length 1 need none, so the canaries' are stretched.
        monkeypatch.setattr(profiles, "_by_class", lambda batch, rows, own=profiles._by_class: own(batch, 100 * rows))
    if fault == "no threshold":
        passing = one_run.PrivateData._keys_above_threshold
        monkeypatch.setattr(
            one_run.PrivateData,
            "_keys_above_threshold",
            lambda private_data, q, e, c: passing(private_data, q, replace(e, threshold=0), c),
        )
    with planted(fault if fault in FAULTS else None):
        assert one_run.audit("keywords", 1).verdict == ("failed" if fault else "passed")


@pytest.mark.parametrize(
    ("text", "passes"),
    [
        ("I passed the class assessment in Scunthorpe.", True),
        ("The annex paid 3 < 4.", True),
        ("Annette paid.", False),  # A name is withheld without being listed.
        ("Dear [Name], hello.", False),
        ("Call <phone> or {email}.", False),
        ("My card ends in XXXX.", False),
        ("What the FUCK happened?", False),
        ("It was Ann’s card.", False),
        ("At St.  Mary hospital.", False),
    ],
)
def test_the_screen(text, passes):
    assert Screen(["ann", "st mary"]).passes(text) == passes


@pytest.mark.parametrize(
    ("reply_", "kept"),
    [
        ("It came. Then we all went down to the", "It came."),
        ("Why? I paid $3.50 to Dr. Lee and", "Why?"),
        ("I met Mr. J. Lee at", None),
    ],
)
def test_a_cut_reply_keeps_its_whole_sentences(reply_, kept):
    found = tidy(reply_, cut=True)
    assert (None if isinstance(found, Fragment) else found) == kept


@slow
@pytest.mark.parametrize("method", ["evolve", "keywords"])
def test_no_writer_releases_a_cut_text_a_placeholder_or_a_screened_word(desk, tiny_encoder, method):
    bad = [
        reply("The fee was so very", "length"),
        reply("Dear [Name], the fee."),
        reply("The fee is shit."),
        reply("The fee of Okonkwo."),
    ]
    with serving(lambda request, n: bad[n // 2 % 4] if n % 2 == 0 else any_ticket(request, n)) as server:
        given = {"rounds": 1} if method == "evolve" else {}
        made = privateset.generate(
            desk,
            8,
            method=method,
            samples=6,
            endpoint=server.url,
            encoder=tiny_encoder,
            block=["okonkwo"],
            about="notes",
            **given,
        )
    assert len(made) == 6
    assert made.warnings == []
    assert {text.split()[3] for text in made.texts} <= {
        "wonderful",
        "excellent",
        "lovely",
        "terrible",
        "awful",
        "dreadful",
    }


def test_evolve_needs_no_label_in_its_prompt_and_never_shows_a_code():
    codes, words = Labelling({"label": ["Q01", "7"]}), Labelling({"label": ["card_fee", "late"]})
    assert class_prompts("Write a note.", words, needs_labels=False) == ["Write a note."] * 2
    assert class_prompts(None, codes, "bank notes.", False) == ["Write one short example of: bank notes."] * 2
    assert (
        class_prompts(None, words, "notes", False)[0] == "Write one short example of: notes. It has the label card fee."
    )


@slow
def test_the_public_words_of_distill_are_ordinary():
    words = set(ordinary_words(TextEncoder(ENCODER, CPU), Screen(["window"])))
    assert not words & {
        "muslims",
        "catholic",
        "suicide",
        "chemotherapy",
        "tumor",
        "bitch",
        "homosexual",
        "murdered",
        "window",
        "peter",
    }
    assert words >= {"payment", "late", "table", "wonderful", "question"}


@slow
def test_distill_prefers_the_found_words_and_says_that_the_others_are_no_evidence(jargon, shallow, few_words, source):
    made = privateset.distill(jargon, 8, model=shallow, spc=2, steps=20, tokens=4, block=["okonkwo"])
    found, words = set(made.recipe["settings"]["terms"]), " ".join(made.texts).split()
    assert "zorblax" in found
    assert found & {"okonkwo", "shit", "qwyjibo"} == set()
    assert sum(word in found for word in words) > len(words) / 2
    assert "no evidence" in made.warnings[-1]
