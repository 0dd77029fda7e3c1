"""Attention's tile sizes and work lists, which the host plans from upper bounds on the sequence lengths.

A work item is four int32: first row, row count (zero for padding), KV split and split count. `DecodeWork` is split-KV
decoding, `PrefillWork` tiles prompt chunks, and `PrefixWork` is cascade attention: a block reads a shared prefix once
for many decodes. Prefix items number rows in group order, and come with a `Share` (work.cuh) for each row.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from culet.config.model import AttentionKind
from culet.kernels.runtime.gpu import Target
from culet.pages.geometry import PAGE_TOKENS

WORK_WIDTH = 4
DECODE_QUERIES = 16
LONG_STEP_TOKENS = 1024  # Up to here, the large blocks of warpgroup_attention.cu would leave most SMs idle.
LONG_CONTEXT_TOKENS = 4096  # Before a chunk. Splitting may pay for fewer too, which has not been measured.
SPLIT_KEYS = 64  # As in task.cuh.
NUM_KEYS, FIRST_INDEX, NUM_SPLITS, MEMBER = range(4)  # The fields of a `Share`.
_MAX_SPLITS = 64  # Each thread of the merge reads them all.
_MIN_SPLITS = 3  # Per prefix, on average. With fewer, rounding down would leave too many SMs idle.
_SPLIT_WAVES = 4  # The most that a step's split chunks take, which bounds the memory of their partial outputs.
_SPLIT_COST_KEYS = 256  # An estimate of the time to load a split's queries, and to store and merge its output.

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class AttentionTiles:
    queries: int  # Per block: tokens times the GQA group size.
    keys: int  # Per pipeline stage.
    stages: int
    warps: int
    blocks_per_sm: int = 1  # The occupancy that split-KV aims for.
    late_trigger: bool = False  # Trigger PDL after our own wait, so that the next grid spreads evenly over the SMs.
    kernel: Literal["attention", "prefill_attention", "warpgroup_attention", "wide_attention"] = "attention"
    evict_first: bool = False  # Load K and V as evict-first, which keeps prefetched weights in L2.
    keeps_shared: bool = False  # Except a window that several layers share, which L2 then holds for the next of them.
    merged_at_once: int = 18  # Splits that the merge loads together: about as many as a sequence has.
    cluster: int = 1  # If more, so many blocks split each work item, and merge it too: see cluster_attention.cu.

    def shared_bytes(self, head_dim: int, fp8_cache: bool) -> int:
        """The size of the shared `struct`, which the kernel checks."""
        if self.kernel == "wide_attention":
            stage_bytes = 2 * (self.keys * head_dim + 128) + (2 * self.keys + 4) * self.queries + 48
            return (2 * head_dim + 28) * self.queries + self.stages * stage_bytes + 16
        if self.kernel == "warpgroup_attention":
            buffers = 2 * self.stages + (head_dim > 256)
            return 2 * head_dim * (self.queries + buffers * self.keys) + 16 * buffers
        if self.kernel == "prefill_attention":
            partial_scores = 8 * self.queries * self.keys if head_dim > 256 else 0
            return 2 * self.stages * self.keys * head_dim * (1 if fp8_cache else 2) + partial_scores
        scorers = min(self.warps // (self.queries // 16), self.keys // 8)
        column_bytes = 2 * self.queries + 2 * self.stages * self.keys * (1 if fp8_cache else 2)
        inbox_bytes = self.queries * (2 * head_dim + 4 * self.cluster) + 16 if self.cluster > 1 else 0
        return column_bytes * head_dim + self.queries * (2 * (self.keys + 8) + 4 * scorers) + inbox_bytes


def decode_tiles(kind: AttentionKind, num_sequences: int, run_rows: int, target: Target) -> AttentionTiles:
    head_dim, fp8_cache, num_heads = kind.head_dim, kind.fp8_cache, num_sequences * kind.num_kv_heads
    if num_sequences <= 4:  # Latency-bound: each block takes a tile or two, loaded before its PDL wait.
        if target.has_wgmma and head_dim == 256 and kind.window:
            if num_heads <= 8 and kind.window <= 512:  # A cluster holds a whole window, which spares the merge.
                return AttentionTiles(DECODE_QUERIES, 80, 1, 16, late_trigger=True, cluster=8)
            if num_sequences == 1 and num_heads >= 16 and not fp8_cache:  # So many heads leave few SMs to each.
                return AttentionTiles(DECODE_QUERIES, 96, 1, 16)
        warps = min(16 if run_rows > 1 else 8, head_dim // 16)  # A warp prepares one head of one row at a time.
        return AttentionTiles(DECODE_QUERIES, 32, 2 if fp8_cache or (run_rows > 1 and head_dim <= 256) else 1, warps)
    keys = 64 if fp8_cache else 32  # The same bytes in flight either way.
    stages, warps, blocks_per_sm = (1, 8, 2) if head_dim > 256 else (2, 4, 3)
    tiles = AttentionTiles(
        DECODE_QUERIES, keys, stages, warps, blocks_per_sm, late_trigger=run_rows > 1, merged_at_once=4
    )
    resident = target.resident_blocks(tiles.shared_bytes(head_dim, fp8_cache))
    tiles = replace(tiles, blocks_per_sm=min(blocks_per_sm, resident))
    if fp8_cache or not target.has_wgmma:  # The rest was measured on Hopper, and needs its shared memory.
        return tiles
    tiles = replace(tiles, evict_first=True, late_trigger=run_rows > 1 or num_heads > 16)
    if num_heads > 64:
        return tiles
    # With splits this fine, a block has only a tile or two of a window, so one stage is enough.
    if head_dim == 256:
        keys, blocks_per_sm = (32, 4) if run_rows > 1 else (64, 3) if num_heads > 16 else (128, 1)
        tiles = replace(tiles, keys=keys, stages=1, warps=8, blocks_per_sm=blocks_per_sm, keeps_shared=run_rows == 1)
    return replace(tiles, merged_at_once=4 if run_rows > 1 else 8)


@functools.cache
def short_tiles(head_dim: int, fp8_cache: bool, target: Target) -> AttentionTiles:
    """For few queries. The warps of attention.cu share them, so its blocks can be small enough to use every SM."""
    tiles = AttentionTiles(64, 32 if head_dim > 256 else 64, 2, 8, late_trigger=True)
    while tiles.shared_bytes(head_dim, fp8_cache) > target.dynamic_shared_bytes:
        tiles = replace(tiles, keys=tiles.keys // 2) if tiles.keys > PAGE_TOKENS else replace(tiles, queries=32)
    return tiles


def long_tiles(kind: AttentionKind, target: Target) -> AttentionTiles:
    """For many queries or many keys: the largest blocks whose outputs fit in an SM's registers."""
    is_wide = kind.head_dim > 256
    tiles = AttentionTiles(64 if is_wide else 128, 64, 2, 8, merged_at_once=4)
    if not target.has_wgmma:  # A tile of keys takes at most 16 KB, and its scores the registers that are left.
        keys = 64 if kind.head_dim < 256 else 16 if is_wide and not kind.fp8_cache else 32
        if kind.head_dim == 256 and kind.fp8_cache and kind.window is not None:
            tiles = replace(tiles, queries=64, warps=4)  # Two fit in an SM, and one works while the other starts.
        if kind.head_dim == 256 and not kind.fp8_cache:
            tiles = replace(tiles, stages=3)  # With which half the warps lag.
        return replace(tiles, keys=keys, kernel="prefill_attention")
    if is_wide and kind.fp8_cache and kind.window is None:
        return replace(tiles, warps=12, kernel="wide_attention")
    return replace(tiles, keys=32 if is_wide else 64, kernel="warpgroup_attention")


