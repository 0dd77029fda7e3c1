"""The sizes that steps are padded to, so that a few graphs and a few builds of each kernel serve them all."""

import bisect
from typing import NamedTuple

from culet.scheduler.step import Limits, StepPlan

# A longer step keeps the GPU busy for longer than Python takes to launch it, so a graph would gain nothing.
_MAX_GRAPH_TOKENS = 2048
_DECODE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
_OUTPUT_SIZES = (1, 4, 16, 32, 64, 128)
_TOKEN_SIZES = (16, 32, 64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, _MAX_GRAPH_TOKENS)
_STRIDE = 64  # Between sizes past those listed.


class Shape(NamedTuple):
    tokens: int
    outputs: int  # Room for the rows that need logits, and no less than the count of sequences if there are any.
    has_chunks: bool  # Otherwise every token is a decode and an output.


def exact_shape(plan: StepPlan) -> Shape:
    tokens = len(plan.decodes) + sum(len(chunk.token_ids) for chunk in plan.chunks)
    sequences = len(plan.decodes) + len(plan.chunks)
    only_fills_cache = sequences == len(plan.chunks) == 1 and not plan.chunks[0].samples
    return Shape(tokens, 0 if only_fills_cache else sequences, bool(plan.chunks))


class PaddedShapes:
    def __init__(self, limits: Limits) -> None:
        self._decodes = _sizes(_DECODE_SIZES, limits.max_num_seqs)
        self._outputs = _sizes(_OUTPUT_SIZES, limits.max_num_seqs)
        self._tokens = _sizes(_TOKEN_SIZES, min(limits.max_step_tokens, _MAX_GRAPH_TOKENS))

    def pad(self, shape: Shape) -> Shape:
        if not shape.has_chunks:
            rows = _round_up(self._decodes, shape.tokens)
            return Shape(rows, rows, False)
        if shape.tokens > self._tokens[-1]:
            return Shape(shape.tokens, shape.outputs and _round_up(self._outputs, shape.outputs), True)
        return Shape(_round_up(self._tokens, shape.tokens), _round_up(self._outputs, shape.outputs), True)

    def for_graphs(self) -> list[Shape]:
        """Every padded shape that gets a graph, the largest first so that the others reuse its memory."""
        decodes = [Shape(rows, rows, False) for rows in self._decodes]
        mixed = [
            Shape(tokens, outputs, True)
            for tokens in self._tokens
            for fewer, outputs in zip([0, *self._outputs], self._outputs, strict=False)
            if fewer < tokens
        ]
        return sorted(decodes + mixed, reverse=True)


def _sizes(listed: tuple[int, ...], largest: int) -> list[int]:
    return [*(size for size in listed if size < largest), *range(listed[-1] + _STRIDE, largest, _STRIDE), largest]


def _round_up(sizes: list[int], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
