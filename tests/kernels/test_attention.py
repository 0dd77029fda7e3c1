"""The attention kernels against their references, on a cache in which everything that must not be read is NaN."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

from culet.config.model import AttentionKind
from culet.kernels.attention.cache import CacheScales, LayerCache
from culet.kernels.attention.ops import (
    Attention,
    AttentionBatch,
    PrefixList,
    WorkList,
    attend_reference,
    rotate,
    rotate_and_attend,
)
from culet.kernels.attention.work import (
    DECODE_QUERIES,
    LONG_CONTEXT_TOKENS,
    LONG_STEP_TOKENS,
    NUM_KEYS,
    SPLIT_KEYS,
    DecodeWork,
    Group,
    PrefillWork,
    PrefixWork,
)
from culet.kernels.batch import PADDING, POSITION, SOFT
from culet.kernels.runtime.gpu import Target
from culet.pages.geometry import PAGE_TOKENS
from tests.kernels.checks import assert_matches, assert_rounded_to_fp8, noise, norm_weight, real_gpu

# Head width, query heads, KV heads, window, and whether heads are normalised.
GEOMETRIES = {
    "sliding": (256, 8, 2, 70, True),
    "full": (512, 8, 2, None, True),
    "one-kv-head": (256, 8, 1, 70, True),
    "llama": (128, 6, 2, None, False),
    "smollm2": (64, 9, 3, None, False),
}
GEOMETRIES |= {f"{name}-fp8": (*GEOMETRIES[name], True) for name in ("sliding", "full", "llama", "smollm2")}
GEOMETRIES |= {"12b": (512, 16, 1, None, True, False, True), "26b-fp8": (512, 16, 2, None, True, True, True)}
FP8_SCALES = CacheScales(keys=0.03, values=0.7)
SMALL = Target(89, 6)  # Its tiles, for 99 KB and no wgmma, run on any GPU.


def make_layer(head_dim, num_heads, num_kv_heads, window, normed, fp8_cache=False, shares_kv_projection=False):
    norms = (norm_weight(head_dim), norm_weight(head_dim)) if normed else (None, None)
    kind = AttentionKind(head_dim, num_kv_heads, window, (), fp8_cache, shares_kv_projection)
    return Attention(kind, num_heads, 2 * head_dim**-0.5, 1e-6, *norms)


def make_step(target, layer, decodes, chunks, owns_kv=True, slack=0, padded_tokens=0, num_layers=2, is_long=False):
    """`decodes` are positions and `chunks` are ranges of them. The host overestimates the positions by `slack`."""
    kind = layer.kind
    spans = [range(position, position + 1) for position in decodes] + chunks
    pages_each = max(span.stop for span in spans) // PAGE_TOKENS + 1
    page_table = torch.randperm(len(spans) * pages_each).view(len(spans), pages_each).int()
    dtype, scales = (torch.float8_e4m3fn, FP8_SCALES) if kind.fp8_cache else (torch.bfloat16, CacheScales())
    shape = page_table.numel(), num_layers, 2, kind.num_kv_heads, PAGE_TOKENS, kind.head_dim
    cache = LayerCache(torch.empty(shape, dtype=dtype)[:, -1], scales)
    for slot, span in enumerate(spans):
        first = max(0, span.start - kind.window + 1) // PAGE_TOKENS * PAGE_TOKENS if kind.window else 0
        known = torch.arange(first, span.start if owns_kv else span.stop)
        values = noise(len(known), 2, kind.num_kv_heads, kind.head_dim)
        cache.write(page_table[slot, known // PAGE_TOKENS], known, values.float())

    rows = [(slot, position, 0, 0) for slot, span in enumerate(spans) for position in span] + [(PADDING, 0, 0, 0)]
    angles = 7 * torch.rand(len(rows), kind.head_dim)
    rope = torch.stack([angles.cos(), angles.sin()], dim=-1)[:, kind.head_dim // 2 :]
    ends = np.cumsum([len(span) for span in spans]).tolist()
    chunk_rows = [range(end - len(span), end) for span, end in zip(spans, ends, strict=True)][len(decodes) :]
    is_long = is_long or any(chunk.start >= LONG_CONTEXT_TOKENS for chunk in chunks)
    prefill = PrefillWork(kind, layer.num_heads, max(len(rows), padded_tokens), len(chunks), target, is_long)
    batch = AttentionBatch(
        torch.tensor(rows).int(),
        rope,
        page_table,
        work_list(DecodeWork(kind, len(decodes), target), np.array(decodes) + slack) if decodes else None,
        work_list(prefill, chunk_rows, np.array(rows)[:, POSITION]) if chunks else None,
    )
    num_projections = 0 if not owns_kv else 1 if kind.shares_kv_projection else 2
    return noise(len(rows), (layer.num_heads + num_projections * kind.num_kv_heads) * kind.head_dim), batch, cache


def work_list(work, *rows):
    items = np.zeros((work.capacity, 4), dtype=np.int32)
    work.fill(items, *rows)
    return WorkList(torch.tensor(items), work.tiles, split_capacity=getattr(work, "split_capacity", 0))


def share_prefixes(target, layer, batch, decodes, groups):
    """Gives the members of each group the first pages of its first."""
    for sequences, num_keys in groups:
        pages = slice(num_keys // PAGE_TOKENS)
        batch.page_table[sequences, pages] = batch.page_table[sequences[0], pages].clone()
    work = PrefixWork(layer.kind, layer.num_heads, len(decodes), 1, target)
    items, shares = (np.zeros((count, 4), dtype=np.int32) for count in (work.capacity, len(decodes)))
    work.fill(items, shares, groups)
    own = work_list(DecodeWork(layer.kind, len(decodes), target), np.array(decodes) - shares[:, NUM_KEYS])
    return replace(
        batch, decodes=own, prefixes=PrefixList(WorkList(torch.tensor(items), work.tiles), torch.tensor(shares))
    )


def check(gpu, layer, qkv, batch, cache, quantize=False):
    expected_cache = LayerCache(cache.pages.clone(), cache.scales)
    q = rotate(None, qkv, layer, batch, expected_cache)
    out = rotate_and_attend(gpu, qkv, layer, batch, cache, quantize)
    stored, expected = cache.pages.float(), expected_cache.pages.float()
    assert torch.equal(stored.isnan(), expected.isnan())
    if cache.is_fp8:
        # Float32's last bit can tip a value to the next FP8 one, so the reference attends over what the kernels stored.
        torch.testing.assert_close(stored, expected, rtol=1 / 8, atol=2**-9, equal_nan=True)
        assert (stored.nan_to_num() != expected.nan_to_num()).sum() <= 2 + qkv.numel() // 10_000
        expected_cache = cache
    else:
        assert_matches(stored.nan_to_num(), expected.nan_to_num())
    heads, attended = (-1, layer.kind.head_dim), attend_reference(q, layer, batch, expected_cache)[:-1]
    if quantize:
        assert_rounded_to_fp8(out.rows(slice(-1)), attended, 2e-2)
    else:
        assert_matches(out[:-1].view(heads), attended.view(heads), 1e-2)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("decodes", [[0, 200], [15, 16, 31, 32, 69, 70, 85, 300]], ids=["few", "many"])
def test_decodes(gpu, geometry, decodes):
    layer = make_layer(*GEOMETRIES[geometry])
    check(gpu, layer, *make_step(gpu.target, layer, decodes, []))


@pytest.mark.parametrize("num_sequences", [32, 128])
def test_the_tiles_of_large_batches(gpu, num_sequences):
    layer, decodes = make_layer(*GEOMETRIES["sliding"]), [0, 63, 64, 200]
    qkv, batch, cache = make_step(gpu.target, layer, decodes, [])
    work = work_list(DecodeWork(layer.kind, num_sequences, gpu.target), np.array(decodes))
    check(gpu, layer, qkv, replace(batch, decodes=work), cache)


@pytest.mark.parametrize("geometry", ["sliding", "full", "full-fp8"])
def test_decodes_of_a_kv_sharing_layer(gpu, geometry):
    layer = replace(make_layer(*GEOMETRIES[geometry]), k_norm=None)
    check(gpu, layer, *make_step(gpu.target, layer, [0, 64, 191], [], owns_kv=False))


@pytest.mark.parametrize(("num_sms", "position", "slack"), [(2, 300, 0), (132, 900, 0), (132, 20, 400)])
def test_any_count_of_splits(gpu, num_sms, position, slack):
    """One block for many tiles; more splits than a merge takes at once; and splits that turn out to have no keys."""
    layer = make_layer(*GEOMETRIES["llama"])
    check(gpu, layer, *make_step(Target(gpu.target.arch, num_sms), layer, [position], [], slack=slack))


@pytest.mark.parametrize(("geometry", "num_sequences"), [("sliding", 1), ("sliding", 8), ("sliding-fp8", 1)])
def test_several_tokens_share_a_decode_tile(gpu, geometry, num_sequences):
    layer = make_layer(*GEOMETRIES[geometry])
    qkv, batch, cache = make_step(gpu.target, layer, [], [range(126, 130)])
    decodes = work_list(DecodeWork(layer.kind, num_sequences, gpu.target, 4), np.array([126]), np.array([4]))
    check(gpu, layer, qkv, replace(batch, decodes=decodes, chunks=None), cache)


@pytest.mark.parametrize(("kv_heads", "window"), [(2, 512), pytest.param(16, 1024, marks=real_gpu)], ids=["E4B", "31B"])
def test_drafts_at_the_end_of_a_whole_window(gpu, kv_heads, window):
    """On Hopper, the first is merged by a cluster whose blocks have nearly all got keys."""
    layer = make_layer(256, max(8, 2 * kv_heads), kv_heads, window, True)
    qkv, batch, cache = make_step(gpu.target, layer, [], [range(window + 14, window + 18)])
    decodes = work_list(DecodeWork(layer.kind, 1, gpu.target, 4), np.array([window + 14]), np.array([4]))
    check(gpu, layer, qkv, replace(batch, decodes=decodes, chunks=None), cache)


@pytest.mark.parametrize(("geometry", "tokens", "queries"), [("sliding", 23, 16), ("full", 400, 32), ("12b", 9, 16)])
def test_short_prompts_take_small_blocks(gpu, geometry, tokens, queries):
    layer = make_layer(*GEOMETRIES[geometry])
    if layer.kind.window is None and not gpu.target.has_wgmma:
        pytest.skip("off Hopper, full layers always take large blocks")
    qkv, batch, cache = make_step(Target(gpu.target.arch, 132), layer, [40], [range(60, 67)], padded_tokens=tokens)
    assert batch.chunks.tiles.queries == queries
    check(gpu, layer, qkv, batch, cache)


@pytest.mark.parametrize("geometry", ["sliding", "26b-fp8", "smollm2"])
def test_results_in_fp8(gpu, geometry):
    """Decodes of one split and of several, beside a prompt; then with a shared prefix; then a run of drafts."""
    if not gpu.target.has_wgmma:
        pytest.skip("only Hopper rounds activations")
    layer, decodes, target = make_layer(*GEOMETRIES[geometry]), [3, 700, 70, 130, 64], Target(90, 40)
    check(gpu, layer, *make_step(target, layer, decodes, [range(20, 29)]), quantize=True)
    if layer.kind.window is None:
        qkv, batch, cache = make_step(target, layer, decodes, [])
        check(gpu, layer, qkv, share_prefixes(target, layer, batch, decodes, [Group([1, 3, 4], 64)]), cache, True)
    qkv, batch, cache = make_step(target, layer, [], [range(126, 128)])
    drafts = work_list(DecodeWork(layer.kind, 1, target, 2), np.array([126]), np.array([2]))
    check(gpu, layer, qkv, replace(batch, decodes=drafts, chunks=None), cache, quantize=True)


@pytest.mark.parametrize("geometry", ["sliding", "26b-fp8"])
def test_drafts_that_span_several_blocks(gpu, geometry):
    """The first sequence's new keys straddle two splits, and the second has fewer drafts."""
    layer, spans = make_layer(*GEOMETRIES[geometry]), [range(59, 70), range(3, 9)]
    qkv, batch, cache = make_step(gpu.target, layer, [], spans)
    run = DECODE_QUERIES // (layer.num_heads // layer.kind.num_kv_heads)
    runs = [span[first : first + run] for span in spans for first in range(0, len(span), run)]
    work = DecodeWork(layer.kind, len(runs), Target(gpu.target.arch, 132), run)
    items = np.zeros((work.capacity, 4), dtype=np.int32)
    work.fill(items, np.array([each.start for each in runs]), np.array([len(each) for each in runs]))
    check(gpu, layer, qkv, replace(batch, decodes=WorkList(torch.tensor(items), work.tiles, 15), chunks=None), cache)


