"""Every kernel that reads weights, on every packed format."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from culet.kernels.fused.embedding import embed, embed_per_layer
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm import packed, packed_tiles
from culet.kernels.gemm.linear import gated_mlp, gemm, linear_sums, normed_linear
from culet.kernels.gemm.multistage import MULTISTAGE_GEMMS
from culet.kernels.gemm.packed_tiles import GemmTiles, GemvTiles
from culet.kernels.gemm.prefetch import PrefetchPages
from culet.kernels.gemm.spec import GemmOptions, Mma, gemm_reference
from culet.kernels.quant.dequantize import dequantize
from culet.kernels.quant.layouts import Dense, Unfused
from culet.kernels.runtime.gpu import Target
from culet.weights.formats import integers
from tests.kernels.checks import (
    LOW_BIT_FORMATS,
    PACKED_FORMATS,
    assert_matches,
    noise,
    norm_weight,
    random_matrix,
    random_packed,
    random_residual,
    real_gpu,
)
from tests.kernels.emulator import EmulatedGpu

every_format = pytest.mark.parametrize("form", PACKED_FORMATS.values(), ids=PACKED_FORMATS)
# On their way into the tensor cores, a group's scale and then each weight are rounded to bfloat16.
ROUNDED_WEIGHTS = 8e-3


@every_format
def test_dequantize(gpu, form):
    matrix = random_packed(23, 576, form)
    torch.testing.assert_close(dequantize(gpu, matrix), matrix.dequantize(torch.bfloat16), rtol=2**-7, atol=1e-7)


@every_format
@pytest.mark.parametrize("tokens", [1, 19])
def test_gemv_and_gemm(gpu, form, tokens):
    residual, norm, matrix = Residual(noise(tokens, 1104), 1e-6), norm_weight(1104), random_packed(72, 1104, form)
    expected, _ = normed_linear(None, residual, norm, matrix)
    assert_matches(normed_linear(gpu, residual, norm, matrix)[0], expected, ROUNDED_WEIGHTS)


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_searched_gemv_tiles_cover_their_matrices(name):
    form, target = PACKED_FORMATS[name], Target(90, 132)
    for (outputs, inputs, tokens, halves, may_split), tiles in packed_tiles._SEARCHED_TILES.items():
        problem = packed_tiles.Problem(outputs, inputs, form, tokens, halves, may_split)
        assert packed_tiles.choose_gemv_tiles(problem, target) is tiles
        assert tiles.strips == halves * -(-problem.output_strips // tiles.row_blocks)
        assert tiles.slices == problem.num_slices(tiles.splits) and (may_split or tiles.splits == 1)
        assert tiles.stages <= tiles.iterations
        assert tiles.shared_bytes(form, tokens, tokens) <= target.dynamic_shared_bytes


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("nvfp4", 2), ("nvfp4", 4), ("q4_k", 2), ("q6_k", 3), ("w4a16-zero-points", 4), ("iq3_s", 4)],
)
def test_gemv_keeps_tokens_apart_over_a_short_pipeline(gpu, monkeypatch, name, tokens):
    """Of the two teams' runs, some straddle a strip's end, and some lie past it."""
    tiles = GemvTiles(2, 3, 4, 4, splits=2, team_warps=2, stages=2, codebook_copies=32)
    monkeypatch.setattr(packed, "choose_gemv_tiles", lambda *_: tiles)
    x, matrix = noise(tokens, 1104), random_packed(72, 1104, PACKED_FORMATS[name])
    sizes = torch.tensor([torch.nan, 1e12, 1e-12, 1.0])[:tokens, None]
    x = (x * sizes).bfloat16()
    assert_matches(
        (linear_sums(gpu, x, matrix).float().sum(dim=0) / sizes)[1:], (gemm_reference(x, matrix) / sizes)[1:]
    )


@pytest.mark.parametrize(
    ("name", "tiles"),
    [
        ("nvfp4", GemmTiles(32, 2, 2, warps_k=2, splits=2, x_cells=4, stages=3)),
        ("q4_k", GemmTiles(8, 1, 1, x_cells=4)),
        ("q4_k", GemmTiles(64, 4, 1, splits=3, wgmma=True, x_stages=3)),
        ("iq3_s", GemmTiles(32, 4, 1, wgmma=True, x_cells=4)),
        ("q8_0", GemmTiles(96, 4, 2, wgmma=True)),
        ("q6_k", GemmTiles(128, 8, 2, wgmma=True, x_by_tma=True)),
        ("nvfp4", GemmTiles(16, 2, 1, warps_k=2, turns=2, x_cells=4, stages=3, x_stages=3)),
    ],
    ids=str,
)
def test_any_tiles_give_the_same_gemm(gpu, monkeypatch, name, tiles):
    if tiles.wgmma and not gpu.target.has_wgmma:
        pytest.skip("wgmma needs Hopper")
    monkeypatch.setattr(packed, "choose_gemm_tiles", lambda *_: tiles)
    x, matrix = noise(tiles.tokens - 3 if tiles.sharers > 1 else 37, 592), random_packed(72, 592, PACKED_FORMATS[name])
    assert_matches(linear_sums(gpu, x, matrix).float().sum(dim=0), gemm_reference(x, matrix), ROUNDED_WEIGHTS)


@pytest.mark.parametrize(
    "tiles",
    [
        GemmTiles(64, 4, 1, wgmma=True, x_cells=2, x_stages=3, x_by_tma=True),
        GemmTiles(16, 4, 1, turns=2, wgmma=True, x_cells=4, stages=4, x_stages=4),
    ],
    ids=str,
)
def test_warps_with_half_a_gate_strip_each_over_several_laps(gpu, monkeypatch, tiles):
    if not gpu.target.has_wgmma:
        pytest.skip("wgmma needs Hopper")
    monkeypatch.setattr(packed, "choose_gemm_tiles", lambda *_: tiles)
    arguments = noise(13, 1792), random_packed(96, 1792, PACKED_FORMATS["q4_k"]), GemmOptions(activation="gelu"), None
    assert_matches(packed.packed_gemm(gpu, *arguments), packed.packed_gemm(None, *arguments), 1e-2)


def test_a_long_prompt_goes_in_bands_of_tokens(gpu, monkeypatch):
    x, matrix = noise(19, 1104), random_packed(72, 1104, PACKED_FORMATS["nvfp4"])
    whole = gemm(gpu, x, matrix)
    monkeypatch.setattr(packed, "_BAND_TOKENS", 8)
    assert gemm(gpu, x, matrix).equal(whole)


def test_a_gemm_prefetches_only_pages_that_its_decodes_see(gpu):
    """The emulator faults on the address of any other."""
    rows = torch.tensor([(1, 100, 0, 0), (0, 5, 0, 0), (-1, 0, 0, 0)]).int()
    items = torch.tensor([(0, 1, 0, 2), (0, 1, 1, 2), (1, 1, 0, 1), (2, 0, 0, 0)]).int()
    table = torch.full((2, 8), 2**31 - 1).int()
    table[1, 3:6] = torch.arange(3)
    pages = PrefetchPages(items, rows, table, noise(3, 2, 2, 1, 16, 64)[:, 1], 48, 2048)
    x, matrix = noise(19, 1104), random_packed(72, 1104, PACKED_FORMATS["nvfp4"])
    assert gemm(gpu, x, matrix, GemmOptions(prefetch=(pages,))).equal(gemm(gpu, x, matrix))


def test_blocks_whose_warps_split_k_take_one_job_each(gpu, monkeypatch):
    """A second job's weights would race with the first's partial sums, which the emulator's late copies hide."""
    launch = Mock(wraps=gpu.launch)
    monkeypatch.setattr(gpu, "launch", launch)
    tiles = GemmTiles(32, 2, 2, warps_k=2, splits=2, x_cells=4, stages=3)
    monkeypatch.setattr(packed, "choose_gemm_tiles", lambda *_: tiles)
    x, matrix = noise(32 * gpu.target.num_sms, 592), random_packed(40, 592, PACKED_FORMATS["nvfp4"])
    monkeypatch.setattr(packed, "_BAND_TOKENS", len(x))  # With a real GPU's SMs, x would take several bands.
    sums = packed.packed_gemm(gpu, x, matrix, GemmOptions(may_split=True), None)
    assert_matches(sums.float().sum(dim=0), gemm_reference(x, matrix), ROUNDED_WEIGHTS)
    assert launch.call_args.args[1] == (tiles.splits * gpu.target.num_sms, 1)


