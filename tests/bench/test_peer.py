import json
from dataclasses import replace

import pytest

from culet.bench.client import Reply
from culet.bench.peer import steady_rate
from culet.bench.workloads import Load, select_workloads
from culet.cli.main import main
from tests.bench.mock_server import event, mock_server


def run_peer(answer, path, *workloads):
    with mock_server(answer) as server:
        words = f"bench peer --base-url {server.url} --model /m/tiny --variant fp8 --gpu H100 --json {path}".split()
        return main([*words, "--server", "Other 1.2", "--launch", "other -x", "--workload", *workloads]), server.seen


def honest(body, prompt_share=1, reply_share=1, cached_tokens=1):
    counts = {
        "prompt_tokens": int(prompt_share * len(body["prompt"])),
        "completion_tokens": int(reply_share * body["max_tokens"]),
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    return [event(choices=[{"text": ""}]), event(choices=[{"text": "", "finish_reason": "length"}], usage=counts)]


def test_a_peers_figures_are_filed_with_its_version_and_launch_line(tmp_path):
    status, seen = run_peer(honest, path := tmp_path / "peer.json", "prefill256", "--ban-tokens", "7", "8")
    assert status == 0 and {each.path for each in seen} == {"/v1/completions"}
    assert {each.headers["Connection"] for each in seen} == {"close"}
    bodies = [each.body for each in seen]
    assert [(len(body["prompt"]), body["max_tokens"], body["ignore_eos"]) for body in bodies] == [(256, 1, True)] * 4
    assert len({tuple(body["prompt"]) for body in bodies}) == 4
    assert bodies[0]["logit_bias"] == {"7": -100, "8": -100} and bodies[0]["model"] == "/m/tiny"
    results = json.loads(path.read_text())
    assert results["gpu"] == "H100" and results["figures"]["fp8"]["prefill256_ms"] > 0
    origin = {"model": "tiny", "gpu": "H100", "weights": "checkpoint", "server": "Other 1.2", "launch": "other -x"}
    assert results["runs"] == {"fp8": [origin | {"banned_tokens": "7 to 8", "figures": ["prefill256_ms"]}]}


def test_requests_name_the_adapters_in_turn_from_the_first_in_each_run(tmp_path, monkeypatch):
    (chat,) = select_workloads(["chat32"])
    short = replace(chat, warm_up=Load([(4, 1)] * 2, 1), load=Load([(4, 1)] * 4, 1))
    monkeypatch.setattr("culet.cli.bench_peer.select_workloads", lambda names: [short])
    status, seen = run_peer(honest, path := tmp_path / "peer.json", "chat32", "--adapters", "a", "b", "c")
    assert status == 0 and [each.body["model"] for each in seen] == ["a", "b", "a", "b", "c", "a"]
    (run,) = json.loads(path.read_text())["runs"]["fp8"]
    assert (run["model"], run["adapters"]) == ("tiny", "a b c")


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (lambda body: 400, "HTTP 400"),
        (lambda body: honest(body, prompt_share=0.5), "read 128 of the 256"),
        (lambda body: honest(body, reply_share=0), "wrote 0 of 1"),
        (lambda body: honest(body, cached_tokens=16), "in the cache"),
        (lambda body: honest(body)[:1], "no usage"),
    ],
)
def test_a_peer_that_does_less_than_was_asked_gets_no_figure(answer, complaint, tmp_path, capsys):
    assert run_peer(answer, path := tmp_path / "peer.json", "prefill256")[0] != 0
    assert complaint in capsys.readouterr().err and not path.exists()


def test_the_steady_rate_counts_tokens_and_not_chunks_while_all_decode():
    def reply(chunks_s, num_tokens):
        return Reply(0, chunks_s[0], chunks_s[-1], 9, num_tokens, "", chunks_s)

    assert steady_rate([reply([1, 2, 3], 7)]) == (3, 3)
    assert steady_rate([reply([1, 2, 3, 4], 4), reply([2, 3, 4, 5, 6], 13)]) == (4, 2)
    assert steady_rate([reply([1, 2], 2), reply([3, 4], 2)]) is None