def test_a_repeated_block_is_not_taken_for_later_rows_of_its_sequence(gpu):
    """A block drafter pads with its first sequence, whose earlier keys must stay as they are."""
    layer = make_layer(*GEOMETRIES["sliding"])
    qkv, batch, cache = make_step(gpu.target, layer, [], [range(59, 63), range(3, 7)])
    rotate(None, qkv, layer, batch, expected := LayerCache(cache.pages.clone(), cache.scales))
    order, items = [*range(8), *range(4)], torch.tensor([(first, 4, 0, 1) for first in (0, 4, 8)]).int()
    decodes = WorkList(items, DecodeWork(layer.kind, 4, gpu.target, 4).tiles, 15)
    batch = replace(batch, rows=batch.rows[order], rope=batch.rope[order], decodes=decodes, chunks=None)
    rotate_and_attend(gpu, qkv[order], layer, batch, cache)
    assert_matches(cache.pages.float().nan_to_num(), expected.pages.float().nan_to_num())


@pytest.mark.parametrize(("geometry", "is_small"), [("12b", 0), ("26b-fp8", 0), ("llama", 0), ("12b", 1)])
def test_decodes_share_prefixes(gpu, geometry, is_small):
    """Two groups, one of which overflows a block of 12B's, and a sequence in neither."""
    layer, decodes = make_layer(*GEOMETRIES[geometry]), [192, 70, 200, 30, 64, 260, 193, 207]
    qkv, batch, cache = make_step(gpu.target, layer, decodes, [])
    groups = [Group([4, 1], 64), Group([5, 0, 7, 2, 6], 192)]
    check(gpu, layer, qkv, share_prefixes(SMALL if is_small else gpu.target, layer, batch, decodes, groups), cache)


