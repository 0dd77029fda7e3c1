"""What every GEMM kernel computes: its options, its epilogue and its PyTorch reference."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels.fused.activations import Activations, gate_reference
from culet.kernels.fused.residual import Normed
from culet.kernels.gemm.prefetch import Prefetch
from culet.kernels.lora.spec import Lora, Update, shrink_reference
from culet.kernels.quant.layouts import Fp8, Matrix, Rows
from culet.kernels.runtime.gpu import Argument

_PIECE_WEIGHTS = 1 << 23  # Dequantizing takes about four float32 copies, which the self-check must find room for.

GemmInput = Activations | Normed


class Epilogue(IntEnum):
    """What becomes of the accumulators. epilogue.cuh has the same list."""

    SUMS = 0
    GATE_UP = 1  # activation(the first half of the outputs) * the second half
    GATE_FACTOR = 2  # activation(outputs) * a given tensor
    LOGITS = 3  # float32, under a soft cap if there is one


class Mma(IntEnum):
    """The type of both operands of the multistage GEMM's tensor core instruction. mma_types.cuh has the same list."""

    BF16 = 0
    FP8 = 1
    INT8 = 2
    FP4 = 3

    @property
    def stage_cells(self) -> int:
        return 2 if self == Mma.FP4 else 1

    @property
    def stage_bytes(self) -> int:
        """Of one token's x."""
        return (128, 64, 96, 80)[self]


@dataclass(frozen=True, slots=True)
class GemmOptions:
    may_split: bool = False  # The caller adds up partial sums, so the kernel may split k among blocks.
    activation: Activation | None = None
    factor: Tensor | None = None  # [tokens, outputs], for GATE_FACTOR.
    is_head: bool = False
    logit_cap: float | None = None
    prefetch: Prefetch = ()
    is_crowded: bool = False  # It starts while another kernel's clusters fill some of the SMs.
    triggers_late: bool = False  # No later kernel starts before those ahead of this one have ended.
    update: Update | None = None  # LoRA's, which is added to the sums ahead of the epilogue.
    lora: Lora | None = None  # In its place, for a GEMM that does the shrink too.

    @property
    def epilogue(self) -> Epilogue:
        if self.activation is None:
            return Epilogue.LOGITS if self.is_head else Epilogue.SUMS
        return Epilogue.GATE_UP if self.factor is None else Epilogue.GATE_FACTOR

    @property
    def constants(self) -> dict[str, int]:
        """For epilogue.cuh, as are `arguments`."""
        return {"EPILOGUE": self.epilogue, "GELU": self.activation == "gelu"}

    def arguments(self, out: Tensor) -> dict[str, Argument]:
        _, tokens, outputs = out.shape
        factors = {"factor": self.factor, "factor_stride": 0 if self.factor is None else self.factor.stride(0)}
        sizes = {"tokens": tokens, "outputs": outputs, "out_stride": out.stride(1)}
        return {"out": out, "logit_cap": self.logit_cap, **sizes, **factors}

    def output(self, x: GemmInput, matrix: Matrix, splits: int, given: Tensor | None) -> Tensor:
        """[splits, tokens, outputs]. A `given` tensor is [tokens, outputs], with any stride between its rows."""
        if given is not None:
            return given[None]
        like = x if isinstance(x, Tensor) else x.values if isinstance(x, Fp8) else x.hidden
        dtype, outputs = torch.bfloat16 if isinstance(x, Fp8) else like.dtype, matrix.shape[0]
        outputs //= 2 if self.epilogue == Epilogue.GATE_UP else 1
        return torch.empty(splits, len(like), outputs, dtype=dtype, device=like.device)


def gemm_reference(x: Tensor, matrix: Matrix | Rows) -> Tensor:
    """`x @ matrix^T` in float32. A few rows are dequantized at a time, since a whole head would take gigabytes."""
    (outputs, inputs), x = matrix.shape, x.float()
    step = max(_PIECE_WEIGHTS // inputs, 1)
    pieces = (matrix.rows(slice(first, first + step)) for first in range(0, outputs, step))
    return torch.cat([x @ piece.dequantize(torch.float32).T for piece in pieces], dim=-1)


def fused_gemm_reference(x: GemmInput, matrix: Matrix, options: GemmOptions, out: Tensor | None) -> Tensor:
    """With the prologue and the epilogue."""
    values = x if isinstance(x, Tensor) else x.dequantize(torch.float32) if isinstance(x, Fp8) else x.reference()
    if options.lora:
        options = replace(options, update=Update(options.lora, shrink_reference(values, options.lora)))
    return options.output(x, matrix, 1, out).copy_(epilogue_reference(gemm_reference(values, matrix), options))


def epilogue_reference(sums: Tensor, options: GemmOptions) -> Tensor:
    if options.update:
        sums = sums + options.update.reference()
    if options.activation:
        gate, factor = sums.chunk(2, dim=1) if options.factor is None else (sums, options.factor)
        sums = gate_reference(gate, factor, options.activation)
    if options.logit_cap:
        sums = options.logit_cap * torch.tanh(sums / options.logit_cap)
    return sums
