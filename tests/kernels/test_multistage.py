"""The GEMM for many rows off Hopper, in each MMA type, for dense layers and experts."""

import importlib
import itertools
import math
from dataclasses import replace

import pytest
import torch

from culet.config.model import ExpertsConfig
from culet.executor.device import Device
from culet.executor.first_start import needs_references
from culet.kernels.batch import PADDING, SLOT
from culet.kernels.gemm import linear, multistage
from culet.kernels.gemm.dispatch import GemmKernel, GemmPlan, choose_mma
from culet.kernels.gemm.exact import check_exact_bits
from culet.kernels.gemm.linear import gemm, plan_gemm
from culet.kernels.gemm.multistage import MULTISTAGE_GEMMS, round_operand
from culet.kernels.gemm.multistage_tiles import MultistageTiles, choose_grouped_tiles, choose_multistage_tiles
from culet.kernels.gemm.packed_tiles import Problem
from culet.kernels.gemm.spec import GemmOptions, Mma, epilogue_reference
from culet.kernels.moe import experts as experts_module
from culet.kernels.moe.experts import run_experts, run_multistage_experts
from culet.kernels.quant.layouts import Fp8
from culet.kernels.quant.packed import E2M1_VALUES, Code, Format
from culet.kernels.runtime import source
from culet.kernels.runtime.check import CheckedGpu
from culet.kernels.runtime.gpu import Kernel, Target
from culet.report.cases import Sizes
from culet.weights import formats
from tests.kernels.checks import PACKED_FORMATS, assert_matches, noise, random_matrix, random_packed, real_gpu
from tests.kernels.emulator import EmulatedGpu, LaggingGpu
from tests.kernels.test_experts import TOLERANCE, make_experts, make_step
from tests.kernels.test_formats import ROUNDED_WEIGHTS
from tests.kernels.test_offload import offloaded


@pytest.fixture
def gpu(gpu):
    """On Hopper, the GPU takes sm_120's path, with the stand-in for FP4."""
    if isinstance(gpu, EmulatedGpu):
        return EmulatedGpu(120)
    checked = CheckedGpu(gpu, "test")
    if not gpu.target.has_only_mma_sync:
        checked.target = replace(gpu.target, arch=120, real_arch=gpu.target.arch)
    return checked


def needs(gpu, mma):
    if gpu.target.arch < {Mma.FP8: 89, Mma.FP4: 120}.get(mma, 80):
        pytest.skip(f"this GPU has no {mma.name} tensor cores")


def weights(name, outputs, inputs):
    if name == "fp8":
        return random_matrix(outputs, inputs, fp8=True)
    return random_packed(outputs, inputs, replace(PACKED_FORMATS[name], quantizes_inputs=True))


def multiply(gpu, mma, x, matrix, options, out=None):
    x = Fp8.quantize(x) if mma == Mma.FP8 else x
    return MULTISTAGE_GEMMS[mma](gpu, x, matrix, options, out).float().sum(dim=0)


def tolerance_of(mma):
    """Only bfloat16 MMAs round whole weights, so the others are held to the rounding of their outputs."""
    return ROUNDED_WEIGHTS if mma == Mma.BF16 else 6e-3


def check(gpu, mma, x, matrix, options):
    needs(gpu, mma)
    assert_matches(*(multiply(each, mma, x, matrix, options) for each in (gpu, None)), tolerance_of(mma))


