from concurrent.futures import ThreadPoolExecutor

import pytest

openai = pytest.importorskip("openai")

FRANCE = "What is the capital of France?"


def ask(client, content=FRANCE, model="smol", **options):
    options = {"temperature": 0, "max_tokens": 16} | options
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": content}], **options)


def streamed_text(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def test_a_reply_is_the_same_whole_and_streamed(smol):
    whole = ask(smol)
    assert "Paris" in whole.choices[0].message.content
    assert "<|im_end|>" not in whole.choices[0].message.content
    assert (whole.object, whole.model, whole.choices[0].finish_reason) == ("chat.completion", "smol", "stop")

    *chunks, last = ask(smol, stream=True, stream_options={"include_usage": True})
    assert streamed_text(chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert last.usage.prompt_tokens_details.cached_tokens > 0
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}


def test_the_clients_stream_helper_assembles_the_reply(smol):
    messages = [{"role": "user", "content": [{"type": "text", "text": FRANCE}]}]
    with smol.chat.completions.stream(model="alias", messages=messages, temperature=0, logprobs=True) as stream:
        final = stream.get_final_completion()
    assert final.model == "alias"
    assert "Paris" in final.choices[0].message.content


def test_a_stop_string_cuts_the_reply(smol):
    whole = ask(smol, stop=["of Fr", "never"]).choices[0]
    assert (whole.message.content, whole.finish_reason) == ("The capital ", "stop")
    assert streamed_text(ask(smol, stop="of Fr", stream=True)) == "The capital "


def test_max_completion_tokens_wins_and_ignore_eos_runs_on(smol):
    reply = ask(smol, max_tokens=2, max_completion_tokens=12, extra_body={"ignore_eos": True})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (12, "length")
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 12


def test_logprobs_describe_each_token(smol):
    (choice,) = ask(smol, max_tokens=4, logprobs=True, top_logprobs=3).choices
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == choice.message.content
    for entry in choice.logprobs.content:
        assert len(entry.top_logprobs) == 3
        assert (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
    chunks = ask(smol, max_tokens=4, logprobs=True, stream=True)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.logprob for entry in streamed] == pytest.approx([each.logprob for each in choice.logprobs.content])
    assert all(entry.top_logprobs == [] for entry in streamed)


def test_concurrent_requests_each_get_their_own_answer(smol):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
    with ThreadPoolExecutor(len(capitals)) as pool:
        answers = pool.map(
            lambda name: streamed_text(ask(smol, f"What is the capital of {name}?", stream=True)), capitals
        )
    for answer, capital in zip(answers, capitals.values(), strict=True):
        assert capital in answer


def test_a_seed_fixes_the_reply(gemma):
    def sample(**options):
        return ask(gemma, model="gemma", temperature=50, max_tokens=6, **options).choices[0].message.content

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert sample(extra_body={"top_k": 1}) == sample(top_p=1e-9) == sample(extra_body={"top_k": 1})


def test_gemma_prompts_follow_its_template(gemma):
    def count_prompt_tokens(**options):
        return ask(gemma, "Hi", model="gemma", max_tokens=1, **options).usage.prompt_tokens

    assert count_prompt_tokens() == 10
    assert count_prompt_tokens(extra_body={"chat_template_kwargs": {"enable_thinking": True}}) == 17


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_frees_the_slot(gemma, stream):
    # The server has one slot, and this reply would hold it far longer than the next request is willing to wait.
    endless = {"model": "gemma", "temperature": 50, "max_tokens": 130_000, "extra_body": {"ignore_eos": True}}
    if stream:
        with ask(gemma, stream=True, **endless) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            ask(gemma, timeout=0.5, **endless)
    assert ask(gemma, model="gemma", max_tokens=1).usage.completion_tokens == 1