@pytest.mark.parametrize("is_small", [False, True])
def test_wide_heads_follow_rising_scores(gpu, is_small):
    """They lie so far apart that later tiles would overflow float16 under the first one's peaks."""
    layer = replace(make_layer(*GEOMETRIES["26b-fp8"]), score_scale=1.0)
    check(gpu, layer, *make_step(SMALL if is_small else gpu.target, layer, [], [range(315, 323)]))


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_chunks_beside_decodes(gpu, geometry):
    layer = make_layer(*GEOMETRIES[geometry])
    check(gpu, layer, *make_step(gpu.target, layer, [40], [range(33), range(150, 172), range(9, 10)]))


@pytest.mark.parametrize("geometry", ["sliding", "sliding-fp8", "full", "llama", "smollm2-fp8", "26b-fp8"])
def test_chunks_of_a_long_step(gpu, geometry):
    layer, chunks = make_layer(*GEOMETRIES[geometry]), [range(45), range(190, 202), range(9, 10)]
    check(gpu, layer, *make_step(gpu.target, layer, [], chunks, padded_tokens=LONG_STEP_TOKENS + 1))


@pytest.mark.parametrize(
    ("geometry", "padded_tokens", "target"),
    [
        *itertools.product(["sliding", "sliding-fp8"], [0, LONG_STEP_TOKENS + 1], [None]),
        ("sliding-fp8", 0, Target(89, 24)),  # Blocks of four warps.
    ],
)
def test_images_attend_bidirectionally(gpu, geometry, padded_tokens, target):
    """One longer than the window, two within a block's rows, a clip, and one that began before its chunk."""
    layer, chunks = make_layer(*GEOMETRIES[geometry]), [range(130), range(200, 240)]
    qkv, batch, cache = make_step(target or gpu.target, layer, [40], chunks, padded_tokens=padded_tokens)
    for first, end in (4, 101), (103, 107), (109, 120), (131, 165):
        batch.rows[first:end, SOFT] = torch.arange(end - first, 0, -1)
    batch.rows[122:129, SOFT] = 1
    check(gpu, layer, qkv, replace(batch, sees_ahead=True), cache)


