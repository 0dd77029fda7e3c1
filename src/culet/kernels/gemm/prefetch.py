"""L2 prefetch: a GEMM loads part of what later kernels will read, since DRAM would otherwise idle."""

import math
import struct
from dataclasses import dataclass

from torch import Tensor

from culet.kernels.quant.layouts import Stack, Unfused
from culet.kernels.runtime.gpu import Target

_MAX_RANGES = 3  # As in prefetch.cuh.
_LINE_BYTES = 128
_LEAST_STRIDE_BYTES = 1536  # Each run costs an instruction, so a small matrix gets fewer runs, not shorter ones.
_AMPLE_L2_BYTES = 384 << 10  # For each SM, as on an H100. With less, ranges shrink so as not to evict each other.


@dataclass(frozen=True, slots=True)
class PrefetchRange:
    """Runs of bytes spread evenly over the weights, so that every block of their GEMM gains equally.

    The bounds count weights per SM. A range that starts where another stopped extends the same runs.
    """

    stack: Stack
    start: int = 0
    stop: int = 50_000  # More at once would delay the small kernels' loads.
    runs_per_sm: int = 32  # A warp starts them one by one, and its kernel cannot end before it is done.

    def runs(self, target: Target) -> tuple[int, int, int, int]:
        """The first run's address, the count of runs, and their size and stride in bytes."""
        matrix = self.stack.parts[0] if isinstance(self.stack, Unfused) else self.stack
        bits, num_bytes = min(matrix.format.code.bits, 8), matrix.values.nbytes
        stride = max(_whole_lines(num_bytes // (self.runs_per_sm * target.num_sms)), _LEAST_STRIDE_BYTES)
        l2_bytes = min(target.l2_bytes // target.num_sms, _AMPLE_L2_BYTES)
        bounds = (at * bits // 8 * l2_bytes // _AMPLE_L2_BYTES for at in (self.start, self.stop))
        start, stop = (min(_whole_lines(at // self.runs_per_sm), stride) for at in bounds)
        return matrix.values.data_ptr() + start, num_bytes // stride if stop > start else 0, stop - start, stride


@dataclass(frozen=True, slots=True)
class PrefetchPages:
    """The last cached pages of each of decode attention's work items. Only packed_gemm.cu takes this up."""

    items: Tensor
    rows: Tensor
    page_table: Tensor
    pages: Tensor  # As in `LayerCache`.
    window: int | None
    run_bytes: int  # For each thread that prefetches.

    def encode(self, num_threads: int) -> bytes:
        page_bytes, page_stride = self.pages[0].nbytes, self.pages.stride(0) * self.pages.element_size()
        runs = len(self.items), num_threads // len(self.items), math.gcd(self.run_bytes, page_bytes)
        addresses = (each.data_ptr() for each in (self.items, self.rows, self.page_table, self.pages))
        sizes = self.window or 0, self.page_table.stride(0), page_stride, page_bytes
        return struct.pack("4P7i", *addresses, *runs, *sizes)


Prefetch = tuple[PrefetchRange | PrefetchPages, ...]


def encode_prefetch(prefetch: Prefetch, target: Target) -> bytes:
    ranges = [each for each in prefetch if isinstance(each, PrefetchRange)]
    assert len(ranges) <= _MAX_RANGES
    return b"".join(struct.pack("P3i4x", *each.runs(target)) for each in ranges)


def encode_page_prefetch(prefetch: Prefetch, num_threads: int) -> bytes:
    return next((each.encode(num_threads) for each in prefetch if isinstance(each, PrefetchPages)), b"")


def _whole_lines(num_bytes: int) -> int:
    return num_bytes // _LINE_BYTES * _LINE_BYTES
