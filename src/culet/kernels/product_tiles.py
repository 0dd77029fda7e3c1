"""How product.cu divides a matrix among blocks and warps."""

import functools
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
    tokens: int  # For each block.
    warps_n: int  # Warps that divide those rows.
    warps_k: int  # Warps that divide a slice's columns.
    slice_bytes: int  # Of each row's codes, in one stage of the ring.
    stages: int
    splits: int = 1  # Blocks that divide the columns, each leaving partial sums.
    ahead: int = 0  # Slices beyond the ring to ask L2 for, before the wait.
    late: bool = False  # The next kernel starts only once the last has ended, and so finds every SM alike.
    warpgroups: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.warps_n * self.warps_k

    def slice_inputs(self, problem: Problem) -> int:
        return self.slice_bytes * 8 // problem.format.code.bits

    def num_slices(self, problem: Problem) -> int:
        return -(-problem.inputs // (self.slice_inputs(problem) * self.splits))

    def shared_bytes(self, problem: Problem) -> int:
        """The size of `struct Shared`, which the kernel checks."""
        form, slice_inputs = problem.format, self.slice_inputs(problem)
        padding = 0 if self.warpgroups else 32 if form.code == Code.BF16 else 8
        if problem.normed:
            x_values = self.num_slices(problem) * slice_inputs + padding
        else:
            x_values = self.stages * (slice_inputs + padding)
        codes = self.stages * self.rows * (self.slice_bytes + 16 * self.warpgroups)
        trailer_pieces = slice_inputs // BLOCK_WEIGHTS * (form.block_bytes - form.offsets[0]) // 16
        trailers = 16 * (trailer_pieces | 1) * (self.stages * self.rows if trailer_pieces else 1)
        sums = 4 * self.warps_k * self.tokens * (_round_up(self.rows, 8) + 4)
        factors = 2 * self.rows * (self.tokens if problem.finish == Finish.GATE_FACTOR else 1)
        return _round_up(max(2 * self.tokens * x_values + codes + trailers, sums) + 4 * self.rows + factors, 16)


def even_rows(problem: Problem, row_blocks: int) -> int:
    """The rows for each block that divide the matrix among at most `row_blocks`."""
    return _round_up(-(-problem.weight_rows // row_blocks), 4 if problem.finish == Finish.GATE_UP else 2)


@functools.cache
def choose_tiles(problem: Problem, target: Target) -> Tiles:
    form = problem.format
    row_bytes = problem.inputs * form.code.bits // 8
    least_slice = form.offsets[0] if form.scale_dtype else 128
    warpgroups = target.has_warpgroup_products and problem.tokens % 32 == 0 and problem.weight_rows > 256
    tokens = min(problem.tokens, 128 if warpgroups else 64 if problem.weight_rows > 1024 else 8)
    token_blocks = -(-problem.tokens // tokens)
    splits = 4 if problem.may_split and problem.tokens > 4 and row_bytes >= 1024 else 1
    rows = even_rows(problem, max(1, target.num_sms // (splits * token_blocks)))
    rows = 128 if rows > 192 else rows
    if warpgroups:
        groups = -(-rows // 64)
        tiles = Tiles(
            rows, tokens, 4 * groups, 2 if groups == 1 else 1, 256 if groups == 1 else 128, 3, splits, 0, True, True
        )
    elif rows > 48:
        tiles = Tiles(rows, tokens, -(-rows // 32), 2, 128, 4, splits, 0, True)
    else:
        tiles = Tiles(rows, tokens, 1, 8, 512, 5, splits, 0, True)
    tiles = replace(tiles, slice_bytes=max(tiles.slice_bytes, least_slice))
    tiles = replace(tiles, stages=min(tiles.stages, tiles.num_slices(problem)))
    while tiles.shared_bytes(problem) > target.dynamic_shared_bytes:
        if tiles.stages > 2:
            tiles = replace(tiles, stages=tiles.stages - 1)
        elif tiles.slice_bytes > least_slice:
            tiles = replace(tiles, warps_k=max(1, tiles.warps_k // 2), slice_bytes=tiles.slice_bytes // 2, stages=2)
        else:
            tiles = Tiles(32, min(tokens, 64), 2, 2, least_slice, 2, splits)
    return tiles


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
