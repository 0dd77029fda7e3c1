"""How the multistage GEMM divides its work. The costs were fitted to NVFP4 and Q4_K on an H100 that imitates sm_89."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from culet.kernels.gemm.packed_tiles import MAX_SPLIT_TOKENS, Problem
from culet.kernels.gemm.spec import Mma
from culet.kernels.gemm.tma_tiles import TOKEN_SIZES
from culet.kernels.quant.packed import CELL_INPUTS, Format
from culet.kernels.runtime.gpu import Target

_TILE_TOKENS = (128, 96, 64, 48, 32)
_SPLITS = (2, 3, 4, 6, 8, 12)
_SIZES = sorted({*_TILE_TOKENS, *(size for size in TOKEN_SIZES if size > _TILE_TOKENS[0])})  # With tiles of their own.
_SM_WARPS = 8  # With 255 registers each, as one block or two.
_MAX_STAGES = 4
# A scheduler's cycles for one HMMA.16816. A GeForce's are from its stated rate.
_HMMA_CYCLES, _GEFORCE_HMMA_CYCLES = {80: 8.0, 90: 6.0}, 32.0
# A warp's other cycles in a stage: decoding a strip, reading a token, and those that unrolling divides.
_STRIP_CYCLES, _TOKEN_CYCLES, _TRIP_CYCLES = 55, 1.7, 115
_RING_CYCLES = 35  # More, unless a trip goes round the ring a whole number of times.
# A warp that is alone on its scheduler also waits for a share of those, and with two stages for its copies.
_STALL_SHARE, _SHORT_RING_CYCLES = 0.2, 45
_START_CYCLES, _SUM_CYCLES = 1400, 1.0  # For a tile, and for each 16 of its sums.
_HANDOVER_CYCLES, _HANDED_CYCLES = 940, 0.8  # The same for handing them over.
_ADDED_PER_CYCLE = 1000  # Of split-K's partial sums, by the next kernel.


@dataclass(frozen=True, slots=True)
class MultistageTiles:
    mma: Mma
    tokens: int
    warps: int
    warp_strips: int = 2
    stages: int = 2
    splits: int = 1  # Of k, among blocks. Each writes a partial sum.
    sharing_blocks: int = 0  # With stream-K, how many divide the last tiles' work evenly.
    unroll: int = 1  # Stages for each trip round the loop. Blocks divide k by whole trips.

    @property
    def strips(self) -> int:
        return self.warps * self.warp_strips

    @property
    def constants(self) -> dict[str, int]:
        sizes = {"TOKENS": self.tokens, "WARP_STRIPS": self.warp_strips, "STAGES": self.stages, "UNROLL": self.unroll}
        return {"MMA": self.mma, **sizes}

    def trips(self, problem: Problem) -> int:
        return -(-problem.inputs // (CELL_INPUTS * self.mma.stage_cells * self.unroll))

    def row_tiles(self, problem: Problem) -> int:
        return -(-problem.output_strips * problem.halves // self.strips)

    def jobs(self, problem: Problem, tokens: int) -> int:
        return self.row_tiles(problem) * -(-tokens // self.tokens) * self.splits

    def stage_bytes(self, form: Format) -> int:
        skips_sums = self.mma == Mma.INT8 and form.minimum_dtype is None
        x_bytes = self.tokens * (self.mma.stage_bytes - 16 * skips_sums)
        return x_bytes + self.strips * self.mma.stage_cells * sum(form.plane_sizes)

    def shared_bytes(self, form: Format) -> int:
        """No less than the size of `struct Shared`, which the kernel checks."""
        stages_per_block = form.block_inputs // (CELL_INPUTS * self.mma.stage_cells)
        header_bytes = (-(-(self.stages - 1) // stages_per_block) + 1) * sum(form.header_sizes)
        stages = self.stages * self.stage_bytes(form)
        scales = 16 * self.strips + (self.tokens if self.mma in (Mma.FP8, Mma.FP4) else 4)
        return stages + self.strips * max(header_bytes, 16) + 4 * (scales + form.code.codebook_entries)

    def fitted(self, form: Format, target: Target) -> "MultistageTiles | None":
        """With as many stages as leave room for an SM's eight warps, or None if two do not."""
        for stages in range(_MAX_STAGES, 1, -1):
            tiles = replace(self, stages=stages)
            size = tiles.shared_bytes(form)
            if size <= target.dynamic_shared_bytes and target.resident_blocks(size) * self.warps >= _SM_WARPS:
                return tiles
        return None


