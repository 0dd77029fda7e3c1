"""Which kernel computes `x[m, k] @ weight[n, k]^T`. Every threshold on the count of rows is here.

| kernel | for | why |
|---|---|---|
| PACKED_GEMV | Packed weights, and a stream or its drafts | Bound by DRAM, if it scales sums and not weights |
| PACKED_GEMM | Packed weights, and batches or some prompts | Dequantizes in registers, with no scratch copy |
| SKINNY | Row-major bfloat16 or FP8, and few rows | Bound by DRAM |
| TMA | Hopper, where x and the weights have one type | Neither operand passes through a register |
| MULTISTAGE | Quantized weights and many rows, where there is only mma.sync | Large tiles in 99 KB, and narrow MMAs |
| FP4 | W4A4 prompts on a B200 or Thor | cuBLAS has their FP4 tensor cores |
| CUBLAS | Other prompts, or if MULTISTAGE is faulty | Bound by arithmetic, so a dequantized copy pays for itself |
"""

from collections.abc import Set
from enum import Enum, auto
from typing import NamedTuple

import torch

from culet.kernels.gemm.spec import Mma
from culet.kernels.quant.packed import Code, Format
from culet.kernels.runtime.gpu import Target

MAX_NORMED_ROWS = 2  # Past this, the norm is cheaper as a kernel of its own than repeated by every block of the GEMM.
MAX_GEMV_ROWS = 8  # Up to this, SKINNY keeps x in registers, and in bfloat16 whatever the checkpoint declares.
MAX_SKINNY_HEAD_ROWS = 64  # Up to this, SKINNY reads an LM head as fast as TMA.
MAX_SKINNY_ROWS = 128
MAX_SKINNY_MMA_SYNC_ROWS = 64  # Without wgmma, SKINNY passes over the weights again for more.
MAX_PACKED_GEMV_ROWS = 4
MAX_EXPERT_GEMV_ROWS = 4  # Up to this, tokens seldom share an expert, so none are sorted into lists.
MAX_PACKED_GEMM_ROWS = 512
# wgmma is close enough to cuBLAS for the copy to pay only later, and never for the codes that dequantize fastest.
# Steps past 2,048 tokens must need no other builds.
MAX_PACKED_WGMMA_ROWS = 1536
MAX_PIPELINED_ROWS = 64  # Past this, PACKED_GEMM's whole blocks of weights leave 99 KB too little room for x.
MAX_PIPELINED_LIST_LENGTH = 24  # The same for the mean of the experts' lists, which vary widely.
MAX_UNQUANTIZED_INT8_ROWS = 32  # Past this, an RTX 3090 is bound by its bfloat16 MMAs.
MAX_UNQUANTIZED_FP4_ROWS = 256  # Past this, FP4 tensor cores pay for rounding x and repacking the weights.
MAX_TMA_BF16_ROWS = 512  # Past this, cuBLAS is as fast.
MIN_TMA_WEIGHTS = 1 << 21  # A smaller matrix is bound by latency, and SKINNY's warps can split k among them.


class GemmKernel(Enum):
    PACKED_GEMV = auto()
    PACKED_GEMM = auto()
    SKINNY = auto()
    TMA = auto()
    MULTISTAGE = auto()
    FP4 = auto()
    CUBLAS = auto()


class GemmPlan(NamedTuple):
    kernel: GemmKernel
    fuses_norm: bool = False  # It computes x from the residual stream in its prologue.
    takes_fp8: bool = False  # x must come in FP8, with a scale for each row.
    mma: Mma = Mma.BF16  # Of MULTISTAGE.