@pytest.mark.parametrize(
    ("name", "tiles", "epilogue"),
    [
        ("q4_k", MultistageTiles(Mma.BF16, 32, 2, stages=4, splits=3, unroll=2), "sums"),
        ("nvfp4", MultistageTiles(Mma.BF16, 48, 2, stages=2, sharing_blocks=4, unroll=4), "gate and up"),
        ("fp8", MultistageTiles(Mma.BF16, 32, 2, 1, stages=3), "factor"),
        ("fp8", MultistageTiles(Mma.FP8, 48, 4, stages=4, sharing_blocks=2, unroll=2), "gate and up"),
        ("q4_k", MultistageTiles(Mma.INT8, 32, 2, 1, stages=3, splits=3), "sums"),
        ("q4_1", MultistageTiles(Mma.INT8, 16, 1, splits=2, unroll=2), "sums"),
        ("q5_0", MultistageTiles(Mma.INT8, 32, 1, sharing_blocks=31), "gate and up"),
        ("q3_k", MultistageTiles(Mma.INT8, 16, 1), "sums"),
        ("iq4_xs", MultistageTiles(Mma.INT8, 16, 1), "sums"),
        ("iq3_s", MultistageTiles(Mma.BF16, 16, 2), "sums"),
        ("q8_0", MultistageTiles(Mma.INT8, 16, 1, stages=4), "sums"),
        ("nvfp4", MultistageTiles(Mma.FP4, 32, 2, stages=4, splits=2, unroll=2), "sums"),
    ],
    ids=lambda value: value.mma.name if isinstance(value, MultistageTiles) else value,
)
def test_ragged_edges(gpu, monkeypatch, name, tiles, epilogue):
    """The last stage and the last block are part full, as are the last tiles, and there are two bands."""
    monkeypatch.setattr(multistage, "choose_multistage_tiles", lambda *_: tiles)
    monkeypatch.setattr(multistage, "_BAND_TILES", 2)
    tokens = 2 * tiles.tokens + 3
    options = {
        "sums": GemmOptions(may_split=True),
        "gate and up": GemmOptions(activation="gelu"),
        "factor": GemmOptions(activation="silu", factor=noise(tokens, 2, 42)[:, 1]),
    }[epilogue]
    x = (noise(tokens, 688) * torch.randn(688).exp() * torch.randn(tokens, 1).exp()).bfloat16()
    check(gpu, tiles.mma, x, weights(name, 96 if epilogue == "gate and up" else 42, 688), options)


def test_stream_k_repeats_its_bits_and_takes_any_count_of_blocks(gpu, monkeypatch):
    """Flags outlive a launch, so one left raised would spoil the next."""
    x, matrix = noise(99, 688), weights("nvfp4", 96, 688)
    results = []
    for blocks in (2, 2, 5, 26, 99, 1):
        tiles = MultistageTiles(Mma.BF16, 48, 2, stages=2, sharing_blocks=blocks, unroll=4)
        monkeypatch.setattr(multistage, "choose_multistage_tiles", lambda *_, tiles=tiles: tiles)
        results.append(multiply(gpu, Mma.BF16, x, matrix, GemmOptions(activation="gelu")))
    assert results[0].equal(results[1])
    for each in results[:-1]:
        assert_matches(each, results[-1])


@pytest.mark.parametrize(
    ("layout", "mma", "tokens"), [("bf16", Mma.BF16, 70), ("fp8", Mma.FP8, 70), ("nvfp4", Mma.FP4, 130)]
)
def test_experts_with_lists_of_several_tiles_and_of_none(gpu, monkeypatch, layout, mma, tokens):
    needs(gpu, mma)
    monkeypatch.setattr(
        experts_module, "choose_grouped_tiles", lambda problem, mma, _: MultistageTiles(mma, problem.tokens, 4)
    )
    gpu = LaggingGpu(120) if isinstance(gpu, EmulatedGpu) else gpu
    experts = declaring_activations(make_experts(layout, 5, 2, 144, 48))
    rows, residual, scores = step = make_step(experts, tokens)
    scores[:, 1], scores[:, 3] = -50, 9
    rows[-1, SLOT], residual.hidden[-2:] = PADDING, torch.nan
    mmas = experts.choose_mmas(gpu, tokens)
    assert mmas == (mma, mma)
    actual, expected = (run_experts(each, *step, experts, (), mmas)[0, :-2] for each in (gpu, None))
    assert_matches(actual, expected, TOLERANCE)
    assert not experts.counts.any()
    if mma == Mma.FP4:
        assert run_experts(gpu, *step, offloaded(experts, 3), (), mmas)[0, :-2].equal(actual)


def declaring_activations(experts):
    for name in ("gate_up", "down"):
        matrix = getattr(experts, name)
        setattr(experts, name, replace(matrix, format=replace(matrix.format, quantizes_inputs=True)))
    return experts


@pytest.mark.parametrize(("mma", "most"), [(Mma.INT8, 0.008), (Mma.FP8, 0.03), (Mma.FP4, 0.11)])
def test_rounding_costs_what_its_bits_allow(mma, most):
    x = noise(16, 688).float()
    x[0] = 0
    assert most / 2 < (round_operand(x, mma) - x).norm() / x.norm() < most


def having_launched(gpu, *mmas):
    checked = CheckedGpu(gpu, "test")
    checked.builds = {Kernel.of("multistage_gemm", 256, MMA=mma): 0 for mma in mmas}
    return checked


