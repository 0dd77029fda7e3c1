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
    tokens: int  # That one block takes.
    finish: Finish
    normed: bool  # Whether the kernel computes its input from the residual stream.
    may_split: bool  # Whether the caller takes partial sums.


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int  # Of the weight, for each block.
    warps_n: int  # Warps that divide those rows.
    warps_k: int  # Warps that divide a slice's columns.
    slice_bytes: int  # Of each row's codes, in one stage of the ring.
    stages: int
    splits: int = 1  # Blocks that divide the columns, each leaving partial sums.
    ahead: int = 0  # Slices beyond the ring to ask L2 for, before the wait.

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
        padding = 32 if form.code == Code.BF16 else 8
        if problem.normed:
            x_values = self.num_slices(problem) * slice_inputs + padding
        else:
            x_values = self.stages * (slice_inputs + padding)
        trailer_pieces = slice_inputs // BLOCK_WEIGHTS * (form.block_bytes - form.offsets[0]) // 16
        trailers = 16 * (trailer_pieces | 1) * (self.stages * self.rows if trailer_pieces else 1)
        ring = self.stages * self.rows * self.slice_bytes + trailers + 2 * problem.tokens * x_values
        sums = 4 * self.warps_k * problem.tokens * (self.rows + 4)
        factor = 2 * self.rows * (problem.tokens if problem.finish == Finish.GATE_FACTOR else 1)
        return max(ring, sums) + factor + 4 * self.rows


@functools.cache
def choose_tiles(problem: Problem, target: Target) -> Tiles:
    row_bytes = problem.inputs * problem.format.code.bits // 8
    splits = 4 if problem.may_split and problem.tokens > 4 and row_bytes >= 2048 else 1
    wanted_rows = problem.weight_rows * splits / target.num_sms
    if wanted_rows > 400:
        tiles = Tiles(128, 4, 2, 128, 4)
    elif wanted_rows > 100:
        tiles = Tiles(160, 5, 2, 128, 4) if problem.tokens > 4 else Tiles(80, 1, 4, 256, 2)
    elif wanted_rows > 48:
        tiles = Tiles(80, 1, 4, 256, 4, splits)
    elif wanted_rows > 20:
        tiles = Tiles(32, 1, 8, 512, 5, splits)
    else:
        tiles = Tiles(16, 1, 8, 512, 6, splits)
    least_slice = problem.format.offsets[0] if problem.format.scale_dtype else 128
    tiles = replace(tiles, slice_bytes=max(tiles.slice_bytes, least_slice))
    tiles = replace(tiles, stages=min(tiles.stages, tiles.num_slices(problem)))
    while tiles.shared_bytes(problem) > target.dynamic_shared_bytes:
        if tiles.stages > 2:
            tiles = replace(tiles, stages=tiles.stages - 1)
        elif tiles.slice_bytes > least_slice:
            tiles = replace(tiles, warps_k=tiles.warps_k // 2, slice_bytes=tiles.slice_bytes // 2, stages=2)
        else:
            tiles = Tiles(32, 2, 2, least_slice, 2, tiles.splits)
    return tiles
