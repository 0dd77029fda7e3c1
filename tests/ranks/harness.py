"""Several ranks against one, on the CPU in float32."""

import random

import pytest

from culet import LLM, SamplingParams

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "prompt_logprobs": 1, "ignore_eos": True}


def load(folder, size, **flags):
    flags = {"max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 32, "skip_tokenizer_init": True} | flags
    return LLM(folder, device="cpu", tensor_parallel_size=size, **flags)


def prompts_of(*lengths):
    return [{"prompt_token_ids": random.Random(length).choices(range(512), k=length)} for length in lengths]


def answers(llm, lengths=(5, 40), **options):
    """The tokens, and all the logprobs in one list."""
    tokens, logprobs = [], []
    for result in llm.generate(prompts_of(*lengths), SamplingParams(**GREEDY | options)):
        tokens.append(result.outputs[0].token_ids)
        for position in (result.prompt_logprobs or [])[1:] + result.outputs[0].logprobs:
            logprobs += [entry.logprob for _, entry in sorted(position.items())]
    return tokens, logprobs


def assert_same(actual, expected):
    assert actual[0] == expected[0]
    assert actual[1] == pytest.approx(expected[1], abs=1e-4)


def assert_matches_one_rank(folder, sizes=(2, 4), **flags):
    expected = answers(load(folder, 1, **flags))
    for size in sizes:
        llm = load(folder, size, **flags)
        assert_same(answers(llm), expected)
        assert llm.stats()["ranks"] == size
