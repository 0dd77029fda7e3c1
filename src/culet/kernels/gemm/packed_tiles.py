"""How the packed GEMV and GEMM divide a matrix among blocks and warps. The constants were tuned on an H100."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from culet.kernels.quant.packed import CELL_INPUTS, STRIP_ROWS, Format
from culet.kernels.runtime.gpu import Target

GEMM_PRODUCERS = 128  # Threads: twice `TEAM` of packed_gemm.cuh.
# With under half an SM's shared memory, two blocks of a large GEMV share one SM while another idles, and it takes half
# as long again. That costs more than overlapping consecutive GEMVs could gain.
_GEMV_STAGES_BYTES = 180_000
_GEMM_STAGES_BYTES = 200_000
_FLIGHT_BYTES = 40_000  # Of each SM, before the PDL wait. That keeps DRAM busy, and more would only queue.
_DRAM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 13.4, 40  # For each SM.
_COPY_COST = 0.04  # Of a GEMV's iteration: what one more bulk copy adds to it.
_SPLIT_COST = 0.3  # Of a GEMV's iteration: what its reader pays for one more partial sum.


class Problem(NamedTuple):
    outputs: int
    inputs: int
    format: Format
    tokens: int  # Rounded up to a size that has its own build.
    halves: int  # Weight rows for each output: two for a gate and its up.
    may_split: bool  # Whether the caller takes partial sums.

    @property
    def output_strips(self) -> int:
        return -(-self.outputs // STRIP_ROWS)

    def num_slices(self, splits: int) -> int:
        """The blocks of a strip that each split takes."""
        return -(-self.format.num_blocks(self.inputs) // splits)


@dataclass(frozen=True, slots=True)
class GemvTiles:
    row_blocks: int  # Thread blocks for each split.
    strips: int  # The most that one has.
    slices: int  # The packed blocks that it takes of each strip.
    warps: int
    splits: int = 1
    team_warps: int = 1  # They take adjacent blocks. This divides both `warps` and `slices`.
    stages: int = 1
    in_flight: int = 1  # Stages, before the PDL wait. After it, one more.
    producers: int = 32  # Threads.
    codebook_copies: int = 1

    @property
    def iterations(self) -> int:
        return -(-self.strips * self.slices // self.warps)

    @property
    def constants(self) -> dict[str, int]:
        names = "strips", "slices", "splits", "team_warps", "stages", "codebook_copies"
        return {name.upper(): getattr(self, name) for name in names}

    def shared_bytes(self, form: Format, tokens: int, x_rows: int) -> int:
        """The size of `struct Gemv`, which the kernel checks."""
        stages = self.stages * (self.warps * form.block_bytes + 16)
        sums = 64 * (tokens * (self.strips * self.team_warps + self.warps) + self.strips)
        codebook = 4 * form.code.codebook_entries * self.codebook_copies
        return stages + 2 * x_rows * (self.slices * form.block_inputs + 8) + sums + codebook

    def fitted(self, form: Format, tokens: int, x_rows: int, target: Target) -> "GemvTiles | None":
        """With as many stages as are worth having, or None if two do not fit."""
        tiles = replace(self, stages=0, codebook_copies=32 if form.code.codebook_entries and _is_roomy(target) else 1)
        stage_bytes, fewest = self.warps * form.block_bytes + 16, min(2, self.iterations)
        room_bytes = target.dynamic_shared_bytes - 512 - tiles.shared_bytes(form, tokens, x_rows)
        wanted_bytes = _GEMV_STAGES_BYTES - 4 * form.code.codebook_entries * tiles.codebook_copies
        stages = min(self.iterations, max(wanted_bytes // stage_bytes, fewest), room_bytes // stage_bytes)
        if stages < fewest:
            return None
        if not target.has_bulk_copies:  # Producers then copy every 16 bytes themselves.
            return replace(tiles, stages=stages, in_flight=stages, producers=128)
        return replace(tiles, stages=stages, in_flight=stages_in_flight(stage_bytes))

    def in_teams(self, form: Format, tokens: int, x_rows: int, target: Target) -> "GemvTiles":
        """Larger teams need fewer bulk copies. But they may pad the slices, and their sums take room from stages."""
        choices = [self]
        for size in range(2, self.warps + 1) if target.has_bulk_copies and _is_roomy(target) else ():
            padded = replace(self, team_warps=size, slices=-(-self.slices // size) * size)
            tiles = padded.fitted(form, tokens, x_rows, target)
            if self.warps % size == 0 and tiles and tiles.stages >= min(self.stages, 4):
                choices.append(tiles)
        return min(choices, key=lambda tiles: tiles.iterations * (1 + _COPY_COST * tiles.warps / tiles.team_warps))


def stages_in_flight(stage_bytes: int) -> int:
    return max(_FLIGHT_BYTES // stage_bytes, 2)


def deal(count: int, most_blocks: int) -> tuple[int, int]:
    """The fewest thread blocks that finish as soon, and the most strips for one. Spare SMs start the next kernel."""
    size = -(-count // most_blocks)
    return -(-count // size), size


def gemv_warps(best: int, target: Target) -> tuple[int, ...]:
    """In order of preference. In 99 KB of shared memory, more than eight would leave too few stages."""
    return (best, 8, 4, 2) if _is_roomy(target) else (8, 4, 2)


def _is_roomy(target: Target) -> bool:
    return target.block_shared_bytes > 100 * 1024


@functools.cache
def choose_gemv_tiles(problem: Problem, target: Target) -> GemvTiles:
    """Every SM takes an equal share of the strips. k is split where that evens them out, or x would not fit."""
    form, tokens = problem.format, problem.tokens
    # Twelve warps outrun DRAM. A small matrix is bound by latency instead, and gains from warps that divide it exactly.
    is_small = problem.outputs * problem.halves * problem.inputs < 55e6
    for warps in gemv_warps(10 if is_small and problem.num_slices(1) % 10 == 0 else 12, target):
        costs: dict[GemvTiles, float] = {}
        for splits, waves in itertools.product((1, 2, 3, 4, 8) if problem.may_split else (1,), (1, 2, 8, 64)):
            blocks, size = deal(problem.output_strips, max(target.num_sms // splits, 1) * waves)
            bare = GemvTiles(blocks, problem.halves * size, problem.num_slices(splits), warps, splits)
            if tiles := bare.fitted(form, tokens, tokens, target):
                costs[tiles] = waves * (tiles.iterations + 2) + (tiles.slices / 32 + _SPLIT_COST * splits) * tokens
        if costs:
            return min(costs, key=costs.__getitem__).in_teams(form, tokens, tokens, target)
    raise AssertionError(f"no tiles fit {problem}")


@dataclass(frozen=True, slots=True)
class GemmTiles:
    tokens: int  # Of a job.
    warps_n: int  # Warps that divide a job's strips.
    warp_strips: int
    warps_k: int = 1  # Warps that divide a packed block's cells.
    splits: int = 1  # Of k, among jobs. Each writes a partial sum.
    wgmma: bool = False
    x_cells: int = 1  # In one stage of x.
    stages: int = 2
    x_stages: int = 2

    @property
    def strips(self) -> int:
        return self.warps_n * self.warp_strips

    @property
    def warps(self) -> int:
        return self.warps_n * self.warps_k

    def constants(self, problem: Problem) -> dict[str, int]:
        # An even share of the registers would not hold so many accumulators, so the producers give up most of theirs.
        takes_registers = self.wgmma and self.warps == 8 and self.warp_strips * self.tokens > 128
        return {
            "TOKENS": self.tokens,
            "WARP_STRIPS": self.warp_strips,
            "WARPS_K": self.warps_k,
            "SLICES": problem.num_slices(self.splits),
            "WGMMA": self.wgmma,
            "X_CELLS": self.x_cells,
            "STAGES": self.stages,
            "X_STAGES": self.x_stages,
            "CONSUMER_REGISTERS": 224 if takes_registers else 0,
        }

    def shared_bytes(self, form: Format) -> int:
        """The size of `struct Shared`, which the kernel checks."""
        partial_sums = 64 * (self.warps_k - 1) * self.strips * self.tokens
        weights = max(self.stages * self.strips * form.block_bytes, partial_sums)
        x = self.x_stages * (128 * self.x_cells * self.tokens + 16)
        return weights + x + 16 * self.stages + 4 * form.code.codebook_entries

    def num_jobs(self, problem: Problem) -> int:
        row_jobs = -(-problem.output_strips * problem.halves // self.strips)
        return row_jobs * -(-problem.tokens // self.tokens) * self.splits

    def with_stages(self, form: Format, iterations: int, target: Target) -> "GemmTiles":
        """Both pipelines reach about equally far ahead, as far as the memory and the `iterations` allow."""
        cells, room_bytes = form.block_inputs // CELL_INPUTS, min(target.dynamic_shared_bytes, _GEMM_STAGES_BYTES)
        x_cells = cells if self.tokens <= 32 or self.warps_k > 1 else 1
        for stages in range(max(min(iterations, 8), 2), 1, -1):
            for x_stages in range(min(stages * cells // x_cells, 4 if x_cells > 1 else 6), 1 if stages == 2 else 2, -1):
                tiles = replace(self, x_cells=x_cells, stages=stages, x_stages=x_stages)
                if tiles.shared_bytes(form) <= room_bytes:
                    return tiles
        return replace(self, x_cells=x_cells)


@functools.cache
def choose_gemm_tiles(problem: Problem, target: Target) -> GemmTiles:
    for tiles in sorted(_gemm_shapes(problem, target), key=lambda tiles: _cycles(tiles, problem, target)):
        waves = -(-tiles.num_jobs(problem) // target.num_sms)
        tiles = tiles.with_stages(problem.format, waves * problem.num_slices(tiles.splits), target)
        if tiles.shared_bytes(problem.format) <= target.dynamic_shared_bytes and (tiles.warps_k == 1 or waves == 1):
            return tiles
    raise AssertionError(f"no tiles fit {problem}")


def _gemm_shapes(problem: Problem, target: Target) -> Iterator[GemmTiles]:
    all_splits = (1, 2, 3, 4, 6, 8) if problem.may_split else (1,)
    for tokens, warp_strips, splits in itertools.product((8, 16, 32, 64, 96, 128), (1, 2), all_splits):
        if tokens > max(problem.tokens, 8) or warp_strips % problem.halves or 4 * tokens < min(problem.tokens, 256):
            continue
        if tokens >= 32 and target.has_wgmma:
            for warps in (4, 8, 12) if tokens == 32 else (4, 8):
                yield GemmTiles(tokens, warps, warp_strips, 1, splits, wgmma=True)
        if tokens <= 64:
            most_warps = 16 if tokens * warp_strips <= 64 else 8  # That the registers allow.
            for warps_k in (1, 2, 4) if problem.format.block_inputs == 256 else (1, 2):
                for warps_n in range(1, most_warps // warps_k + 1):
                    yield GemmTiles(tokens, warps_n, warp_strips, warps_k, splits)


def _cycles(tiles: GemmTiles, problem: Problem, target: Target) -> float:
    """An estimate for the busiest SM. The constants are a fit to 356 timings, with an RMS error of 12%."""
    form, waves = problem.format, -(-tiles.num_jobs(problem) // target.num_sms)
    per_scheduler, cells = -(-tiles.warps // 4), form.block_inputs // CELL_INPUTS
    # For one cell of k. The warps of a scheduler take turns to dequantize and multiply their strips.
    turn = 35 + tiles.tokens * (1.9 if tiles.wgmma else 3)
    computing = (per_scheduler * turn + 25) * tiles.warp_strips / tiles.warps_k
    loading = (tiles.strips * form.block_bytes / cells + 2 * CELL_INPUTS * tiles.tokens) / _L2_BYTES_PER_CYCLE
    busy = waves * problem.num_slices(tiles.splits) * (cells * math.hypot(computing, loading) + 480)
    streaming = problem.output_strips * problem.halves * form.strip_bytes(problem.inputs) / target.num_sms
    adding = (tiles.splits - 1) * (100 + problem.tokens * problem.outputs / 1500)  # By the next kernel.
    return math.pow(busy**4 + (streaming / _DRAM_BYTES_PER_CYCLE) ** 4, 1 / 4) + adding  # A soft maximum.
