"""How the experts' kernels divide their matrices and lists. The constants were tuned on an H100 at 26B-A4B's shapes."""

import functools
from dataclasses import replace

from culet.kernels.gemm.dispatch import MAX_PIPELINED_LIST_LENGTH
from culet.kernels.gemm.packed_tiles import GemmTiles, GemvTiles, Problem, crowded_bytes, deal, gemv_warps
from culet.kernels.quant.packed import Format
from culet.kernels.runtime.gpu import Target

_OWN_BYTES = 400  # Of expert_gemv.cu's shared memory, beside `struct Gemv`.
_DENSE_GATE_BYTES = 87_000  # The most that the dense MLP's first GEMV takes, up to 5 bits.
_ENDLESS = 1000  # Blocks of k: more than any pipeline holds.


@functools.cache
def choose_expert_gemv_tiles(problem: Problem, num_chosen: int, target: Target) -> GemvTiles:
    """Each token gets an equal share of the SMs. For down, two splits of its experts even out the blocks."""
    sms, form = max(target.num_sms // problem.tokens, 1), problem.format
    if problem.halves == 2:
        splits, x_rows, count = 1, 1, num_chosen * problem.output_strips
    else:
        splits = 2 if num_chosen % 2 == 0 and sms > 1 else 1
        x_rows, count = num_chosen // splits, problem.output_strips
    blocks, size = deal(count, sms // splits)
    for warps in gemv_warps(12, target):
        bare = GemvTiles(blocks, problem.halves * x_rows * size, problem.num_slices(1), warps, splits)
        if tiles := bare.fitted(form, 1, x_rows, target):
            tiles = tiles.in_teams(form, 1, x_rows, target)
            return _beside_dense_gate(tiles, form, target) if problem.halves == 2 and problem.tokens == 1 else tiles
    raise AssertionError(f"no tiles fit {problem}")


def _beside_dense_gate(tiles: GemvTiles, form: Format, target: Target) -> GemvTiles:
    """With fewer stages, if that lets a block start while the dense MLP still runs on its SM."""
    room_bytes = target.dynamic_shared_bytes - _DENSE_GATE_BYTES
    shallower = (replace(tiles, stages=stages) for stages in range(tiles.stages, 2, -1) if target.has_pdl)
    return next((each for each in shallower if each.shared_bytes(form, 1, 1) <= room_bytes), tiles)


def expert_gemv_bytes(tiles: GemvTiles, form: Format, x_rows: int, target: Target) -> int:
    """Of shared memory."""
    return max(tiles.shared_bytes(form, 1, x_rows) + _OWN_BYTES, crowded_bytes(target))


def down_prefetch_bytes(expert_bytes: int, num_chosen: int, target: Target) -> int:
    """How much of each expert's down one token's gate and up bring into L2."""
    return min(expert_bytes // 2, target.l2_bytes // 4 // num_chosen) // 16 * 16 if target.has_pdl else 0


def tile_tokens(mean_list_length: float, target: Target, is_multistage: bool = False) -> int:
    """While DRAM is the limit, a tile's empty rows are free, and a second tile reads the expert again."""
    if mean_list_length <= 1:
        return 8
    if mean_list_length <= 8:
        return 16
    if mean_list_length <= MAX_PIPELINED_LIST_LENGTH:
        return 32
    return 64 if mean_list_length <= 48 or not (target.has_wgmma or is_multistage) else 128


@functools.cache
def choose_expert_tiles(problem: Problem, target: Target) -> GemmTiles:
    """Jobs are as tall as shared memory allows, since each reads its tokens from L2."""
    wgmma = problem.tokens >= 32 and target.has_wgmma
    shapes = [(warps, 2) for warps in range(8, 0, -4 if wgmma else -1)]
    if target.has_wgmma and not wgmma and problem.halves == 2:  # Eight warps fall a little behind Hopper's DRAM there.
        shapes.insert(0, (12, 1))
    for shape in shapes:
        if tiles := GemmTiles(problem.tokens, *shape, wgmma=wgmma).with_stages(problem.format, _ENDLESS, target):
            return tiles
    raise AssertionError(f"no tiles fit {problem}")
