"""Keys, CORS, metrics, the tokenizer's routes, and what every dialect does with a bad or departed client."""

import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from tests.server.harness import PATIENCE_SECONDS
from tests.server.scripted import MODEL, TIDE_SCHEMA, ScriptedServer

HI = [{"role": "user", "content": "Hi"}]
PLAIN = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi", "max_tokens": 99},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI},
}
PAGE = "https://page.example"


@pytest.fixture(scope="module")
def guarded(gemma_tokenizer):
    cors = {"allowed_origins": (PAGE,), "allowed_methods": ("POST",), "allowed_headers": ("Authorization",)}
    with ScriptedServer(gemma_tokenizer, ("other", "secret"), allow_credentials=True, **cors) as server:
        yield server


def exchange(server, path, body=None, method=None, **headers):
    with server.open(
        path, body, {name.replace("_", "-"): value for name, value in headers.items()}, method
    ) as response:
        response.read()
        return response


def test_the_key_guards_every_route_but_health_and_the_page(guarded):
    for path in (*PLAIN, "/v1/messages/count_tokens", "/tokenize", "/detokenize", "/metrics", "/version", "/v1/models"):
        assert guarded.fetch(path)[0] == 401
    assert guarded.fetch("/v1/messages")[1]["error"]["type"] == "authentication_error"
    assert exchange(guarded, "/health").status == 200
    assert exchange(guarded, "/").status == 200
    offers = [{"Authorization": "bearer secret"}, {"x_api_key": "secret"}, {"x_api_key": "secre"}, {"x_api_key": "é"}]
    assert [exchange(guarded, "/version", **offer).status for offer in offers] == [200, 200, 401, 401]


def test_a_browser_is_told_what_it_may_send(guarded, scripted):
    def ask(server, origin=PAGE, method="POST", headers="authorization, content-type"):
        asked = {"Access_Control_Request_Method": method, "Access_Control_Request_Headers": headers}
        return exchange(server, "/v1/completions", method="OPTIONS", Origin=origin, **asked)

    allowed = ask(guarded).headers
    assert (allowed["Access-Control-Allow-Origin"], allowed["Access-Control-Allow-Credentials"]) == (PAGE, "true")
    assert allowed["Access-Control-Allow-Headers"] == "authorization, content-type"
    for refused in ({"origin": "https://other.example"}, {"method": "PUT"}, {"headers": "x-other"}):
        assert (ask(guarded, **refused).status, ask(scripted, **refused).status) == (400, 200)
    assert "Access-Control-Allow-Origin" not in exchange(guarded, "/health", Origin="https://other.example").headers
    for body in (b'{"prompt": "Hi", "stream": true}', b"broken"):
        assert exchange(scripted, "/v1/completions", body, Origin=PAGE).headers["Access-Control-Allow-Origin"] == "*"


def test_metrics_have_vllms_names(scripted):
    def scrape():
        with scripted.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        samples = [sample for family in families for sample in family.samples]
        assert {sample.labels["model_name"] for sample in samples} == {MODEL}
        return {
            (name, labels.get("finished_reason") or labels.get("position")): value
            for name, labels, value, *_ in samples
        }

    before = scrape()
    scripted.post("/v1/messages", messages=HI)
    scripted.engine.counters = {"running": 2, "prefix_cache_hits": 32, "accepted_tokens": 7, "accepted_tokens_at_1": 5}
    growth = {key: value - before.get(key, 0) for key, value in scrape().items()}
    assert (
        growth.items()
        >= {
            ("vllm:num_requests_running", None): 2,
            ("vllm:prefix_cache_hits_total", None): 32,
            ("vllm:spec_decode_num_accepted_tokens_total", None): 7,
            ("vllm:spec_decode_num_accepted_tokens_per_pos_total", "0"): 5,
            ("vllm:request_success_total", "stop"): 1,
            ("vllm:time_to_first_token_seconds_count", None): 1,
            ("vllm:request_generation_tokens_sum", None): 3,
        }.items()
    )


