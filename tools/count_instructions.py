"""Counts the instructions in the multistage GEMM's main loop, for docs/performance.md. Needs the test extra.

    python tools/count_instructions.py

Each row is the build for 31B's gate and up at 2,048 tokens. A scheduler issues one instruction a cycle, so the tensor
cores set the pace while the instructions for each MMA are fewer than the cycles that it takes.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from culet.kernels.gemm.linear import gemm
from culet.kernels.gemm.spec import GemmOptions
from culet.kernels.quant.layouts import Fp8
from culet.kernels.quant.packed import Format, Packed
from culet.kernels.runtime.compiler import compile_kernel
from culet.kernels.runtime.gpu import Kernel, Target
from culet.weights import formats

RTX_4090, RTX_5090 = Target(89, 128), Target(120, 170)
BUILDS = {
    "W4A16": (formats.w4a16(32, torch.bfloat16, has_zero_points=False), RTX_4090),
    "NVFP4": (formats.NVFP4, RTX_4090),
    "FP8, weight-only": (formats.FP8, RTX_4090),
    "FP8, W8A8": (formats.FP8_W8A8, RTX_4090),
    "Q4_0": (formats.Q4_0, RTX_4090),
    "Q4_K": (formats.Q4_K, RTX_4090),
    "Q5_K": (formats.Q5_K, RTX_4090),
    "Q6_K": (formats.Q6_K, RTX_4090),
    "Q8_0": (formats.Q8_0, RTX_4090),
    "FP8, W8A8, on a 5090": (formats.FP8_W8A8, RTX_5090),
    "NVFP4, W4A4, on a 5090": (formats.NVFP4_W4A4, RTX_5090),
}
# How long a GeForce's tensor core takes over each, from NVIDIA's peak rates with 32-bit sums.
MMA_CYCLES = {
    "HMMA.16816": 32,
    "QMMA.16832": 32,
    "IMMA.16832": 16,
    "IMMA.16816": 8,
    "QMMA.SF.16832": 16,
    "OMMA.SF.16864": 16,
}
_INSTRUCTION = re.compile(r"^\s*/\*\w+\*/\s+(?:@!?\w+ )?([\w.]+)(.*);|^(\.L\w+):", re.MULTILINE)


class MainLoop(NamedTuple):
    opcodes: Counter[str]
    spills: int  # Loads and stores of local memory, in the whole kernel.

    @property
    def mmas(self) -> Counter[str]:
        return Counter({mma: count for mma in MMA_CYCLES if (count := self._count(mma))})

    def _count(self, prefix: str) -> int:
        return sum(count for opcode, count in self.opcodes.items() if opcode.startswith(prefix))


class Recorder:
    def __init__(self, target: Target) -> None:
        self.target, self.kernels = target, list[Kernel]()

    def launch(self, kernel: Kernel, *_: object, **__: object) -> None:
        self.kernels.append(kernel)


def disassembler() -> str | None:
    wheels = (str(path) for folder in sys.path for path in Path(folder).glob("nvidia/*/bin/nvdisasm"))
    return next(wheels, shutil.which("nvdisasm"))


def build_for(form: Format, target: Target) -> Kernel:
    with torch.device("meta"):
        x, matrix = torch.empty(2048, 5376, dtype=torch.bfloat16), Packed.empty(form, 43008, 5376, torch.device("meta"))
        row_major = Fp8(torch.empty(matrix.shape, dtype=torch.float8_e4m3fn), matrix.scales, form.quantizes_inputs)
    recorder: Any = Recorder(target)
    gemm(recorder, x, row_major if form.is_plain else matrix, GemmOptions(activation="gelu"))
    kernel: Kernel = recorder.kernels[-1]
    return kernel


def main_loop(kernel: Kernel, target: Target) -> MainLoop:
    """The innermost loop of MMAs, with the code that only some iterations run."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(compile_kernel(kernel, target.arch, target.real_arch))
        listing = subprocess.check_output([disassembler() or "nvdisasm", "--print-code", file.name], text=True)
    opcodes, labels, loops = list[str](), dict[str, int](), list[Counter[str]]()
    for opcode, operands, label in _INSTRUCTION.findall(listing):
        if label:
            labels[label] = len(opcodes)
            continue
        opcodes.append(opcode)
        if opcode.startswith("BRA") and (found := re.search(r"\.L\w+", operands)) and found[0] in labels:
            loops.append(Counter(opcodes[labels[found[0]] :]))
    spills = sum(opcode.startswith(("LDL", "STL")) for opcode in opcodes)
    return next(loop for each in sorted(loops, key=Counter.total) if (loop := MainLoop(each, spills)).mmas)


def main() -> None:
    print("| Weights | MMA | MMAs | All instructions | For each MMA | Cycles of an MMA |")
    print("| --- | --- | ---: | ---: | ---: | ---: |")
    for label, (form, target) in BUILDS.items():
        loop = main_loop(build_for(form, target), target)
        ((mma, count),), total = loop.mmas.items(), loop.opcodes.total()
        print(f"| {label} | `{mma}` | {count} | {total} | {total / count:.1f} | {MMA_CYCLES[mma]} |")


if __name__ == "__main__":
    main()
