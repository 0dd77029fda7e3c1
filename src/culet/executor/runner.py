"""The parts of a step, as launches on fixed buffers, so that CUDA graphs can capture them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum, auto

import torch
from torch import Tensor

from culet.executor.block_drafting import BlockProposer
from culet.executor.drafting import Drafting
from culet.executor.loading import Models
from culet.executor.scoring import PendingScores, ScoredRun, Scorer
from culet.executor.shapes import Shape
from culet.executor.slots import SlotTables
from culet.executor.staging import Masks, StepLayout
from culet.kernels.attention.cache import KindCache
from culet.kernels.attention.ops import AttentionBatch, WorkList
from culet.kernels.batch import PADDING, ROW_WIDTH, begin_step
from culet.kernels.collectives import Ranks
from culet.kernels.fused.embedding import SoftTokens
from culet.kernels.lora.spec import Lora
from culet.kernels.runtime.gpu import Gpu
from culet.kernels.sampling.adjustments import adjust_logits
from culet.kernels.sampling.head import compute_logits
from culet.kernels.sampling.sampler import RESULT_WIDTH, LiveSegments, sample
from culet.kernels.sampling.screen import most_screened_rows, screen_logits
from culet.kernels.speculative.drafts import accept_drafts
from culet.model.adapters import Reach
from culet.model.block_drafter import BlockDrafter
from culet.model.gemma4 import Gemma4
from culet.model.step import Step
from culet.scheduler.step import Limits


class Logits(Enum):
    """What a step's most demanding request needs of the head."""

    SCREENED = auto()
    WHOLE = auto()
    ADJUSTED = auto()


