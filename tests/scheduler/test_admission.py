import pytest

from culet.errors import InvalidRequestError
from culet.request import Request, Sampling, pack_ids
from culet.scheduler.admission import check_request
from culet.scheduler.step import Limits

LIMITS = Limits(max_model_len=10, max_num_seqs=1, max_step_tokens=4)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "message", "param"),
    [
        ([], 1, "^prompt is empty", "prompt"),
        ([1] * 11, 1, "^prompt is too long: 11 tokens > 10 maximum", "prompt"),
        ([1] * 10, 1, "^prompt is too long: 10 tokens > 9 maximum", "prompt"),
        ([1] * 6, 5, "^prompt is too long: 6 tokens > 5 maximum.* max_tokens=5 .* ask for at most 4", "max_tokens"),
        ([1] * 6, 10, "^6 prompt tokens and max_tokens=10 .* 10 tokens; ask for at most 4", "max_tokens"),
        ([1], 0, "at least 1, not 0", "max_tokens"),
        ([1, 100], 1, "token id 100 at position 1 .* 0 to 99", "prompt"),
        ([-1], 1, "token id -1 at position 0", "prompt"),
    ],
)
def test_a_refusal_gives_the_numbers(prompt, max_tokens, message, param):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        check_request(Request(0, prompt, Sampling(), max_tokens), LIMITS, vocab_size=100)
    assert refusal.value.param == param


def test_a_request_may_fill_the_context_and_use_every_id():
    assert check_request(Request(0, [0, 99], Sampling(), 8), LIMITS, vocab_size=100) is None


@pytest.mark.parametrize("vocab_size", [100, 1 << 16, 128_256, 1 << 18])
def test_packed_ids_are_held_to_the_vocabulary(vocab_size):
    check_request(Request(0, pack_ids([0, vocab_size - 1]), Sampling(), 1), LIMITS, vocab_size)
    for token_id in vocab_size, 1 << 24, 2**32 - 1:
        with pytest.raises(InvalidRequestError, match=f"token id {token_id} at position 1"):
            check_request(Request(0, pack_ids([0, token_id]), Sampling(), 1), LIMITS, vocab_size)
