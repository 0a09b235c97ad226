import socket
import time

import pytest

import privateset
from privateset.models import endpoint
from privateset.models.endpoint import Endpoint, EndpointError
from privateset.models.writing import Prompt
from tests.support.data import contents, table
from tests.support.tickets import HEADER, TOPICS, any_ticket, reply, serving, tickets

pytestmark = pytest.mark.slow

KEY = "sk-PLANTEDKEY"
# Each class's prompt is tried before anything is spent.
TRIAL = len(TOPICS)
ASK = [Prompt("Write.", 10)]


@pytest.fixture(autouse=True)
def _key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def evolve(cli, desk, shallow, tmp_path):
    def run(server, *flags, data=desk):
        usual = ["--endpoint", server.url, "--encoder", shallow, "--samples", 12, "--rounds", 3, *flags]
        return cli("generate", data, "--method", "evolve", "--eps", 8, "--out", tmp_path / "out", *usual)

    return run


def on_topic(coreset):
    pairs = zip(coreset.texts, coreset.y, strict=True)
    return sum(text.split()[1] in TOPICS[coreset.classes[label]] for text, label in pairs)


@pytest.mark.parametrize("variation", ["blanks", "paraphrase"])
def test_no_record_reaches_the_server_and_the_calls_are_as_announced(evolve, tmp_path, variation):
    rows = [[f"{text} zebraquartz", topic, "zebraquartz", f"zebraquartz{who}"] for text, topic, _, who in tickets(600)]
    path = tmp_path / "zebraquartz.csv"
    path.write_bytes(table([HEADER, *rows]))
    with serving() as server:
        run = evolve(server, "--variation", variation, "--unit", "seat", "--template", "About {Label} {{}}", data=path)
    assert run.status == 0, run.err
    assert "zebra" not in server.heard.lower()
    assert "makes 84 calls" in run.err
    assert len(server.requests) == TRIAL + 12 * (1 + 3 * 2)
    assert f"Bearer {KEY}" in server.heard
    assert server.requests[0]["messages"][0]["content"].startswith("About k1 {} ")
    assert ("____" if variation == "blanks" else "Rephrase") in server.heard
    written = run.out + run.err + "".join(content.decode("latin-1") for content in contents(tmp_path / "out").values())
    assert [secret for secret in (KEY, "127.0.0.1", "/srv/private") if secret in written] == []
    # The model ignores its prompt, so a third of its texts are on the topic. The votes find those.
    assert on_topic(privateset.load(tmp_path / "out")) >= 9


def test_the_older_method_resamples_and_no_rounds_cast_no_vote(evolve, cli, tmp_path):
    with serving() as server:
        assert evolve(server, "--selection", "resample").status == 0
        assert len(server.requests) == TRIAL + 12 * 3
        assert evolve(server, "--rounds", 0, "--overwrite").status == 0
    assert cli("verify", tmp_path / "out", "--json").json["epsilon"] == pytest.approx(0.03 * 8)


def test_a_server_that_fails_stops_the_run_and_resume_asks_only_for_the_rest(evolve, tmp_path, monkeypatch):
    monkeypatch.setattr(endpoint, "CONCURRENT_CALLS", 1)  # So that no call is still under way when the run stops.
    with serving(lambda request, n: any_ticket(request, n) if n <= TRIAL + 12 + 24 + 16 else (500, {})) as server:
        stopped = evolve(server)
        assert stopped.status == 3
        assert "--resume" in stopped.err
        assert "Traceback" not in stopped.err
    with serving() as moved:
        assert evolve(moved, "--resume").status == 0
    assert len(moved.requests) == TRIAL + 8 + 24
    assert privateset.load(tmp_path / "out").statement.stages[-1].branches[0][0].count == 3


@pytest.mark.parametrize(
    ("answer", "calls", "words"),
    [
        ((401, {"error": {"message": f"Bad key {KEY}"}}), 1, ["401", "OPENAI_API_KEY"]),
        ((404, {}), 1, ["404", "--model"]),
        ((429, {}), 7, ["429"]),
        ((200, b"<html>"), 1, ["format"]),
        ((200, {"other": 1}), 1, ["format"]),
        (reply(" \n"), 3, ["no text", "--template"]),
    ],
)
def test_a_server_that_never_works_is_refused_with_nothing_spent(evolve, tmp_path, answer, calls, words):
    with serving(lambda *_: answer) as server:
        run = evolve(server)
    run.refused(*words)
    assert len(server.requests) == calls
    assert KEY not in run.err
    assert list(tmp_path.iterdir()) == []


