import json
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from culet.bench.client import Ask, Endpoint, Outcome, Reply, run_load
from culet.bench.plot import tokens_by
from culet.bench.summary import summarise
from culet.cli.main import main
from tests.bench.mock_server import delta, event, mock_server, usage

GOOD = [delta(role="assistant"), delta(content="é"), delta(content="b"), usage(5, 2), b"data: [DONE]\n\n"]


def load(answer, prompts=("Hi",), concurrency=1, **options):
    with mock_server(answer) as server:
        return run_load(Endpoint(server.url, "m"), [Ask(prompt, 8) for prompt in prompts], concurrency, **options)


def test_the_command_sends_the_published_request_and_reports_in_every_form(tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("one\nbad\nthree\nunsent\n")
    with mock_server(lambda body: 429 if body["messages"][0]["content"] == "bad" else GOOD) as server:
        flags = f"--base-url {server.url}/v1/ --model $m$ --api-key k --num-prompts 3 --concurrency 1"
        files = f"--dataset {tmp_path}/prompts.txt --json {tmp_path}/out.json --plot {tmp_path}/out.png"
        assert main(["bench", "serve", *flags.split(), *files.split()]) == 0

    assert {(seen.path, seen.key) for seen in server.seen} == {("/v1/chat/completions", "Bearer k")}
    assert server.seen[0].body == {
        "model": "$m$",
        "messages": [{"role": "user", "content": "one"}],
        "temperature": 0,
        "max_tokens": 256,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    report = json.loads((tmp_path / "out.json").read_text())
    assert [report[key] for key in ("requests", "errors", "prompt_tokens", "completion_tokens")] == [2, 1, 10, 4]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    table = capsys.readouterr().out
    assert f"{report['requests_per_s']:,.2f}" in table
    assert "HTTP 429:  [2J[bold]Refused" in table  # The server's words are neither escape codes nor markup.


def test_the_figures_follow_their_definitions():
    outcome = Outcome(4.0, [Reply(0, 1, 3, 10, 5, ""), Reply(1, 1.5, 1.5, 30, 1, "")], ["a", "b", "b"])
    summary = summarise(outcome)
    assert (summary.requests_per_s, summary.prompt_tokens_per_s, summary.completion_tokens_per_s) == (0.5, 10, 1.5)
    assert summary.ttft_ms == {"mean": 750, "median": 750, "p90": 950, "p99": 995, "max": 1000}
    assert summary.tpot_ms["max"] == summary.tpot_ms["mean"] == 500  # A reply of one token has no later ones.
    assert list(summary.error_messages.items()) == [("b", 2), ("a", 1)]
    assert tokens_by(np.array([0.0, 2, 4]), outcome).tolist() == [0, 3.5, 6]


def test_a_stream_may_be_cut_anywhere_and_spelled_in_any_legal_way():
    stream = b": ping\n\n" + b"".join(GOOD).replace(b"data: ", b"data:").replace(b"\n", b"\r\n")
    (reply,) = load(lambda body: [bytes([byte]) for byte in stream]).replies
    assert (reply.content, reply.prompt_tokens, reply.completion_tokens) == ("éb", 5, 2)


@pytest.mark.parametrize("field", ["content", "reasoning", "reasoning_content"])
def test_the_first_token_is_the_first_text_and_not_the_role(field):
    def answer(body):
        yield delta(role="assistant", content="")
        time.sleep(0.05)
        yield delta(**{field: "a"}) + usage(1, 1)

    (reply,) = load(answer).replies
    assert reply.first_token_s - reply.sent_s >= 0.05


@pytest.mark.parametrize(
    ("stream", "complaint"),
    [(GOOD[:3], "no usage"), ([event(error={"message": "Died"})], "Died"), ([b"data: {]\n\n"], "JSON")],
)
def test_a_reply_that_cannot_be_counted_is_an_error(stream, complaint):
    outcome = load(lambda body: stream)
    assert outcome.replies == []
    assert complaint in outcome.errors[0]


def test_as_many_requests_as_asked_are_open_at_once():
    together = threading.Barrier(3, timeout=30)

    def answer(body):
        together.wait()
        return GOOD

    replies = load(answer, ["Hi"] * 6, concurrency=3).replies
    assert len(replies) == 6
    assert sorted(reply.sent_s for reply in replies)[3] >= min(reply.last_token_s for reply in replies)


def test_a_request_in_flight_at_the_time_limit_counts_and_is_the_last(monkeypatch):
    bodies = []  # The clock moves a second with each that arrives.
    monkeypatch.setattr("culet.bench.client.time", SimpleNamespace(perf_counter=lambda: len(bodies)))
    outcome = load(lambda body: bodies.append(body) or GOOD, ["Hi"] * 5, max_seconds=0.5)
    assert (len(outcome.replies), outcome.errors) == (1, [])


@pytest.mark.parametrize(
    ("flags", "complaint", "num_sent"),
    [([], "succeeded: HTTP 404", 1), (["--json", "no/such.json"], "no/such.json", 0), (["--plot", "a.x"], ".png", 0)],
)
def test_a_run_that_cannot_give_figures_fails(flags, complaint, num_sent, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts").write_text("Hi")
    with mock_server(lambda body: 404) as server:
        assert main(["bench", "serve", "--base-url", server.url, "--model", "m", "--dataset", "prompts", *flags]) == 1
    assert complaint in capsys.readouterr().err
    assert len(server.seen) == num_sent