def round_tokens(tokens: int) -> int:
    return next((size for size in _SIZES if size >= tokens), _SIZES[-1])


@functools.cache
def choose_multistage_tiles(problem: Problem, mma: Mma, target: Target) -> MultistageTiles:
    candidates = []
    for tokens in (
        size for size in _TILE_TOKENS if problem.tokens % size == 0 and 4 * size >= min(problem.tokens, 256)
    ):
        for tiles in _shapes(problem, mma, tokens, target):
            slots = [count * target.num_sms for count in range(1, _SM_WARPS // tiles.warps + 1)]
            jobs = tiles.jobs(problem, problem.tokens)
            counts = 0, *slots, *(count // jobs * jobs for count in slots if count >= 2 * jobs)
            candidates += [replace(tiles, sharing_blocks=count) for count in counts]
            if problem.may_split and problem.tokens <= MAX_SPLIT_TOKENS:
                candidates += [replace(tiles, splits=count) for count in _SPLITS if count <= tiles.trips(problem)]
    return min(candidates, key=lambda tiles: _cycles(tiles, problem, target))


@functools.cache
def choose_grouped_tiles(problem: Problem, mma: Mma, target: Target) -> MultistageTiles:
    """For experts, whose tiles are so many that only the cost of each matters. A build has up to four loops."""
    many = problem._replace(tokens=problem.tokens * 8 * target.num_sms)
    shapes = (tiles for tiles in _shapes(problem, mma, problem.tokens, target) if tiles.unroll <= 2)
    return min(shapes, key=lambda tiles: _cycles(tiles, many, target))


def _shapes(problem: Problem, mma: Mma, tokens: int, target: Target) -> Iterator[MultistageTiles]:
    all_strips = (2, 4) if problem.tokens <= 64 and mma == Mma.BF16 else (2,)
    # Unrolled, INT8's larger tiles would spill.
    unrolls = (2, 4) if mma == Mma.BF16 else (2,) if mma == Mma.INT8 and tokens <= 64 else (1,)
    for warps, strips, unroll in itertools.product((4, 8), all_strips, unrolls):
        if tiles := MultistageTiles(mma, tokens, warps, strips, unroll=unroll).fitted(problem.format, target):
            yield tiles


def _cycles(tiles: MultistageTiles, problem: Problem, target: Target) -> float:
    """An estimate for the busiest SM."""
    jobs, trips = tiles.jobs(problem, problem.tokens), -(-tiles.trips(problem) // tiles.splits)
    blocks, starts, handovers = -(-jobs // target.num_sms), 1.0, 0
    if tiles.sharing_blocks:
        blocks, share = -(-tiles.sharing_blocks // target.num_sms), jobs / tiles.sharing_blocks
        trips, starts, handovers = math.ceil(share * trips), share + 1, 1 + math.ceil(1 / share)
        if tiles.sharing_blocks % jobs == 0:  # Each block then keeps to one tile.
            starts, handovers = 1, handovers - 1
    hmma = _HMMA_CYCLES.get(target.real_arch or target.arch, _GEFORCE_HMMA_CYCLES)
    mmas = {Mma.BF16: 4 * hmma, Mma.FP8: 2 * hmma, Mma.INT8: 42, Mma.FP4: 32}[tiles.mma] * tiles.tokens / 8
    others = tiles.warp_strips * _STRIP_CYCLES + tiles.tokens * _TOKEN_CYCLES + _TRIP_CYCLES / tiles.unroll
    others += _RING_CYCLES * (tiles.unroll % tiles.stages > 0)
    stall = others * _STALL_SHARE + _SHORT_RING_CYCLES * (tiles.stages == 2) if tiles.warps < _SM_WARPS else 0
    pairs, singles = divmod(blocks, 2) if tiles.warps < _SM_WARPS else (0, blocks)
    stage = blocks * tiles.warps / 4 * (tiles.warp_strips * mmas + others) + singles * stall
    sums = tiles.strips * tiles.tokens
    ends = starts * (pairs + singles) * (_START_CYCLES + sums * _SUM_CYCLES)
    ends += handovers * (_HANDOVER_CYCLES + blocks * sums * _HANDED_CYCLES)
    adding = (tiles.splits - 1) * problem.tokens * problem.outputs / _ADDED_PER_CYCLE
    return trips * tiles.unroll * stage + ends + adding
