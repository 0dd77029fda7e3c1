"""The kernels that propose and verify drafts, against their references and against cases worked out by hand."""

import pytest
import torch

from culet.kernels.batch import PADDING, TOKEN, SlotProgress
from culet.kernels.fused.residual import Residual, rms_norm
from culet.kernels.quant.layouts import Dense
from culet.kernels.sampling.sampler import NO_TOKEN, PICKED, REJECTED, RESULT_WIDTH, encode_settings, sample
from culet.kernels.speculative.drafts import (
    ClusteredTable,
    DraftOutput,
    accept_drafts,
    begin_drafts,
    draft_from_clusters,
    draft_from_history,
    draft_from_logits,
)
from culet.kernels.speculative.narrow import WIDTH, narrow_linear, narrow_mlp
from culet.request import Sampling
from tests.kernels.checks import assert_matches, noise, norm_weight, real_gpu


def ints(values):
    return torch.tensor(values).int()


def drafted(search):
    """The tokens that a search drafts for two rows and one of padding."""
    rows = ints([(1, 4, 0, 0), (PADDING, 0, 0, 0), (0, 2, 0, 0)])
    history = torch.zeros(2, 9).int()
    for index in (0, 1):
        search(DraftOutput(rows, history, ints([encode_settings(Sampling())] * 2), index))
    first, padding, second = rows[:, TOKEN].tolist()
    assert history.tolist() == [[0] * 4 + [second] * 2 + [0] * 3, [0] * 6 + [first] * 2 + [0]] and padding == 0
    return first, second


def test_begin_drafts(gpu):
    progress, states = SlotProgress(ints([5, 131071]), ints([70, 71])), noise(2, 5376)
    results = []
    for device in (gpu, None):
        rows = ints([(1, 0, 0, 0), (0, 0, 0, 0), (PADDING, 0, 0, 0)])
        results.append((*begin_drafts(device, rows, progress, states, 10000 ** -torch.linspace(0, 1, 400)), rows))
    torch.testing.assert_close(*results)
    assert rows.tolist() == [[1, 131070, 71, 0], [0, 4, 70, 0], [PADDING, 0, 0, 0]]


@pytest.mark.parametrize("vocab_size", [1001, 262144])
def test_the_dense_head_drafts_the_first_of_the_best(gpu, vocab_size):
    logits = torch.randn(3, vocab_size) - 20
    logits[0, -1] = logits[2, 700] = logits[2, -9] = -1
    assert drafted(lambda out: draft_from_logits(gpu, logits, out)) == (vocab_size - 1, 700)


@pytest.mark.parametrize(("clusters", "tokens", "width", "searched"), [(2048, 128, 256, 32), (20, 7, 272, 20)])
def test_the_centroid_head(gpu, clusters, tokens, width, searched):
    order = torch.randperm(clusters * tokens).int().view(clusters, tokens)
    table = ClusteredTable(noise(clusters, 1, width) + noise(1, tokens, width), order, searched)
    scores, hidden, norm = noise(3, 16 + clusters)[:, 16:], noise(3, width), norm_weight(width)
    scores[2] = (2 * scores[2]).round() - 8.25  # Negative, and tied across the last place searched.
    # The best token of all lies in the last cluster searched for one row, and in the first left out for the other.
    ranks = scores.argsort(dim=1, descending=True, stable=True)
    table.values[ranks[0, searched - 1], -1] = 4 * hidden[0]
    table.values[ranks[2, searched % clusters], 0] = 4 * hidden[2]
    ours, references = (
        drafted(lambda out, device=device: draft_from_clusters(device, scores, hidden, norm, 1e-6, table, out))
        for device in (gpu, None)
    )
    assert ours == references and ours[0] == order[ranks[0, searched - 1], -1]


@pytest.mark.parametrize(
    ("tokens", "branches", "units"),
    [(1, 32, 128), (31, 5, 128), pytest.param(1, 1, 2048, marks=real_gpu), pytest.param(32, 32, 2048, marks=real_gpu)],
)
def test_the_gemms_of_a_narrow_drafter(gpu, tokens, branches, units):
    """The stream is a slice of wider rows, as a carry is, and the last block has outputs for only one warp."""
    hidden, norm = noise(tokens, WIDTH + 8)[:, :WIDTH], norm_weight(WIDTH)
    residual = Residual(hidden, 1e-6, noise(branches, tokens, WIDTH), norm_weight(WIDTH) if branches > 1 else None, 0.9)
    weight, mlp = Dense(noise(units + 16, WIDTH)), (Dense(noise(2 * units, WIDTH) / 16), Dense(noise(WIDTH, units)))
    (out, added), (expected, expected_added) = (narrow_linear(each, residual, norm, weight) for each in (gpu, None))
    assert_matches(out, expected), assert_matches(added.hidden, expected_added.hidden)
    (sums, added), (expected, _) = (narrow_mlp(each, residual, norm, *mlp, "gelu") for each in (gpu, None))
    assert_matches(sums.float().sum(dim=0), expected[0], 1e-2), assert_matches(added.hidden, expected_added.hidden)


SAMPLINGS = [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}, {"temperature": 0}, {"temperature": 2.0, "top_k": 20}]


