"""People's names stay out of released text, and the words of work stay in."""

import re

import pytest

import privateset
from privateset.methods.text.screen import Screen
from privateset.methods.text.tuning import TunedModel
from privateset.models.endpoint import KEY, Endpoint
from privateset.models.writing import Prompt
from tests.support.data import contents
from tests.support.tickets import reply, serving, tickets


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("Please call Ondrith Maplethwack today", ["Ondrith", "Maplethwack"]),
        ("ONDRITH MAPLETHWACK cannot log in", ["ONDRITH", "MAPLETHWACK"]),
        ("i sent it to john smith on friday", ["john", "smith"]),
        ("Mark Brown's card is lost", ["Mark", "Brown"]),
        ("Seen by Dr. Zorblax for asthma", ["Zorblax"]),
        ("my name is ondrith maplethwack", ["ondrith", "maplethwack"]),
        ("Ask Ingrid van Thorvaldsk or Aoife O'Brien", ["Ingrid", "Thorvaldsk", "Aoife", "O'Brien"]),
        ("José Nuñez wrote from jose.nunez@example.com", ["José", "Nuñez", "jose", "nunez"]),
        ("Will my Apple Pay top up work in France in April?", []),
        ("SEPA transfer in gbp to my Revolut IBAN", []),
        ("metformin and apixaban for atrial tachycardia", []),
        ("Please mark the bill as paid", []),
    ],
)
def test_names_are_found_and_jargon_is_not(text, names):
    assert Screen().names_in(text) == names


@pytest.mark.parametrize(
    "text",
    ["Lesion on the vulva", "Sex: female, age 40", "Dose <5 mg and >2 mg", "Glucose 90 [mg/dL]", "Karyotype 47,XXX"],
)
def test_clinical_text_passes(text):
    assert Screen().passes(text)


def test_the_holder_is_told_what_was_dropped_but_for_the_blocked_words():
    screen = Screen(["Zebraquartz"])
    texts = ["Dear [Name], hello", "Call <your name>", "This is shit", "Ask Jennifer", "Hi zebraquartz", "Fine"]
    assert list(filter(screen.passes, texts)) == ["Fine"]
    summary = screen.summary()
    for line in ("2 with a placeholder", "1 with an offensive word", "1 with a name, such as 'Ask Jennifer'"):
        assert line in summary
    assert "1 with a word of --block" in summary
    assert "zebraquartz" not in summary


def test_block_wins_over_allow_and_takes_each_word_of_a_name():
    screen = Screen(["Zoë of Maplethwack"], ["Jennifer", "zoe", "shit"])
    texts = ["jennifer", "shit", "of", "zoe", "MAPLETHWACK's"]
    assert list(map(screen.passes, texts)) == [True, True, True, False, False]


def test_a_blocked_name_that_a_class_would_publish_is_refused():
    with pytest.raises(privateset.InputError, match="would publish"):
        Screen(["Jane Doe"], public=["jane_doe"])


@pytest.mark.parametrize(
    ("name", "given", "released"),
    [
        ("Ondrith Maplethwack", {}, False),
        ("jennifer kowalski", {}, False),
        ("ondrith maplethwack", {"block": ["Ondrith Maplethwack"]}, False),
        ("Ondrith Maplethwack", {"allow": ["Ondrith Maplethwack"]}, True),
    ],
)
def test_a_name_in_a_hundred_records_is_in_no_file_and_jargon_is(tmp_path, tiny_encoder, echo, name, given, released):
    rows = tickets(400)
    texts = [f"{text} for {name} by sepa" if n < 100 else text for n, (text, *_) in enumerate(rows)]
    given |= {"method": "keywords", "endpoint": echo, "encoder": tiny_encoder, "samples": 6, "progress": False}
    made = privateset.generate((texts, [row[1] for row in rows]), 8, out=tmp_path / "release", **given)
    everything = b" ".join(contents(tmp_path / "release").values()).lower() + " ".join(made.texts).lower().encode()
    assert [word.encode() in everything for word in name.lower().split()] == [released] * 2
    assert "sepa" in made.recipe["settings"]["terms"]
    more = privateset.synthesise(made, 2, endpoint=echo, model="another", encoder=tiny_encoder, progress=False)
    assert more.recipe["settings"]["terms"] == made.recipe["settings"]["terms"]
    assert more.statement.public["models"] == ["another", "tiny-encoder"]


