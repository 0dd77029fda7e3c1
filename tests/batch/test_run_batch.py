import asyncio
import errno
import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest.mock import Mock

import pytest

from culet.batch.runner import open_batch
from culet.bench import batch as batch_bench
from culet.bench.workloads import Load, Workload
from culet.checkpoint.generation import GenerationDefaults
from culet.cli.main import main
from culet.config.engine import EngineConfig
from culet.config.media import MediaConfig
from culet.engine.messages import Ready, Setup
from culet.scheduler.step import Limits
from culet.server.service import Service
from culet.text.media.loader import MediaLoader
from tests.server.harness import PATIENCE_SECONDS
from tests.server.scripted import ARGUMENTS, CALLING, STOP_IDS, TIDE_SCHEMA, ScriptedEngine

CHAT = "/v1/chat/completions"
FAILING = ("", {"error": "The logits are not finite."})


class Engine(ScriptedEngine):
    outage, most_open = None, 0

    def add(self, requests, inbox):
        super().add(requests, inbox)
        self.most_open = max(self.most_open, len(self.running))

    async def stats(self):
        return [{"up": 1, "warm": 1}]

    async def close(self):
        pass


@pytest.fixture
def engine(gemma_tokenizer, monkeypatch):
    engine = Engine(gemma_tokenizer)

    async def start(*_, **__):
        ready = Ready(Limits(2048, 2, 64), 262_144, Setup("Script", "bf16", None))
        media = MediaLoader(MediaConfig(), EngineConfig("scripted"))
        return Service(engine, ready, gemma_tokenizer, media, GenerationDefaults(stop_token_ids=STOP_IDS), seed=0)

    monkeypatch.setattr(Service, "start", start)
    return engine