@pytest.mark.parametrize("geometry", ["sliding", "full", "full-fp8", "llama", "smollm2-fp8"])
def test_tiles_for_small_shared_memory(gpu, geometry):
    layer = make_layer(*GEOMETRIES[geometry])
    qkv, batch, cache = make_step(SMALL, layer, [90], [range(45), range(190, 202), range(9, 10)])
    assert batch.chunks.tiles.kernel == "prefill_attention"
    check(gpu, layer, qkv, batch, cache)


@pytest.mark.parametrize(
    ("geometry", "firsts", "length"), [("sliding", range(96, 100), 32), ("llama", range(52, 58), 11)]
)
def test_a_warp_masks_every_tile_that_needs_it(gpu, geometry, firsts, length):
    """Between them, the chunks put a warp's first and last tokens on each side of a tile's edge."""
    layer = make_layer(*GEOMETRIES[geometry])
    qkv, batch, cache = make_step(SMALL, layer, [], [range(first, first + length) for first in firsts])
    assert batch.chunks.tiles.kernel == "prefill_attention"
    check(gpu, layer, qkv, batch, cache)


@pytest.mark.parametrize(
    ("geometry", "arch", "quantize"), [("12b", 90, True), ("26b-fp8", 90, False), ("full", 89, False)]
)
def test_a_short_chunk_on_a_long_context_is_split(gpu, geometry, arch, quantize):
    """Beside a decode and a chunk that is not. One run starts on the very boundary of its last split."""
    if arch == 90 and not gpu.target.has_wgmma:
        pytest.skip("these tiles are Hopper's")
    layer = make_layer(*GEOMETRIES[geometry])
    qkv, batch, cache = make_step(Target(arch, 12), layer, [40], [range(3), range(512, 517)], is_long=True)
    assert batch.chunks.items[0, 3] == 2 and 1 in batch.chunks.items[:, 3]
    check(gpu, layer, qkv, batch, cache, quantize)