def test_finetune_stops_if_no_text_is_fit_and_can_be_resumed(cli, desk, tiny_methods, tmp_path, monkeypatch):
    command = [
        tiny_methods["finetune"][0],
        desk,
        *tiny_methods["finetune"][1:],
        "--eps",
        8,
        "--out",
        tmp_path / "release",
    ]
    (tmp_path / "block.txt").write_text("zebraquartz\n")
    monkeypatch.setattr(TunedModel, "write", lambda _, labels: ["It is Zebraquartz."] * len(labels))
    stopped = cli(*command, "--block", tmp_path / "block.txt")
    assert stopped.status == 3
    assert "--resume" in stopped.err
    assert not (tmp_path / "release").exists()
    assert cli(*command, "--resume").status == 0
    assert set(privateset.load(tmp_path / "release").texts) == {"It is Zebraquartz."}


GOOD = "My parcel is late."


def limit_of(request):
    return request.get("max_tokens") or request["max_completion_tokens"]


def with_message(finish="stop", **message):
    return 200, {"choices": [{"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish}]}


def written(answer):
    with serving(answer) as server:
        endpoint = Endpoint(server.url, "model", 10)
        return [endpoint.write([Prompt("Write.", 32)], 0.7)[0] for _ in range(2)], len(server.requests)


@pytest.mark.parametrize(
    "answer",
    [
        reply("I'm sorry, but I can't assist with that request."),
        reply("I cannot generate that kind of content."),
        reply("The patient was given the", "content_filter"),
        reply("Okay, the user wants a short text. Let me think about", "length"),
        with_message(content="No.", refusal="No."),
    ],
)
def test_a_reply_that_is_no_text_is_empty_and_so_is_asked_for_again(answer):
    assert written(lambda *_: answer)[0] == ["", ""]


def test_a_customers_apology_is_a_text():
    text = "I'm sorry, but I can't create an account or provide my ID."
    assert written(lambda *_: reply(text))[0] == [text, text]


@pytest.mark.parametrize(
    "answer",
    [
        lambda request, _: reply(f"Hm. Yes.</think>{GOOD}") if limit_of(request) > 300 else reply("Hm. Yes.", "length"),
        lambda request, _: reply(GOOD) if limit_of(request) > 300 else reply(None, "length"),
        lambda request, _: (400, {"error": {"message": "No temperature"}}) if "temperature" in request else reply(GOOD),
    ],
    ids=["reasons aloud", "reasons in hidden tokens", "takes no temperature"],
)
def test_a_model_with_needs_of_its_own_writes_and_they_are_learnt_once(answer):
    assert written(answer) == ([GOOD, GOOD], 3)


def test_an_answer_in_parts_is_joined_without_its_reasoning():
    parts = [{"type": "thinking", "thinking": "Hm."}, *({"type": "text", "text": t} for t in re.split("( )", GOOD))]
    assert written(lambda *_: with_message(content=parts))[0] == [GOOD, GOOD]


@pytest.mark.parametrize(
    ("url", "sent"),
    [("http://localhost:1/v1", True), ("https://model.invalid/v1", True), ("http://model.invalid/v1", False)],
)
def test_no_key_goes_over_plain_http_to_another_host(monkeypatch, url, sent):
    """No call is made."""
    monkeypatch.setenv(KEY, "secret")
    assert (Endpoint(url, "model", 10)._client.api_key == "secret") == sent
