"""Products, with the norms and activations fused into them or set between them, against the references."""

from dataclasses import replace

import pytest
import torch

from culet.kernels.fused.activations import quantize_rows
from culet.kernels.fused.residual import add_norm, add_norm_reference, add_two_norms
from culet.kernels.gemm import dispatch, skinny
from culet.kernels.gemm.dispatch import MAX_GEMV_ROWS, GemmKernel, GemmPlan, choose_gemm
from culet.kernels.gemm.linear import gated_mlp, linear_sums, normed_linear, takes_fp8
from culet.kernels.gemm.prefetch import PrefetchRange
from culet.kernels.gemm.skinny_tiles import Problem, Tiles, choose_tiles
from culet.kernels.gemm.spec import Epilogue, Mma, gemm_reference
from culet.kernels.quant.layouts import Dense, Fp8
from culet.kernels.quant.packed import Code, Format
from culet.kernels.runtime.gpu import Target
from culet.kernels.sampling.head import Head, compute_logits, compute_logits_reference
from culet.weights import formats as named
from tests.kernels.checks import (
    PACKED_FORMATS,
    assert_matches,
    noise,
    norm_weight,
    random_matrix,
    random_residual,
    real_gpu,
)

formats = pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
# Rounding a token's activations to FP8 costs up to 4% in each product.
FP8_ACTIVATIONS = 6e-2


def total(sums):
    return sums.float().sum(dim=0)


@formats
@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 33, 70])
def test_product_on_ragged_edges(gpu, tokens, fp8):
    x, matrix = noise(tokens, 2096), random_matrix(42, 2096, fp8)
    matrix = replace(matrix, quantizes_inputs=False) if fp8 else matrix
    assert_matches(total(linear_sums(gpu, x, matrix)), gemm_reference(x, matrix))


@formats
@pytest.mark.parametrize(
    "tiles",
    [
        Tiles(156, 156, 8, 5, 2, 128, 4, 4),
        Tiles(78, 16, 2, 2, 2, 256, 3, 2, splits=3, is_gemv=True, late_trigger=True),
        Tiles(78, 8, 8, 1, 10, 2560, 2, 1, is_gemv=True, bulk=True),
        Tiles(144, 20, 4, 1, 5, 640, 3, 2, is_gemv=True, bulk=True, producer_warps=2),
        Tiles(78, 78, 32, 4, 2, 256, 2, 2, splits=2, bulk=True, wgmma=True),
    ],
    ids=str,
)
def test_any_tiles_give_the_same_product(gpu, monkeypatch, tiles, fp8):
    if (tiles.wgmma or tiles.bulk) and not gpu.target.has_wgmma:
        pytest.skip("these tiles need Hopper")

    def these_tiles(problem, target):
        if tiles.shared_bytes(problem) > target.dynamic_shared_bytes:
            pytest.skip("these tiles need more shared memory")
        return tiles

    monkeypatch.setattr(skinny, "choose_tiles", these_tiles)
    x, matrix = noise(5, 2560), random_matrix(168, 2560, fp8)
    assert_matches(total(linear_sums(gpu, x, matrix)), gemm_reference(x, matrix))


@pytest.mark.parametrize("tokens", [8, 16])
def test_every_fp8_code_is_widened_exactly(gpu, tokens):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = codes[codes & 127 != 127].view(torch.float8_e4m3fn)  # All but NaN.
    matrix = Fp8(codes.view(torch.uint8)[:, None].repeat(1, 16).view(codes.dtype), torch.ones(len(codes)))
    x = torch.eye(16).bfloat16()[:tokens]
    assert torch.equal(total(linear_sums(gpu, x, matrix)), codes.float().expand(tokens, -1))


@pytest.mark.parametrize("tokens", [9, 129, pytest.param(64, marks=real_gpu), pytest.param(128, marks=real_gpu)])
def test_weight_only_fp8_leaves_activations_in_bfloat16(gpu, monkeypatch, tokens):
    monkeypatch.setattr(dispatch, "MIN_TMA_WEIGHTS", 0)
    outputs, inputs = (4096, 2560) if torch.cuda.is_available() else (16, 128)
    x, matrix = noise(tokens, inputs), random_matrix(outputs, inputs, fp8=True)
    weight_only = replace(matrix, quantizes_inputs=False)
    has_fp8_mma = gpu.target.has_only_mma_sync and gpu.target.arch >= 89
    assert takes_fp8(gpu, matrix, tokens) == (gpu.target.has_wgmma or (has_fp8_mma and tokens > 64))
    assert not takes_fp8(gpu, weight_only, tokens)
    assert_matches(total(linear_sums(gpu, x, weight_only)), gemm_reference(x, matrix))


W8A8, BF16 = Format(Code.E4M3, quantizes_inputs=True), Format(Code.BF16)
W4A4 = replace(PACKED_FORMATS["nvfp4"], quantizes_inputs=True)


