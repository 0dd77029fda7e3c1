"""How product.cu divides a matrix among blocks and warps. The rules come from a search on an H100 at E4B's shapes."""

import functools
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from culet.kernels.packed import BLOCK_WEIGHTS, Code, Format
from culet.kernels.runtime.gpu import Target

_TURN_COST_BYTES = 64  # Of each row: what one more turn of the ring is worth.


class Finish(IntEnum):
    """What becomes of the sums; product.cu has the same list."""

    SUMS = 0
    GATE_UP = 1
    GATE_FACTOR = 2
    LOGITS = 3


class Problem(NamedTuple):
    weight_rows: int
    inputs: int
    format: Format
    tokens: int  # Rounded up to a size that has its own build.
    finish: Finish
    normed: bool  # Whether the kernel computes its input from the residual stream.
    may_split: bool  # Whether the caller takes partial sums.

    @property
    def code_bytes(self) -> int:
        """Of one row."""
        return self.inputs * self.format.code.bits // 8


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int  # Of the weight, for each block.
    pass_rows: int  # Of those, in one stage of the ring.
    tokens: int  # For each block.
    warps_n: int  # Warps that divide a stage's rows.
    warps_k: int  # Warps that divide its columns.
    slice_bytes: int  # Of each row's codes, in one stage.
    stages: int
    in_flight: int  # The most stages being filled at once.
    splits: int = 1  # Blocks that divide the columns, each leaving partial sums.
    resident: bool = False  # The block keeps its part of x whole, instead of streaming it.
    bulk: bool = False  # Weights come by one bulk copy a row.
    warpgroups: bool = False
    late: bool = False  # The next kernel starts only once the last has ended, and so finds every SM alike.
    fetch_warps: int = 4

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k

    def slice_inputs(self, problem: Problem) -> int:
        return self.slice_bytes * 8 // problem.format.code.bits

    def num_slices(self, problem: Problem) -> int:
        return -(-problem.inputs // (self.slice_inputs(problem) * self.splits))

    def num_turns(self, problem: Problem) -> int:
        return self.num_slices(problem) * -(-self.rows // self.pass_rows)

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `struct Shared`, which the kernel checks."""
        form, slice_inputs = problem.format, self.slice_inputs(problem)
        padding = 0 if self.warpgroups else 32 if form.code == Code.BF16 else 8
        if self.resident:
            x_values = self.num_slices(problem) * slice_inputs + padding
        else:
            x_values = self.stages * (slice_inputs + padding)
        stored = self.slice_bytes + slice_inputs // BLOCK_WEIGHTS * (form.block_bytes - form.offsets[0])
        row_stride = stored | 16 if self.warpgroups else _round_up(stored - 64, 128) + 64
        ring = 2 * self.tokens * x_values + self.stages * self.pass_rows * row_stride
        sums = 4 * self.warps_k * self.tokens * (_round_up(self.rows, 8) + 4)
        both = max(ring, sums) + 16 if self.tokens > 8 and self.pass_rows >= self.rows else ring + sums
        factors = 2 * self.rows * (self.tokens if problem.finish == Finish.GATE_FACTOR else 1)
        return _round_up(both + 24 * self.stages + 4 * self.rows + factors, 16)


def even_rows(problem: Problem, row_blocks: int) -> int:
    """The rows for each block that divide the matrix among at most `row_blocks`."""
    return _round_up(-(-problem.weight_rows // row_blocks), 4 if problem.finish == Finish.GATE_UP else 2)


@functools.cache
def choose_tiles(problem: Problem, target: Target) -> Tiles:
    tiles = _few_tokens(problem, target) if problem.tokens <= 8 else _many_tokens(problem, target)
    while tiles.shared_bytes(problem) > target.dynamic_shared_bytes and tiles.stages > 2:
        tiles = replace(tiles, stages=tiles.stages - 1)
    if tiles.shared_bytes(problem) > target.dynamic_shared_bytes:
        tiles = Tiles(32, 32, min(problem.tokens, 64), 2, 2, _least_slice(problem), 2, 2, resident=problem.normed)
    is_ragged = problem.inputs % (tiles.slice_inputs(problem) * tiles.splits)
    if is_ragged or not (tiles.bulk and target.has_bulk_copies):
        tiles = replace(tiles, bulk=False, fetch_warps=4)
    stages = min(tiles.stages, tiles.num_turns(problem))
    # Holding back loads only helps a kernel that is still running beside this one.
    in_flight = min(tiles.in_flight, stages) if target.has_dependent_launch else stages
    return replace(tiles, stages=stages, in_flight=in_flight)


def _few_tokens(problem: Problem, target: Target) -> Tiles:
    """Bound by DRAM and by latency. Every SM takes an equal share, and keeps as much of it in its ring as it can."""
    bits, is_long = problem.format.code.bits, problem.inputs * max(problem.tokens, 2) > 16384
    splits = min(4 if is_long else 2, -(-problem.code_bytes // _least_slice(problem))) if problem.may_split else 1
    rows = even_rows(problem, max(1, target.num_sms // splits))
    block_bytes = rows * problem.code_bytes // splits
    is_tiny, is_held_whole = block_bytes <= 16 * 1024, block_bytes <= 64 * 1024
    slice_bytes = _even_slice(problem, splits, 5120 if is_tiny else 768 if is_held_whole and bits == 4 else 1536)
    most_warps = 24 if bits == 4 and rows > 128 else 12  # Four bits take longer to widen.
    warps_k = max(count for count in range(1, most_warps + 1) if slice_bytes // 64 % count == 0)
    tiles = Tiles(64, 8, problem.tokens, max(1, 4 // warps_k), warps_k, slice_bytes, 4, 4, splits, True, bulk=True)
    if rows > 512:  # A head. Many small blocks, several to an SM, cover each other's starts and ends.
        return replace(tiles, late=True, fetch_warps=1)

    is_one_pass = rows <= 16 or is_tiny or (is_held_whole and splits > 1)
    pass_rows = rows if is_one_pass else min(16, _round_up(rows // 2, 2))
    ring_bytes = 84_000 if (problem.tokens > 2 if problem.may_split else bits == 4) else 104_000
    return replace(
        tiles,
        rows=rows,
        pass_rows=pass_rows,
        warps_n=max(tiles.warps_n, -(-rows // (32 * warps_k))),
        stages=max(2, ring_bytes // (slice_bytes * pass_rows)),
        in_flight=max(3 if bits == 16 else 2, 32_000 // (slice_bytes * pass_rows)),
        resident=problem.normed or not is_tiny,
        bulk=not is_tiny,
        late=not is_held_whole or (splits > 1 and not is_tiny and problem.tokens <= 2),
        fetch_warps=1 if is_held_whole or problem.format.code == Code.UINT4 else 2 if bits == 4 else 4,
    )


def _many_tokens(problem: Problem, target: Target) -> Tiles:
    """Each block reads all of its tokens from L2. So blocks are tall, and divide the columns or tokens instead."""
    if problem.weight_rows * problem.inputs < 1 << 20:
        return _small_matrix(problem, target)
    bits, has_warpgroups = problem.format.code.bits, target.has_warpgroup_products and problem.tokens % 32 == 0
    tokens = min(problem.tokens, 128 if has_warpgroups and problem.tokens != 192 else 64)
    if not problem.may_split and problem.weight_rows < 8192 and tokens > 64:
        tokens = 64 if tokens % 64 == 0 else 32
    is_long = problem.inputs >= 8192 and (tokens == 128 or bits == 4)
    splits = (8 if is_long else 4) if problem.may_split else 1
    rows = even_rows(problem, max(1, target.num_sms // (splits * -(-problem.tokens // tokens))))
    if rows > 192:  # A head.
        rows = 128 if tokens > 32 else 64
    tiles = Tiles(rows, rows, tokens, -(-rows // 32), 4, 256, 3, 3, splits, late=True)

    # A warpgroup takes about as long over 64 columns whatever its count of tokens, so few tokens need several.
    if has_warpgroups and (tokens > 32 or bits == 4 or (bits == 8 and rows <= 64)):
        groups = -(-rows // 64)
        warps_k = 2 if (groups < 3 and tokens <= 32) or (groups == 1 and bits == 4) else 1
        tiles = replace(tiles, warps_n=4 * groups, warps_k=warps_k, warpgroups=True)
        if groups == 1:
            slice_bytes = 256 if tokens <= 32 else 32 * bits
            return replace(tiles, slice_bytes=slice_bytes, stages=3 if rows > 32 else 4 if bits == 4 else 6)
        return replace(tiles, slice_bytes=max(16 * bits, _least_slice(problem)), stages=3 if is_long else 4)
    if rows <= 48 and tokens <= 32:
        return replace(tiles, warps_k=8, slice_bytes=512, stages=4)
    if tokens > 32 or bits == 4 or (bits == 8 and rows > 128):
        warps_n = -(-rows // (16 if tokens <= 32 else 32))
        return replace(tiles, warps_n=warps_n, warps_k=2, slice_bytes=_least_slice(problem))
    return replace(tiles, in_flight=2 if rows > 128 else 3)


def _small_matrix(problem: Problem, target: Target) -> Tiles:
    """Bound by latency, so each block takes few tokens, and no sums are left for another kernel to add."""
    tokens = max(8, min(32, problem.tokens // (4 if problem.may_split else 8) // 8 * 8))
    rows = min(128, even_rows(problem, max(1, target.num_sms // -(-problem.tokens // tokens))))
    warps_k, slice_bytes = (2, _least_slice(problem)) if rows > 48 else (8, 1024)
    return Tiles(rows, rows, tokens, -(-rows // 16), warps_k, slice_bytes, 4, 3, late=not problem.may_split)


def _even_slice(problem: Problem, splits: int, most_bytes: int) -> int:
    """A wide slice, since DRAM is faster on long runs, that leaves little over at the end of a row."""
    unit, share = _least_slice(problem), -(-problem.code_bytes // splits)
    widths = range(unit, min(most_bytes, _round_up(share, unit)) + 1, unit)
    return min(widths, key=lambda width: -(-share // width) * (width + _TURN_COST_BYTES))


def _least_slice(problem: Problem) -> int:
    return problem.format.offsets[0] if problem.format.scale_dtype else 128


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
