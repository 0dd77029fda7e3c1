"""How skinny_gemm.cu divides a matrix among blocks and warps. Tuned on an H100 at E4B's shapes."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from culet.kernels.gemm.dispatch import MAX_GEMV_ROWS
from culet.kernels.gemm.spec import Epilogue
from culet.kernels.runtime.gpu import Target

_ITERATION_COST_BYTES = 64  # Of each row: what one more iteration of the ring is worth.
_LEAST_SLICE = 128  # Bytes.
_MAX_THREADS = 1024 - 128  # Of a block, less its producers.


class Problem(NamedTuple):
    weight_rows: int
    inputs: int
    is_fp8: bool
    tokens: int  # Rounded up to a size that has its own build.
    epilogue: Epilogue
    normed: bool  # Whether the kernel computes its input from the residual stream.
    may_split: bool  # Whether the caller takes partial sums.

    @property
    def row_bytes(self) -> int:
        """Of one row."""
        return self.inputs * (1 if self.is_fp8 else 2)


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int  # Of the weight, for each block.
    pass_rows: int  # Of those, in one stage of the ring.
    tokens: int  # For each block.
    warps_n: int  # Warps that divide a stage's rows.
    warps_k: int  # Warps that divide its columns.
    slice_bytes: int  # Of each row, in one stage.
    stages: int
    in_flight: int  # The most stages being filled at once.
    splits: int = 1  # Blocks that divide the columns, each leaving partial sums.
    is_gemv: bool = False  # Warps hold x in registers, as skinny_gemv.cuh says, instead of streaming it.
    bulk: bool = False  # Weights come by one bulk copy a row.
    wgmma: bool = False
    late_trigger: bool = False  # Trigger PDL after our own wait, so that the next grid spreads evenly over the SMs.
    producer_warps: int = 4

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k

    def slice_inputs(self, problem: Problem) -> int:
        return self.slice_bytes // (1 if problem.is_fp8 else 2)

    def num_slices(self, problem: Problem) -> int:
        return -(-problem.inputs // (self.slice_inputs(problem) * self.splits))

    def num_iterations(self, problem: Problem) -> int:
        return self.num_slices(problem) * -(-self.rows // self.pass_rows)

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `struct Shared`, which the kernel checks."""
        x_stride = self.slice_inputs(problem) + (0 if self.wgmma else 8 if problem.is_fp8 else 32)
        x_bytes = 128 if self.is_gemv else 2 * self.tokens * x_stride
        row_stride = self.slice_bytes + (0 if self.is_gemv else 16 if self.wgmma else 64)
        ring = self.stages * (x_bytes + self.pass_rows * row_stride)
        sums = 4 * self.warps_k * self.tokens * (_round_up(self.rows, 8) + 4)
        both = max(ring, sums) + 16 if self.tokens > MAX_GEMV_ROWS else ring + sums
        normed = 2 * self.tokens * problem.inputs if problem.normed else 16
        factors = 2 * self.rows * (self.tokens if problem.epilogue == Epilogue.GATE_FACTOR else 1)
        return _round_up(both + normed + 32 * self.stages + 4 * self.rows + factors, 16)