@pytest.mark.parametrize(
    ("form", "rows", "arch", "plan"),
    [
        (W8A8, 2, 90, GemmPlan(GemmKernel.SKINNY, fuses_norm=True)),
        (W8A8, 8, 90, GemmPlan(GemmKernel.SKINNY)),
        (W8A8, 9, 90, GemmPlan(GemmKernel.TMA, takes_fp8=True)),
        (W8A8, 64, 89, GemmPlan(GemmKernel.SKINNY)),
        (W8A8, 65, 89, GemmPlan(GemmKernel.MULTISTAGE, takes_fp8=True, mma=Mma.FP8)),
        (W8A8, 65, 86, GemmPlan(GemmKernel.MULTISTAGE)),
        (Format(Code.E4M3), 65, 89, GemmPlan(GemmKernel.MULTISTAGE)),
        (W8A8, 129, 100, GemmPlan(GemmKernel.CUBLAS)),
        (BF16, 64, 89, GemmPlan(GemmKernel.SKINNY)),
        (BF16, 65, 89, GemmPlan(GemmKernel.CUBLAS)),
        (BF16, 128, 100, GemmPlan(GemmKernel.SKINNY)),
        (BF16, 512, 90, GemmPlan(GemmKernel.TMA)),
        (BF16, 513, 90, GemmPlan(GemmKernel.CUBLAS)),
        (W4A4, 1, 90, GemmPlan(GemmKernel.PACKED_GEMV, fuses_norm=True)),
        (W4A4, 32, 120, GemmPlan(GemmKernel.PACKED_GEMM)),
        (W4A4, 4096, 90, GemmPlan(GemmKernel.PACKED_GEMM)),
        (W4A4, 4096, 100, GemmPlan(GemmKernel.FP4)),
        (W4A4, 65, 121, GemmPlan(GemmKernel.MULTISTAGE, mma=Mma.FP4)),
        (W4A4, 4096, 89, GemmPlan(GemmKernel.MULTISTAGE)),
        (named.NVFP4, 4096, 120, GemmPlan(GemmKernel.MULTISTAGE)),
        (named.w4a16(32, torch.float16, False), 4096, 89, GemmPlan(GemmKernel.MULTISTAGE)),
        (named.Q4_0, 33, 86, GemmPlan(GemmKernel.MULTISTAGE, mma=Mma.INT8)),
        (named.Q4_K, 4096, 80, GemmPlan(GemmKernel.MULTISTAGE)),
        (named.Q4_K, 4096, 90, GemmPlan(GemmKernel.PACKED_GEMM)),
        (named.Q6_K, 4096, 90, GemmPlan(GemmKernel.CUBLAS)),
    ],
)
def test_the_choice_of_gemm(form, rows, arch, plan):
    assert choose_gemm(form, rows, 4096, 2560, Target(arch, 100)) == plan


def test_few_tokens_keep_the_range_of_bfloat16(gpu):
    """They pass through float16. Each has its own size, and one huge value must not drown the rest."""
    sizes = torch.tensor([1e-20, 1e-6, 0.0, 1.0, 1e6, 1e25])[:, None]
    x, matrix = noise(6, 256), random_matrix(16, 256, fp8=True)
    x[:, 5], matrix.values.view(torch.uint8)[:, 5] = 1e7, 0
    x = (x * sizes).bfloat16()
    divisors = sizes.where(sizes > 0, 1)
    assert_matches(total(linear_sums(gpu, x, matrix)) / divisors, gemm_reference(x, matrix) / divisors)


def test_one_launch_norms_a_residual_in_two_ways(gpu):
    arguments = random_residual(9, 4104, parts=2), norm_weight(4104), norm_weight(4104)
    (*ours, summed), (*theirs, expected) = (add_two_norms(each, *arguments) for each in (gpu, None))
    assert_matches(torch.stack([*ours, summed.hidden]), torch.stack([*theirs, expected.hidden]))


@pytest.mark.parametrize(("outputs", "inputs"), [(3, 16), (40, 2560), (2560, 2112), (20480, 2560)])
def test_a_look_ahead_stays_inside_its_matrix(outputs, inputs):
    matrix = Dense(torch.empty(outputs, inputs, dtype=torch.bfloat16, device="meta"))
    end, asked_bytes = matrix.values.data_ptr(), 0
    for sample in PrefetchRange(matrix), PrefetchRange(matrix, 50_000, 100_000):
        first, count, size, stride = sample.runs(Target(90, 132))
        assert first == end and first % 16 == size % 16 == stride % 16 == 0
        end, asked_bytes = first + size, asked_bytes + count * size
        assert count == 0 or end + (count - 1) * stride <= matrix.values.data_ptr() + matrix.values.nbytes
    assert asked_bytes == pytest.approx(min(13.2e6, matrix.values.nbytes), rel=0.03, abs=1536)


@formats
@pytest.mark.parametrize(("tokens", "parts", "branch_norm"), [(1, 1, True), (2, 3, False), (5, 2, True)])
def test_normed_product(gpu, tokens, parts, branch_norm, fp8):
    residual, norm, matrix = (
        random_residual(tokens, 2576, parts, branch_norm),
        norm_weight(2576),
        random_matrix(48, 2576, fp8),
    )
    out, settled = normed_linear(gpu, residual, norm, matrix)
    expected_out, expected = normed_linear(None, residual, norm, matrix)
    assert_matches(out, expected_out)
    assert_matches(settled.hidden, expected.hidden)


