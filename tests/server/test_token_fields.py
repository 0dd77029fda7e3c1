"""vLLM's fields that speak of tokens: ids in answers, allowed ids, bad words, truncation and priority."""

import json

import pytest

from tests.server.scripted import CALLING, CONTEXT_TOKENS, ScriptedServer
from tests.server.test_fields import CHAT, COMPLETIONS, PROMPTS, every_dialect, sent

BOS = 2
LONG = "one two three " * 30_000


@pytest.fixture(scope="module")
def flagged(gemma_tokenizer):
    settings = {"has_priorities": True, "return_tokens_as_token_ids": True, "serves_tokenizer_info": True}
    with ScriptedServer(gemma_tokenizer, **settings) as server:
        yield server


def answer_to(server, path, **fields):
    status, answer = server.post(path, **PROMPTS[path] | fields)
    assert status == 200, answer
    return answer


def chunks_of(server, path, **fields):
    with server.client() as client:
        create = (client.chat.completions if path == CHAT else client.completions).create
        return [chunk.to_dict() for chunk in create(model="gemma", stream=True, **PROMPTS[path], extra_body=fields)]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("n", [1, 2])
def test_token_ids_are_those_of_the_engine_whole_and_streamed(scripted, gemma_tokenizer, path, n):
    scripted.say(*[CALLING] * 2 * n)  # Many of its tokens have no text of their own.
    fields, reply_ids = (
        {"n": n, "max_tokens": 99, "return_token_ids": True},
        gemma_tokenizer.encode_prompt(CALLING, False),
    )
    whole, chunks = answer_to(scripted, path, **fields), chunks_of(scripted, path, **fields)
    assert [choice["token_ids"] for choice in whole["choices"]] == [reply_ids] * n
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index in range(n):
        own = [choice for choice in choices if choice["index"] == index]
        assert [token_id for choice in own for token_id in choice.get("token_ids", [])] == reply_ids
        head, first, *later = (whole, *chunks) if path == CHAT else (whole["choices"][index], *own)
        assert head["prompt_token_ids"] == first["prompt_token_ids"] == list(scripted.request.prompt)
        assert not any(each.get("prompt_token_ids") for each in later)
    assert "token_ids" not in json.dumps([answer_to(scripted, path), chunks_of(scripted, path)])


def test_ids_take_the_place_of_an_echo_and_give_away_no_hidden_thought(scripted):
    (choice,) = answer_to(scripted, COMPLETIONS, echo=True, logprobs=0, return_token_ids=True)["choices"]
    assert choice["text"] == "Hello." and len(choice["logprobs"]["tokens"]) == len(choice["token_ids"])
    assert answer_to(scripted, CHAT, include_reasoning=False, return_token_ids=True)["choices"][0]["token_ids"] is None


def test_logprobs_can_name_tokens_by_id(scripted, gemma_tokenizer):
    labels = [
        f"token_id:{each}"
        for each in gemma_tokenizer.encode_prompt("Hi") + gemma_tokenizer.encode_prompt("Hello", False)
    ]
    fields = {"return_tokens_as_token_ids": True, "max_tokens": 1}
    scores = answer_to(scripted, COMPLETIONS, echo=True, logprobs=1, **fields)["choices"][0]["logprobs"]
    assert (scores["tokens"], list(scores["top_logprobs"][-1])) == (labels, ["token_id:1000", labels[-1]])
    (entry,) = chunks_of(scripted, CHAT, logprobs=True, top_logprobs=1, **fields)[0]["choices"][0]["logprobs"][
        "content"
    ]
    assert (entry["token"], bytes(entry["bytes"])) == (labels[-1], b"Hello")
    assert entry["top_logprobs"][0]["token"] == "token_id:1000"


def test_the_server_can_make_ids_the_default(flagged, gemma_tokenizer):
    (hello,) = gemma_tokenizer.encode_prompt("Hello", adds_bos=False)
    for given, token in (None, f"token_id:{hello}"), (False, "Hello"):
        answer = answer_to(flagged, COMPLETIONS, logprobs=0, return_tokens_as_token_ids=given)
        assert answer["choices"][0]["logprobs"]["tokens"][0] == token


