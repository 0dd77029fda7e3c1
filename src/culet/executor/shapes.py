"""The sizes that steps are padded to, so that a few graphs and a few builds of each kernel serve them all."""

import bisect
import itertools
from typing import NamedTuple

from culet.executor.sharing import MIN_SEQUENCES
from culet.kernels.attention.work import LONG_CONTEXT_TOKENS, LONG_STEP_TOKENS
from culet.kernels.gemm.dispatch import MAX_SKINNY_ROWS
from culet.kernels.gemm.tma_tiles import TOKEN_SIZES
from culet.scheduler.step import Limits, StepPlan

_SHORT_TOKENS = TOKEN_SIZES[-1]  # A longer step needs no other builds, and hardly notices a few more outputs.
_DECODE_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
_OUTPUT_SIZES = (1, 4, 16, 32, 64, 128)
_STRIDE = 64  # Between sizes past those listed.
_LONG_STRIDE = 512  # Likewise, for tokens.
_DRAFTED_STRIDE = 128  # Between the counts of outputs that only drafts reach.
_MIN_RAGGED_SEQUENCES = 4  # With fewer, rows are too cheap for their division to matter.
_SHORT_DRAFTS, _MAX_LONG_DRAFT_ROWS = 3, 256  # A step with more rows is bound by arithmetic, so longer ones lose.


class Shape(NamedTuple):
    tokens: int
    outputs: int  # Room for the rows that need logits, and no less than the count of sequences if there are any.
    has_chunks: bool  # Otherwise every token is a decode and an output.
    drafts: int = 0  # The most of any decode. Zero with chunks, where the work lists alone tell rows apart.
    shares_prefixes: bool = False  # Only without chunks. Other steps then pay nothing for the kernels that it takes.
    ragged_sequences: int = 0  # The count of decodes, if there are too few tokens for all to have the most drafts.
    reach: int = 0  # Of its LoRA adapters, as a `Reach`.
    has_long_context: bool = False  # Before one of its chunks. `PrefillWork` says where that matters.

    @property
    def sequences(self) -> int:
        """Of a shape without chunks."""
        return self.ragged_sequences or self.tokens // (1 + self.drafts)


def exact_shape(plan: StepPlan, long_context_tokens: int = LONG_CONTEXT_TOKENS) -> Shape:
    if not plan.chunks:
        ragged_sequences = len(plan.decodes) if plan.is_ragged else 0
        return Shape(plan.num_rows, plan.num_rows, False, plan.max_drafts, ragged_sequences=ragged_sequences)
    outputs = plan.num_decode_rows + len(plan.chunks)
    only_fills_cache = outputs == 1 and not plan.chunks[0].samples
    has_long_context = any(chunk.start >= long_context_tokens for chunk in plan.chunks)
    return Shape(plan.num_rows, 0 if only_fills_cache else outputs, True, has_long_context=has_long_context)


