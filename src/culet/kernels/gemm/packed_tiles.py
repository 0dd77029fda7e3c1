"""How the packed GEMV and GEMM divide a matrix among blocks and warps. The constants were tuned on an H100."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from culet.kernels.quant.packed import CELL_INPUTS, STRIP_ROWS, Code, Format
from culet.kernels.runtime.gpu import Target

MAX_SPLIT_TOKENS = 512  # The memory plan has no room for split-K's partial sums of more.
GEMM_PRODUCERS = 128  # Threads: twice `TEAM` of packed_gemm.cuh.
# With under half an SM's shared memory, two blocks of a large GEMV share one SM while another idles, and it takes half
# as long again. That costs more than overlapping consecutive GEMVs could gain.
_GEMV_STAGES_BYTES = 180_000
_GEMM_STAGES_BYTES = 220_000
_MAX_STAGES = 16  # As in packed_gemm.cuh.
_SHARINGS = ((1, 1), (2, 1), (4, 1), (1, 2), (1, 4), (1, 5), (2, 2))  # `warps_k` and `turns`.
_FLIGHT_BYTES = 40_000  # Of each SM, before the PDL wait. That keeps DRAM busy, and more would only queue.
_DRAM_BYTES_PER_CYCLE, _L2_BYTES_PER_CYCLE = 13.4, 40  # For each SM.
_CODEBOOK_WORDS = 8192  # For its copies. More would spare IQ3_S bank conflicts, but keep the next kernel from starting.
_COPY_COST = 0.04  # Of a GEMV's iteration: what one more bulk copy adds to it.
_SPLIT_COST = 0.3  # Of a GEMV's iteration: what its reader pays for one more partial sum.


class Problem(NamedTuple):
    outputs: int
    inputs: int
    format: Format
    tokens: int  # Rounded up to a size that has its own build.
    halves: int  # Weight rows for each output: two for a gate and its up.
    may_split: bool  # Whether the caller takes partial sums.
    is_crowded: bool = False  # See `GemmOptions`.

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
        return stages + 2 * x_rows * (self.slices * form.block_inputs + 8) + 32 + sums + codebook

    def fitted(self, form: Format, tokens: int, x_rows: int, target: Target) -> "GemvTiles | None":
        """With as many stages as are worth having, or None if two do not fit."""
        copies = _CODEBOOK_WORDS // form.code.codebook_entries if form.code.codebook_entries else 1
        tiles = replace(self, stages=0, codebook_copies=copies if _is_roomy(target) else 1)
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


# E4B's GEMVs are so short that which of them fit in an SM together decides, and no cost of one alone shows that. These
# come from a search over whole layers of NVFP4 on 132 SMs. A key is (outputs, inputs, tokens, halves, may_split).
_SEARCHED_TILES = {
    (10240, 2560, 1, 2, False): GemvTiles(128, 10, 10, warps=12, team_warps=2, stages=5, in_flight=2),
    (10240, 2560, 4, 2, False): GemvTiles(128, 10, 10, warps=10, team_warps=2, stages=5, in_flight=2),
    (2560, 10240, 1, 1, True): GemvTiles(32, 5, 10, warps=10, splits=4, team_warps=5, stages=5, in_flight=2),
    (2560, 10240, 4, 1, True): GemvTiles(32, 5, 10, warps=10, splits=4, team_warps=10, stages=5, in_flight=2),
    (6144, 2560, 4, 1, False): GemvTiles(96, 4, 10, warps=20, team_warps=10, stages=2, in_flight=2),
    (2560, 4096, 4, 1, True): GemvTiles(54, 3, 8, warps=24, splits=2, team_warps=8),
}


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
    searched = _SEARCHED_TILES.get((problem.outputs, problem.inputs, tokens, problem.halves, problem.may_split))
    if searched and form.code == Code.E2M1 and target.has_wgmma and target.num_sms == 132:
        return searched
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
    turns: int = 1  # Sets of those, which take the blocks in turn.
    splits: int = 1  # Of k, among jobs. Each writes a partial sum.
    wgmma: bool = False
    x_cells: int = 1  # In one stage of x.
    stages: int = 2
    x_stages: int = 2
    x_by_tma: bool = False

    @property
    def strips(self) -> int:
        return self.warps_n * self.warp_strips

    @property
    def sharers(self) -> int:
        """The warps with the same strips. If there are several, a thread block can take only one job."""
        return self.warps_k * self.turns

    @property
    def warps(self) -> int:
        return self.warps_n * self.sharers

    @property
    def constants(self) -> dict[str, int]:
        # An even share of the registers would not hold so many accumulators, so the producers give up most of theirs.
        sums = self.warp_strips * self.tokens // 2 if self.wgmma else 0
        registers = 224 if self.warps == 8 and sums > 64 else 152 if self.warps == 12 and sums == 64 else 0
        return {
            "TOKENS": self.tokens,
            "WARP_STRIPS": self.warp_strips,
            "WARPS_K": self.warps_k,
            "TURNS": self.turns,
            "WGMMA": self.wgmma,
            "X_CELLS": self.x_cells,
            "X_BY_TMA": self.x_by_tma,
            "CONSUMER_REGISTERS": registers,
        }

    def shared_bytes(self, form: Format) -> int:
        """`struct Shared`, and then the stages, whose room any partial sums take over."""
        stages = self.stages * self.strips * form.block_bytes + self.x_stages * 128 * self.x_cells * self.tokens
        partial_sums = 64 * (self.sharers - 1) * self.strips * self.tokens
        return 1024 + 4 * form.code.codebook_entries + max(stages, partial_sums)

    def num_jobs(self, problem: Problem) -> int:
        row_jobs = -(-problem.output_strips * problem.halves // self.strips)
        return row_jobs * -(-problem.tokens // self.tokens) * self.splits

    def with_stages(
        self, form: Format, blocks: int, target: Target, most_bytes: int = _GEMM_STAGES_BYTES
    ) -> "GemmTiles | None":
        """With the deepest pipelines that fit, if any do, for a thread block that multiplies so many `blocks` of k."""
        cells, room_bytes = form.block_inputs // CELL_INPUTS, min(target.dynamic_shared_bytes, most_bytes)
        x_cells = cells if self.tokens <= 32 or self.sharers > 1 else 2 if self.tokens == 64 and self.wgmma else 1
        per_block = cells // x_cells

        def counts(whole: int) -> list[int]:
            """Warps that take turns each keep to their own stages."""
            some = range(min(whole, 2 * self.turns), min(whole, _MAX_STAGES) + 1)
            return [count for count in some if count == whole or count % self.turns == 0]

        def reach(depths: tuple[int, int]) -> tuple[float, int, int]:
            """How many blocks can be on their way. x comes from L2, and so needs half as many."""
            stages, x_stages = depths
            of_weights = math.inf if stages == blocks else stages - self.turns
            of_x = math.inf if x_stages == blocks * per_block else (x_stages - self.turns) / per_block
            return min(of_weights, 2 * of_x), stages, x_stages

        for stages, x_stages in sorted(itertools.product(counts(blocks), counts(blocks * per_block)), key=reach)[::-1]:
            tiles = replace(self, x_cells=x_cells, stages=stages, x_stages=x_stages)
            if tiles.shared_bytes(form) <= room_bytes:
                return tiles
        return None


def crowded_bytes(target: Target) -> int:
    """Over half an SM's shared memory keeps blocks from piling onto the few SMs that are free."""
    return target.block_shared_bytes // 2 + 1024


