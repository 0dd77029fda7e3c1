"""The operands of a low-rank update, and its references.

`y += B (A x)` has two halves, each of which needs the whole of its input. The shrink, `A x`, runs before the GEMM or
beside its main loop. The expand, `B shrunk`, runs ahead of that GEMM's epilogue, or after the GEMM.
"""

import itertools
import struct
from dataclasses import dataclass

import torch
from torch import Tensor

from culet.kernels.runtime.gpu import Argument

RANK_UNIT = 16  # An MMA's depth. Ranks are padded to it with zeros.
NO_ADAPTER, NO_ROW = -1, -2  # As a row's adapter. The results for NO_ROW may hold anything.
_BLOCK_ROWS = 4  # Of A, in a kernel that shrinks beside its own work.


@dataclass(frozen=True, slots=True)
class LowRank:
    """Every resident adapter's matrices for a stack of linear modules, its parts. B includes the adapter's scale."""

    a: Tensor  # [adapters, parts * rank, inputs]
    b: Tensor  # [adapters, outputs, rank]
    starts: tuple[int, ...] = ()  # The first output of each part but the first. There are at most three parts.

    @property
    def rank(self) -> int:
        return self.b.shape[2]

    @property
    def parts(self) -> list[slice]:
        return list(itertools.starmap(slice, itertools.pairwise((0, *self.starts, self.b.shape[1]))))


@dataclass(frozen=True, slots=True)
class Lora:
    """A linear layer's adapters, and which of them each row takes."""

    weights: LowRank
    adapters: Tensor  # [tokens] int32
    mixed_rows: int = 0  # A hint: past these first rows, neighbours seldom differ in their adapter.
    is_settled: bool = True  # `adapters` was final at the last launch without PDL, so it may be read before the wait.

    def rows_by_adapter(self) -> list[tuple[int, Tensor]]:
        return [(each, self.adapters == each) for each in sorted(set(self.adapters.tolist())) if each >= 0]


@dataclass(frozen=True, slots=True)
class Update:
    """What is left of an update after its shrink."""

    lora: Lora
    shrunk: Tensor  # [splits, tokens, parts * rank] float32, as partial sums.

    def reference(self) -> Tensor:
        """[tokens, outputs] in float32."""
        weights, shrunk = self.lora.weights, self.shrunk.sum(dim=0)
        update = shrunk.new_zeros(len(shrunk), weights.b.shape[1])
        for adapter, rows in self.lora.rows_by_adapter():
            for part, values in zip(weights.parts, torch.split(shrunk[rows], weights.rank, dim=1), strict=True):
                update[rows, part] = values @ weights.b[adapter, part].float().T
        return update


def shrink_reference(x: Tensor, lora: Lora) -> Tensor:
    shrunk = x.new_zeros(len(x), lora.weights.a.shape[1], dtype=torch.float32)
    for adapter, rows in lora.rows_by_adapter():
        shrunk[rows] = x[rows].float() @ lora.weights.a[adapter].float().T
    return shrunk[None]


def lora_reference(x: Tensor, lora: Lora | None) -> Tensor | float:
    return Update(lora, shrink_reference(x, lora)).reference() if lora else 0.0


def row_shrink_arguments(update: Update | None) -> tuple[dict[str, int], dict[str, Argument], int]:
    """The constants and arguments that row_shrink.cuh reads, and the blocks for each token."""
    if update is None:
        return {"SHRUNK_WIDTH": 0, "ROWS": 1}, {}, 1
    lora, width = update.lora, update.shrunk.shape[2]
    arguments: dict[str, Argument] = {"adapters": lora.adapters, "a": lora.weights.a, "shrunk": update.shrunk}
    return {"SHRUNK_WIDTH": width, "ROWS": _BLOCK_ROWS}, arguments, width // _BLOCK_ROWS


def update_arguments(update: Update | None) -> tuple[dict[str, int], dict[str, Argument]]:
    """The constant and the argument that update.cuh reads."""
    if update is None:
        return {"RANK": 0}, {}
    weights, rows = update.lora.weights, update.lora.weights.b.shape[1]
    addresses = (each.data_ptr() for each in (update.lora.adapters, update.shrunk, weights.b))
    second, third = (*weights.starts, rows, rows)[:2]
    return {"RANK": weights.rank}, {"update": struct.pack("3P4i", *addresses, rows, second, third, weights.a.shape[1])}
