"""The operations that take a step's time, on random inputs, each with the bytes and the arithmetic that it needs."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from culet.config.model import AttentionKind, ExpertsConfig
from culet.executor.device import Device
from culet.kernels.attention.cache import CacheScales, LayerCache
from culet.kernels.attention.ops import Attention, AttentionBatch, WorkList, attend
from culet.kernels.attention.work import LONG_CONTEXT_TOKENS, WORK_WIDTH, DecodeWork, PrefillWork
from culet.kernels.batch import POSITION, ROW_WIDTH, SLOT
from culet.kernels.fused.residual import Residual
from culet.kernels.gemm.linear import linear
from culet.kernels.moe.experts import Experts, run_experts
from culet.kernels.quant.layouts import Dense, Matrix
from culet.kernels.quant.packed import Format
from culet.kernels.runtime.gpu import Gpu
from culet.pages.geometry import PAGE_TOKENS
from culet.weights.formats import DENSE, FP8_W8A8, NVFP4, NVFP4_W4A4, Q4_K, Q5_0, Q6_K
from culet.weights.quantize import quantize
from culet.weights.stack import Part, fuse
from culet.weights.tally import bytes_of

CALLS = 8  # Of a case. Those that read too little to flush L2 take turns with different weights.


class Case(NamedTuple):
    name: str
    calls: Sequence[Callable[[Gpu], object]]
    num_bytes: float  # What a call must read of the weights or the KV cache.
    flops: float


class Step(NamedTuple):
    """Each of its sequences has `new` tokens after `cached` ones."""

    sequences: int
    new: int
    cached: int


@dataclass(frozen=True, slots=True)
class Sizes:
    """31B's gate and up, and 26B-A4B's experts and attention."""

    matrix: tuple[int, int] = 43008, 5376
    formats: tuple[tuple[str, Format], ...] = (
        ("bf16", DENSE),
        ("FP8 W8A8", FP8_W8A8),
        ("NVFP4", NVFP4),
        ("NVFP4 W4A4", NVFP4_W4A4),
        ("Q4_K", Q4_K),
        ("Q6_K", Q6_K),
    )
    rows: tuple[int, ...] = 1, 32, 128, 2048
    hidden_size: int = 2816
    experts: ExpertsConfig = ExpertsConfig(128, 8, 704)  # noqa: RUF009
    num_heads: int = 16
    kinds: tuple[AttentionKind, ...] = AttentionKind(256, 8, 1024, ()), AttentionKind(512, 2, None, ())
    steps: tuple[Step, ...] = Step(64, 1, 2048), Step(1, 500, 30_000), Step(1, 16_384, 0)


def library_case(device: Device, sizes: Sizes) -> Case:
    """cuBLAS on the largest GEMM, whose rate stands for the tensor cores' limit."""
    (outputs, inputs), rows = sizes.matrix, sizes.rows[-1]
    x, weights = _noise(device, rows, inputs), _noise(device, outputs, inputs)
    return Case("cuBLAS", CALLS * [lambda _: torch.mm(x, weights.T)], weights.nbytes, 2 * rows * outputs * inputs)


def all_cases(device: Device, sizes: Sizes) -> Iterator[Case]:
    """Inputs are made as they are needed, so few are held at once."""
    for name, form in sizes.formats:
        yield from _gemm_cases(device, sizes, name, form)
    yield from expert_cases(device, sizes, "NVFP4 W4A4", NVFP4_W4A4, NVFP4_W4A4)
    yield from expert_cases(device, sizes, "Q4_K_M", Q4_K, Q5_0)
    for kind, fp8_cache, step in itertools.product(sizes.kinds, (False, True), sizes.steps):
        yield _attention_case(device, sizes.num_heads, replace(kind, fp8_cache=fp8_cache), step)


