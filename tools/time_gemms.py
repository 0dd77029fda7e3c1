"""Times each quantized matrix of 31B and 26B-A4B beside cuBLAS on bfloat16 weights of its shape. Needs a GPU.

    CULET_ARCH=sm_89 python tools/time_gemms.py [--format nvfp4 q4_k ...] [--rows 16 2048 ...]

A figure is Culet's speed over cuBLAS's, so above 1 Culet is faster. Culet's time includes rounding x and the gated
activation, but not adding up split-K's partial sums, which the next kernel does. The experts' row is their whole layer,
with random routing and the merge, beside two `torch.bmm` on lists of equal length; its rows are those of an expert.
Launches are replayed from a CUDA graph, over enough copies of the matrix that none stays in L2.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from culet.config.engine import EngineConfig
from culet.executor.device import Device, open_device
from culet.kernels.gemm.linear import gemm
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.quant.layouts import Fp8, Matrix
from culet.kernels.quant.packed import Format
from culet.kernels.runtime.gpu import Gpu
from culet.report.cases import Sizes, expert_cases
from culet.weights import formats
from culet.weights.quantize import quantize

_PLAIN, _SPLIT, _GATED = GemmOptions(), GemmOptions(may_split=True), GemmOptions(activation="gelu")
MATRICES = {  # Outputs, inputs and options.
    "31B sliding QKV": (16384, 5376, _PLAIN),
    "31B full QK": (18432, 5376, _PLAIN),
    "31B sliding output": (5376, 8192, _SPLIT),
    "31B full output": (5376, 16384, _SPLIT),
    "31B gate and up": (43008, 5376, _GATED),
    "31B down": (5376, 21504, _SPLIT),
    "26B-A4B sliding QKV": (8192, 2816, _PLAIN),
    "26B-A4B full QK": (9216, 2816, _PLAIN),
    "26B-A4B sliding output": (2816, 4096, _SPLIT),
    "26B-A4B full output": (2816, 8192, _SPLIT),
    "26B-A4B gate and up": (4224, 2816, _GATED),
    "26B-A4B down": (2816, 2112, _SPLIT),
}
FORMATS = {
    "nvfp4": formats.NVFP4,
    "w4a16": formats.w4a16(32, torch.bfloat16, has_zero_points=False),
    "q4_k-bf16": replace(formats.Q4_K, quantizes_inputs=False),
    "q4_k": formats.Q4_K,
    "q6_k": formats.Q6_K,
    "w8a8": formats.FP8_W8A8,
    "w4a4": formats.NVFP4_W4A4,
}
CYCLED_BYTES = 300 * 10**6
REPLAYS = 5


def seconds_each(calls: Sequence[Callable[[], object]]) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # Compiles, and gives cuBLAS its workspace, which a capture cannot.
        calls[0]()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / REPLAYS / len(calls)


def speedups(gpu: Gpu, weights: torch.Tensor, form: Format, options: GemmOptions, all_rows: list[int]) -> list[float]:
    rows = quantize(weights, form)
    matrix: Matrix = rows if isinstance(rows, Fp8) else rows.pack()
    ours = [replace(matrix, values=matrix.values.clone()) for _ in range(-(-CYCLED_BYTES // matrix.values.nbytes))]
    theirs = [weights.clone() for _ in range(-(-CYCLED_BYTES // weights.nbytes))]
    figures = []
    for count in all_rows:
        x = torch.randn(count, weights.shape[1], dtype=weights.dtype, device=weights.device)
        library_s = seconds_each([functools.partial(torch.mm, x, each.T) for each in theirs])
        figures.append(library_s / seconds_each([functools.partial(gemm, gpu, x, each, options) for each in ours]))
    return figures


def expert_speedups(device: Device, form: Format, sizes: Sizes, all_rows: list[int]) -> list[float]:
    hidden, count, width = sizes.hidden_size, sizes.experts.count, sizes.experts.width
    noise = functools.partial(torch.randn, dtype=device.dtype, device=device.torch_device)
    weights = noise(count, 2 * width, hidden).mT, noise(count, hidden, width).mT
    all_tokens = tuple(rows * count // sizes.experts.num_chosen for rows in all_rows)
    figures = []
    for rows, case in zip(all_rows, expert_cases(device, replace(sizes, rows=all_tokens), "", form, form), strict=True):
        products = [functools.partial(torch.bmm, noise(count, rows, each.shape[1]), each) for each in weights]
        library_s = sum(seconds_each([product]) for product in products)
        figures.append(library_s / seconds_each([functools.partial(case.calls[0], device.gpu)]))
    return figures


def print_row(name: str, label: str, figures: list[float]) -> None:
    print(f"| {name} | {label} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--format", nargs="+", choices=FORMATS, default=["nvfp4", "w4a16", "q4_k-bf16"])
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 32, 48, 64, 96, 128, 256, 512, 2048])
    args, device = parser.parse_args(), open_device(EngineConfig("none"))
    if device.gpu is None:
        parser.error("there is no GPU to time")
    print(f"{device.name}\n\n| Format | Matrix | {' | '.join(map(str, args.rows))} |")
    print("| --- | --- |" + " ---: |" * len(args.rows))
    for name in args.format:
        for label, (outputs, inputs, options) in MATRICES.items():
            weights = torch.randn(outputs, inputs, dtype=torch.bfloat16, device=device.torch_device) / inputs**0.5
            print_row(name, label, speedups(device.gpu, weights, FORMATS[name], options, args.rows))
        print_row(name, "26B-A4B experts", expert_speedups(device, FORMATS[name], Sizes(), args.rows))


if __name__ == "__main__":
    main()