def test_text_goes_to_tokens_and_back(scripted):
    _, plain = scripted.post("/tokenize", prompt="Hi", return_token_strs=True)
    assert plain == {"count": 2, "max_model_len": 2048, "tokens": [2, 10979], "token_strs": ["<bos>", "Hi"]}
    assert scripted.post("/tokenize", prompt="Hi", add_special_tokens=False)[1]["tokens"] == [10979]
    tokens = scripted.post("/tokenize", messages=HI)[1]["tokens"]
    assert scripted.post("/detokenize", tokens=tokens)[1] == {"prompt": "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"}
    assert scripted.post("/detokenize", tokens=[-1])[1]["error"]["param"] == "tokens"


@pytest.mark.parametrize("path", PLAIN)
def test_a_client_that_leaves_has_all_its_replies_cancelled(scripted, path):
    scripted.say("Never ending", "Nor this")
    with scripted.open(
        path, json.dumps(PLAIN[path] | {"stream": True, "n": 1 + path.endswith("completions")}).encode()
    ) as response:
        response.readline()
        assert scripted.engine.running
    deadline = time.monotonic() + PATIENCE_SECONDS
    while scripted.engine.running and time.monotonic() < deadline:
        time.sleep(0.005)
    assert not scripted.engine.running


FUNCTION = {"name": "f", "description": "F.", "parameters": TIDE_SCHEMA, "strict": True}
TEXT = [{"type": "text", "text": "Hi"}]
SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 5, "stream": False, "cache_salt": "s", "model": MODEL}
FORMAT = {"type": "json_schema", "schema": TIDE_SCHEMA, "json_schema": {"schema": TIDE_SCHEMA}}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": "Hm", "reasoning": "Hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "name": "f", "content": "1"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [CALL]}},
    "chat_template_kwargs": {"enable_thinking": True},
    "continue_final_message": False,
}
MESSAGES = {
    "system": TEXT,
    "messages": [
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": TEXT}]},
    ],
    "tools": [{"name": "f", "input_schema": TIDE_SCHEMA}],
    "tool_choice": {"type": "tool", "name": "f"},
    "thinking": {"type": "enabled", "budget_tokens": 9},
    "output_config": {"format": FORMAT},
}
RICH = {
    "/v1/chat/completions": CHAT
    | SAMPLING
    | {"response_format": FORMAT, "n": 1, "logit_bias": {"5": 1}, "stop": ["x"]},
    "/v1/completions": SAMPLING
    | {"prompt": [[2, 5]], "echo": True, "structured_outputs": {"choice": ["a"]}, "seed": 1},
    "/v1/messages": MESSAGES | SAMPLING | {"max_tokens": 9, "stop_sequences": ["x"]},
    "/v1/responses": SAMPLING
    | {
        "input": [
            {"role": "user", "content": TEXT},
            {"type": "reasoning", "summary": [], "encrypted_content": "culet:SGk="},
            {"type": "function_call", "call_id": "a", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "a", "output": TEXT},
        ],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", **FUNCTION}]}],
        "tool_choice": {"type": "function", "name": "f", "namespace": "n"},
        "text": {"format": FORMAT},
        "reasoning": {"effort": "low"},
    },
    "/v1/messages/count_tokens": MESSAGES,
    "/tokenize": CHAT,
    "/detokenize": {"tokens": [2, 5]},
}
ODD = [None, True, 0, -1, 2**64, 1e-40, 1e308, "", "é<turn|>\0", [], [None], [[]], {}, {"type": []}, {"$ref": "#"}]


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, child in children for place in [(*path, key), *places(child, (*path, key))]]


def with_value(body, place, value):
    body = holder = json.loads(json.dumps(body))
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    return body


@pytest.mark.parametrize("path", RICH)
def test_no_odd_value_anywhere_in_a_body_is_a_500(scripted, path):
    assert scripted.post(path, **RICH[path])[0] == 200

    @settings(max_examples=150, derandomize=True, deadline=None)
    @given(st.sampled_from(places(RICH[path])), st.sampled_from(ODD))
    def check(place, value):
        with scripted.open(path, json.dumps(with_value(RICH[path], place, value)).encode()) as response:
            assert response.status in (200, 400, 404), response.read()

    check()
