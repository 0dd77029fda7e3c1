"""A follow-up pays only for its new text, and gets the ids of tokenising it whole."""

import random
import tracemalloc

import pytest

from culet.checkpoint.generation import GenerationDefaults
from culet.scheduler.step import Limits
from culet.text.conversation import Conversation
from culet.text.jobs import Job, JobBuilder
from culet.text.params import SamplingParams
from culet.text.token_cache import TokenCache

# Whatever could merge across the edge of a message, or be taken for a special token or a mark of quoting.
PIECES = [
    "the",
    " ",
    "  ",
    "\n",
    "\n\n",
    "é",
    "\u0301",
    "😀",
    "▁",
    "<",
    "<turn|>",
    "<|im_end|>",
    "\ufdd0",
    "\ufdd11",
    "42",
]


def builder_of(tokenizer, caches_prefixes=True):
    return JobBuilder(tokenizer, GenerationDefaults(), Limits(1 << 17, 4, 64), 1 << 20, 0, caches_prefixes)


def spy_on(tokenizer, monkeypatch):
    """The texts that reach the tokenizers library from now on."""
    texts, encode = [], tokenizer.backend.encode
    monkeypatch.setattr(tokenizer.backend, "encode", lambda runs: texts.extend(runs) or encode(runs))
    return texts


def test_edited_histories_get_the_ids_of_tokenising_them_whole(tokenizer):
    rng, builder, contents, raw = random.Random(0), builder_of(tokenizer), [], ""
    for _ in range(60):
        at, text = rng.randint(max(len(contents) - 3, 0), len(contents)), "".join(rng.choices(PIECES, k=9))
        contents[at : at + rng.randint(0, 1)] = [rng.choice([text, "".join(contents[at : at + 1]) + text])]
        messages = [{"role": ["user", "assistant"][i % 2], "content": each} for i, each in enumerate(contents)]
        chat, raw = Conversation(messages, continue_final_message=rng.random() < 0.2), raw + text
        encoded = builder.encode(Job([chat, raw], SamplingParams()))
        assert list(map(list, encoded)) == [tokenizer.encode_chat(chat), tokenizer.encode_prompt(raw)]
        for token_ids in encoded:
            del token_ids[:]  # They are the caller's own.


def test_a_text_that_grows_without_special_tokens_reuses_its_windows(gemma_tokenizer, monkeypatch):
    monkeypatch.setattr("culet.text.tokenizer._WINDOW_CHARS", 1000)
    text = "".join(random.Random(0).choices(PIECES[:8], k=5000))
    expected, texts = gemma_tokenizer.encode_prompt(text), spy_on(gemma_tokenizer, monkeypatch)
    builder = builder_of(gemma_tokenizer)
    builder.encode(Job([text[:-100]], SamplingParams()))
    texts.clear()
    assert list(*builder.encode(Job([text], SamplingParams()))) == expected
    assert sum(map(len, texts)) <= 2000 < len(text) / 3


@pytest.mark.parametrize(
    ("first", "second", "caches_prefixes", "is_reused"),
    [
        ({}, {}, True, True),
        ({"tenant": 1, "cache_salt": "a"}, {"tenant": 1, "cache_salt": "a"}, True, True),
        ({"tenant": 0}, {"tenant": 1}, True, False),
        ({"cache_salt": "a"}, {}, True, False),
        ({}, {}, False, False),
    ],
)
def test_only_the_same_key_and_salt_reuse_a_history(
    gemma_tokenizer, monkeypatch, first, second, caches_prefixes, is_reused
):
    texts = spy_on(gemma_tokenizer, monkeypatch)
    builder = builder_of(gemma_tokenizer, caches_prefixes)
    messages = [{"role": role, "content": f"{role} {i}"} for i, role in enumerate(["user", "assistant", "user"])]
    builder.build(Job([Conversation(messages[:1])], SamplingParams(), **first))
    texts.clear()
    builder.build(Job([Conversation(messages)], SamplingParams(), **second))
    assert "user\nuser 2" in texts and ("user\nuser 0" not in texts) == is_reused


@pytest.mark.parametrize("unit", ["", "word ", "😀 " * 50])
def test_the_memory_is_bounded_and_keeps_what_is_in_use(unit):
    encoded = []

    def encode(runs):
        encoded[:] = runs
        return [list(range(1000, 1000 + len(run) // 2)) for run in runs]

    cache = TokenCache(encode, max_bytes := 200_000)
    tracemalloc.start()
    try:
        for index in range(1000):
            cache.encode("salt", ["kept", f"{index}{unit * 4}"])
            assert ("kept" in encoded) == (index == 0)
        assert tracemalloc.get_traced_memory()[0] < max_bytes
    finally:
        tracemalloc.stop()