@every_dialect
def test_priority_comes_from_the_header_or_else_the_body(flagged, scripted, path):
    assert sent(flagged, path, priority=-3).priority == -3
    body = json.dumps(PROMPTS[path] | {"priority": 0}).encode()
    for server, given, status in (flagged, "7", 200), (flagged, "high", 400), (scripted, "7", 200):
        with server.open(path, body, {"X-Vllm-Priority": given}) as response:
            assert response.status == status
    assert (flagged.request.priority, scripted.request.priority) == (7, 0)


@every_dialect
def test_priority_is_checked_only_where_it_is_used(flagged, scripted, path):
    for priority in 1, -1, "high", 2**31:
        assert sent(scripted, path, priority=priority).priority == 0
    for priority in "high", 2**31:
        status, answer = flagged.post(path, **PROMPTS[path], priority=priority)
        assert status == 400 and "priority must be" in answer["error"]["message"]


def test_tokenizer_info_has_what_a_remote_tokenizer_needs(flagged, scripted):
    _, info = flagged.fetch("/tokenizer_info")
    assert info["tokenizer_class"] and "<|turn>" in info["chat_template"]
    assert flagged.post("/tokenize", prompt=info["bos_token"], add_special_tokens=False)[1]["tokens"] == [BOS]
    status, answer = scripted.fetch("/tokenizer_info")
    assert status == 404 and "--enable-tokenizer-info-endpoint" in answer["error"]["message"]


def test_a_prompt_token_outside_the_alternatives_has_its_rank(scripted):
    _, scores = answer_to(scripted, COMPLETIONS, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    assert [entry["rank"] for entry in scores.values()] == [30, 1, 2]


@every_dialect
def test_allowed_ids_and_both_forms_of_each_bad_word_reach_the_engine(scripted, gemma_tokenizer, path):
    words = ["the harbour", " tide", "tide", "\n\n", "<turn|>"]
    sampling = sent(scripted, path, allowed_token_ids=[9, 7], bad_words=words).sampling
    forms = ["the harbour", " the harbour", "tide", " tide", "\n\n", "<turn|>", " <turn|>"]
    assert sampling.allowed_ids == (9, 7) and (106,) in sampling.bad_words
    assert sorted(map(gemma_tokenizer.decode, sampling.bad_words)) == sorted(forms)
    assert not sent(scripted, COMPLETIONS, bad_words=[], priority=0).sampling.adjusts_logits


@every_dialect
def test_truncation_keeps_the_end_and_the_bos(scripted, path):
    whole = sent(scripted, path, truncate_prompt_tokens=2**40).prompt
    count = len(whole) - 1
    assert whole == sent(scripted, path).prompt
    assert sent(scripted, path, truncate_prompt_tokens=count).prompt == [BOS, *whole[2:]]
    assert sent(scripted, path, truncate_prompt_tokens=count, truncation_side="right").prompt == whole[:-1]


def test_truncation_fits_any_prompt_beside_its_reply(scripted):
    for path, fields in (COMPLETIONS, {"prompt": LONG}), (CHAT, {"messages": [{"role": "user", "content": LONG}]}):
        request = sent(scripted, path, **fields, truncate_prompt_tokens=-1, max_tokens=48)
        assert (len(request.prompt), request.max_tokens) == (CONTEXT_TOKENS - 48, 48)
    assert sent(scripted, COMPLETIONS, prompt=[BOS, 7, 8, 9], truncate_prompt_tokens=2).prompt == [8, 9]
    answer = answer_to(scripted, COMPLETIONS, prompt="one two three", truncate_prompt_tokens=3, echo=True)
    assert (answer["choices"][0]["text"], answer["usage"]["prompt_tokens"]) == (" two threeHello.", 3)


@pytest.mark.parametrize(
    "fields",
    [
        *({"allowed_token_ids": ids} for ids in ([], [-1], [262_144], [True], 5, list(range(1025)))),
        *({"bad_words": words} for words in ("tide", [""], [5], ["a" * 1025], ["a"] * 1025, ["1" * 1024])),
        {"bad_words": ["<turn|>"], "allowed_token_ids": [106]},
        *({"truncate_prompt_tokens": count} for count in (0, -2, 1.5)),
        {"truncation_side": "middle"},
    ],
)
def test_a_bad_value_is_refused_by_name(scripted, fields):
    status, answer = scripted.post(CHAT, **PROMPTS[CHAT] | fields)
    assert (status, answer["error"]["param"]) == (400, next(iter(fields)))
