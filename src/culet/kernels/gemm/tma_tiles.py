"""Tile heuristics for tma_gemm.cu. The rules come from a search on an H100 at E4B's shapes."""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from culet.kernels.gemm.spec import Epilogue
from culet.kernels.runtime.gpu import Target

TOKEN_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)  # The M buckets.
_TILE_TOKENS = (16, 32, 64, 128, 192, 256)
_TILE_ROWS = (8, 16, 24, 32, 40, 48, 64, 80, 96, 128, 160, 192, 256)  # Each has a wgmma in ptx_mma.cuh.
_MAX_ACCUM = 256 * 160  # Accumulators per tile: five eighths of an SM's registers.
_L2_BYTES_PER_CYCLE = 40  # For each SM.


class Problem(NamedTuple):
    weight_rows: int
    row_bytes: int
    tokens: int  # From `round_tokens`.
    epilogue: Epilogue
    may_split: bool  # Whether the caller accepts split-K partial sums.
    is_crowded: bool = False  # See `GemmOptions`.
    is_adapted: bool = False  # LoRA's B then follows each tile's weights, through the same stages.

    @property
    def halves(self) -> int:
        """Weight rows per output column: two for a fused gate and up projection."""
        return 2 if self.epilogue == Epilogue.GATE_UP else 1


@dataclass(frozen=True, slots=True)
class Tiles:
    tokens: int
    rows: int  # Of the weight.
    splits: int = 1  # Split-K.
    depth: int = 1  # 128-byte runs of each row per stage.
    stages: int = 2
    in_flight: int = 2  # The most stages loading at once, during the pipeline's initial fill.
    cluster: int = 1  # Blocks that share the activations by TMA multicast.

    @property
    def warpgroups(self) -> int:
        return -(-self.tokens // 64)

    @property
    def stage_bytes(self) -> int:
        return 128 * self.depth * (self.tokens + self.rows)

    @property
    def shared_bytes(self) -> int:
        """The size of `struct Shared`, which the kernel checks."""
        return self.stages * (self.stage_bytes + 32) + 8 * self.rows

    def num_waves(self, problem: Problem, target: Target) -> int:
        count = -(-problem.tokens // self.tokens) * -(-problem.weight_rows // self.rows) * self.splits
        return -(-count // target.num_sms)

    def num_runs(self, problem: Problem) -> int:
        return -(-problem.row_bytes // (128 * self.splits))


def round_tokens(tokens: int) -> int:
    return next((size for size in TOKEN_SIZES if size >= tokens), -(-tokens // 256) * 256)


@functools.cache
def choose_tiles(problem: Problem, target: Target) -> Tiles:
    if problem.tokens > TOKEN_SIZES[-1]:
        built = (choose_tiles(problem._replace(tokens=size), target) for size in TOKEN_SIZES if size > 128)
        return min(built, key=lambda tiles: _cycles(tiles, problem, target))
    tiles = min(_shapes(problem), key=lambda tiles: _cycles(tiles, problem, target))
    return _with_stages(tiles, problem, target)


def _shapes(problem: Problem) -> list[Tiles]:
    rows: tuple[int, ...] = _TILE_ROWS
    if problem.epilogue in (Epilogue.GATE_FACTOR, Epilogue.LOGITS):  # Factors need registers; logits are slow to write.
        rows = tuple(count for count in rows if count <= 64)
    if problem.epilogue == Epilogue.GATE_UP:  # With few tokens, DRAM stays busy while a short tile is written.
        rows = tuple(count for count in rows if count % 16 == 0 and (count <= 96 or problem.tokens > 64))
    splits = (1, 2, 4) if problem.may_split and problem.row_bytes > 1024 else (1,)
    shapes = itertools.starmap(Tiles, itertools.product(_TILE_TOKENS, rows, splits))
    return [tiles for tiles in shapes if tiles.tokens <= problem.tokens and tiles.tokens * tiles.rows <= _MAX_ACCUM]


def _cycles(tiles: Tiles, problem: Problem, target: Target) -> float:
    """An estimate for the busiest SM. It leaves out DRAM, which costs every choice the same."""
    waves = tiles.num_waves(problem, target)
    tokens = problem.tokens / -(-problem.tokens // tiles.tokens) if waves > 1 else tiles.tokens
    loading = 128 * (tokens + tiles.rows) / _L2_BYTES_PER_CYCLE
    multiplying = max(tokens / 64, 1) * max(2 * tiles.rows, 80 + tiles.rows)  # Small tiles are shared-memory-bound.
    of_run = max(loading, multiplying) + min(loading, multiplying) / 5
    writing = 500 + tokens * tiles.rows / 10
    adding = (tiles.splits - 1) * (150 + problem.tokens * problem.weight_rows / 700)
    return waves * (tiles.num_runs(problem) * of_run + writing) + adding


def _with_stages(tiles: Tiles, problem: Problem, target: Target) -> Tiles:
    """Each iteration costs about 0.1 µs, so stages are made as deep as still leaves four of them."""
    # A short GEMM leaves shared memory free, so that the next kernel can start alongside it.
    budget_bytes = (
        215_000 if problem.tokens > 128 or tiles.tokens > 64 or problem.epilogue == Epilogue.GATE_UP else 148_000
    )
    runs, most_depth = tiles.num_runs(problem), budget_bytes // (4 * tiles.stage_bytes)
    budget_bytes = 112_000 if problem.is_crowded else budget_bytes
    depths = (depth for depth in (2, 4, 8) if runs % depth == 0 and problem.row_bytes % (128 * depth) == 0)
    tiles = replace(tiles, depth=max((depth for depth in depths if depth <= most_depth), default=1))
    iterations = (runs // tiles.depth + problem.is_adapted) * tiles.num_waves(problem, target)
    stages = min(iterations, budget_bytes // tiles.stage_bytes, 8)
    stages = max(stages, -(-(-tiles.tokens % 64) // (tiles.depth * tiles.rows)))  # A short tile reads past its tokens.
    if problem.tokens > 128:
        return replace(tiles, stages=stages, in_flight=stages, cluster=2 if tiles.depth == 1 else 1)
    in_flight = (32_000 if problem.tokens <= 32 else 42_000) // (128 * tiles.depth * tiles.rows)
    return replace(tiles, stages=stages, in_flight=max(in_flight, 2))