class Runner:
    def __init__(
        self, gpu: Gpu | None, models: Models, limits: Limits, caches: tuple[KindCache, ...], ranks: Ranks | None = None
    ) -> None:
        self.ranks, self.adapters = ranks, models.adapters
        self._gpu, self._model, self._caches, self._screen = gpu, models.target, caches, models.screen
        config, device, max_rows = models.config, caches[0].device, limits.max_outputs
        self._gathered_table, self._suppressed_ids = models.gathered_table, models.suppressed_ids
        target = gpu.target if gpu else None
        self.layout = functools.lru_cache(512)(lambda shape: StepLayout(shape, config, target, limits.decode_tokens))
        kinds = tuple(owner.kinds[index] for owner, index in config.cached_kinds)
        self.tables = SlotTables(limits, kinds, device)
        self.drafting = self._blocks = None
        if isinstance(models.drafter, BlockDrafter):
            assert isinstance(models.target, Gemma4)
            self._blocks = BlockProposer(gpu, models.drafter, models.target, models.screen, self.tables, caches)
            self._padding_row = torch.tensor([[PADDING, 0, 0, 0]], dtype=torch.int32, device=device)
        if models.speculation:
            assistant = None if isinstance(models.drafter, BlockDrafter) else models.drafter
            self.drafting = Drafting(gpu, models.speculation, assistant, self.tables, caches, self._blocks)

        # Twice the largest shape's words is ample for smaller shapes, whose attention may be split more finely.
        largest = Shape(limits.max_step_tokens, max_rows, True, has_long_context=True)
        fixed_words = 2 * self.layout(largest).num_fixed_words
        self.first_step_word = self.drafting.max_words if self.drafting else 0
        num_words = self.first_step_word + fixed_words + 1 + 2 * len(self.tables.words)
        self.inputs = torch.zeros(num_words, dtype=torch.int32, device=device)
        self._step_words = self.inputs[self.first_step_word :]
        self._hidden = torch.empty(max_rows, config.hidden_size, dtype=caches[0].dtype, device=device)
        self.soft = None
        if config.media.is_on:
            values = self._hidden.new_empty(limits.max_step_tokens, config.hidden_size)
            self.soft = SoftTokens(values, config.media.pad_id)
        self._sees_ahead = [config.media.has_bidirectional_images and kind.window is not None for kind in kinds]
        self.logits = torch.empty(max_rows, config.vocab_size, dtype=torch.float32, device=device)
        self._live = LiveSegments(max_rows, device)
        self.results = torch.zeros(max_rows, RESULT_WIDTH, dtype=torch.int32, device=device)
        self.masks = Masks(max_rows, max_rows, config.vocab_size, device)
        self._scorer = Scorer(gpu, self._model.head, device)

    def draft_words(self, num_sequences: int) -> slice:
        """The part of `inputs` that `draft` reads."""
        assert self.drafting
        return slice(self.first_step_word - self.drafting.layout(num_sequences).num_fixed_words, self.first_step_word)

    def place_draft_pages(self, shape: Shape) -> None:
        """Call before `draft` in a step with new pages. A block drafter writes to them before `forward` would."""
        if self._blocks:
            self._begin_rows(self._padding_row, shape)

    def draft(self, num_sequences: int, num_drafts: int) -> None:
        """Runs the drafter, leaving the drafts in the slots' histories for `forward`."""
        assert self.drafting
        self.drafting.propose(num_sequences, num_drafts, self.inputs[self.draft_words(num_sequences)], self.ranks)
        if self.ranks:
            self.drafting.broadcast(self.ranks)

    def gather_drafts(self) -> None:
        """Copies the drafts from the slots' histories to `drafting.gathered`, for the host."""
        assert self.drafting
        self.drafting.gather()

    def gather_embeddings(self, shape: Shape) -> None:
        """Call before `forward` if only the host can read the per-layer table. `_begin` is idempotent."""
        if self._gathered_table:
            step = self._begin(shape)
            self._gathered_table.gather(step.rows, step.soft)

    def forward(self, shape: Shape) -> None:
        """Runs the model on `inputs`, writing the KV cache and the output rows' final hidden states."""
        self._forward(self._begin(shape), self._hidden[: shape.outputs])

    def forward_and_score(self, shape: Shape, runs: Sequence[ScoredRun]) -> PendingScores:
        """`forward` for prompt logprobs: every token goes through every layer. It has no CUDA graph."""
        step, hidden = self._begin(shape), self._hidden.new_empty(shape.tokens, self._hidden.shape[1])
        assert step.outputs
        self._forward(replace(step, outputs=None), hidden)
        self._hidden[: shape.outputs] = hidden.index_select(0, step.outputs.sources)
        lora = self._head_lora(step.rows) if shape.reach == Reach.ALL else None
        return self._scorer.launch(hidden, runs, lora)

    def score_with_references(self) -> None:
        """Makes `forward_and_score` use the references. Captured graphs keep their kernels, so other steps mix both."""
        self._gpu, self._scorer = None, Scorer(None, self._model.head, self.logits.device)

    def try_full_head(self, num_rows: int) -> None:
        """Runs the full LM head on the last step's hidden states, in case that step was screened."""
        self._live.mark_all()
        compute_logits(self._gpu, self._hidden[:num_rows], self._model.head, self.logits[:num_rows].zero_())

    def repeat_routing(self, shape: Shape) -> list[Tensor]:
        """Each layer's [tokens, chosen] experts in the last step. Running its `forward` again changes nothing."""
        assert isinstance(self._model, Gemma4)
        chosen: list[Tensor] = []
        self._model.watch_experts(chosen.append)
        self.forward(shape)
        self._model.watch_experts(None)
        return chosen

    def cheapest_logits(self, num_rows: int) -> Logits:
        return Logits.SCREENED if self._screen and num_rows <= most_screened_rows(self._gpu) else Logits.WHOLE

    def sample(self, num_rows: int, wanted: Logits, adapts_head: bool = False) -> None:
        """Runs the LM head and the sampler after `forward`, writing `logits`, `results` and the slots' progress."""
        gpu, tables, head = self._gpu, self.tables, self._model.head
        rows = self._output_rows(num_rows)
        hidden, logits, results = self._hidden[:num_rows], self.logits[:num_rows], self.results[:num_rows]
        masks = self.masks.indices[:num_rows], self.masks.bits
        live = None
        if wanted == Logits.SCREENED and self._screen:
            screen_logits(gpu, hidden, head, self._screen, rows, tables.settings, *masks, logits, live := self._live)
        else:
            if self._screen:
                self._live.mark_all()
            compute_logits(gpu, hidden, head, logits, self._head_lora(rows) if adapts_head else None)
        adjusted = None
        if wanted == Logits.ADJUSTED:
            adjusted = adjust_logits(gpu, logits, rows, tables.adjustments, tables.history, *masks)
        if self._suppressed_ids is not None:
            if wanted == Logits.WHOLE:  # Logprobs are reported from the model's own logits.
                adjusted = logits.clone()
            (logits if adjusted is None else adjusted).index_fill_(1, self._suppressed_ids, -torch.inf)
        sample(gpu, logits, rows, tables.settings, None if self.drafting else tables.progress, results, adjusted, live)
        if self.drafting:
            self.drafting.accept(rows, hidden, results)

    def broadcast_picks(self, num_rows: int) -> None:
        """Broadcasts the `results` of `sample`, which only rank 0 runs, and advances the other ranks' slots."""
        assert self.ranks
        rows, hidden, results = self._output_rows(num_rows), self._hidden[:num_rows], self.results[:num_rows]
        self.ranks.broadcast(rows)  # A grammar may have turned some into padding.
        self.ranks.broadcast(results)
        if self.ranks.rank == 0:
            return
        if self.drafting:
            self.drafting.accept(rows, hidden, results)
        else:
            accept_drafts(self._gpu, rows, results, self.tables.progress, hidden, None, None)

    def _head_lora(self, rows: Tensor) -> Lora:
        assert self.adapters
        return self.adapters.for_head(self.adapters.of_rows(rows))

    def _output_rows(self, num_rows: int) -> Tensor:
        return self._step_words[: num_rows * ROW_WIDTH].view(num_rows, ROW_WIDTH)

    def _forward(self, step: Step, out: Tensor) -> None:
        self._model.forward(self._gpu, step, out)
        if self._blocks:
            self._blocks.write_context(self._gpu, step)

    def _begin_rows(self, rows: Tensor, shape: Shape) -> Tensor:
        """Applies the step's edits to the tables, completes `rows`, and returns their RoPE."""
        tables, edits = self.tables, self._step_words[self.layout(shape).num_fixed_words :]
        return begin_step(
            self._gpu, rows, tables.progress, tables.history, tables.rope_frequencies, edits, tables.words
        )

    def _begin(self, shape: Shape) -> Step:
        layout, tables = self.layout(shape), self.tables
        records = self._step_words[: layout.num_fixed_words].view(-1, ROW_WIDTH)
        rows = records[: layout.tokens.stop]
        rope = self._begin_rows(rows, shape)
        bank = self.adapters if shape.reach else None
        of_rows = bank.of_rows(rows) if bank else rows
        kinds = range(len(self._caches))
        prefixes = [layout.prefix_work(records, kind) for kind in kinds]

        def step_of(span: slice, work: list[tuple[WorkList | None, WorkList | None]], outputs: Step | None) -> Step:
            rope_of = tables.rope_by_kind(rope[span])
            batches = tuple(
                AttentionBatch(rows[span], rope_of[kind], tables.page_tables[kind], *work[kind], prefixes[kind])
                for kind in kinds
            )
            adapters = bank.for_step(shape.reach, of_rows[span], shape.outputs) if bank else None
            return Step(rows[span], batches, self._caches, outputs, ranks=self.ranks, adapters=adapters)

        step = step_of(layout.outputs, [(layout.output_work(records, kind), None) for kind in kinds], None)
        if shape.has_chunks:
            step = step_of(layout.tokens, [layout.token_work(records, kind) for kind in kinds], step)
            if self.soft:
                batches = tuple(replace(step.batches[kind], sees_ahead=self._sees_ahead[kind]) for kind in kinds)
                step = replace(step, batches=batches, soft=self.soft)
        return step