@pytest.mark.parametrize("name", ["w4a16", "q4_k"])
@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("size", [2.0**-20, 2.0**6])
def test_extreme_scales_and_outliers_stay_in_range(gpu, name, tokens, size):
    rows, x = random_packed(72, 1104, PACKED_FORMATS[name]).rows(slice(None)), noise(tokens, 1104)
    rows = replace(rows, scales=rows.scales * size) if name == "w4a16" else replace(rows, factors=rows.factors * size)
    x[:, 5] *= 2**16
    arguments = Residual(x, 1e-6), norm_weight(1104) * size, rows.pack()
    assert_matches(normed_linear(gpu, *arguments)[0], normed_linear(None, *arguments)[0], ROUNDED_WEIGHTS)


@pytest.mark.parametrize("tokens", [1, 19])
def test_every_nvfp4_scale_is_exact(gpu, tokens):
    """From zero, through the subnormals, to 448. A token picks one column, so a small scale cannot hide in a sum."""
    rows, x = random_packed(72, 1104, PACKED_FORMATS["nvfp4"]).rows(slice(None)), torch.zeros(tokens, 1104).bfloat16()
    codes = (torch.arange(72)[:, None] + 72 * torch.arange(69)) % 127
    scales = codes.to(torch.uint8).view(torch.float8_e4m3fn)
    matrix = replace(rows, codes=rows.codes | 1, scales=scales, row_scales=torch.ones(72)).pack()
    expected = matrix.dequantize(torch.bfloat16)
    for column in 0, 16, 1103:
        x.zero_()[:, column] = 1
        assert gemm(gpu, x, matrix)[0].equal(expected[:, column].expand(tokens, -1))


