"""Requests in the shapes that `vllm bench serve` 0.26 and lm_eval 0.4 send, read as they read the replies."""

import json

import pytest

STREAMED = {"model": "smol", "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/completions", {"prompt": "Hi", "repetition_penalty": 1.0, "max_tokens": 3, "logprobs": None}),
        (
            "/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "max_completion_tokens": 3},
        ),
    ],
)
def test_vllms_benchmark_can_time_and_count_the_tokens(smol, path, fields):
    stream = smol.post(path, cast_to=str, body=STREAMED | fields, options={"headers": {"x-request-id": "bench-0"}})
    *events, done = (event.removeprefix("data: ") for event in stream.strip().split("\n\n"))
    *chunks, last = map(json.loads, events)
    assert done == "[DONE]"
    # It takes the first chunk with a choice for the first token, and reads usage only where there is no choice.
    assert 1 <= len(chunks) <= 3 and all(chunk["choices"] for chunk in chunks)
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


def test_lm_eval_finds_a_score_for_each_token_of_each_prompt(smol):
    france, paris, other = [504, 3575, 282, 4649, 314], 7042, 1000  # "The capital of France is", " Paris".
    prompts = [[*france, paris], [*france, other]]
    reply = smol.completions.create(
        model="smol", prompt=prompts, temperature=0, max_tokens=1, logprobs=1, seed=1234, echo=True
    )
    scored = slice(len(france), -1)
    is_greedy = [
        choice.logprobs.token_logprobs[scored] == [max(top.values()) for top in choice.logprobs.top_logprobs[scored]]
        for choice in reply.choices
    ]
    assert is_greedy == [True, False]
    assert [len(choice.logprobs.token_logprobs) for choice in reply.choices] == [7, 7]