@pytest.mark.parametrize("head", ["dense", "centroid"])
def test_a_drafter_with_the_targets_logits_drafts_what_the_target_samples(gpu, head):
    count, vocab_size, width = 2 * len(SAMPLINGS), 320, 64
    samplings = [Sampling(seed=slot, **{"temperature": 1.0} | SAMPLINGS[slot // 2]) for slot in range(count)]
    settings = ints([encode_settings(sampling) for sampling in samplings])
    values, hidden, norm = noise(vocab_size, width) / 8, 5 * noise(count, width), norm_weight(width)
    logits = rms_norm(hidden, norm, 1e-6) @ values.float().T
    order = torch.randperm(vocab_size)
    table, scores = ClusteredTable(values[order].view(16, -1, width), order.int().view(16, -1), 16), noise(count, 16)

    # The second draft of a slot with five tokens cached is verified by the row at position six.
    results = torch.zeros(count, RESULT_WIDTH).int()
    sample(None, logits, ints([(slot, 6, 0, 0) for slot in range(count)]), settings, None, results)
    assert (results[:, PICKED] != logits.argmax(dim=1)).sum() >= 4
    for device in (gpu, None):
        out = DraftOutput(ints([(slot, 4, 0, 0) for slot in range(count)]), torch.zeros(count, 8).int(), settings, 1)
        if head == "dense":
            draft_from_logits(device, logits, out)
        else:
            draft_from_clusters(device, scores, hidden, norm, 1e-6, table, out)
        assert out.history[:, 7].tolist() == out.rows[:, TOKEN].tolist() == results[:, PICKED].tolist()


LOOKUPS = {
    "the longest match": ([1, 2, 3, 7, 8, 9, 2, 3, 4, 1, 2, 3], [7, 8, 9]),
    "the latest of equals": ([2, 3, 7, 2, 3, 8, 9, 4, 2, 3], [8, 9, 4]),
    "no longer than the limit": ([5, 1, 2, 3, 7, 6, 1, 2, 3, 8, 5, 1, 2, 3], [8, 5, 1]),
    "a short cycle": ([4, 5, 4, 5], [4, 5, 4]),
    "too short a match": ([3, 7, 8, 3], [3, 3, 3]),
    "far back": ([1, 2, 7, 8, 9, *range(10, 3000), 1, 2], [7, 8, 9]),
}


@pytest.mark.parametrize(("tokens", "drafts"), LOOKUPS.values(), ids=LOOKUPS)
def test_prompt_lookup(gpu, tokens, drafts):
    for device in (gpu, None):
        history = ints([[0] * (len(tokens) + 3), tokens[:-1] + [0] * 4])
        progress = SlotProgress(ints([0, len(tokens) - 1]), ints([0, tokens[-1]]))
        draft_from_history(device, ints([(1, 0, 0, 0), (PADDING, 0, 0, 0)]), progress, history, range(2, 4), 3)
        assert history.tolist() == [[0] * (len(tokens) + 3), tokens + drafts]


@pytest.mark.parametrize(
    ("made", "drafts"), [([3, 9], [3, 4, 5, 1]), ([8, 9], [8, 9, 8, 8])], ids=["agrees", "differs"]
)
def test_lookup_takes_over_only_from_a_drafter_that_begins_the_same_copy(gpu, made, drafts):
    for device in (gpu, None):
        history, progress = ints([[1, 2, 3, 4, 5, 1, 0, *made, 7, 7, 7]]), SlotProgress(ints([6]), ints([2]))
        draft_from_history(device, ints([(0, 0, 0, 0)]), progress, history, range(2, 4), 4, len(made))
        assert history.tolist() == [[1, 2, 3, 4, 5, 1, 2, *drafts, 7]]


def judge(gpu, sequences, synthetic_rates=None):
    """Each sequence is its rows' tokens and the tokens that they picked, from position 10. Slots count down."""
    count = len(sequences)
    rows = [(count - 1 - at, 10 + i, token, 0) for at, (fed, _) in enumerate(sequences) for i, token in enumerate(fed)]
    results = ints([token for _, picked in sequences for token in picked])[:, None].repeat(1, RESULT_WIDTH)
    hidden = torch.arange(len(rows))[:, None].repeat(1, 5376).bfloat16()
    progress, states = SlotProgress(*torch.zeros(2, count).int()), torch.empty(count, 5376).bfloat16()
    accept_drafts(gpu, ints(rows), results, progress, hidden, states, synthetic_rates)
    slots = zip(progress.lengths.tolist(), progress.last_tokens.tolist(), states.float().mean(1).tolist(), strict=True)
    return results[:, 0].tolist(), list(slots)[::-1]


def test_drafts_are_accepted_up_to_the_first_that_differs(gpu):
    sequences = [
        ([1, 2, 3, 4], [2, 3, 4, 5]),
        ([5, 2, 3, 4], [9, 3, 4, 5]),
        ([1, 2, 3, 4], [2, 9, 4, 5]),
        ([1], [1]),
        ([1, 2, 3], [2, NO_TOKEN, 4]),
    ]
    no = REJECTED
    tokens = [2, 3, 4, 5, 9, no, no, no, 2, 9, no, no, 1, 2, NO_TOKEN, no]
    slots = [(14, 5, 3), (11, 9, 4), (12, 9, 9), (11, 1, 12), (12, 0, 14)]
    assert judge(gpu, sequences) == judge(None, sequences) == (tokens, slots)


def test_synthetic_acceptance_matches_its_reference(gpu):
    sequences, rates = [([token, 1, 2, 3], [7, 7, 7, 7]) for token in range(24)], torch.tensor([0.8, 0.5, 0.2])
    verdict = judge(gpu, sequences, rates)
    assert verdict == judge(None, sequences, rates)
    assert {length for length, _, _ in verdict[1]} == {11, 12, 13, 14}
