"""Low-rank updates through every path of the linear layers, against plain products with each row's own matrices."""

import itertools
from dataclasses import replace

import pytest
import torch

from culet.kernels.attention.ops import rotate_and_attend
from culet.kernels.fused.activations import gate_reference
from culet.kernels.fused.residual import add_norm_reference
from culet.kernels.gemm import tma
from culet.kernels.gemm.linear import linear_sums, normed_linear
from culet.kernels.gemm.spec import GemmOptions, gemm_reference
from culet.kernels.gemm.tma_tiles import Tiles
from culet.kernels.lora.ops import empty_update, expand, shrink
from culet.kernels.lora.spec import NO_ADAPTER, Lora, LowRank, Update, shrink_reference
from culet.kernels.moe.experts import run_experts
from culet.kernels.quant.layouts import Fp8, Unfused
from culet.kernels.runtime.check import CheckedGpu
from culet.kernels.runtime.gpu import Target
from culet.kernels.sampling.head import Head, compute_logits
from tests.kernels.checks import (
    PACKED_FORMATS,
    assert_matches,
    assert_rounded_to_fp8,
    noise,
    norm_weight,
    random_matrix,
    random_packed,
    random_residual,
    real_gpu,
)
from tests.kernels.emulator import EmulatedGpu, LaggingGpu
from tests.kernels.test_attention import GEOMETRIES, make_layer
from tests.kernels.test_attention import make_step as make_attention_step
from tests.kernels.test_experts import make_experts, make_step

TOLERANCE = 1e-2  # The sums, the shrunk values and the result are each rounded to bfloat16.


def random_lora(tokens, parts, inputs, rank=16, count=3, experts=1, first=2):
    """Rows take the adapters, and none, in turn from the `first`."""
    a = noise(count * experts, len(parts) * rank, inputs, scale=inputs**-0.5)
    b = noise(count * experts, sum(parts), rank, scale=rank**-0.5)
    adapters = (torch.arange(tokens, dtype=torch.int32) + first + 1) % (count + 1) - 1
    return Lora(LowRank(a, b, tuple(itertools.accumulate(parts))[:-1]), adapters, mixed_rows=20)


def updates(x, lora):
    weights, own = lora.weights, lora.adapters.clamp(min=0)
    shrunk = torch.einsum("tri,ti->tr", weights.a[own].float(), x.float()).split(weights.rank, dim=1)
    parts = [
        torch.einsum("tor,tr->to", weights.b[own, part].float(), each)
        for part, each in zip(weights.parts, shrunk, strict=True)
    ]
    return torch.cat(parts, dim=1) * (lora.adapters >= 0)[:, None]


def matrix_of(layout, outputs, inputs):
    if layout in PACKED_FORMATS:
        return random_packed(outputs, inputs, PACKED_FORMATS[layout])
    return random_matrix(outputs, inputs, layout == "fp8")


def check_normed(
    gpu, tokens, layout, parts, inputs, rank=16, activation=None, factor=None, tolerance=TOLERANCE, first=2
):
    residual, norm, lora = (
        random_residual(tokens, inputs),
        norm_weight(inputs),
        random_lora(tokens, parts, inputs, rank, first=first),
    )
    layouts = ["bf16"] * len(parts) if layout == "unfused" else [layout]
    matrices = [
        matrix_of(each, size, inputs)
        for each, size in zip(layouts, parts if layout == "unfused" else [sum(parts)], strict=True)
    ]
    stack, options = (
        Unfused(tuple(matrices)) if layout == "unfused" else matrices[0],
        GemmOptions(activation=activation, factor=factor),
    )
    actual, summed = normed_linear(gpu, residual, norm, stack, options, lora)
    x, expected_sum = add_norm_reference(residual, norm)
    expected = torch.cat([gemm_reference(x, each) for each in matrices], dim=1) + updates(x, lora)
    if activation:
        expected = gate_reference(*(expected.chunk(2, dim=1) if factor is None else (expected, factor)), activation)
    assert_matches(actual, expected, tolerance)
    assert_matches(summed.hidden, expected_sum.hidden)