def choose_gemm(
    form: Format,
    m: int,
    n: int,
    k: int,
    target: Target,
    is_head: bool = False,
    excluded: Set[GemmKernel | Mma] = frozenset(),
    may_split: bool = False,
) -> GemmPlan:
    """An LM head needs float32 logits, which only our own kernels write. `excluded` may hold TMA, FP4 or an `Mma`."""
    is_w8a8 = form.code == Code.E4M3 and form.quantizes_inputs and form.is_plain and not is_head
    if target.has_wgmma and GemmKernel.TMA not in excluded and n % 8 == 0 and (is_w8a8 or form.code == Code.BF16):
        is_bound_by_latency = m <= MAX_SKINNY_ROWS and n * k < MIN_TMA_WEIGHTS
        is_tall = m > (MAX_SKINNY_HEAD_ROWS if is_head else MAX_GEMV_ROWS)
        if is_tall and not is_bound_by_latency and (is_w8a8 or m <= MAX_TMA_BF16_ROWS):
            return GemmPlan(GemmKernel.TMA, takes_fp8=is_w8a8)
    if form.code != Code.BF16 and (mma := choose_mma(form, target, excluded, is_head)) is not None:
        most_rows = MAX_UNQUANTIZED_INT8_ROWS if mma == Mma.INT8 else MAX_PIPELINED_ROWS
        if m > most_rows:
            return GemmPlan(GemmKernel.MULTISTAGE, takes_fp8=mma == Mma.FP8, mma=mma)
    x_room = target.dynamic_shared_bytes // 2 * (4 if may_split else 1)  # The GEMV holds its part of x whole.
    skinny_rows = MAX_SKINNY_MMA_SYNC_ROWS if target.has_only_mma_sync else MAX_SKINNY_ROWS
    if form.is_plain and (is_head or m <= skinny_rows):
        return GemmPlan(GemmKernel.SKINNY, fuses_norm=m <= MAX_NORMED_ROWS)
    if not form.is_plain and m <= MAX_PACKED_GEMV_ROWS and 2 * m * k <= x_room:
        return GemmPlan(GemmKernel.PACKED_GEMV, fuses_norm=m <= MAX_NORMED_ROWS)
    is_w4a4 = form.code == Code.E2M1 and form.quantizes_inputs and k % 64 == 0 and n % 16 == 0
    has_library_fp4 = target.has_tcgen05 and GemmKernel.FP4 not in excluded
    if is_w4a4 and has_library_fp4 and m > MAX_UNQUANTIZED_FP4_ROWS and not is_head:
        return GemmPlan(GemmKernel.FP4)
    suits_wgmma = target.has_wgmma and (m <= MAX_PACKED_WGMMA_ROWS or form.code in (Code.UINT4, Code.E2M1))
    if not form.is_plain and (is_head or suits_wgmma or m <= MAX_PACKED_GEMM_ROWS):
        return GemmPlan(GemmKernel.PACKED_GEMM)
    return GemmPlan(GemmKernel.CUBLAS)


def choose_mma(form: Format, target: Target, excluded: Set[GemmKernel | Mma], is_head: bool = False) -> Mma | None:
    """The multistage GEMM's operand type, or None if this GPU does not take that kernel."""
    narrow = None if is_head else _narrow_mma(form, target)
    mma = Mma.BF16 if narrow is None or narrow in excluded else narrow
    return mma if target.has_only_mma_sync and mma not in excluded else None


def _narrow_mma(form: Format, target: Target) -> Mma | None:
    """Activations are rounded only where the checkpoint declares it, and the GPU gains."""
    if not form.quantizes_inputs:
        return None
    if form.code == Code.E4M3:
        return Mma.FP8 if form.is_plain and target.arch >= 89 else None
    if form.code == Code.E2M1:
        is_nvfp4 = form.group == 16 and form.scale_dtype == torch.float8_e4m3fn
        return Mma.FP4 if is_nvfp4 and target.arch >= 120 else None
    is_centered = form.code == Code.IQ4 or 2 * form.zero == 2**form.code.bits
    has_sums = form.group >= 32 or form.minimum_dtype is None  # x has a sum for each 32 inputs.
    # An A100 or an Orin would spend as long on scaling the sums as INT8 saves it.
    gains = target.arch not in (80, 87)
    return Mma.INT8 if is_centered and has_sums and form.scale_dtype != torch.float32 and gains else None
