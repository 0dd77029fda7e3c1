"""The two halves of a step, as launches on buffers that never move. They are what the graphs record."""

import functools

import torch

from culet.config.model import ModelConfig
from culet.executor.shapes import Shape
from culet.executor.slots import SlotTables
from culet.executor.staging import StepLayout
from culet.kernels.attention import AttentionBatch, WorkList
from culet.kernels.batch import ROW_WIDTH, begin_step
from culet.kernels.cache import KindCache
from culet.kernels.head import compute_logits
from culet.kernels.runtime.gpu import Gpu
from culet.kernels.sampling import RESULT_WIDTH, sample
from culet.kernels.screen import MAX_SCREENED_ROWS, Screen, screen_logits
from culet.model.step import Model, Step
from culet.scheduler.step import Limits


class Runner:
    def __init__(
        self,
        gpu: Gpu | None,
        model: Model,
        config: ModelConfig,
        limits: Limits,
        caches: tuple[KindCache, ...],
        screen: Screen | None = None,
    ) -> None:
        self._gpu, self._model, self._caches, self._screen = gpu, model, caches, screen
        device, max_rows = caches[0].device, limits.max_num_seqs
        target = gpu.target if gpu else None
        self.layout = functools.lru_cache(maxsize=512)(lambda shape: StepLayout(shape, config, target))
        self.tables = SlotTables(limits, len(config.kinds), device)

        # Twice the largest shape's words is ample for smaller shapes, whose attention may be split more finely.
        fixed_words = 2 * self.layout(Shape(limits.max_step_tokens, max_rows, True)).num_fixed_words
        self.inputs = torch.zeros(fixed_words + 1 + 2 * len(self.tables.words), dtype=torch.int32, device=device)
        self._hidden = torch.empty(max_rows, config.hidden_size, dtype=caches[0].dtype, device=device)
        self.logits = torch.empty(max_rows, config.vocab_size, dtype=torch.float32, device=device)
        self.results = torch.zeros(max_rows, RESULT_WIDTH, dtype=torch.int32, device=device)
        most_kv_heads = max(kind.num_kv_heads for kind in config.kinds)
        self._arrivals = torch.zeros(fixed_words // ROW_WIDTH * most_kv_heads, dtype=torch.int32, device=device)
        frequencies = [frequency for kind in config.kinds for frequency in kind.rope_frequencies]
        self._frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._frequencies_per_kind = [len(kind.rope_frequencies) for kind in config.kinds]

    def forward(self, shape: Shape) -> None:
        """From `inputs` to the cache and the outputs' final hidden states."""
        layout, tables = self.layout(shape), self.tables
        records = self.inputs[: layout.num_fixed_words].view(-1, ROW_WIDTH)
        edits = self.inputs[layout.num_fixed_words :]
        rows = records[: layout.tokens.stop]
        turns = begin_step(self._gpu, rows, tables.progress, self._frequencies, edits, tables.words)
        kinds = range(len(self._caches))

        def step_of(span: slice, work: list[tuple[WorkList | None, WorkList | None]], outputs: Step | None) -> Step:
            turns_of = turns[span].split(self._frequencies_per_kind, dim=1)
            batches = tuple(
                AttentionBatch(rows[span], turns_of[kind], tables.page_tables[kind], *work[kind], self._arrivals)
                for kind in kinds
            )
            return Step(rows[span], batches, self._caches, outputs)

        step = step_of(layout.outputs, [(layout.output_work(records, kind), None) for kind in kinds], None)
        if shape.has_chunks:
            step = step_of(layout.tokens, [layout.token_work(records, kind) for kind in kinds], step)
        self._model.forward(self._gpu, step, self._hidden[: shape.outputs])

    def can_screen(self, num_rows: int) -> bool:
        return self._screen is not None and num_rows <= MAX_SCREENED_ROWS

    def sample(self, num_rows: int, screened: bool = False) -> None:
        """From those hidden states to `logits`, `results` and the slots' progress."""
        rows = self.inputs[: num_rows * ROW_WIDTH].view(num_rows, ROW_WIDTH)
        tables = self.tables
        hidden, head, logits = self._hidden[:num_rows], self._model.head, self.logits[:num_rows]
        if screened and self._screen:
            screen_logits(self._gpu, hidden, head, self._screen, rows, tables.settings, logits)
        else:
            compute_logits(self._gpu, hidden, head, logits)
        sample(self._gpu, logits, rows, tables.settings, tables.progress, self.results[:num_rows])