def check_sums(gpu, tokens, layout, outputs, inputs, tolerance=TOLERANCE, first=2):
    x, matrix, lora = (
        noise(tokens, inputs),
        matrix_of(layout, outputs, inputs),
        random_lora(tokens, [outputs], inputs, first=first),
    )
    actual = linear_sums(gpu, x, matrix, lora=lora).float().sum(dim=0)
    assert_matches(actual, gemm_reference(x, matrix) + updates(x, lora), tolerance)


@pytest.mark.parametrize(("tokens", "layout"), [(3, "bf16"), (70, "bf16"), (3, "unfused")])
def test_three_parts(gpu, tokens, layout):
    check_normed(gpu, tokens, layout, [128, 64, 64], 80)


@pytest.mark.parametrize(("tokens", "layout"), [(7, "fp8"), (3, "q4_k"), (37, "bf16")])
def test_gate_and_up(gpu, tokens, layout):
    check_normed(gpu, tokens, layout, [144, 144], 256, rank=32, activation="gelu", tolerance=2 * TOLERANCE)


@pytest.mark.parametrize("first", [2, NO_ADAPTER])
def test_tall_blocks_shrink_one_token_themselves(gpu, monkeypatch, first):
    monkeypatch.setattr("culet.kernels.gemm.linear.shrink", None)
    monkeypatch.setattr("culet.kernels.gemm.linear.norm_and_shrink", None)
    monkeypatch.setattr(gpu, "target", replace(gpu.target, num_sms=4))
    check_normed(gpu, 1, "bf16", [150, 150], 400, activation="gelu", tolerance=2 * TOLERANCE, first=first)
    check_sums(gpu, 1, "fp8", 134, 1104, first=first)


def test_a_given_factor(gpu):
    check_normed(gpu, 70, "bf16", [48], 80, activation="gelu", factor=noise(70, 96)[:, 48:], tolerance=2 * TOLERANCE)


@pytest.mark.parametrize(("tokens", "layout", "outputs"), [(2, "nvfp4", 48), (67, "bf16", 12)])
def test_partial_sums_get_the_update_once(gpu, tokens, layout, outputs):
    check_sums(gpu, tokens, layout, outputs, 4112)


@pytest.mark.parametrize(
    ("tiles", "tokens", "parts", "rank", "options"),
    [
        (Tiles(32, 24, splits=2), 37, [64, 16, 24], 32, GemmOptions(may_split=True)),
        (Tiles(128, 48, stages=3, cluster=2), 150, [104, 104], 16, GemmOptions(activation="gelu")),
    ],
    ids=["tiles across parts", "gate and up"],
)
def test_the_tma_gemm_expands_as_extra_k(gpu, monkeypatch, tiles, tokens, parts, rank, options):
    if not gpu.target.has_wgmma:
        pytest.skip("this kernel needs Hopper")
    monkeypatch.setattr(tma, "choose_tiles", lambda *_: tiles)
    x, matrix = Fp8.quantize(noise(tokens, 400)), random_matrix(sum(parts), 400, fp8=True)
    lora, shrunk = random_lora(tokens, parts, 400, rank, count=9), torch.randn(2, tokens, len(parts) * rank)
    shrunk[:, 0] = torch.nan  # It must reach no other row.
    options = replace(options, update=Update(lora, shrunk))
    actual, expected = (tma.tma_gemm(each, x, matrix, options, None).float().sum(dim=0) for each in (gpu, None))
    assert_matches(actual[1:], expected[1:], TOLERANCE)