@pytest.mark.parametrize(("tokens", "has_factor"), [(1, False), (2, True), (9, False), (9, True)])
def test_gated_epilogues(gpu, tokens, has_factor):
    form, factor = PACKED_FORMATS["q4_k"], noise(tokens, 2, 48)[:, 1] if has_factor else None
    first, options = random_packed(48 if has_factor else 96, 256, form), GemmOptions(activation="gelu", factor=factor)
    arguments = random_residual(tokens, 256, 2), norm_weight(256), first, options
    assert_matches(normed_linear(gpu, *arguments)[0], normed_linear(None, *arguments)[0], 1e-2)


@pytest.mark.parametrize("tokens", [1, 9])
def test_kernels_without_tma(gpu, tokens):
    older = EmulatedGpu(89) if isinstance(gpu, EmulatedGpu) else pytest.skip("CULET_ARCH covers this on a GPU")
    x, matrix = noise(tokens, 2368), random_packed(200, 2368, PACKED_FORMATS["q5_0"])
    assert_matches(linear_sums(older, x, matrix).float().sum(dim=0), gemm_reference(x, matrix), ROUNDED_WEIGHTS)


@pytest.mark.parametrize("tokens", [65, 513, 1537])
def test_many_rows(gpu, tokens):
    x, matrix = noise(tokens, 256), random_packed(64, 256, PACKED_FORMATS["nvfp4"])
    assert_matches(linear_sums(gpu, x, matrix).float().sum(dim=0), gemm_reference(x, matrix))