@pytest.mark.parametrize(("mma", "real_arch"), [(Mma.FP8, None), (Mma.INT8, None), (Mma.FP4, None), (Mma.FP4, 90)])
def test_exact_inputs_give_exact_bits(gpu, mma, real_arch):
    needs(gpu, mma)
    checked = having_launched(gpu, mma)
    checked.target = replace(gpu.target, real_arch=real_arch or gpu.target.real_arch)
    check_exact_bits(checked, torch.zeros(1).device)
    assert not checked.failed and len(checked.builds) > 1


def test_one_wrong_scale_gives_way_to_bfloat16_with_graphs(gpu, monkeypatch):
    """It is too small a fault for the tolerance that a model's steps are held to."""
    needs(gpu, Mma.FP4)

    def faulty(*arguments, sound=multistage.operand_arguments):
        operands = sound(*arguments)
        operands["x"][5, 0, 65] += 1
        return operands

    monkeypatch.setattr(multistage, "operand_arguments", faulty)
    checked, matrix = having_launched(gpu, Mma.FP4), weights("nvfp4", 32, 192)
    with checked.checking({}):
        check_exact_bits(checked, matrix.values.device)
    assert list(checked.failed) == ["fp4_mma_gemm"] and "exact sums" in checked.failed["fp4_mma_gemm"]
    assert not needs_references(checked)
    assert plan_gemm(checked, matrix, 2048) == GemmPlan(GemmKernel.MULTISTAGE, mma=Mma.BF16)
    assert declaring_activations(make_experts("nvfp4", 2, 2, 64, 16)).choose_mmas(checked, 99) == (Mma.BF16, Mma.BF16)


def test_faulty_experts_give_way_to_the_kernel_for_shorter_lists(gpu, monkeypatch):
    checked, experts = CheckedGpu(gpu, "test"), make_experts("bf16", 2, 2, 16, 16)
    monkeypatch.setattr(gpu, "launch", lambda *_, out=None, **__: out is None or out.zero_())
    step = make_step(experts, 30)
    with checked.checking({}):
        sums = run_multistage_experts(checked, *step, experts, (), experts.choose_mmas(checked, 30))
    assert sums.equal(run_experts(None, *step, experts)) and list(checked.failed) == ["run_multistage_experts"]
    assert not needs_references(checked) and experts.choose_mmas(checked, 30) is None


def having_failed(gpu):
    checked = CheckedGpu(gpu, "test")
    checked.failed = {operation.__name__: "a fault" for operation in MULTISTAGE_GEMMS.values()}
    return checked


@pytest.mark.parametrize("name", ["fp8", "nvfp4"])
def test_a_faulty_main_loop_gives_way_to_cublas_on_small_copies(gpu, monkeypatch, name):
    """The memory plan has no room for a copy of a whole matrix."""
    checked, copied_rows = having_failed(gpu), []

    def dequantize(gpu, piece, real=linear.dequantize):
        copied_rows.append(piece.shape[0])
        return real(gpu, piece)

    monkeypatch.setattr(linear, "dequantize", dequantize)
    monkeypatch.setattr(linear, "_PIECE_WEIGHTS", 130 * 192)
    x, matrix = noise(520, 192), weights(name, 272, 192)
    assert_matches(gemm(checked, x, matrix), gemm(None, x, matrix), ROUNDED_WEIGHTS)
    assert copied_rows == [128, 128, 16] and not needs_references(checked)


def test_fp8_inputs_outlive_the_gemm_that_they_were_made_for(gpu):
    x, matrix = Fp8.quantize(noise(70, 192)), weights("fp8", 32, 192)
    assert_matches(gemm(having_failed(gpu), x, matrix), gemm(None, x, matrix))


@pytest.mark.parametrize(("name", "mma"), [("q6_k", Mma.INT8), ("nvfp4", Mma.FP4)])
def test_rounding_keeps_zeros_and_outliers_and_hides_no_nan(gpu, name, mma):
    needs(gpu, mma)
    x, matrix = noise(24, 192), weights(name, 32, 192)
    x[0], x[1, 70], x[2, 70], x[3, 70] = 0, torch.nan, torch.inf, 1e4
    actual, expected = (MULTISTAGE_GEMMS[mma](each, x, matrix, GemmOptions(), None)[0] for each in (gpu, None))
    assert not actual[0].any() and not actual[1:3].isfinite().any()
    assert_matches(actual[3:], expected[3:], 6e-3)