def test_attention_shrinks_as_it_merges(gpu):
    if not gpu.target.has_wgmma:
        pytest.skip("only Hopper rounds so few rows")
    layer = make_layer(*GEOMETRIES["sliding"])
    qkv, batch, cache = make_attention_step(Target(90, 40), layer, [3, 200, 70, 64], [])
    update = empty_update(random_lora(len(qkv), [8], layer.num_heads * layer.kind.head_dim))
    rounded = rotate_and_attend(gpu, qkv, layer, batch, cache, True, update)
    attended = rotate_and_attend(None, qkv, layer, batch, cache)
    assert_rounded_to_fp8(rounded.rows(slice(-1)), attended[:-1], 2e-2)  # The last row is padding.
    assert_matches(update.shrunk[0, :-1], shrink_reference(attended, update.lora)[0, :-1], 2 * TOLERANCE)


def test_the_head_caps_after_the_update(gpu):
    hidden, matrix, lora = noise(3, 80), matrix_of("bf16", 301, 80), random_lora(3, [301], 80)
    compute_logits(gpu, hidden, Head(matrix, 2.0), logits := torch.empty(3, 301), lora)
    assert_matches(logits, 2 * torch.tanh((gemm_reference(hidden, matrix) + updates(hidden, lora)) / 2))


@pytest.mark.parametrize("tokens", [9, 70])
def test_fp8_activations_and_rows_that_are_not_numbers(gpu, tokens):
    x, lora, sums = noise(tokens, 80), random_lora(tokens, [64], 80), noise(tokens, 64)
    rounded, _ = shrink(gpu, x, lora, quantize=True)
    assert_rounded_to_fp8(rounded, x, 1e-6)
    expected = sums + updates(rounded.dequantize(torch.float32), lora)
    rounded.scales[:2] = torch.nan
    _, update = shrink(gpu, rounded, lora)
    assert not update.shrunk[:, 1].any()  # It has no adapter, as padding has none, and the self-check expects zeros.
    assert_matches(expand(gpu, sums, GemmOptions(update=update))[1:], expected[1:])


def test_the_self_check_adds_an_update_once_to_rows_that_it_skips(gpu, monkeypatch):
    """Or its logits would differ from those of the run with PDL, which it would then turn off."""
    monkeypatch.setattr("culet.kernels.runtime.check._COMPARED_VALUES", 200)
    lora, sums, checking = random_lora(9, [64], 80), noise(9, 64), CheckedGpu(gpu, "any")
    options = GemmOptions(update=Update(lora, torch.randn(1, 9, 16)))
    expected = expand(gpu, sums.clone(), options)
    with checking.checking({}):
        expand(checking, sums, options)
    assert torch.equal(sums, expected) and all(checking.builds.values()) and not checking.failed


@pytest.mark.parametrize("tokens", [1, 21])
def test_experts(gpu, tokens):
    gpu = LaggingGpu() if isinstance(gpu, EmulatedGpu) else gpu
    experts = make_experts("bf16", 6, 2, 80, 48)
    loras = random_lora(tokens, [96], 80, experts=6), random_lora(tokens, [80], 48, experts=6)
    step = make_step(experts, tokens)
    actual, expected = (run_experts(each, *step, experts, loras=loras).sum(dim=0) for each in (gpu, None))
    assert_matches(actual, expected, 2 * TOLERANCE)


@real_gpu
@pytest.mark.parametrize("layout", ["bf16", "fp8", "nvfp4", "q4_k"])
@pytest.mark.parametrize("tokens", [1, 4, 8, 32, 128, 256, 600])
def test_a_layer_at_real_sizes(gpu, tokens, layout):
    tolerance = 0.06 if layout == "fp8" and tokens > 8 else TOLERANCE  # The GEMM may round x to FP8.
    check_normed(gpu, tokens, layout, [2048, 512, 512], 2560, tolerance=tolerance)
    check_normed(gpu, tokens, layout, [10240, 10240], 2560, activation="gelu", tolerance=2 * tolerance)
    check_sums(gpu, tokens, layout, 2560, 10240, tolerance)