@pytest.mark.parametrize("target", [Target(90, 132), Target(89, 128), Target(120, 170), Target(121, 48)], ids=str)
@pytest.mark.parametrize(("num_heads", "num_kv_heads"), [(8, 2), (16, 2), (32, 4)], ids=["E4B", "26B", "31B"])
def test_a_follow_up_fills_the_gpu(target, num_heads, num_kv_heads):
    for tokens, padded in (30, 32), (100, 128), (500, 512):
        work = PrefillWork(AttentionKind(512, num_kv_heads, None, ()), num_heads, padded, 1, target, True)
        items = work_list(work, [range(tokens)], np.arange(30_000, 30_000 + tokens)).items
        waves = num_kv_heads * int((items[:, 1] > 0).sum()) / target.num_sms
        assert waves / np.ceil(waves) > 0.8, tokens


def test_any_chunks_are_listed_once_with_their_splits_first():
    rng = np.random.default_rng(0)
    for _ in range(200):
        lengths = rng.integers(1, rng.choice([9, 200]), rng.integers(1, 6))
        starts = rng.integers(0, rng.choice([700, 5000, 262_000], len(lengths)))
        positions = np.concatenate([start + np.arange(length) for start, length in zip(starts, lengths, strict=True)])
        chunks = [range(end - length, end) for length, end in zip(lengths, lengths.cumsum(), strict=True)]
        target = Target(int(rng.choice([89, 90])), int(rng.choice([20, 132])))
        work = PrefillWork(AttentionKind(512, 2, None, ()), 16, len(positions), len(chunks), target, True)
        items = [item for item in work_list(work, chunks, positions.astype(np.int32)).items.tolist() if item[1]]
        runs = [(first, count, splits) for first, count, split, splits in items if split == 0]
        assert items == [[first, count, split, splits] for first, count, splits in runs for split in range(splits)]
        assert sorted(first + row for first, count, _ in runs for row in range(count)) == list(range(len(positions)))
        assert all(splits == 1 or splits <= positions[first] // SPLIT_KEYS for first, _, splits in runs)
        assert all(splits == 1 for *_, splits in items[work.split_capacity :])


def test_fp8_rounds_to_even_and_saturates(gpu):
    """Every bfloat16 but NaN, as values. Llama's are stored as they come."""
    layer = make_layer(*GEOMETRIES["llama-fp8"])
    qkv, batch, cache = make_step(gpu.target, layer, [], [range(256)])
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).view(256, 256)
    qkv[:-1, -256:] = values.masked_fill(values.isnan(), 0)
    caches = [LayerCache(cache.pages.clone(), CacheScales(1.0, 0.25)) for _ in range(2)]
    for path, copy in zip((gpu, None), caches, strict=True):
        rotate(path, qkv, layer, batch, copy)
    stored, expected = (copy.pages.view(torch.uint8)[batch.page_table[0, :-1], 1] for copy in caches)
    assert torch.equal(stored, expected) and len(stored.unique()) == 254