def cute_coordinates(shape, strides, rows):
    """[lane, value, (row, column)] of a CuTe layout from (32 lanes, values) to a column-major matrix."""
    index, offsets = torch.arange(math.prod(shape)), 0
    for size, stride in zip(shape, strides, strict=True):
        index, offsets = index // size, offsets + index % size * stride
    return offsets.view(-1, 32).T % rows, offsets.view(-1, 32).T // rows


@pytest.mark.parametrize("stands_in", [False, True])
def test_the_fp4_instruction_has_the_layouts_that_cutlass_gives_it(gpu, monkeypatch, stands_in):
    """The emulator follows the PTX ISA's formulas. These shapes and strides are of CUTLASS's SM120_16x8x64_TN_VS."""
    needs(gpu, Mma.FP4)
    a, b, a_scales, b_scales = (
        torch.randint(*each) for each in [(16, (16, 64)), (16, (8, 64)), (48, 64, (16, 4)), (48, 64, (8, 4))]
    )
    codes = torch.cat(
        [
            a[cute_coordinates((4, 8, 8, 2, 2), (128, 1, 16, 8, 512), 16)],
            b[cute_coordinates((4, 8, 8, 2), (64, 1, 8, 256), 8)],
        ],
        dim=1,
    )
    of_a = a_scales.repeat_interleave(16, 1)[cute_coordinates((2, 2, 8, 64), (8, 0, 1, 16), 16)]
    of_b = b_scales.repeat_interleave(16, 1)[cute_coordinates((4, 8, 64), (0, 1, 8), 8)]
    registers = torch.cat([codes[:, ::2] | codes[:, 1::2] << 4, of_a[:, ::16], of_b[:, ::16]], dim=1).to(torch.uint8)

    read = source.read_source
    monkeypatch.setattr(source, "read_source", lambda name: ONE_MMA if name == "one_mma.cu" else read(name))
    kernel = multistage.multistage_kernel(
        gpu, "one_mma", MultistageTiles(Mma.FP4, 16, 1), weights("nvfp4", 16, 64), GemmOptions()
    )
    if stands_in:
        kernel = replace(kernel, constants=tuple((dict(kernel.constants) | {"FP4_STAND_IN": 1}).items()))
    gpu.launch(kernel, (1,), registers=registers.contiguous(), sums=(sums := torch.empty(32, 4)))

    left, right = (
        torch.tensor(E2M1_VALUES)[each]
        * scales.to(torch.uint8).view(torch.float8_e4m3fn).float().repeat_interleave(16, 1)
        for each, scales in ((a, a_scales), (b, b_scales))
    )
    assert sums.equal((left.double() @ right.double().T).float()[cute_coordinates((4, 8, 2, 2), (32, 1, 16, 8), 16)])


ONE_MMA = """
#include <gemm/multistage_operands.cuh>
struct Args {
  const u32* registers;
  float* sums;
};
KERNEL(one_mma) {
  const u32* r = args.registers + 8 * threadIdx.x;
  float c[4] = {};
  if (FP4_STAND_IN) Strip<MMA_FP4>::stand_in(c, {r[0], r[1], r[2], r[3]}, r[4], r[5], r[6], r[7]);
  else mma_fp4(c, {r[0], r[1], r[2], r[3]}, r[4], r[5], r[6], r[7]);
  for (int i = 0; i < 4; i++) args.sums[4 * threadIdx.x + i] = c[i];
}
"""


@pytest.mark.parametrize("target", [Target(80, 108), Target(86, 28), Target(121, 48)], ids=lambda each: each.arch)
def test_every_format_has_tiles_for_dense_layers_and_experts(target):
    for form, halves in itertools.product([*PACKED_FORMATS.values(), Format(Code.BF16), Format(Code.E4M3)], (1, 2)):
        for mma in {Mma.BF16, choose_mma(replace(form, quantizes_inputs=True), target, set())}:
            problems = [Problem(2816, 704, form, size, halves, halves == 1) for size in (64, 128, 96, 320, 2048)]
            chosen = [choose_multistage_tiles(problem, mma, target) for problem in problems]
            chosen += [choose_grouped_tiles(problem, mma, target) for problem in problems[:2]]
            assert max(tiles.shared_bytes(form) for tiles in chosen) <= target.dynamic_shared_bytes