@dataclass(frozen=True)
class DecodeWork:
    """Split-KV for up to `num_sequences` runs of rows, sized so that the blocks fill the GPU and finish together."""

    kind: AttentionKind
    num_sequences: int
    target: Target
    max_run_rows: int = 1

    @functools.cached_property
    def tiles(self) -> AttentionTiles:
        return decode_tiles(self.kind, self.num_sequences, self.max_run_rows, self.target)

    @property
    def capacity(self) -> int:
        """The most items that `fill` makes."""
        most_splits = self._most_splits
        if self.kind.window is not None:
            most_tiles = -(-(self.kind.window + PAGE_TOKENS + self.max_run_rows - 2) // self.tiles.keys)
            most_splits = min(most_splits, most_tiles)
        return min(self._wanted_items + self.num_sequences, most_splits * self.num_sequences)

    def fill(self, work: Ints, positions: Ints, counts: Ints | None = None) -> None:
        """Writes the items for runs of `counts` rows, or of one, from `positions` to the start of zeroed `work`."""
        counts = np.ones_like(positions) if counts is None else counts
        tiles, keys = self.tiles, positions + 1
        if self.kind.window is not None:
            keys = keys - np.maximum(keys - self.kind.window, 0) // PAGE_TOKENS * PAGE_TOKENS
        num_tiles = -(-(keys + counts - 1) // tiles.keys)
        split_tiles = max(1, -(-int(num_tiles.sum()) // self._wanted_items))
        splits = np.minimum(-(-num_tiles // split_tiles), self._most_splits)
        runs = np.repeat(np.arange(len(positions)), splits)
        items = work[: len(runs)]
        items[:, 0] = (counts.cumsum() - counts)[runs]
        items[:, 1] = counts[runs]
        items[:, 2] = np.arange(len(runs)) - (splits.cumsum() - splits)[runs]
        items[:, 3] = splits[runs]

    @property
    def _most_splits(self) -> int:
        return 1 if self.tiles.cluster > 1 else _MAX_SPLITS

    @property
    def _wanted_items(self) -> int:
        # Rounding up adds as much as an item for each sequence, which should not spill into another wave.
        resident = self.tiles.blocks_per_sm * self.target.num_sms // self.kind.num_kv_heads
        return max(1, resident - self.num_sequences, resident * 3 // 4)


@dataclass(frozen=True)
class PrefillWork:
    """Cuts up to `num_chunks` prompt chunks of `num_tokens` in all into runs that fill a block's queries.

    Without a window, a short step may have a long context. Its few runs then fill the GPU by splitting their keys.
    That takes large blocks and a merge, which only Hopper's steps are short enough to notice. So there it is done only
    in a step that `has_long_context`.
    """

    kind: AttentionKind
    num_heads: int
    num_tokens: int
    num_chunks: int
    target: Target
    has_long_context: bool = False

    @functools.cached_property
    def tiles(self) -> AttentionTiles:
        kind, target, tiles = self.kind, self.target, long_tiles(self.kind, self.target)
        if self._may_split and self.num_tokens <= 64:
            # These have the most splits. A merge of their own also makes the self-check compare steps that do split.
            return replace(tiles, merged_at_once=16)
        if self._may_split or self.num_tokens > LONG_STEP_TOKENS or tiles.kernel == "wide_attention":
            return tiles
        # The smallest blocks that still have an SM each.
        sizes = (16, 32, 64) if kind.head_dim >= 256 else (64,)
        queries = next((size for size in sizes if self.num_tokens * self.num_heads <= size * target.num_sms), None)
        if target.has_wgmma or queries in (16, 32):
            tiles = short_tiles(kind.head_dim, kind.fp8_cache, target)
            return replace(tiles, queries=queries or tiles.queries)
        if queries is None:
            return tiles
        return replace(tiles, queries=queries, warps=tiles.warps * queries // tiles.queries, stages=2)

    @functools.cached_property
    def split_capacity(self) -> int:
        """The most items of split runs, which come first. Zero if a full step could not be split in two."""
        most = _SPLIT_WAVES * self.target.num_sms // self.kind.num_kv_heads
        return most if self._may_split and 2 * (self.num_tokens // self._run) <= most else 0

    @property
    def capacity(self) -> int:
        return self.num_tokens // self._run + self.num_chunks + self.split_capacity

    def fill(self, work: Ints, chunks: list[range], positions: Ints) -> None:
        """Writes the items for these ranges of rows to the start of zeroed `work`. `positions` has each row's."""
        # A chunk's last rows see the most keys, so they start first.
        run, end = self._run, 0
        for rows in chunks:
            firsts = np.arange(rows.start, rows.stop, run)[::-1]
            items, end = work[end : end + len(firsts)], end + len(firsts)
            items[:, 0], items[:, 1], items[:, 3] = firsts, np.minimum(rows.stop - firsts, run), 1
        if self.split_capacity and (keys := positions[work[:end, 0]]).max() >= 2 * _SPLIT_COST_KEYS:
            work[:end, 3] = splits = self._choose_splits(keys)
            order = np.argsort(-splits, kind="stable")
            items = work[: splits.sum()]
            items[:] = work[order.repeat(splits[order])]
            items[:, 2] = np.arange(len(items)) - (splits[order].cumsum() - splits[order]).repeat(splits[order])

    def _choose_splits(self, keys: Ints) -> Ints:
        """For runs that follow so many keys. Tries each count of splits for the longest, and takes the quickest."""
        counts = np.arange(1, min(keys.max() // _SPLIT_COST_KEYS, _MAX_SPLITS) + 1)
        splits = np.maximum(-(-counts[:, None] * keys // keys.max()), 1)
        times = keys / splits + _SPLIT_COST_KEYS
        longest = times.max(axis=1)
        # Blocks share a turn on an SM only if they take under half as long as the longest.
        turns = self.kind.num_kv_heads * (splits * np.minimum(2 * times / longest[:, None], 1)).sum(axis=1)
        fits = (splits * (splits > 1)).sum(axis=1) <= self.split_capacity
        chosen: Ints = splits[np.where(fits, np.ceil(turns / self.target.num_sms) * longest, np.inf).argmin()]
        return chosen

    @property
    def _may_split(self) -> bool:
        is_wanted = self.has_long_context or not self.target.has_wgmma
        return is_wanted and self.kind.window is None and self.num_tokens <= LONG_STEP_TOKENS

    @property
    def _run(self) -> int:
        return self.tiles.queries // (self.num_heads // self.kind.num_kv_heads)


class Group(NamedTuple):
    """Two or more decodes that share a prefix in the same pages."""

    sequences: list[int]  # By their order in the step.
    num_keys: int  # A multiple of `SPLIT_KEYS`.


@dataclass(frozen=True, slots=True)
class PrefixWork:
    """Cuts groups into runs of rows that fill a block's queries, and splits their keys to fill whole waves."""

    kind: AttentionKind
    num_heads: int
    num_sequences: int
    rows_each: int
    target: Target

    @property
    def tiles(self) -> AttentionTiles:
        return long_tiles(self.kind, self.target)

    @property
    def capacity(self) -> int:
        most_runs = self.num_sequences * self.rows_each // self._run + self.num_sequences // 2
        return self._wanted_items(most_runs) + most_runs

    def fill(self, work: Ints, shares: Ints, groups: Sequence[Group]) -> None:
        """Writes to the start of zeroed `work`, and to zeroed `shares`."""
        heads, block_queries = self.num_heads // self.kind.num_kv_heads, self.kind.num_kv_heads * self.tiles.queries
        runs = []
        for group in groups:
            rows = np.add.outer(np.array(group.sequences) * self.rows_each, np.arange(self.rows_each)).ravel()
            runs += [(rows[first : first + self._run], group.num_keys) for first in range(0, len(rows), self._run)]
        runs.sort(key=lambda run: -run[1])
        wanted, all_keys = self._wanted_items(len(runs)), sum(num_keys for _, num_keys in runs)
        place = item = 0
        for rows, num_keys in runs:
            splits = min(max(wanted * num_keys // all_keys, 1), num_keys // SPLIT_KEYS)
            work[item : item + splits] = [(place, len(rows), split, splits) for split in range(splits)]
            shares[place : place + len(rows), MEMBER] = rows
            shares[rows, NUM_KEYS], shares[rows, NUM_SPLITS] = num_keys, splits
            shares[rows, FIRST_INDEX] = item * block_queries + heads * np.arange(len(rows))
            place, item = place + len(rows), item + splits

    @property
    def _run(self) -> int:
        return self.tiles.queries // (self.num_heads // self.kind.num_kv_heads)

    def _wanted_items(self, num_runs: int) -> int:
        wave = max(self.target.num_sms // self.kind.num_kv_heads, 1)
        return -(-_MIN_SPLITS * num_runs // wave) * wave