def test_several_models_need_a_choice(evolve):
    with serving(models=("one", "two")) as server:
        evolve(server).refused("one, two", "--model")
        assert evolve(server, "--model", "two", "--rounds", 0).status == 0
    assert {request["model"] for request in server.requests} == {"two"}


def test_retries_back_off_and_outlast_a_time_out():
    def answer(_, number):
        if number == 3:
            time.sleep(2)
        return (503, {}) if number < 3 else reply(f"Reply {number}.")

    with serving(answer) as server:
        assert Endpoint(server.url.removesuffix("/v1"), "m", 1).write(ASK, 1) == ["Reply 4."]
    first, second, third, _ = (request["time"] for request in server.requests)
    assert second - first > 0.3
    assert third - second > 0.7
    assert server.requests[0]["path"] == "/v1/chat/completions"


def test_a_dead_or_silent_server_is_named(monkeypatch):
    monkeypatch.setattr(endpoint, "RETRIES", 0)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(EndpointError, match="cannot be reached"):
            Endpoint(url, "m", 5).write(ASK, 1)
        ours.listen()
        with pytest.raises(EndpointError, match="--timeout"):
            Endpoint(url, "m", 0.1).write(ASK, 1)


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (reply("A whole sentence stands here. And", "length"), "A whole sentence stands here."),
        (reply("It was cut in the mid", "length"), "It was cut in the"),
        (reply('"Quoted\n\n\x1b\x00 twice\ud800"'), "Quoted twice"),
        (reply("word " * 9999), ("word " * 26).strip()),
        (reply(None, "content_filter"), ""),
        ((200, {"choices": []}), ""),
    ],
    ids=range(6),
)
def test_replies_are_tidied(answer, text):
    with serving(lambda *_: answer) as server:
        assert Endpoint(server.url, "m", 30).write(ASK, 1) == [text]


def test_a_server_may_demand_the_newer_name_of_the_limit():
    refusal = 400, {"error": {"message": "Use 'max_completion_tokens' instead."}}
    with serving(lambda request, _: refusal if "max_tokens" in request else reply("Fine.")) as server:
        assert Endpoint(server.url, "m", 30).write(ASK, 1) == ["Fine."]
    assert server.requests[-1]["max_completion_tokens"] == 11


@pytest.mark.parametrize(
    "url", ["localhost:8080", "ftp://localhost", "http://", "http://me:secret@localhost", "http://localhost:x"]
)
def test_a_bad_url_is_refused(url):
    with pytest.raises(privateset.InputError, match="--endpoint must be a URL"):
        Endpoint(url, "m", 1)


FILTERED = 400, {"error": {"code": "content_filter", "message": "The prompt was filtered."}}


def test_a_filtered_variation_keeps_its_parent_and_a_filtered_class_is_found_before_spending(evolve, tmp_path):
    def refusing(word):
        return serving(
            lambda request, n: FILTERED if word in request["messages"][0]["content"] else any_ticket(request, n)
        )

    with refusing("k3") as server:
        evolve(server, "--template", "About {label}").refused("k3", "--template")
    assert list(tmp_path.iterdir()) == []
    with refusing("Rephrase") as server:
        assert evolve(server, "--variation", "paraphrase", "--rounds", 1).status == 0
    assert len(privateset.load(tmp_path / "out")) == 12


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (f"<think>{'Let me see. ' * 99}</think>\n\nThe fee was high.", "The fee was high."),
        ("Let me see.</think>The fee was high.", "The fee was high."),
        ("<think>Let me", ""),
    ],
    ids=range(3),
)
def test_reasoning_is_left_out(content, text):
    with serving(lambda *_: reply(content)) as server:
        assert Endpoint(server.url, "m", 30).write(ASK, 1) == [text]


def test_a_release_has_neither_the_models_folders_nor_unused_settings(evolve, tmp_path):
    with serving() as server:
        assert evolve(server, "--model", "/zebraquartz/w.gguf", "--selection", "resample", "--rounds", 1).status == 0
    assert {request["model"] for request in server.requests} == {"/zebraquartz/w.gguf"}
    assert not any(b"zebraquartz" in content for content in contents(tmp_path / "out").values())
    assert "variations" not in privateset.load(tmp_path / "out").recipe["settings"]