@pytest.mark.parametrize("column", [-3, -300], ids=["value", "key"])
@pytest.mark.parametrize("position", [5, 14])
@pytest.mark.parametrize(("window", "target"), [(70, None), (None, None), (None, SMALL)])
def test_fp8_keeps_nan(gpu, column, position, window, target):
    """One NaN in the last KV head of one token, which the last query must notice there and only there."""
    layer = make_layer(128, 6, 2, window, False, True)
    qkv, batch, cache = make_step(target or gpu.target, layer, [], [range(20)], is_long=True)
    qkv[position, column] = torch.nan
    for path in (gpu, None):
        last = rotate_and_attend(path, qkv, layer, batch, cache)[19].view(layer.num_heads, -1)
        assert last.isnan().any(dim=1).tolist() == [False] * 3 + [True] * 3


@real_gpu
@pytest.mark.parametrize("fp8_cache", [False, True])
@pytest.mark.parametrize("geometry", [(256, 8, 2, 512, True), (512, 8, 2, None, True), (128, 24, 8, None, False)])
@pytest.mark.parametrize(
    ("decodes", "chunks"),
    [
        ([767], []),
        ([20000], []),
        ([511, 512, 513, 527], []),
        (list(range(5, 3200, 100)), []),
        ([700], [range(900, 1925)]),
        ([], [range(900, 1400)]),
        ([], [range(30_000, 30_500)]),
        ([700], [range(30_000, 30_030), range(200)]),
    ],
)
def test_real_sizes(gpu, geometry, fp8_cache, decodes, chunks):
    layer = make_layer(*geometry, fp8_cache)
    check(gpu, layer, *make_step(gpu.target, layer, decodes, chunks))


@real_gpu
@pytest.mark.parametrize(("fp8_cache", "num_layers"), [(False, 9), (True, 17)])
def test_the_full_context(gpu, fp8_cache, num_layers):
    """A decode and both kernels' chunks at position 262,143, in a cache too large for 32-bit offsets."""
    layer, last = make_layer(512, 16, 1, None, True, fp8_cache), 262_143
    chunk = [range(last - 8, last + 1)]
    for decodes, chunks, padded in ([last], [], 0), ([], chunk, 0), ([], chunk, LONG_STEP_TOKENS + 1):
        qkv, batch, cache = make_step(gpu.target, layer, decodes, chunks, padded_tokens=padded, num_layers=num_layers)
        assert len(cache.pages) * cache.pages.stride(0) * cache.pages.element_size() > 2**32
        out = rotate_and_attend(gpu, qkv, layer, batch, cache)
        expected = attend_reference(rotate(gpu, qkv, layer, batch, cache), layer, batch, cache)
        assert_matches(out[:-1].view(-1, 512), expected[:-1].view(-1, 512), 1e-2)
        del cache