@pytest.mark.parametrize("tokens", [2, 70])
def test_parts_in_different_formats(gpu, tokens):
    first = Unfused((random_packed(64, 256, PACKED_FORMATS["q4_k"]), random_matrix(64, 256, fp8=False)))
    arguments = Residual(noise(tokens, 256), 1e-6), norm_weight(256), first, random_matrix(256, 64, fp8=False), "gelu"
    assert_matches(gated_mlp(gpu, *arguments)[0].float().sum(dim=0), gated_mlp(None, *arguments)[0][0], 1.5e-2)


def check_activation_order(gpu, form, tokens, outputs, inputs):
    stored, order = random_packed(outputs, inputs, replace(form, is_reordered=True)), torch.randperm(inputs)
    residual, norm = Residual(noise(tokens, inputs), 1e-6), norm_weight(inputs)
    expected, _ = normed_linear(None, residual, norm, Dense(stored.dequantize(torch.float32)[:, order.argsort()]))
    assert_matches(normed_linear(gpu, residual, norm, replace(stored, order=order.int()))[0], expected, ROUNDED_WEIGHTS)


@pytest.mark.parametrize("tokens", [1, 19])
def test_int8_with_zero_points_in_activation_order(gpu, tokens):
    check_activation_order(gpu, integers(8, 128, torch.float16, True), tokens, 72, 1104)


@pytest.mark.parametrize(("gemm", "group_size"), [(packed.packed_gemm, 32), (MULTISTAGE_GEMMS[Mma.BF16], 128)])
def test_int8_weights_keep_their_precision_beside_any_zero_point(gpu, gemm, group_size):
    """Only the scale and the product are rounded, so a weight near zero is as exact, for its size, as a large one."""
    rows = random_packed(72, 320, integers(8, group_size, torch.float16, True)).rows(slice(None))
    zeros = torch.arange(rows.minimums.numel()).view_as(rows.minimums) * 37 % 256
    rows = replace(rows, minimums=zeros.byte(), scales=rows.scales * (-1) ** zeros, row_scales=None)
    x = torch.eye(320).bfloat16()[::17]
    weights = gemm(gpu, x.contiguous(), rows.pack(), GemmOptions(), None)[0]
    torch.testing.assert_close(weights.float(), rows.dequantize(torch.float32).T[::17], rtol=2**-7, atol=0)


@real_gpu
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 64), (4, 128), (4, 256), (8, 32), (8, 128)])
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize("tokens", [1, 4, 32, 600])
def test_integers_in_activation_order_at_real_sizes(gpu, bits, group_size, has_zero_points, tokens):
    check_activation_order(gpu, integers(bits, group_size, torch.float16, has_zero_points), tokens, 2816, 2112)


@pytest.mark.parametrize("name", ["q4_k", "q6_k", "iq3_s"])
def test_packed_tables(gpu, name):
    rows, table = torch.tensor([(0, 0, 9, 0), (0, 1, 2, 0)]).int(), random_packed(10, 768, PACKED_FORMATS[name])
    assert_matches(embed(gpu, rows, table, 50.5, torch.bfloat16), embed(None, rows, table, 50.5, torch.bfloat16))
    arguments = rows, table, 16.0, noise(2, 768), 0.02, norm_weight(256), 1e-6
    assert_matches(embed_per_layer(gpu, *arguments), embed_per_layer(None, *arguments))


@real_gpu
@pytest.mark.parametrize("name", ["nvfp4", "w4a16", "q4_k", "q6_k", *LOW_BIT_FORMATS])
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 32, 128, 300, 600, 1600])
def test_layer_at_real_sizes(gpu, name, tokens):
    form, residual, norm = PACKED_FORMATS[name], Residual(noise(tokens, 2560), 1e-6), norm_weight(2560)
    qkv = residual, norm, random_packed(3072, 2560, form)
    assert_matches(normed_linear(gpu, *qkv)[0], normed_linear(None, *qkv)[0], ROUNDED_WEIGHTS)
    mlp = residual, norm, random_packed(20480, 2560, form), random_packed(2560, 10240, form), "gelu"
    assert_matches(gated_mlp(gpu, *mlp)[0].float().sum(dim=0), gated_mlp(None, *mlp)[0][0], 1.5e-2)