def _gemm_cases(device: Device, sizes: Sizes, name: str, form: Format) -> Iterator[Case]:
    outputs, inputs = sizes.matrix
    matrices = [_matrix(device, form, outputs, inputs) for _ in range(2)]
    for rows in sizes.rows:
        x = _noise(device, rows, inputs)
        calls = [partial(linear, x=x, matrix=matrix) for matrix in matrices]
        yield Case(f"GEMM, {name}, m={rows}", CALLS // 2 * calls, bytes_of(matrices[0]), 2 * rows * outputs * inputs)


def expert_cases(device: Device, sizes: Sizes, name: str, gate_up_form: Format, down_form: Format) -> Iterator[Case]:
    hidden, count, chosen, width = sizes.hidden_size, sizes.experts.count, sizes.experts.num_chosen, sizes.experts.width
    gate_up = _matrix(device, gate_up_form, count * 2 * width, hidden)
    down = _matrix(device, down_form, count * hidden, width)
    ones = partial(torch.ones, dtype=device.dtype, device=device.torch_device)
    experts = Experts(gate_up, down, ones(count), chosen, 1.0, "gelu", ones(hidden))
    for tokens in sizes.rows:
        rows, residual = _rows(device, Step(tokens, 1, 0)), Residual(_noise(device, tokens, hidden), 1e-6)
        routings = [_noise(device, tokens, count) for _ in range(CALLS)]
        num_read = np.mean([len(set(scores.topk(chosen).indices.flatten().tolist())) for scores in routings])
        run = partial(run_experts, rows=rows, residual=residual, mmas=experts.choose_mmas(device.gpu, tokens))
        yield Case(
            f"Experts, {name}, m={tokens}",
            [partial(run, scores=each, experts=experts) for each in routings],
            float(num_read) / count * (bytes_of(gate_up) + bytes_of(down)),
            6 * tokens * chosen * hidden * width,
        )


def _attention_case(device: Device, num_heads: int, kind: AttentionKind, step: Step) -> Case:
    """Only the keys that a query sees count as arithmetic."""
    assert device.gpu
    length, tokens, place = step.cached + step.new, step.sequences * step.new, device.torch_device
    num_pages = step.sequences * -(-length // PAGE_TOKENS)
    table = torch.randperm(num_pages, dtype=torch.int32, device=place).view(step.sequences, -1)
    pages = _noise(device, num_pages, 2, kind.num_kv_heads, PAGE_TOKENS, kind.head_dim)
    cache = LayerCache(pages.to(torch.float8_e4m3fn) if kind.fp8_cache else pages, CacheScales())
    rope = torch.zeros(tokens, 1, 2, device=place)  # The queries count as rotated already.
    batch = AttentionBatch(_rows(device, step), rope, table)
    positions = np.tile(np.arange(step.cached, length, dtype=np.int32), step.sequences)
    if step.new == 1:
        decodes = DecodeWork(kind, step.sequences, device.gpu.target)
        decodes.fill(items := np.zeros((decodes.capacity, WORK_WIDTH), dtype=np.int32), positions)
        batch = replace(batch, decodes=WorkList(torch.tensor(items, device=place), decodes.tiles))
    else:
        has_long_context = step.cached >= LONG_CONTEXT_TOKENS
        chunks = PrefillWork(kind, num_heads, tokens, step.sequences, device.gpu.target, has_long_context)
        spans = [range(first, first + step.new) for first in range(0, tokens, step.new)]
        chunks.fill(items := np.zeros((chunks.capacity, WORK_WIDTH), dtype=np.int32), spans, positions)
        work = WorkList(torch.tensor(items, device=place), chunks.tiles, split_capacity=chunks.split_capacity)
        batch = replace(batch, chunks=work)
    layer = Attention(kind, num_heads, kind.head_dim**-0.5, 1e-6, None, None)
    q, window = _noise(device, tokens, num_heads * kind.head_dim), kind.window or length
    return Case(
        f"Attention, width {kind.head_dim}{', FP8' * kind.fp8_cache}, {step.sequences} x {step.new} on {step.cached}",
        CALLS * [lambda gpu: attend(gpu, q, layer, batch, cache)],
        step.sequences * min(length, window + step.new - 1) * cache.pages[0].nbytes / PAGE_TOKENS,
        4 * num_heads * kind.head_dim * int(np.minimum(positions + 1, window).sum(dtype=np.int64)),
    )


def _rows(device: Device, step: Step) -> Tensor:
    rows = np.zeros((step.sequences, step.new, ROW_WIDTH), dtype=np.int32)
    rows[..., SLOT], rows[..., POSITION] = np.arange(step.sequences)[:, None], step.cached + np.arange(step.new)
    return torch.tensor(rows.reshape(-1, ROW_WIDTH), device=device.torch_device)


def _matrix(device: Device, form: Format, outputs: int, inputs: int) -> Matrix:
    def values(rows: slice) -> Tensor:
        return _noise(device, rows.stop - rows.start, inputs).mul_(inputs**-0.5)

    part = Part(form, outputs, lambda rows: Dense(values(rows)) if form == DENSE else quantize(values(rows), form))
    return fuse([part], inputs, device.torch_device, device.dtype)


def _noise(device: Device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=device.dtype, device=device.torch_device)
