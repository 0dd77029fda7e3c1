"""The screened head, as reference and as kernels, picks the very tokens that the full head picks."""

import pytest
import torch

from culet.kernels.batch import PADDING, SLOT, SlotProgress
from culet.kernels.gemm.spec import gemm_reference
from culet.kernels.quant.layouts import Dense
from culet.kernels.sampling.adjustments import UNMASKED, WITHHELD, allowed_tokens, mask_words
from culet.kernels.sampling.head import Head, compute_logits_reference
from culet.kernels.sampling.sampler import NO_TOKEN, RESULT_WIDTH, LiveSegments, encode_settings, sample
from culet.kernels.sampling.screen import Screen, ScreenGuard, screen_bytes, screen_logits, suits_screen
from culet.request import Sampling
from tests.kernels.checks import noise, real_gpu

VOCAB_SIZE, WIDTH = 2400, 80  # Neither fills its last tile.
SAMPLINGS = [
    Sampling(),
    Sampling(temperature=1.0, top_k=1, seed=1),
    Sampling(temperature=5.0, top_k=5, seed=2),
    Sampling(temperature=3.0, top_k=64, top_p=0.95, seed=3),
]


@pytest.fixture(params=["reference", "kernels"])
def path(request):
    return request.getfixturevalue("gpu") if request.param == "kernels" else None


def whole_numbers(*shape, most):
    """Their dot products are exact in any order, so the heads must agree even on the closest of calls."""
    return torch.randint(-most, most + 1, shape).bfloat16()


def picks(logits, rows, settings):
    results, progress = torch.zeros(len(rows), RESULT_WIDTH).int(), torch.zeros(2, len(rows)).int()
    sample(None, logits, rows, settings, SlotProgress(*progress), results)
    return results[:-1, 0].tolist()


def check(gpu, head, hidden, samplings=SAMPLINGS, mask=None):
    """Returns the picks and how many tokens survived, for each row. A row of padding, or one withheld, follows them."""
    hidden = torch.cat([hidden.expand(len(samplings), -1), torch.full_like(hidden[:1], torch.nan)])
    slots = [*reversed(range(len(samplings))), PADDING if mask is None else 0]
    rows = torch.tensor([(slot, 11, 0, 0) for slot in slots]).int()
    settings = torch.tensor([encode_settings(sampling) for sampling in reversed(samplings)]).int()
    logits = torch.empty(len(rows), head.matrix.shape[0])
    full, masks = compute_logits_reference(hidden, head), torch.zeros(2, mask_words(logits.shape[1])).int()
    indices = torch.full((len(rows),), UNMASKED).int()
    if mask is not None:
        masks[1], indices[:-1], indices[-1] = mask, 1, WITHHELD
        full[:, ~allowed_tokens(mask, logits.shape[1])] = -torch.inf
    live = LiveSegments(len(rows), logits.device)
    screen_logits(gpu, hidden, head, screen := Screen.of(head), rows, settings, indices, masks, logits, live)

    assert rows[-1, SLOT] == PADDING
    survives = logits[:-1] != -torch.inf
    assert gpu is None or screen.num_survivors == survives.sum()
    torch.testing.assert_close(logits[:-1][survives], full[:-1][survives], rtol=1e-5, atol=1e-4, equal_nan=True)
    for row, sampling in enumerate(samplings):
        last = full[row].topk(sampling.top_k or 1).values[-1]
        assert survives[row, (full[row] >= last) & (full[row] > -torch.inf)].all()
    tokens = picks(logits, rows, settings)
    assert tokens == picks(full, rows, settings)
    return tokens, survives.sum(dim=1).tolist()


@pytest.mark.parametrize("cap", [None, 30.0])
def test_few_tokens_survive(path, cap):
    head = Head(Dense(noise(VOCAB_SIZE, WIDTH, scale=0.4)), cap)
    _, survivors = check(path, head, noise(len(SAMPLINGS), WIDTH))
    assert all(count < 2 * sampling.top_k + 10 for count, sampling in zip(survivors, SAMPLINGS, strict=True))