class PaddedShapes:
    def __init__(
        self,
        limits: Limits,
        draft_lengths: tuple[int, ...] = (0,),
        may_share: bool = False,
        graph_tokens: int = _SHORT_TOKENS,
        tells_contexts_apart: bool = False,
    ) -> None:
        """If it `tells_contexts_apart`, short steps have a second set of shapes, for a long context."""
        self._may_share = may_share
        has_both = tells_contexts_apart and limits.max_model_len > LONG_CONTEXT_TOKENS
        self._max_long_context_step = LONG_STEP_TOKENS if has_both else 0
        self._decodes = _sizes(_DECODE_SIZES, limits.max_num_seqs)
        self._decode_shapes = {count: _decode_shapes(count, draft_lengths, limits) for count in self._decodes}
        self._outputs = _output_sizes(limits)
        self._long_outputs = sorted({1, *self._outputs[::-3]})
        self._tokens = _sizes(TOKEN_SIZES, min(limits.max_step_tokens, graph_tokens), _LONG_STRIDE)

    def pad_decodes(self, num_sequences: int) -> int:
        return _round_up(self._decodes, num_sequences)

    def for_decodes(self, num_sequences: int) -> list[Shape]:
        """The shapes that a step of so many decodes may take, from the fewest drafts to the most."""
        return self._decode_shapes[self.pad_decodes(num_sequences)]

    def pad(self, shape: Shape) -> Shape:
        if not shape.has_chunks:
            alike = (each for each in self.for_decodes(shape.sequences) if each.drafts == shape.drafts)
            return next((each for each in alike if each.tokens >= shape.tokens), shape)
        if shape.tokens > self._tokens[-1]:
            return Shape(shape.tokens, shape.outputs and _round_up(self._outputs, shape.outputs), True)
        tokens = _round_up(self._tokens, shape.tokens)
        outputs = _round_up(self._outputs_for(tokens), shape.outputs)
        has_long_context = shape.has_long_context and tokens <= self._max_long_context_step
        return Shape(tokens, outputs, True, has_long_context=has_long_context)

    def for_graphs(self) -> list[Shape]:
        """Every padded shape that gets a graph, the largest first so that the others reuse its memory."""
        decodes = [shape for shapes in self._decode_shapes.values() for shape in shapes]
        if self._may_share:
            many = (shape for shape in decodes if shape.sequences >= MIN_SEQUENCES and not shape.ragged_sequences)
            decodes = decodes + [shape._replace(shares_prefixes=True) for shape in many]
        mixed = [
            Shape(tokens, outputs, True)
            for tokens in self._tokens
            for fewer, outputs in itertools.pairwise([0, *self._outputs_for(tokens)])
            if fewer < tokens
        ]
        short = [shape for shape in mixed if shape.tokens <= self._max_long_context_step]
        mixed += [shape._replace(has_long_context=True) for shape in short]
        return sorted(decodes + mixed, reverse=True)

    def _outputs_for(self, tokens: int) -> list[int]:
        """A long prompt's steps are full, and all but its last have no output."""
        sizes = self._outputs if tokens <= _SHORT_TOKENS else self._long_outputs
        return [0, *sizes] if tokens == self._tokens[-1] else sizes


def covering(shapes: list[Shape]) -> list[Shape]:
    """Fewer shapes that need all the same builds, since each depends on the tokens or the outputs, never both."""
    mixed = sorted(shape for shape in shapes if shape.has_chunks and shape.outputs and shape.tokens <= _SHORT_TOKENS)
    # Each count of tokens goes with up to half as many outputs, and each count of outputs with its fewest tokens.
    by_tokens = {(each.tokens, each.has_long_context): each for each in mixed if each.outputs <= -(-each.tokens // 2)}
    chosen = {*by_tokens.values(), *{shape.outputs: shape for shape in reversed(mixed)}.values()}
    # Attention's builds also depend on whether its output is in FP8, which a small matrix wants only for many tokens.
    longer = (each for each in reversed(mixed) if each.tokens > MAX_SKINNY_ROWS or each.tokens == mixed[-1].tokens)
    chosen |= {*{shape.outputs: shape for shape in longer}.values()}
    return [shape for shape in shapes if not shape.has_chunks or shape in chosen]


def _decode_shapes(count: int, draft_lengths: tuple[int, ...], limits: Limits) -> list[Shape]:
    """If drafts adapt, each length also has a shape of half the rows, in which only some decodes reach it."""
    shapes, adapts = [], limits.mean_decode_tokens is not None
    for drafts in draft_lengths:
        rows = count * (1 + drafts)
        if adapts and count >= _MIN_RAGGED_SEQUENCES and rows // 2 - count >= drafts > 0:
            shapes.append(Shape(rows // 2, rows // 2, False, drafts, ragged_sequences=count))
        shapes.append(Shape(rows, rows, False, drafts))
    return [
        shape
        for shape in shapes
        if shape.tokens - count <= limits.max_step_drafts
        and (not adapts or shape.drafts <= _SHORT_DRAFTS or shape.tokens <= _MAX_LONG_DRAFT_ROWS)
    ]


def _output_sizes(limits: Limits) -> list[int]:
    *smaller, largest = _sizes(_OUTPUT_SIZES, limits.max_outputs)
    finely_to = max(limits.max_num_seqs, 2 * _DRAFTED_STRIDE)
    return [*(size for size in smaller if size <= finely_to or size % _DRAFTED_STRIDE == 0), largest]


def _sizes(listed: tuple[int, ...], largest: int, stride: int = _STRIDE) -> list[int]:
    return [*(size for size in listed if size < largest), *range(listed[-1] + stride, largest, stride), largest]


def _round_up(sizes: list[int], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]