@pytest.mark.parametrize(
    ("form", "target", "instruction"),
    [
        (formats.NVFP4, Target(89, 128), "HMMA.16816"),
        (formats.FP8_W8A8, Target(89, 128), "QMMA.16832"),
        (formats.Q4_K, Target(121, 48), "IMMA.16832"),
        (formats.NVFP4_W4A4, Target(120, 170), "OMMA.SF.16864"),
        (formats.NVFP4_W4A4, Target(121, 48), "OMMA.SF.16864"),
    ],
    ids=lambda value: value if isinstance(value, str) else getattr(value, "arch", ""),
)
def test_the_machine_code_has_the_instruction_and_no_spills(form, target, instruction):
    pytest.importorskip("culet.kernels.runtime.compiler")
    counting = importlib.import_module("tools.count_instructions")
    if not counting.disassembler():
        pytest.skip("needs nvdisasm, from the test extra")
    loop = counting.main_loop(counting.build_for(form, target), target)
    assert list(loop.mmas) == [instruction] and loop.spills == 0
    # INT8 is bound by scaling its sums, and must still take a third of the cycles of the two bfloat16 MMAs it replaces.
    cycles = 64 / 3 if instruction.startswith("IMMA") else counting.MMA_CYCLES[instruction] / 2
    assert loop.opcodes.total() < cycles * loop.mmas[instruction]


@real_gpu
@pytest.mark.parametrize(
    ("name", "mma"),
    [*((name, Mma.BF16) for name in ["fp8", *PACKED_FORMATS]), ("fp8", Mma.FP8), ("nvfp4", Mma.FP4)]
    + [(name, Mma.INT8) for name in ("q4_1", "q4_k", "q5_0", "q5_k", "q6_k", "q8_0", "q3_k", "iq4_xs")],
)
def test_real_sizes(gpu, name, mma):
    """26B-A4B's dense MLP, with the tiles that it is served with.

    A gate multiplies the rounding of two sums, so it is held to the kernel's own sums, and those to the reference.
    """
    needs(gpu, mma)
    gate_up, down = weights(name, 4224, 2816), weights(name, 2816, 2112)
    for tokens in (48, 96, 128, 300, 2048, 2500):
        x, gated = noise(tokens, 2816), GemmOptions(activation="gelu")
        sums = multiply(gpu, mma, x, gate_up, GemmOptions(is_head=True), torch.empty(tokens, 4224))
        assert_matches(sums, multiply(None, mma, x, gate_up, GemmOptions()), tolerance_of(mma))
        assert_matches(multiply(gpu, mma, x, gate_up, gated), epilogue_reference(sums, gated))
        check(gpu, mma, noise(tokens, 2112), down, GemmOptions(may_split=True))


@real_gpu
@pytest.mark.parametrize("layout", ["bf16", "fp8", "nvfp4", "q4_k", "q8_0"])
def test_experts_at_real_sizes(gpu, layout):
    """Rounding twice in a row can move a value to the next code, so this holds the whole result to its reference."""
    experts = declaring_activations(make_experts(layout, 128, 8, 2816, 704))
    for tokens in (640, 3000):
        step, mmas = make_step(experts, tokens), experts.choose_mmas(gpu, tokens)
        actual, expected = (run_experts(each, *step, experts, (), mmas).float() for each in (gpu, None))
        assert mmas and (actual - expected).norm() < TOLERANCE * expected.norm()


def test_the_timing_tool_multiplies_the_same_matrices_on_both_sides(monkeypatch):
    timing, results = importlib.import_module("tools.time_gemms"), []
    monkeypatch.setattr(timing, "CYCLED_BYTES", 1)
    monkeypatch.setattr(timing, "seconds_each", lambda calls: results.append(calls[0]().float()) or len(results))
    for form in timing.FORMATS.values():
        results.clear()
        assert timing.speedups(None, noise(32, 256), form, GemmOptions(), [3]) == [1 / 2]
        assert_matches(results[1][0], results[0], tolerance=0.2)
    device = Device(torch.zeros(1).device, torch.bfloat16, "test", EmulatedGpu(89))
    monkeypatch.setattr(device.gpu, "launch", lambda *_, **__: None)
    results.clear()
    sizes = Sizes(hidden_size=64, experts=ExpertsConfig(4, 2, 32))
    assert timing.expert_speedups(device, formats.NVFP4, sizes, [3]) == [(1 + 2) / 3]
    assert [each.shape for each in results] == [(4, 3, 64), (4, 3, 64), (1, 6, 64)]