def even_rows(problem: Problem, row_blocks: int) -> int:
    """The rows for each block that divide the matrix among at most `row_blocks`."""
    return _round_up(-(-problem.weight_rows // row_blocks), 4 if problem.epilogue == Epilogue.GATE_UP else 2)


@functools.cache
def choose_tiles(problem: Problem, target: Target) -> Tiles:
    if problem.tokens <= MAX_GEMV_ROWS:
        choices = [_few_tokens(problem, target, widest_slice) for widest_slice in (3072, 1536, 768, 256)]
    else:
        least = Tiles(32, 32, min(problem.tokens, 64), 2, 2, _LEAST_SLICE, 2, 2)
        choices = [_many_tokens(problem, target), least]
    tiles = next(
        shortened
        for choice in choices
        if choice.threads <= _MAX_THREADS
        for shortened in _shorter_rings(problem, choice)
        if shortened.shared_bytes(problem) <= target.dynamic_shared_bytes
    )
    is_ragged = problem.inputs % (tiles.slice_inputs(problem) * tiles.splits)
    if is_ragged or not (tiles.bulk and target.has_bulk_copies):
        tiles = replace(tiles, bulk=False, producer_warps=4)
    # Holding back loads only helps a kernel that is still running beside this one.
    return replace(tiles, in_flight=min(tiles.in_flight, tiles.stages) if target.has_pdl else tiles.stages)


def _shorter_rings(problem: Problem, tiles: Tiles) -> list[Tiles]:
    most = min(tiles.stages, tiles.num_iterations(problem))
    return [replace(tiles, stages=stages) for stages in range(most, min(most, 2) - 1, -1)]


def _few_tokens(problem: Problem, target: Target, widest_slice: int) -> Tiles:
    """Bound by DRAM and by latency. Every SM takes an equal share, and keeps as much of it in its ring as it can."""
    is_tiny = problem.weight_rows * problem.row_bytes <= 16 * 1024 * target.num_sms
    splits = 1 if is_tiny or not problem.may_split else 4 if problem.inputs > 6144 else 2
    splits = min(splits, -(-problem.row_bytes // _LEAST_SLICE))
    slice_bytes = _even_slice(problem, splits, widest_slice)
    runs = slice_bytes // 128
    warps_k = runs if runs <= 12 or runs % 2 else runs // 2

    # Each warp leaves its own sums for every row and token, which limits a block's rows.
    most_rows = min(56 * 1024, target.dynamic_shared_bytes // 3) // (4 * warps_k * problem.tokens)
    row_blocks = max(1, target.num_sms // splits)
    rows = even_rows(problem, row_blocks)
    is_head = rows > 512  # Many small blocks, several to an SM, cover each other's starts and ends.
    rows = min(64, most_rows // 4 * 4) if is_head else even_rows(problem, row_blocks * -(-rows // most_rows))
    block_bytes = rows * problem.row_bytes // splits

    is_one_pass = block_bytes <= 44 * 1024 and rows <= 64
    warps_n = max(1, -(-rows // (32 * warps_k)), 4 // warps_k)
    if is_one_pass:
        warps_n = max(warps_n, min(widest_slice // slice_bytes, -(-rows // 24)))
    tiles_per_warp = min(8, max(1, widest_slice // (warps_n * slice_bytes)))
    pass_rows = rows if is_one_pass else min(rows, 8 * warps_n * tiles_per_warp)
    stage_kb = pass_rows * slice_bytes / 1024
    ring_kb, flight_kb = (60, 40) if is_head else (140, 60)
    if problem.epilogue == Epilogue.GATE_UP and not problem.normed:  # The norm's kernel gives it time to fill more.
        ring_kb, flight_kb = 180, 40 if problem.is_fp8 else flight_kb
    stages, in_flight = max(2, int(ring_kb / stage_kb)), max(2, round(flight_kb / stage_kb))
    tiles = Tiles(rows, pass_rows, problem.tokens, warps_n, warps_k, slice_bytes, stages, in_flight, splits)
    is_long = block_bytes > 90 * 1024
    producer_warps = 2 if is_long and not is_head else 1
    return replace(tiles, is_gemv=True, bulk=True, late_trigger=is_long and splits > 1, producer_warps=producer_warps)


def _many_tokens(problem: Problem, target: Target) -> Tiles:
    """Each block reads all of its tokens from L2. So blocks are tall, and divide the columns or tokens instead."""
    if problem.weight_rows * problem.inputs < 1 << 20:
        return _small_matrix(problem, target)
    has_wgmma = target.has_wgmma and problem.tokens % 32 == 0
    tokens = min(problem.tokens, 128 if has_wgmma and problem.tokens != 192 else 64)
    if not problem.may_split and problem.weight_rows < 8192 and tokens > 64:
        tokens = 64 if tokens % 64 == 0 else 32
    is_long = problem.inputs >= 8192 and tokens == 128
    splits = (8 if is_long else 4) if problem.may_split else 1
    rows = even_rows(problem, max(1, target.num_sms // (splits * -(-problem.tokens // tokens))))
    if rows > 192:  # A head.
        rows = 128 if tokens > 32 else 64
    tiles = Tiles(rows, rows, tokens, -(-rows // 32), 4, 256, 3, 3, splits, late_trigger=True)

    # A warpgroup takes about as long over 64 columns whatever its count of tokens, so few tokens need several.
    if has_wgmma and (tokens > 32 or (problem.is_fp8 and rows <= 64)):
        groups = -(-rows // 64)
        warps_k = 2 if groups < 3 and tokens <= 32 else 1
        tiles = replace(tiles, warps_n=4 * groups, warps_k=warps_k, wgmma=True)
        if groups == 1:
            slice_bytes = 256 if tokens <= 32 or problem.is_fp8 else 512
            return replace(tiles, slice_bytes=slice_bytes, stages=3 if rows > 32 else 6)
        return replace(tiles, slice_bytes=128 if problem.is_fp8 else 256, stages=3 if is_long else 4)
    if rows <= 48 and tokens <= 32:
        return replace(tiles, warps_k=8, slice_bytes=512, stages=4)
    if tokens > 32 or (problem.is_fp8 and rows > 128):
        warps_n = -(-rows // (16 if tokens <= 32 else 32))
        return replace(tiles, warps_n=warps_n, warps_k=2, slice_bytes=_LEAST_SLICE)
    return replace(tiles, in_flight=2 if rows > 128 else 3)


def _small_matrix(problem: Problem, target: Target) -> Tiles:
    """Bound by latency, so each block takes few tokens, and no sums are left for another kernel to add."""
    tokens = max(8, min(32, problem.tokens // (4 if problem.may_split else 8) // 8 * 8))
    rows = min(128, even_rows(problem, max(1, target.num_sms // -(-problem.tokens // tokens))))
    warps_k, slice_bytes = (2, _LEAST_SLICE) if rows > 48 else (8, 1024)
    return Tiles(rows, rows, tokens, -(-rows // 16), warps_k, slice_bytes, 4, 3, late_trigger=not problem.may_split)


def _even_slice(problem: Problem, splits: int, most_bytes: int) -> int:
    """A wide slice, since DRAM is faster on long runs, that leaves little over at the end of a row."""
    unit, share = _LEAST_SLICE, -(-problem.row_bytes // splits)
    widths = range(unit, min(most_bytes, _round_up(share, unit)) + 1, unit)
    return min(widths, key=lambda width: -(-share // width) * (width + _ITERATION_COST_BYTES))


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
