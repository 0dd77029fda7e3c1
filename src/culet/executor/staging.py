"""A step's inputs as one run of int32, which the host fills and a single copy takes to the device.

In order: the output rows; the token rows, if they differ; attention's work lists; and the edits to the slot tables.
Where each part lies depends only on the step's shape, so a graph always finds it in the same place.
"""

import itertools
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from torch import Tensor

from culet.config.model import ModelConfig
from culet.executor.shapes import Shape
from culet.kernels.attention import WorkList
from culet.kernels.attention_work import WORK_WIDTH, DecodeWork, Ints, PrefillWork
from culet.kernels.batch import FROM_DEVICE, PADDING, POSITION, ROW_WIDTH, SLOT, SOURCE, TOKEN
from culet.kernels.runtime.gpu import Target
from culet.scheduler.step import StepPlan

assert WORK_WIDTH == ROW_WIDTH  # Everything ahead of the edits is one table of records.

_Work = TypeVar("_Work", DecodeWork, PrefillWork)


@dataclass(frozen=True, slots=True)
class _Placed(Generic[_Work]):
    work: _Work
    records: slice


class StepLayout:
    """Without a target the twins will run, and they need no work lists."""

    def __init__(self, shape: Shape, model: ModelConfig, target: Target | None) -> None:
        self.shape = shape
        self._num_records = 0
        self.outputs = self._take(shape.outputs)
        self.tokens = self._take(shape.tokens) if shape.has_chunks else self.outputs
        self._output_work: dict[int, _Placed[DecodeWork]] = {}
        self._decode_work: dict[int, _Placed[DecodeWork]] = {}
        self._chunk_work: dict[int, _Placed[PrefillWork]] = {}
        if target is None:
            return
        for index, kind in enumerate(model.kinds):
            if shape.outputs:
                self._output_work[index] = self._place(DecodeWork(kind, shape.outputs, target))
            if shape.has_chunks:
                prefill = PrefillWork(kind, model.num_heads, shape.tokens, max(shape.outputs, 1), target)
                self._chunk_work[index] = self._place(prefill)
            if shape.has_chunks and shape.outputs > 1:
                self._decode_work[index] = self._place(DecodeWork(kind, shape.outputs, target))

    @property
    def num_fixed_words(self) -> int:
        """The edits follow these."""
        return self._num_records * ROW_WIDTH

    def write(self, words: Ints, plan: StepPlan, decode_positions: Ints, edits: dict[int, int]) -> int:
        """Fills the host's `words`, and returns how many it used. The decodes' positions may be upper bounds."""
        records = words[: self.num_fixed_words].reshape(-1, ROW_WIDTH)
        records[:] = 0
        records[: self.tokens.stop, SLOT] = PADDING
        tokens, num_decodes = records[self.tokens], len(plan.decodes)
        tokens[:num_decodes, SLOT] = plan.decodes
        tokens[:num_decodes, POSITION] = FROM_DEVICE
        output_positions = self._write_chunks(records, plan, decode_positions) if plan.chunks else decode_positions
        for placed in self._output_work.values():
            placed.work.fill(records[placed.records], output_positions)
        for placed in self._decode_work.values():
            placed.work.fill(records[placed.records], decode_positions)

        end = self.num_fixed_words + 1 + 2 * len(edits)
        words[self.num_fixed_words : end] = [len(edits), *itertools.chain.from_iterable(edits.items())]
        return end

    def output_work(self, records: Tensor, kind: int) -> WorkList | None:
        return _work_list(self._output_work.get(kind), records)

    def token_work(self, records: Tensor, kind: int) -> tuple[WorkList | None, WorkList | None]:
        """For a step with chunks: the work of its decodes, and that of the chunks."""
        return _work_list(self._decode_work.get(kind), records), _work_list(self._chunk_work.get(kind), records)

    def _write_chunks(self, records: Ints, plan: StepPlan, decode_positions: Ints) -> Ints:
        """Writes the chunks' rows and work, and the output rows, whose positions it returns."""
        tokens, sources, spans = records[self.tokens], list(range(len(plan.decodes))), []
        end = len(plan.decodes)
        for chunk in plan.chunks:
            first, end = end, end + len(chunk.token_ids)
            tokens[first:end, SLOT] = chunk.slot
            tokens[first:end, POSITION] = np.arange(chunk.start, chunk.start + len(chunk.token_ids))
            tokens[first:end, TOKEN] = chunk.token_ids
            spans.append(range(first, end))
            if chunk.samples:
                sources.append(end - 1)
        for placed in self._chunk_work.values():
            placed.work.fill(records[placed.records], spans)
        outputs = records[: len(sources)]
        outputs[:] = tokens[sources]
        outputs[:, SOURCE] = sources
        return np.concatenate([decode_positions, outputs[len(plan.decodes) :, POSITION]])

    def _take(self, count: int) -> slice:
        self._num_records += count
        return slice(self._num_records - count, self._num_records)

    def _place(self, work: _Work) -> _Placed[_Work]:
        return _Placed(work, self._take(work.capacity))


def _work_list(placed: _Placed[_Work] | None, records: Tensor) -> WorkList | None:
    return None if placed is None else WorkList(records[placed.records], placed.work.tiles)
