"""The prompts of `culet verify`: three short ones whose answers anyone can judge, and one that passes the window."""

import random
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from culet.errors import InvalidRequestError
from culet.text.conversation import Conversation
from culet.text.tokenizer import Tokenizer

_SHORT = {
    "prose": "Explain in one paragraph why the sky is blue.",
    "code": "Write a Python function that tests whether a number is prime.",
    "sum": "What is 17 times 23? Work it out step by step.",
}
_RANDOM_LENGTHS = (20, 24, 28)
_LONG_TOKENS = 1280  # More than any Gemma 4's window, and enough for the kernels of long steps.
_THINGS = ("apples", "ropes", "lamps", "books", "nails", "cups", "maps")


class Question(NamedTuple):
    name: str
    text: str  # To show. Empty for random tokens.
    token_ids: list[int]


def written_questions(tokenizer: Tokenizer, max_tokens: int) -> list[Question]:
    """The long one is shortened to `max_tokens`, as far as it can be."""

    def encode(text: str) -> list[int]:
        try:
            return tokenizer.encode_chat(Conversation([{"role": "user", "content": text}]))
        except InvalidRequestError:  # A base model has no chat template.
            return tokenizer.encode_prompt(f"Question: {text}\nAnswer:")

    ask = "List what the first five boxes hold."
    lines = [f"Box {index + 1} holds {index * 37 % 89 + 2} {_THINGS[index % len(_THINGS)]}.\n" for index in range(160)]
    texts = [opening + ask for opening in accumulate(lines)]
    count = max(bisect_right(texts, min(_LONG_TOKENS, max_tokens), key=lambda text: len(encode(text))), 1)
    shown = " ".join(map(str.strip, lines[: min(count, 5)]))
    long = Question("long", f"{shown} [...] {ask}", encode(texts[count - 1]))
    return [*(Question(name, text, encode(text)) for name, text in _SHORT.items()), long]


def random_questions(vocab_size: int, max_tokens: int) -> list[Question]:
    """For random weights, which need no tokenizer."""
    rng = random.Random(0)
    return [
        Question("random", "", rng.choices(range(vocab_size), k=max(min(length, max_tokens), 1)))
        for length in (*_RANDOM_LENGTHS, _LONG_TOKENS)
    ]
