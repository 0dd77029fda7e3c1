"""What the official clients' own types say of the APIs, beyond what those clients insist on."""

import json

import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types import Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from pydantic import TypeAdapter

from tests.server.bodies import PLAIN, RICH
from tests.server.scripted import CALLING, MODEL, ScriptedServer

CHAT, COMPLETIONS, RESPONSES, MESSAGES = PLAIN


def streamed(server, path, **fields):
    with server.open(path, json.dumps(RICH[path] | fields | {"stream": True}).encode()) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: {")]


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatCompletion), (RESPONSES, Response), (MESSAGES, Message)])
def test_a_whole_answer_fits_the_clients_type(scripted, path, kind):
    scripted.say(CALLING)
    kind.model_validate(scripted.post(path, **PLAIN[path])[1], strict=True)


@pytest.mark.parametrize(("path", "kind"), [(CHAT, ChatCompletionChunk), (MESSAGES, RawMessageStreamEvent)])
def test_each_event_fits_the_clients_type(scripted, path, kind):
    scripted.say(CALLING)
    assert TypeAdapter(list[kind]).validate_python(streamed(scripted, path, max_tokens=99), strict=True)


def test_usage_is_null_until_the_last_chunk(scripted):
    *chunks, last = streamed(scripted, CHAT, stream_options={"include_usage": True})
    assert {chunk["usage"] for chunk in chunks} == {None} and last["usage"]["completion_tokens"]


def test_a_model_is_retrieved_by_its_name(gemma_tokenizer, monkeypatch):
    monkeypatch.setattr("tests.server.scripted.MODEL", "org/name:Q4")
    with ScriptedServer(gemma_tokenizer) as server, server.client() as client:
        assert client.models.retrieve("org/name:Q4") == client.models.list().data[0]
        Model.model_validate(server.fetch("/v1/models/org/name:Q4")[1])
        with pytest.raises(openai.NotFoundError, match="ask for"):
            client.models.retrieve(MODEL)


def test_a_base_url_without_v1_is_explained(scripted):
    status, body = scripted.post("/chat/completions", **PLAIN[CHAT])
    assert status == 404 and "ends in /v1" in body["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (CHAT, {"moderation": {"model": "m"}}, "moderation"),
        (RESPONSES, {"moderation": {"model": "m"}}, "moderation"),
        (RESPONSES, {"prompt_cache_options": {"prewarm": True}}, "prompt_cache_options.prewarm"),
    ],
)
def test_what_would_change_the_answer_is_not_passed_over(scripted, path, fields, param):
    status, body = scripted.post(path, **PLAIN[path] | fields)
    assert (status, body["error"]["param"]) == (400, param)


def objects_in(value):
    """Those that the API defines, and so not a schema or a tool's arguments."""
    if isinstance(value, dict):
        yield value
        skipped = ("schema", "parameters", "input_schema", "logit_bias", "chat_template_kwargs")
        value = [item for key, item in value.items() if key not in skipped and (key, item) != ("input", {})]
    for item in value if isinstance(value, list) else ():
        yield from objects_in(item)


@pytest.mark.parametrize("path", PLAIN)
def test_a_null_counts_as_absent_at_any_depth(scripted, path):
    """Typed clients write every field of a union's other members as null."""
    names = "type name text refusal arguments input mode tools content status strict description namespace format"
    body = json.loads(json.dumps(RICH[path]))
    for each in list(objects_in(body)):
        each.update(dict.fromkeys(names.split()) | each)
    prompts = []
    for fields in (RICH[path], body):
        status, answer = scripted.post(path, **fields)
        assert status == 200, answer
        prompts.append(scripted.prompt)
    assert prompts[0] == prompts[1]