@functools.cache
def choose_gemm_tiles(problem: Problem, target: Target) -> GemmTiles:
    for bare in sorted(_gemm_shapes(problem, target), key=lambda tiles: _cycles(tiles, problem, target)):
        waves = -(-bare.num_jobs(problem) // target.num_sms)
        fitted = functools.partial(bare.with_stages, problem.format, waves * problem.num_slices(bare.splits), target)
        # A crowded GEMM starts too late to fill a deep pipeline early, so it leaves room for attention to do that.
        shallow = fitted(crowded_bytes(target)) if problem.is_crowded and problem.tokens > 32 else None
        if tiles := shallow or fitted():
            # TMA spares wgmma a proxy fence for each stage, which matters where stages are short. It checks only the
            # first cell of a stage against the end of a row.
            is_whole = tiles.x_cells == 1 or problem.inputs % (CELL_INPUTS * tiles.x_cells) == 0
            return replace(tiles, x_by_tma=tiles.wgmma and tiles.tokens > 32 and is_whole)
    raise AssertionError(f"no tiles fit {problem}")


def _gemm_shapes(problem: Problem, target: Target) -> Iterator[GemmTiles]:
    blocks, cells = problem.num_slices(1), problem.format.block_inputs // CELL_INPUTS
    all_splits = (1, 2, 3, 4, 5, 6, 8) if problem.may_split else (1,)
    for tokens, warp_strips, splits in itertools.product((8, 16, 32, 64, 96, 128), (1, 2), all_splits):
        slices, sums = problem.num_slices(splits), warp_strips * tokens // 2
        if not min(problem.tokens, 256) / 8 <= tokens <= max(problem.tokens, 8) or (splits - 1) * slices >= blocks:
            continue
        row_jobs = max(target.num_sms // (splits * -(-problem.tokens // tokens)), 1)
        fewest = -(-problem.halves * -(-problem.output_strips // row_jobs) // warp_strips)  # Warps, for one wave.
        kinds = []  # Whether it takes wgmma, its choices of `warps_n`, and the most warps that the registers allow.
        if tokens >= 16 and target.has_wgmma:
            kinds.append((True, [4, 8, 12, 16], 8 if sums > 64 else 12 if sums * warp_strips >= 32 else 16))
        if problem.tokens <= 32 if target.has_wgmma else tokens <= 64:
            kinds.append((False, sorted({2, 4, 6, 8, 12, 16, fewest}), 8 if sums > 32 else 16))
        for wgmma, heights, most_warps in kinds:
            most_warps_k = 1 if wgmma else cells  # wgmma needs a run of cells to overlap with their dequantizing.
            for warps_n in (each for each in heights if each * warp_strips % problem.halves == 0):
                for warps_k, turns in _SHARINGS if warps_n >= fewest else _SHARINGS[:1]:
                    if warps_n * warps_k * turns <= most_warps and warps_k <= most_warps_k and turns <= slices:
                        tiles = GemmTiles(tokens, warps_n, warp_strips, warps_k, turns, splits, wgmma)
                        if tiles.sharers == 1 or tiles.num_jobs(problem) <= target.num_sms:
                            yield tiles


def _cycles(tiles: GemmTiles, problem: Problem, target: Target) -> float:
    """An estimate for the busiest SM. The cost of a cell is from timings of the main loop alone, on NVFP4."""
    form, waves = problem.format, -(-tiles.num_jobs(problem) // target.num_sms)
    cells, slices = form.block_inputs // CELL_INPUTS, problem.num_slices(tiles.splits)
    # An MMA holds up its scheduler's other warps, so the times to dequantize and to multiply add up.
    of_cell = max(74 + 14 / tiles.warp_strips + tiles.tokens * (1.25 if tiles.wgmma else 2.65), 2 * tiles.tokens)
    of_block = of_cell * tiles.warp_strips * cells / tiles.warps_k + 50
    issuing = -(-tiles.warps // 4) * of_block * slices / tiles.turns
    waiting = (of_block + 330) * -(-slices // tiles.turns)  # One warp's latency.
    loading = (tiles.strips * form.block_bytes + 2 * form.block_inputs * tiles.tokens) / _L2_BYTES_PER_CYCLE
    writing = 4 * tiles.warp_strips * tiles.tokens * -(-tiles.warps_n // 4) + 200 * (tiles.sharers > 1)
    adding = (tiles.splits - 1) * (100 + problem.tokens * problem.outputs / 1000)  # By the next kernel.
    if tiles.wgmma and problem.tokens <= MAX_SPLIT_TOKENS:  # Fitted to timings of whole layers.
        writing += 20 * tiles.tokens * ((tiles.warp_strips > 1) + tiles.warp_strips * (tiles.turns > 1))
        adding += 100 * (tiles.splits - 1) ** 2
    busy = waves * (_soft_maximum(issuing, waiting, slices * loading) + writing)
    streaming = problem.output_strips * problem.halves * form.strip_bytes(problem.inputs) / target.num_sms
    starting = 30 * tiles.warps + tiles.turns * min(loading, 1000) / 2
    return starting + _soft_maximum(busy, streaming / _DRAM_BYTES_PER_CYCLE) + adding


def _soft_maximum(*values: float) -> float:
    return math.pow(sum(value**4 for value in values), 1 / 4)
