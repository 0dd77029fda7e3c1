"""Damaged requests, through Gemma 4's real template over a scripted engine, and through a real engine."""

import json

import pytest

from tests.mutations import cases, damage_bytes, damage_document
from tests.server.bodies import RICH

# Whatever reaches the shared batch.
SAMPLING = {
    "prompt": [[1, 40, 41]],
    "max_tokens": 3,
    "min_tokens": 1,
    "n": 2,
    "temperature": 0.7,
    "top_k": 5,
    "top_p": 0.9,
    "min_p": 0.1,
    "seed": 1,
    "logit_bias": {"40": 1},
    "presence_penalty": 1,
    "frequency_penalty": 1,
    "repetition_penalty": 1.1,
    "stop_token_ids": [7],
    "stop": ["ab"],
    "logprobs": 2,
    "echo": True,
    "stream": True,
    "thinking_token_budget": 1,
    "cache_salt": "s",
}
SCHEMA = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"enum": [1, "a"]}, {"minimum": 3}]}, "maxItems": 2}
FORMS = [{"json": SCHEMA}, {"regex": "a+"}, {"choice": ["a"]}, {"grammar": 'root ::= "a"'}]


def check(server, path, rng, body):
    data = json.dumps(damage_document(rng, body)).encode()
    data = damage_bytes(rng, data) if rng.random() < 0.1 else data
    with server.open(path, data) as response:
        answer = response.read()
    if response.status == 200:
        assert b"server_error" not in answer and b"api_error" not in answer, (data, answer)
    else:
        assert response.status in (400, 404) and json.loads(answer)["error"]["message"], (data, answer)


@pytest.mark.parametrize("path", RICH)
def test_no_damage_to_a_body_is_a_500(scripted, path):
    assert scripted.post(path, **RICH[path])[0] == 200
    for rng in cases(50):
        check(scripted, path, rng, RICH[path])
        scripted.engine.requests.clear()


def test_no_damaged_setting_harms_the_engine(toy_server):
    for rng in cases(50):
        form = {"structured_outputs": rng.choice(FORMS)} if rng.random() < 0.4 else {}
        check(toy_server, "/v1/completions", rng, SAMPLING | form)
    toy_server.wait_for_load(running=0)