@pytest.mark.parametrize("num_words", [1, mask_words(VOCAB_SIZE)])
def test_only_allowed_tokens_set_the_threshold(path, num_words):
    head, hidden = Head(Dense(noise(VOCAB_SIZE, WIDTH, scale=0.4)), 30.0), noise(1, WIDTH)
    mask = torch.randint(-(2**31), 2**31, (mask_words(VOCAB_SIZE),)).int()
    mask[:-num_words] = mask[compute_logits_reference(hidden, head).topk(8).indices // 32] = 0
    mask[-1] |= 1
    _, survivors = check(path, head, hidden, mask=mask)
    assert survivors[0] < 10


def test_ties_go_to_the_lowest_id(path):
    weights, hidden = whole_numbers(VOCAB_SIZE, WIDTH, most=20) / 256, whole_numbers(1, WIDTH, most=4)
    weights[[2399, 2050, 7, 6, 1000, 1001, 1002]] = hidden / 32
    tokens, _ = check(path, Head(Dense(weights), None), hidden)
    assert tokens[0] == 6


def test_near_ties_that_the_copy_gets_wrong(path):
    """One large weight in each row makes the copy so coarse that its order is no guide."""
    weights, hidden = whole_numbers(VOCAB_SIZE, WIDTH, most=3) / 64, whole_numbers(1, WIDTH, most=2)
    weights[:, 0], hidden[:, 0] = 11, 0
    head = Head(Dense(weights), None)
    tokens, _ = check(path, head, hidden)
    assert tokens[0] != gemm_reference(hidden, Screen.of(head).matrix).argmax()


def test_errors_that_meet_the_bound(path):
    """The winner's copy errs straight against the hidden state, and its rival's straight along it."""
    weights, hidden = torch.zeros(VOCAB_SIZE, WIDTH).bfloat16(), torch.ones(1, WIDTH).bfloat16()
    weights[:, 0], hidden[:, 0] = 127, 0
    weights[900, 1:], weights[300, 1:] = 1.4921875, 1.5078125
    weights[900, 1] += 2
    assert check(path, Head(Dense(weights), None), hidden, [Sampling()]) == ([900], [2])


def test_scores_that_round_away_from_each_other(path):
    """They lie on either side of 257, so in bfloat16 the winner's is 256 and its rival's 258."""
    weights, hidden = torch.zeros(VOCAB_SIZE, WIDTH).bfloat16(), torch.zeros(1, WIDTH).bfloat16()
    hidden[0, :3] = torch.tensor([2, 1, 1 / 64])
    weights[900, :3], weights[300, :3] = torch.tensor([[127, 3.125, -1], [127, 3, 1]])
    assert check(path, Head(Dense(weights), None), hidden, [Sampling()]) == ([900], [2])


@pytest.mark.parametrize("sign", [1, -1], ids=["top", "bottom"])
def test_logits_that_tie_under_the_cap(path, sign):
    weights, hidden = noise(VOCAB_SIZE, WIDTH, scale=0.1), torch.ones(1, WIDTH).bfloat16()
    saturated = slice(40, None, 100) if sign > 0 else slice(None)
    weights[saturated] = sign * (8 + 8 * torch.rand_like(weights[saturated, :1]))
    tokens, _ = check(path, Head(Dense(weights), 30.0), hidden)
    assert tokens[0] == (saturated.start or 0)


def test_every_token_may_survive(path):
    head = Head(Dense(noise(VOCAB_SIZE, WIDTH)), 30.0)
    _, survivors = check(path, head, torch.zeros(1, WIDTH).bfloat16(), SAMPLINGS[::3])
    assert survivors == [VOCAB_SIZE] * 2


def test_requests_that_do_not_suit_it_get_whole_rows(path):
    samplings = [Sampling(logprobs=0), Sampling(temperature=1.0), Sampling(temperature=1.0, top_k=600)]
    assert not any(map(suits_screen, samplings)) and all(map(suits_screen, SAMPLINGS))
    _, survivors = check(path, Head(Dense(noise(VOCAB_SIZE, WIDTH)), None), noise(1, WIDTH), samplings)
    assert survivors == [VOCAB_SIZE] * 3


@pytest.mark.parametrize("where", ["hidden", "weights"])
def test_nan_reaches_the_sampler(path, where):
    tensors = {"weights": noise(VOCAB_SIZE, WIDTH), "hidden": noise(1, WIDTH)}
    tensors[where][-1, 3] = torch.nan
    tokens, _ = check(path, Head(Dense(tensors["weights"]), 30.0), tensors["hidden"], [Sampling()])
    assert tokens == [NO_TOKEN]


def test_a_step_leaves_nothing_of_the_last_one(gpu):
    head, samplings = Head(Dense(noise(VOCAB_SIZE, WIDTH, scale=0.4)), 30.0), 3 * SAMPLINGS
    count, screen = len(samplings), Screen.of(head)
    rows = torch.tensor([(slot, 11, 0, 0) for slot in range(count)]).int()
    settings = torch.tensor([encode_settings(sampling) for sampling in samplings]).int()
    masks = torch.full((count,), UNMASKED).int(), torch.zeros(1, mask_words(VOCAB_SIZE)).int()
    logits, results = torch.empty(count, VOCAB_SIZE), torch.zeros(count, RESULT_WIDTH).int()
    live = LiveSegments(count, logits.device)
    for hidden in noise(2, count, WIDTH):
        screen.num_survivors.zero_()
        screen_logits(gpu, hidden, head, screen, rows, settings, *masks, logits, live)
        sample(gpu, logits, rows, settings, None, results, live=live)
        assert logits.isfinite().sum() == screen.num_survivors and live.marks[0].sum() < 10
        assert results[:-1, 0].tolist() == picks(compute_logits_reference(hidden, head), rows, settings)


def test_rows_longer_than_a_batch_of_loads(gpu):
    head = Head(Dense(noise(64, 3104, scale=0.05)), 30.0)
    hidden = noise(1, 3104)
    assert check(gpu, head, hidden, [Sampling()]) == check(None, head, hidden, [Sampling()])


def test_only_large_unquantised_heads_are_screened():
    def head(vocab_size, width):
        return Head(Dense(torch.zeros(vocab_size, width, dtype=torch.bfloat16, device="meta")), None)

    screen = Screen.of(large := head(32768, 2560))
    assert screen_bytes(large) == screen.matrix.values.nbytes + screen.matrix.scales.nbytes + screen.errors.nbytes
    assert screen_bytes(head(49152, 576)) == screen_bytes(Head(screen.matrix, None)) == 0


def test_the_guard_goes_by_a_steps_rows_and_tries_the_screen_again():
    screen = Screen.of(Head(Dense(noise(1000, 16)), None))
    guard = ScreenGuard(screen)

    def num_screened(num_steps, num_rows, survivors_per_row):
        count = 0
        for _ in range(num_steps):
            if guard.allows(num_rows):
                screen.num_survivors.add_(num_rows * survivors_per_row)
                count += 1
            screen.num_survivors.cpu()  # An engine waits for each step too.
        return count

    assert num_screened(64, 8, 40) == 64 and guard.survivors_per_row == 40
    assert num_screened(64, 16, 40) == 0 and num_screened(64, 1, 40) == 64
    assert num_screened(2048, 8, 900) < 36
    num_screened(1100, 8, 2)
    assert num_screened(64, 64, 2) == 64


@real_gpu
@pytest.mark.parametrize("repeats", [1, 15, 31])
def test_real_size(gpu, repeats):
    head = Head(Dense(noise(262144, 2560, scale=0.08)), 30.0)
    _, survivors = check(gpu, head, noise(repeats * len(SAMPLINGS), 2560), repeats * SAMPLINGS)
    assert max(survivors) < 5000
