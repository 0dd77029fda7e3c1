"""The linear layers of a model, with the norms and activations around them.

Each takes one of three paths: the twins without a GPU, our own product for few rows, and the library's for many.
"""

import torch
from torch import Tensor

from culet.config.model import Activation
from culet.kernels import product
from culet.kernels.activations import Activations, gate, gate_twin, quantize_rows
from culet.kernels.formats import widen
from culet.kernels.fp4 import library_product, round_to_fp4, suits_fp4
from culet.kernels.layouts import Fp8, Matrix, Stack, Unfused
from culet.kernels.look_ahead import LookAhead
from culet.kernels.residual import Stream, add_norm, add_norm_twin
from culet.kernels.runtime.check import CheckedGpu, checked, has_failed
from culet.kernels.runtime.gpu import Gpu

NARROW_PRODUCTS = {"multiply_fp4", "multiply_fp8"}  # Where one is faulty, the weights are widened instead.
_PIECE_WEIGHTS = 1 << 25


def multiply_twin(x: Tensor, matrix: Matrix) -> Tensor:
    """`x @ matrix^T` in float32. A few rows are widened at a time, since a whole head would take gigabytes."""
    (outputs, inputs), x = matrix.shape, x.float()
    step = max(_PIECE_WEIGHTS // inputs, 1)
    pieces = (matrix.rows(slice(first, first + step)) for first in range(0, outputs, step))
    return torch.cat([x @ piece.widen(torch.float32).T for piece in pieces], dim=-1)


def linear(gpu: Gpu | None, x: Tensor, matrix: Matrix) -> Tensor:
    return linear_sums(gpu, x, matrix, may_split=False)[0]


def linear_sums(
    gpu: Gpu | None, x: Tensor, matrix: Matrix, may_split: bool = True, ahead: LookAhead | None = None
) -> Tensor:
    """`x @ matrix^T` as raw partial sums, [parts, tokens, outputs], to be added to a `Stream`."""
    if gpu is None or product.is_few_rows(len(x), matrix):
        return multiply_few(gpu, x, matrix, may_split, ahead)
    return _library(gpu, quantize_rows(gpu, x) if _takes_fp8(gpu, len(x), matrix) else x, matrix)[None]


def normed_linear(
    gpu: Gpu | None, stream: Stream, norm: Tensor | None, stack: Stack, ahead: LookAhead | None = None
) -> tuple[Tensor, Stream]:
    """`norm(stream) @ stack^T`, and the stream with its branch added."""
    tokens, parts = len(stream.hidden), stack.parts if isinstance(stack, Unfused) else (stack,)
    if gpu is not None and all(product.is_few_rows(tokens, part) for part in parts):
        return multiply_normed(gpu, stream, norm, parts, ahead=ahead)
    if gpu is not None and not isinstance(stack, Unfused):
        activations, stream = add_norm(gpu, stream, norm, _takes_fp8(gpu, tokens, stack))
        return _library(gpu, activations, stack), stream
    x, stream = add_norm(gpu, stream, norm)
    assert isinstance(x, Tensor)
    return torch.cat([linear(gpu, x, part) for part in parts], dim=1), stream


def gated_mlp(
    gpu: Gpu | None,
    stream: Stream,
    norm: Tensor | None,
    first: Stack,
    second: Matrix,
    activation: Activation,
    factor: Tensor | None = None,
    ahead: LookAhead | None = None,
) -> tuple[Tensor, Stream]:
    """The partial sums of `second(activation(first(norm(stream))) * factor)`, and the stream with its branch added.

    Without a factor, `first` is a gate stacked on an up projection, which gives the factor.
    """
    tokens = len(stream.hidden)
    if gpu is not None and not isinstance(first, Unfused) and product.is_few_rows(tokens, first):
        # Behind a small first product, the second starts early and fetches for itself.
        between = LookAhead(second) if factor is None else None
        x, stream = multiply_normed(gpu, stream, norm, (first,), activation, factor, between)
        return linear_sums(gpu, x, second, ahead=ahead), stream
    x, stream = normed_linear(gpu, stream, norm, first)
    if factor is None:
        x, factor = x.chunk(2, dim=1)
    if gpu is None:
        return linear_sums(None, gate_twin(x, factor, activation), second), stream
    gated = gate(gpu, x, factor, activation, _takes_fp8(gpu, tokens, second))
    return linear_sums(gpu, gated, second) if isinstance(gated, Tensor) else _library(gpu, gated, second)[None], stream


@checked
def multiply_few(gpu: Gpu | None, x: Tensor, matrix: Matrix, may_split: bool, ahead: LookAhead | None = None) -> Tensor:
    if gpu is None:
        return multiply_twin(x, matrix).to(x.dtype)[None]
    return product.multiply(gpu, x, matrix, may_split, ahead)


@checked
def multiply_normed(
    gpu: Gpu | None,
    stream: Stream,
    norm: Tensor | None,
    parts: tuple[Matrix, ...],
    activation: Activation | None = None,
    factor: Tensor | None = None,
    ahead: LookAhead | None = None,
) -> tuple[Tensor, Stream]:
    if gpu is not None:
        return product.multiply_normed(gpu, stream, norm, parts, activation, factor, ahead)
    x, stream = add_norm_twin(stream, norm)
    sums = torch.cat([multiply_twin(x, part) for part in parts], dim=1)
    if activation is not None:
        sums, factor = sums.chunk(2, dim=1) if factor is None else (sums, factor)
        sums = gate_twin(sums, factor, activation)
    return sums.to(x.dtype), stream


@checked
def multiply_widened(gpu: Gpu | None, x: Tensor, matrix: Matrix) -> Tensor:
    return multiply_twin(x, matrix).to(x.dtype) if gpu is None else x @ widen(gpu, matrix).T


@checked
def multiply_fp8(gpu: Gpu | None, x: Fp8, matrix: Fp8) -> Tensor:
    if gpu is None:
        return multiply_twin(x.widen(torch.float32), matrix).bfloat16()
    scales = x.scales[:, None], matrix.scales[None, :]
    return torch._scaled_mm(x.values, matrix.values.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True)


@checked
def multiply_fp4(gpu: Gpu | None, x: Tensor, matrix: Matrix) -> Tensor:
    return multiply_twin(round_to_fp4(x), matrix).to(x.dtype) if gpu is None else library_product(gpu, x, matrix)


def _takes_fp8(gpu: Gpu, tokens: int, matrix: Matrix) -> bool:
    # torch's row-scaled product is known good only on Hopper: it is reported to hang on sm_89 before torch 2.12.
    is_offered = gpu.target.arch == 90 and not has_failed(gpu, multiply_fp8)
    return is_offered and isinstance(matrix, Fp8) and not product.is_few_rows(tokens, matrix)


def _library(gpu: Gpu, x: Activations, matrix: Matrix) -> Tensor:
    if isinstance(x, Fp8):
        assert isinstance(matrix, Fp8)
        return multiply_fp8(gpu, x, matrix)
    # The FP4 product has run on no GPU of ours, so it is used only where it is checked.
    has_fp4 = gpu.target.has_fp4_products and suits_fp4(matrix)
    if has_fp4 and isinstance(gpu, CheckedGpu) and not has_failed(gpu, multiply_fp4):
        try:
            return multiply_fp4(gpu, x, matrix)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # The library has no kernel for some pairs of GPU and shape.
            gpu.failed[multiply_fp4.__name__] = f"the library refuses it: {str(error).splitlines()[0]}"
    return multiply_widened(gpu, x, matrix)
