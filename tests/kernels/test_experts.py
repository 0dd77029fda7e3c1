"""Routing, the experts' products and their merging, against the reference."""

import itertools

import pytest
import torch

from culet.kernels.batch import PADDING, SLOT
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm.linear import gemm, linear
from culet.kernels.gemm.packed_tiles import GemmTiles, Problem
from culet.kernels.moe import experts as experts_module
from culet.kernels.moe.experts import Experts, run_experts
from culet.kernels.moe.tiles import choose_expert_gemv_tiles, choose_expert_tiles, tile_tokens
from culet.kernels.quant.packed import Code, Format
from culet.kernels.runtime.gpu import Target
from tests.kernels.checks import (
    LOW_BIT_FORMATS,
    PACKED_FORMATS,
    assert_matches,
    noise,
    norm_weight,
    random_matrix,
    random_packed,
    real_gpu,
)
from tests.kernels.emulator import LaggingGpu

TARGETS = [Target(80, 108), Target(89, 128), Target(90, 132)]
TOLERANCE = 1e-2  # Three roundings to bfloat16 in a row, and that of packed weights.


def make_experts(layout, count, num_chosen, hidden, width):
    def matrix(outputs, inputs):
        if layout in PACKED_FORMATS:
            return random_packed(outputs, inputs, PACKED_FORMATS[layout])
        return random_matrix(outputs, inputs, layout == "fp8")

    matrices = matrix(count * 2 * width, hidden), matrix(count * hidden, width)
    return Experts(*matrices, norm_weight(count), num_chosen, 0.5, "gelu", norm_weight(hidden))


def make_step(experts, tokens):
    hidden, scores = len(experts.input_norm), noise(tokens, len(experts.scales), scale=2)
    rows = torch.zeros(tokens, 4, dtype=torch.int32)
    return rows, Residual(noise(tokens, hidden, scale=3), 1e-6), scores


def mixed(gpu, experts, step):
    return run_experts(gpu, *step, experts).float().sum(dim=0)


def check(gpu, experts, step, rows=slice(None)):
    assert_matches(mixed(gpu, experts, step)[rows], mixed(None, experts, step)[rows], TOLERANCE)
    assert not experts.counts.any()


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [("fp8", 1), ("fp8", 9), ("bf16", 40), ("nvfp4", 1), ("bf16", 2), ("q5_0", 4), ("q5_k", 9), ("iq3_xxs", 1)],
)
def test_ragged_edges(gpu, layout, tokens):
    experts = make_experts(layout, 5, 2, 272, 48)
    check(gpu, experts, make_step(experts, tokens))


@pytest.mark.parametrize(
    "tiles",
    [GemmTiles(8, 3, 2, x_cells=2, stages=5), GemmTiles(128, 4, 2, wgmma=True)],
    ids=str,
)
def test_lists_of_several_tiles_and_of_none(gpu, monkeypatch, tiles):
    if tiles.wgmma and not gpu.target.has_wgmma:
        pytest.skip("warpgroup products need Hopper")
    monkeypatch.setattr(experts_module, "tile_tokens", lambda *_: tiles.tokens)
    monkeypatch.setattr(experts_module, "choose_expert_tiles", lambda *_: tiles)
    experts = make_experts("fp8", 5, 2, 272, 48)
    _, _, scores = step = make_step(experts, tiles.tokens + 11)
    scores[:, 1], scores[:, 3] = -50, 9
    check(gpu, experts, step)


@pytest.mark.parametrize("tokens", [4, 5])
def test_ties_among_as_many_experts_as_there_can_be(gpu, tokens):
    experts = make_experts("bf16", 128, 8, 16, 16)
    _, _, scores = step = make_step(experts, tokens)
    scores[0], scores[1], scores[2] = 1, scores[1].round() - 20, torch.arange(128) / 32
    check(gpu, experts, step)


@pytest.mark.parametrize("tokens", [4, 9])
def test_padding_and_nan_harm_no_other_token(gpu, tokens):
    experts = make_experts("fp8", 5, 2, 272, 48)
    rows, residual, scores = step = make_step(experts, tokens)
    rows[-2:, SLOT] = PADDING
    residual.hidden[-3:] = scores[-3:] = torch.nan
    check(gpu, experts, step, slice(tokens - 3))
    assert mixed(gpu, experts, step)[-3].isnan().all()
    rows[:, SLOT] = PADDING
    check(gpu, experts, step, slice(0))


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the emulator can hold results back")
@pytest.mark.parametrize("hidden", [272, 2304], ids=["one stage", "a full ring"])
def test_a_wrong_guess_at_the_experts_is_thrown_away(gpu, hidden):
    experts, lagging = make_experts("q5_k", 6, 2, hidden, 96), LaggingGpu(num_sms=1)
    rows, residual, scores = make_step(experts, 1)
    router = random_matrix(6, hidden, fp8=False)
    gemm(lagging, residual.hidden, router, out=scores.copy_(-linear(None, residual.hidden, router)))
    check(lagging, experts, (rows, residual, scores))


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: f"sm_{target.arch}")
def test_every_tile_fits_every_format(target):
    forms = [*PACKED_FORMATS.values(), Format(Code.BF16), Format(Code.E4M3)]
    for form, (outputs, inputs, halves) in itertools.product(forms, [(704, 2816, 2), (2816, 704, 1)]):
        for size in {tile_tokens(length, target) for length in range(100)}:
            tiles = choose_expert_tiles(Problem(outputs, inputs, form, size, halves, False), target)
            assert tiles.warps > 0 and (tiles.warps % 4 == 0 or not tiles.wgmma)
            assert tiles.shared_bytes(form) <= target.dynamic_shared_bytes
        for tokens in 1, 2, 4:
            tiles = choose_expert_gemv_tiles(Problem(outputs, inputs, form, tokens, halves, False), 8, target)
            assert tiles.shared_bytes(form, 1, 8 // tiles.splits if halves == 1 else 1) < target.dynamic_shared_bytes


@real_gpu
@pytest.mark.parametrize("layout", ["bf16", "fp8", "nvfp4", "q4_k", "q8_0", *LOW_BIT_FORMATS])
def test_real_sizes(gpu, layout):
    """26B-A4B's, with each size of tile that it is served with."""
    experts = make_experts(layout, 128, 8, 2816, 704)
    for tokens in (1, 4, 128, 640, 3000):
        check(gpu, experts, make_step(experts, tokens))
