"""The attention kernels against their twins, on a cache in which everything that must not be read is NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from culet.config.model import AttentionKind
from culet.kernels.attention import Attention, AttentionBatch, WorkList, rotate_and_attend
from culet.kernels.attention_work import DecodeWork, PrefillWork
from culet.kernels.batch import PADDING
from culet.kernels.runtime.gpu import Target
from culet.pages.geometry import PAGE_TOKENS
from tests.kernels.checks import assert_matches, noise, norm_weight, real_gpu

# Head width, query heads, KV heads, window, and whether heads are normalised.
GEOMETRIES = {
    "sliding": (256, 8, 2, 70, True),
    "full": (512, 8, 2, None, True),
    "one-kv-head": (256, 8, 1, 70, True),
    "llama": (128, 6, 2, None, False),
    "smollm2": (64, 9, 3, None, False),
}


def make_layer(head_dim, num_heads, num_kv_heads, window, normed):
    norms = (norm_weight(head_dim), norm_weight(head_dim)) if normed else (None, None)
    return Attention(AttentionKind(head_dim, num_kv_heads, window, ()), num_heads, 2 * head_dim**-0.5, 1e-6, *norms)


def make_step(target, layer, decodes, chunks, owns_kv=True, slack=0):
    """`decodes` are positions and `chunks` are ranges of them. The host overestimates the positions by `slack`."""
    kind = layer.kind
    spans = [range(position, position + 1) for position in decodes] + chunks
    pages_each = max(span.stop for span in spans) // PAGE_TOKENS + 1
    page_table = torch.randperm(len(spans) * pages_each).view(len(spans), pages_each).int()
    cache = torch.empty(page_table.numel(), 2, 2, kind.num_kv_heads, PAGE_TOKENS, kind.head_dim).bfloat16()[:, 1]
    for slot, span in enumerate(spans):
        first = max(0, span.start - kind.window + 1) // PAGE_TOKENS * PAGE_TOKENS if kind.window else 0
        known = torch.arange(first, span.start if owns_kv else span.stop)
        values = noise(len(known), 2, kind.num_kv_heads, kind.head_dim)
        cache[page_table[slot, known // PAGE_TOKENS], :, :, known % PAGE_TOKENS] = values

    rows = [(slot, position, 0, 0) for slot, span in enumerate(spans) for position in span] + [(PADDING, 0, 0, 0)]
    angles = 7 * torch.rand(len(rows), kind.head_dim)
    turns = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, kind.head_dim // 2 :]
    ends = np.cumsum([len(span) for span in spans]).tolist()
    chunk_rows = [range(end - len(span), end) for span, end in zip(spans, ends, strict=True)][len(decodes) :]
    batch = AttentionBatch(
        torch.tensor(rows).int(),
        turns,
        page_table,
        work_list(DecodeWork(kind, len(decodes), target), np.array(decodes) + slack) if decodes else None,
        work_list(PrefillWork(kind, layer.num_heads, len(rows), len(chunks), target), chunk_rows) if chunks else None,
        torch.zeros(4096).int(),
    )
    return noise(len(rows), (layer.num_heads + 2 * kind.num_kv_heads * owns_kv) * kind.head_dim), batch, cache


def work_list(work, rows):
    items = np.zeros((work.capacity, 4), dtype=np.int32)
    work.fill(items, rows)
    return WorkList(torch.tensor(items), work.tiles)


def check(gpu, layer, qkv, batch, cache):
    expected_cache = cache.clone()
    expected = rotate_and_attend(None, qkv, layer, batch, expected_cache)
    out = rotate_and_attend(gpu, qkv, layer, batch, cache)
    heads = -1, layer.kind.head_dim
    assert_matches(out[:-1].view(heads), expected[:-1].view(heads), 1e-2)
    assert torch.equal(cache.isnan(), expected_cache.isnan())
    assert_matches(cache.nan_to_num(), expected_cache.nan_to_num())
    assert not batch.arrivals.any()


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("decodes", [[0, 200], [15, 16, 31, 32, 69, 70, 85, 300]], ids=["few", "many"])
def test_decodes(gpu, geometry, decodes):
    layer = make_layer(*GEOMETRIES[geometry])
    check(gpu, layer, *make_step(gpu.target, layer, decodes, []))


@pytest.mark.parametrize("geometry", ["sliding", "full"])
def test_decodes_over_borrowed_keys(gpu, geometry):
    layer = replace(make_layer(*GEOMETRIES[geometry]), k_norm=None)
    check(gpu, layer, *make_step(gpu.target, layer, [0, 64, 191], [], owns_kv=False))


@pytest.mark.parametrize(("num_sms", "position", "slack"), [(2, 300, 0), (132, 900, 0), (132, 20, 400)])
def test_any_count_of_splits(gpu, num_sms, position, slack):
    """One block for many tiles; more splits than a merge takes at once; and splits that turn out to have no keys."""
    layer = make_layer(*GEOMETRIES["llama"])
    check(gpu, layer, *make_step(Target(gpu.target.arch, num_sms), layer, [position], [], slack=slack))


def test_several_tokens_share_a_decode_tile(gpu):
    layer = make_layer(*GEOMETRIES["sliding"])
    qkv, batch, cache = make_step(gpu.target, layer, [], [range(126, 130)])
    items = torch.tensor([(0, 4, split, 2) for split in range(2)]).int()
    decodes = WorkList(items, DecodeWork(layer.kind, 1, gpu.target).tiles)
    check(gpu, layer, qkv, replace(batch, decodes=decodes, chunks=None), cache)


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_chunks_beside_decodes(gpu, geometry):
    layer = make_layer(*GEOMETRIES[geometry])
    check(gpu, layer, *make_step(gpu.target, layer, [40], [range(33), range(150, 172), range(9, 10)]))


@pytest.mark.parametrize("geometry", ["sliding", "full"])
def test_tiles_for_small_shared_memory(gpu, geometry):
    layer = make_layer(*GEOMETRIES[geometry])
    check(gpu, layer, *make_step(Target(89, 128), layer, [90], [range(70, 90)]))


@real_gpu
@pytest.mark.parametrize("geometry", [(256, 8, 2, 512, True), (512, 8, 2, None, True), (128, 24, 8, None, False)])
@pytest.mark.parametrize(
    ("decodes", "chunks"),
    [
        ([767], []),
        ([20000], []),
        ([511, 512, 513, 527], []),
        (list(range(5, 3200, 100)), []),
        ([700], [range(900, 1925)]),
    ],
)
def test_real_sizes(gpu, geometry, decodes, chunks):
    layer = make_layer(*geometry)
    check(gpu, layer, *make_step(gpu.target, layer, decodes, chunks))