@pytest.mark.parametrize(
    ("tokens", "activation", "fp8"), [(1, "gelu", True), (2, "silu", False), (17, "gelu", False), (513, "silu", False)]
)
def test_mlp(gpu, tokens, activation, fp8):
    residual, norm = random_residual(tokens, 192), norm_weight(192)
    arguments = residual, norm, random_matrix(2 * 176, 192, fp8), random_matrix(192, 176, fp8), activation
    assert_matches(total(gated_mlp(gpu, *arguments)[0]), total(gated_mlp(None, *arguments)[0]), 1e-2)


@pytest.mark.parametrize(("tokens", "fp8"), [(1, False), (7, True), (129, False)])
def test_per_layer_input(gpu, tokens, fp8):
    arguments = random_residual(tokens, 192), None, random_matrix(48, 192, fp8), random_matrix(192, 48, fp8), "gelu"
    factor = noise(tokens, 3, 48)[:, 1]
    assert_matches(total(gated_mlp(gpu, *arguments, factor)[0]), total(gated_mlp(None, *arguments, factor)[0]), 1e-2)


@pytest.mark.parametrize(("tokens", "cap"), [(1, 2.0), (70, None)])
def test_head(gpu, tokens, cap):
    hidden, head, logits = noise(tokens, 128), Head(random_matrix(101, 128, False), cap), torch.empty(tokens, 101)
    compute_logits(gpu, hidden, head, logits)
    assert_matches(logits, compute_logits_reference(hidden, head), 1e-4)


@pytest.mark.parametrize("width", [16, 2560, 4112, 10240])
def test_activations_in_fp8(gpu, width):
    if gpu.target.arch < 89:
        pytest.skip("this GPU has no FP8 tensor cores")
    x, residual, norm = noise(3, width), random_residual(3, width), norm_weight(width)
    for actual, exact in [
        (quantize_rows(gpu, x), x),
        (add_norm(gpu, residual, norm, quantize=True)[0], add_norm_reference(residual, norm)[0]),
    ]:
        expected = Fp8.quantize(exact)
        torch.testing.assert_close(actual.scales, expected.scales, rtol=4e-3, atol=0)
        # Half a step of e4m3 is a sixteenth of the value, or of the smallest normal one.
        error = (actual.dequantize(torch.float32) - exact.float()).abs()
        assert (error <= exact.float().abs().clamp_min(expected.scales[:, None] / 64) * (1 / 16 + 4e-3)).all()


@real_gpu
@formats
@pytest.mark.parametrize("tokens", [1, 2, 4, 8, 16, 31, 48, 64, 65, 128, 129, 300])
def test_layer_at_real_sizes(gpu, tokens, fp8):
    """E4B's matrices, with the tiles that it is served with."""
    tolerance = FP8_ACTIVATIONS if fp8 and tokens > MAX_GEMV_ROWS else 1e-2
    residual, norm = random_residual(tokens, 2560), norm_weight(2560)
    for outputs in (2048, 3072, 4096, 6144):
        arguments = residual, norm, random_matrix(outputs, 2560, fp8)
        assert_matches(normed_linear(gpu, *arguments)[0], normed_linear(None, *arguments)[0], tolerance)
    for inputs in (2048, 4096):
        x, matrix = noise(tokens, inputs), random_matrix(2560, inputs, fp8)
        assert_matches(total(linear_sums(gpu, x, matrix)), gemm_reference(x, matrix), tolerance)
    mlp = residual, norm, random_matrix(20480, 2560, fp8), random_matrix(2560, 10240, fp8), "gelu"
    extra = residual, None, random_matrix(256, 2560, False), random_matrix(2560, 256, False), "gelu", noise(tokens, 256)
    for arguments in (mlp, extra):
        assert_matches(total(gated_mlp(gpu, *arguments)[0]), total(gated_mlp(None, *arguments)[0]), tolerance)


@real_gpu
@pytest.mark.parametrize("tokens", [1, 32, 128])
def test_head_at_real_size(gpu, tokens):
    hidden, head, logits = (
        noise(tokens, 2560),
        Head(random_matrix(262144, 2560, False), 30.0),
        torch.empty(tokens, 262144),
    )
    compute_logits(gpu, hidden, head, logits)
    assert_matches(logits, compute_logits_reference(hidden, head), 1e-4)


@pytest.mark.parametrize(
    ("target", "fp8", "inputs", "tokens"), [(Target(87, 16), True, 3840, 1), (Target(89, 58), False, 8192, 2)]
)
def test_tiles_fit_whatever_share_of_the_rows_falls_to_an_sm(target, fp8, inputs, tokens):
    for share in range(4, 520, 4):
        problem = Problem(share * target.num_sms, inputs, fp8, tokens, Epilogue.SUMS, True, False)
        tiles = choose_tiles(problem, target)
        assert tiles.rows <= tiles.threads <= 1024 - 32 * tiles.producer_warps
        assert tiles.shared_bytes(problem) <= target.dynamic_shared_bytes
