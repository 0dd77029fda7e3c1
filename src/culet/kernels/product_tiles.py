"""How product.cu divides a matrix among blocks and warps."""

import functools
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple

from culet.kernels.packed import BLOCK_WEIGHTS, Code, Format
from culet.kernels.runtime.gpu import Target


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
    stages = min(tiles.stages, tiles.num_turns(problem))
    return replace(tiles, stages=stages, in_flight=min(tiles.in_flight, stages))


def _few_tokens(problem: Problem, target: Target) -> Tiles:
    """Bound by DRAM. Every SM takes an equal share, in slices about a kilobyte wide."""
    unit = _least_slice(problem)
    units = -(-problem.inputs * problem.format.code.bits // (8 * unit))
    wanted_splits = 4 if problem.inputs * problem.tokens > 16384 else 2
    splits = math.gcd(units, wanted_splits) if problem.may_split else 1
    rows, units = even_rows(problem, max(1, target.num_sms // splits)), units // splits
    is_head = rows > 512
    rows = 64 if is_head else rows
    fits_whole = rows * units * unit <= 65536
    pass_rows = 8 if is_head else rows if fits_whole and (rows <= 16 or splits > 1) else min(16, -(-rows // 2))
    slice_units = max(n for n in range(1, units + 1) if units % n == 0 and n * unit <= (1536 if rows > 4 else 2560))
    slice_bytes = slice_units * unit
    warps_k = max(n for n in range(1, 21 if problem.format.code.bits == 4 else 11) if slice_bytes // 64 % n == 0)
    warps_n = max(1, -(-rows // (32 * warps_k)), 4 // warps_k)
    stages = 4 if is_head else max(2, (104000 if problem.tokens <= 2 else 84000) // (slice_bytes * pass_rows))
    whole = problem.format.scale_dtype is not None or problem.inputs * problem.format.code.bits % (8 * unit) == 0
    bulk = target.has_bulk_copies and whole and rows * units * unit > 16384
    late = not fits_whole or (splits > 1 and bulk)
    in_flight = 4 if is_head else 2
    return Tiles(
        rows, pass_rows, problem.tokens, warps_n, warps_k, slice_bytes, stages, in_flight, splits, True, bulk, late=late,
        fetch_warps=1 if bulk else 4,
    )


def _many_tokens(problem: Problem, target: Target) -> Tiles:
    """Bound by reading x from L2, once for each block of rows. So blocks are tall, and split the columns if they may."""
    small = problem.weight_rows * problem.inputs < 1 << 20
    warpgroups = target.has_warpgroup_products and problem.tokens % 32 == 0 and not small
    tokens = min(problem.tokens, 128 if warpgroups else 64)
    if small:
        tokens = max(8, min(32, problem.tokens // (4 if problem.may_split else 8) // 8 * 8))
    elif not problem.may_split and problem.weight_rows < 8192:
        tokens = min(tokens, 64 if tokens % 64 == 0 else 32)
    splits = 1 if small or not problem.may_split else 8 if tokens * problem.inputs >= 1 << 20 else 4
    rows = even_rows(problem, max(1, target.num_sms // (splits * -(-problem.tokens // tokens))))
    rows = 128 if rows > 192 else rows
    if warpgroups:
        groups = -(-rows // 64)
        warps_n, warps_k = 4 * groups, 2 if groups == 1 and tokens <= 32 else 1
        slice_bytes = 256 if groups == 1 or (tokens <= 32 and groups == 3) else 128
    else:
        warps_n = -(-rows // (16 if small else 32))
        warps_k, slice_bytes = (2, 128) if rows > 48 else (8, 1024 if small else 512)
    slice_bytes = max(slice_bytes * problem.format.code.bits // 8 if slice_bytes == 256 else slice_bytes, _least_slice(problem))
    stages = 6 if rows <= 32 and not small else 3 if slice_bytes >= 256 and not small else 4
    return Tiles(rows, rows, tokens, warps_n, warps_k, slice_bytes, stages, min(stages, 3), splits, warpgroups=warpgroups, late=not (small and problem.may_split))


def _least_slice(problem: Problem) -> int:
    return problem.format.offsets[0] if problem.format.scale_dtype else 128


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