@pytest.fixture(autouse=True)
def models(tmp_path_factory, monkeypatch):
    """The working folder, with the models that the tests name."""
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("models"))
    for name in "gemma", "other":
        (folder / name).mkdir()
        (folder / name / "config.json").write_text("{}")
    return folder


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def line(custom_id, url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": f"Café {custom_id}"}]} | body if url == CHAT else body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def run(files, lines=None, *flags):
    if lines is not None:
        files[0].write_text("".join(f"{each}\n" for each in lines))
    return main(["run-batch", "-i", str(files[0]), "-o", str(files[1]), "--model", "gemma", *flags])


def results(files):
    return list(map(json.loads, files[1].read_bytes().splitlines()))


def test_each_dialect_is_answered_in_the_inputs_order(engine, files):
    engine.scripts += [CALLING, "One, two. Three.<turn|>", "A b c d e f.<turn|>", "B.<turn|>", "Hi.<turn|>"]
    tools = [{"type": "function", "function": {"name": "tide", "parameters": TIDE_SCHEMA}}]
    lines = [
        line("call", tools=tools, model="gemma"),
        line("stop", stop=" Three"),
        line(3, "/v1/completions", prompt="Say", n=2, logprobs=1),
        line("response", "/v1/responses", input="Hello"),
    ]
    assert run(files, lines) == 0
    assert [(each["custom_id"], each["response"]["status_code"], each["error"]) for each in results(files)] == [
        (custom_id, 200, None) for custom_id in ("call", "stop", 3, "response")
    ]
    call, stop, completion, response = (each["response"]["body"] for each in results(files))
    message = call["choices"][0]["message"]
    assert (message["reasoning"].strip(), message["content"]) == ("I need the table.", "Let me look.")
    assert [json.loads(each["function"]["arguments"]) for each in message["tool_calls"]] == ARGUMENTS
    assert stop["choices"][0]["message"]["content"] == "One, two."
    assert [choice["text"] for choice in completion["choices"]] == ["A b c d e f.", "B."]
    assert "".join(completion["choices"][0]["logprobs"]["tokens"]) == "A b c d e f.<turn|>"
    assert response["output"][0]["content"][0]["text"] == "Hi."


def test_a_bad_line_gets_its_own_error(engine, files):
    cases = [
        (line("first"), "first", 200, ""),
        (line("first"), "first", 400, "Line 2 repeats the custom_id of line 1"),
        (line("first"), "first", 400, "Line 3 repeats the custom_id of line 1"),
        (line("torn")[:-9], None, 400, "Line 4 is not valid JSON"),
        (line(None), None, 400, "custom_id is an integer or a non-empty string"),
        ("[1]", None, 400, "Line 6 is not a request"),
        ("[" * 100_000, None, 400, "Line 7 is not a request"),
        ('{"custom_id": "bare", "url": "/v1/completions"}', "bare", 400, "its body must be an object"),
        (line("get").replace("POST", "GET"), "get", 400, "its method must be POST"),
        (line("embed", "/v1/embeddings", input="a"), "embed", 400, "url must be one of"),
        (line("nan", temperature=float("nan")), "nan", 400, "temperature is not valid"),
        (line("bytes").replace("é", "\udce9"), "bytes", 400, "bytes that are not UTF-8"),
        (line("stream", stream=True), "stream", 400, "cannot be streamed"),
        (line("model", model="other"), "model", 404, "--served-model-name"),
        (line("long", "/v1/completions", prompt=[5] * 3000), "long", 400, "prompt is too long"),
        (line("last"), "last", 200, ""),
    ]
    files[0].write_text("\n".join(case[0] for case in cases), errors="surrogateescape")
    assert run(files) == 0
    for result, (_, custom_id, status, message) in zip(results(files), cases, strict=True):
        assert (result["custom_id"], result["response"]["status_code"]) == (custom_id, status)
        assert message in result["error"]["message"] if message else result["error"] is None
    whole = files[1].read_bytes()
    assert (run(files), files[1].read_bytes(), len(engine.requests)) == (0, whole, 2)


@pytest.mark.parametrize(("encoding", "ending"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", " \r")])
def test_a_file_saved_another_way_is_the_same_input(engine, files, encoding, ending):
    lines = [line("a\u2028"), line("b")]
    run(files, lines[:1])
    files[0].write_bytes(ending.join(lines).encode(encoding))
    assert run(files) == 0
    assert [(each["custom_id"], each["error"]) for each in results(files)] == [("a\u2028", None), ("b", None)]
    assert len(engine.requests) == 2


@pytest.mark.parametrize("text", [json.dumps(json.loads(line("a")), indent=2), f"[{line('a')}]", "id,prompt\n1,Hi"])
def test_a_file_that_is_no_batch_is_refused_whole(files, capsys, text):
    assert (run(files, [text]), files[1].exists()) == (1, False)
    assert "one JSON object on each line" in capsys.readouterr().err


@pytest.mark.parametrize(("kept", "tail"), [(0, b""), (3, b""), (60, b""), (-1, b""), (0, b"\0" * 40)])
def test_a_torn_last_line_is_mended(engine, files, kept, tail):
    run(files, map(line, "abc"))
    first, _, third = files[1].read_bytes().splitlines(keepends=True)
    files[1].write_bytes(third + first[:kept] + tail)
    files[1].chmod(0o600)
    assert run(files) == 0
    assert [each["custom_id"] for each in results(files)] == list("abc")
    assert files[1].read_bytes().endswith(third) and files[1].stat().st_mode & 0o777 == 0o600
    assert len(engine.requests) == 3 + (1 if kept == -1 else 2)
    assert set(files[1].parent.iterdir()) == set(files)


def test_the_server_flags_that_vllms_batches_take_are_taken(engine, files):
    lines = [line("a", logprobs=True, priority=5), line("b", "/v1/responses", input="Hi")]
    flags = "--return-tokens-as-token-ids", "--enable-force-include-usage", "--enable-tokenizer-info-endpoint"
    assert run(files, lines, *flags) == 0
    chat, response = results(files)
    assert chat["response"]["body"]["choices"][0]["logprobs"]["content"][0]["token"].startswith("token_id:")
    assert response["error"] is None


def test_an_output_that_is_not_this_runs_is_left_alone(engine, files, capsys):
    def is_refused(reason, *arguments):
        before = files[1].read_bytes()
        return run(files, *arguments) == 1 and reason in capsys.readouterr().err and files[1].read_bytes() == before

    run(files, [line("a")])
    with files[1].open("ab") as file:
        file.write(b'{"id":"batch_req_1')
    assert is_refused("another input", [line("a", temperature=0)])
    assert is_refused("another input", [line("a")], "--model", "other")
    assert is_refused("another input", None, "--default-chat-template-kwargs", '{"enable_thinking": true}')
    assert is_refused("another input", None, "--mm-processor-kwargs", '{"max_soft_tokens": 560}')
    assert is_refused("another input", None, "--media-io-kwargs", '{"video": {"fps": 1}}')
    assert is_refused("another input", None, "--kv-cache-dtype", "fp8")
    for text in "My notes", line("a"):
        files[1].write_text(text)
        assert is_refused("is not a result")
    files[1].unlink()
    with pytest.raises(InterruptedError), open_batch(*files, ""):
        assert is_refused("Another run is writing")
        raise InterruptedError
    assert len(engine.requests) == 1


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gemma/model.safetensors", ""),
        ("gemma/chat_template.jinja", ""),
        ("own.gguf", "--model own.gguf"),
        ("own.jinja", "--chat-template own.jinja"),
        ("other/tokenizer.json", "--tokenizer other"),
        ("other/generation_config.json", "--generation-config other"),
        ("other/adapter_model.safetensors", "--lora-modules a=other --max-expert-lora-rank 0"),
    ],
)
def test_results_are_not_taken_for_those_of_a_file_that_has_changed(engine, files, models, name, flags):
    if "lora" in flags:
        (models / "other/adapter_config.json").write_text('{"r": 1, "lora_alpha": 1}')
    statuses = []
    for text in "{{ old }}", "{{ old }}", "{{ newer }}":
        (models / name).write_text(text)
        statuses.append(run(files, [line("a")], *flags.split()))
    assert (statuses, len(engine.requests)) == ([0, 0, 1], 1)


def test_a_hub_model_resumes_only_at_the_same_commit(engine, files, models, monkeypatch):
    monkeypatch.setattr("culet.checkpoint.hub._fetch", lambda *_: models / "gemma")
    statuses = []
    for main_commit, flags in ("a" * 40, []), ("b" * 40, []), ("b" * 40, ["--revision", "a" * 40]):
        monkeypatch.setattr("culet.checkpoint.hub._ask", lambda *_, commit=main_commit: commit)
        statuses.append(run(files, [line("a")], "--model", "org/gemma", *flags))
    assert statuses == [0, 1, 0]


def test_lines_that_share_a_prefix_run_together_and_few_at_a_time(engine, files, gemma_tokenizer):
    prompts = [f"{book * 300}{chapter * 300}{question}" for question in "12" for chapter in "xy" for book in "ba"]
    engine.scripts += ["Word " * 99] * len(prompts)
    run(files, [line(index, "/v1/completions", prompt=prompt) for index, prompt in enumerate(prompts)])
    ran = [gemma_tokenizer.decode(request.prompt[1:]) for request in engine.requests]
    assert "".join(prompt[0] for prompt in ran) == "bbbbaaaa"
    assert [prompt[:-1] for prompt in ran[::2]] == [prompt[:-1] for prompt in ran[1::2]]
    assert [each["custom_id"] for each in results(files)] == list(range(8))
    assert engine.most_open == 4


def test_an_engines_failure_is_tried_again_before_it_is_the_lines(engine, files):
    engine.scripts += [FAILING, "Hi.<turn|>", FAILING, FAILING]
    assert run(files, map(line, "abc"), "--max-inflight", "1") == 0
    assert [each["response"]["status_code"] for each in results(files)] == [200, 500, 200]


def test_an_engine_that_stays_dead_leaves_its_lines_for_the_next_run(engine, files, capsys):
    def add(requests, inbox):
        engine.outage = "The engine has failed." if engine.requests else None
        Engine.add(engine, requests, inbox)

    engine.scripts, engine.add, engine.wait_ended = ["Hi.<turn|>", FAILING], add, lambda: asyncio.sleep(0)
    assert run(files, map(line, "abc"), "--max-inflight", "1") == 1
    assert "The engine has failed. Run the same command again" in capsys.readouterr().err
    assert [each["custom_id"] for each in results(files)] == ["a"]


def test_a_full_disk_ends_the_run_with_its_reason(engine, files, capsys, monkeypatch):
    monkeypatch.setattr("culet.batch.results.Results.write", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    assert run(files, map(line, "abc")) == 1
    assert "Cannot write the results: [Errno 28] No space left" in capsys.readouterr().err


def test_urls_are_fetched_and_uploaded_to_and_a_failed_upload_resumes(engine, tmp_path, capsys, monkeypatch):
    uploads = []

    class Store(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(line("a").encode())

        def do_PUT(self):
            uploads.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200 if self.path.endswith("?key=new%2F") else 403)
            self.end_headers()

        log_message = Mock()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Store) as store:
        threading.Thread(target=store.serve_forever, args=[0.01], daemon=True).start()
        url, flags = f"http://127.0.0.1:{store.server_port}", ("--output-tmp-dir", str(tmp_path))
        private = url.replace("//", "//me:password@")
        statuses = [run((f"{url}/in", f"{private}/out?key={key}"), None, *flags) for key in ("old", "new%2F")]
        store.shutdown()
    assert f"Cannot PUT {url}/out: HTTP 403" in capsys.readouterr().err
    assert (statuses, len(engine.requests), list(tmp_path.iterdir())) == ([1, 0], 1, [])
    assert json.loads(uploads[1])["custom_id"] == "a"


def test_the_benchmark_runs_every_reply_to_its_length(engine, monkeypatch):
    monkeypatch.setattr(batch_bench, "_SHAPE", Workload("", Load([(20, 1)], 1), Load([(20, 2), (30, 1)], 2), None))
    _, figures = asyncio.run(batch_bench.measure_batch(EngineConfig("gemma")))
    assert figures["batch_chat128"] > 0
    assert [(len(each.prompt), each.max_tokens) for each in engine.requests] == [(20, 1), (20, 2), (30, 1)]


def test_a_killed_run_resumes_with_each_result_once(small_e4b, files):
    files[0].write_text("\n".join(line(index, max_tokens=3, ignore_eos=True) for index in range(60)))
    flags = f"-i {files[0]} -o {files[1]} --load-format dummy --device cpu --max-num-seqs 2 --max-model-len 64"
    with subprocess.Popen([sys.executable, "-m", "culet", "run-batch", str(small_e4b), *flags.split()]) as process:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not (files[1].exists() and b"\n" in files[1].read_bytes()):
            assert time.monotonic() < deadline and process.poll() is None
            time.sleep(0.002)
        process.kill()
    before = files[1].read_bytes().split(b"\n")[:-1]
    assert process.returncode == -signal.SIGKILL and 0 < len(before) < 60
    assert main(["run-batch", str(small_e4b), *flags.split()]) == 0
    counts = [(each["custom_id"], each["response"]["body"]["usage"]["completion_tokens"]) for each in results(files)]
    assert counts == [(index, 3) for index in range(60)]
    assert set(before) < set(files[1].read_bytes().splitlines())
