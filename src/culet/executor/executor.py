"""Loads a model on one device, and runs the steps that the scheduler plans without waiting for any of them."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from culet.checkpoint.architecture import read_served_config
from culet.checkpoint.hub import fetch_metadata
from culet.config.engine import EngineConfig
from culet.config.shard import Shard
from culet.executor.device import likely_causes, open_device
from culet.executor.first_start import check_kernels, needs_references
from culet.executor.graphs import Graphs, in_order_of_need, is_rare, launches_of, precompile_steps
from culet.executor.host_cache import HostCache
from culet.executor.loading import load_models
from culet.executor.media import MediaEncoder
from culet.executor.pending import BegunStep, PendingStep, Span
from culet.executor.runner import Logits, Runner
from culet.executor.scoring import ScoredRun
from culet.executor.shapes import PaddedShapes, Shape, covering, exact_shape
from culet.executor.sharing import SharedPrefixes
from culet.executor.staging import Masks
from culet.executor.summary import Phases, describe_start
from culet.kernels.attention.work import LONG_CONTEXT_TOKENS, Group
from culet.kernels.collectives import Ranks
from culet.kernels.runtime.check import CheckedGpu
from culet.kernels.sampling.adjustments import UNMASKED
from culet.kernels.sampling.screen import ScreenGuard, suits_screen
from culet.model.adapters import Matrices, Reach
from culet.pages.host import Moves
from culet.request import Adapter
from culet.scheduler.step import MAX_STEPS_IN_FLIGHT, Sampled, StepPlan

logger = logging.getLogger(__name__)


class Executor:
    def __init__(self, config: EngineConfig, ranks: Ranks | None = None) -> None:
        """With `ranks`, it holds one rank's part of the model, and all of them must launch the same steps."""
        phases, self._ranks = Phases(), ranks
        folder = fetch_metadata(config)
        self.model_config = read_served_config(folder, config)
        self._shard = Shard.of(self.model_config, config, ranks.rank if ranks else 0)
        self._device = device = open_device(config)
        self.device, self.device_name, self.gpu = device.torch_device, device.name, device.gpu
        self._is_eager = config.enforce_eager
        phases.end("device")

        loaded = load_models(config, folder, self._shard, device, ranks)
        models, self.memory, caches, self.weight_format = loaded
        self.model_config = replace(self.model_config, media=models.config.media)
        self.ceiling = self.memory.ceiling(device.bytes_per_s)  # In steps a second; zero if unknown.
        self.speculation, limits = models.speculation, self.memory.limits
        self._runner = Runner(device.gpu, models, limits, caches, ranks)
        self._host_experts = models.host_experts
        self.host_cache = HostCache(device, caches, self.memory) if self.memory.host_slabs else None
        phases.end("weights")

        self._shapes: PaddedShapes | None = None
        self._graphs = Graphs()
        self._adapter_reader = models.adapter_reader
        self._rare_shapes: set[Shape] = set()  # Their graphs are recorded on first use.
        self._media = MediaEncoder(device.gpu, models, soft) if (soft := self._runner.soft) else None
        # Each step in flight has its own inputs and results on the host.
        buffers = self._runner.inputs, self._runner.results
        self._host_buffers = collections.deque(
            [torch.empty_like(buffer, device="cpu", pin_memory=device.is_cuda) for buffer in buffers]
            for _ in range(MAX_STEPS_IN_FLIGHT)
        )
        self._num_logprobs: list[int | None] = [None] * limits.max_num_seqs
        self._need_whole_rows: set[int] = set()  # The slots whose requests a screened head cannot serve.
        self._adjusted: set[int] = set()
        self._num_outputs = 0
        self._has_stale_masks = False
        self._long_context_tokens = LONG_CONTEXT_TOKENS  # The self-check lowers it, since its contexts are short.
        self._prefixes = self._screen_guard = None
        if device.gpu:
            if config.enable_prefix_caching:
                self._prefixes = SharedPrefixes.of(limits, models.config.kinds)
            draft_lengths = self.speculation.lengths if self.speculation else (0,)
            may_share, is_hopper = self._prefixes is not None, device.gpu.target.has_wgmma
            self._shapes = PaddedShapes(limits, draft_lengths, may_share, self.memory.graph_tokens, is_hopper)
            if isinstance(device.gpu, CheckedGpu):
                self._prepare(config, device.gpu, self._shapes.for_graphs(), phases)
            self._screen_guard = ScreenGuard(models.screen) if models.screen else None
        logger.info("%s", describe_start(device, loaded, phases))

    @property
    def logits(self) -> Tensor:
        """Of the last step's output rows, which follow its `sampled_slots`. Whole only if one asked for logprobs."""
        return self._runner.logits[: self._num_outputs]

    @property
    def survivors_per_row(self) -> float:
        """The tokens that the screened head has lately had to rescore."""
        return self._screen_guard.survivors_per_row if self._screen_guard else 0.0

    @property
    def has_all_graphs(self) -> bool:
        return self._graphs.are_recorded

    def record_a_graph(self, is_needed: Callable[[], bool] = lambda: False) -> None:
        """It is left for later if this thread `is_needed` meanwhile."""
        assert isinstance(self._device.gpu, CheckedGpu)
        self._graphs.record_next_unless(is_needed, self._device.gpu)

    def held_bytes(self) -> int:
        return self._device.held_bytes()

    def offload_stats(self) -> dict[str, int | float]:
        return self._host_experts.stats() if self._host_experts else {}

    def peak_bytes(self) -> int | None:
        return self._device.peak_bytes()

    def likely_causes(self) -> list[str]:
        """Of decoding far below the ceiling."""
        offloading = ["each stream and draft copies its own experts from host memory"] * bool(self.memory.offload)
        return likely_causes(self._device, self._is_eager) + offloading

    def watch(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds whatever may wait for the device. With several ranks, it raises if one is lost."""
        return contextlib.nullcontext()

    def move(self, moves: Moves) -> None:
        """Queues copies between the KV cache's tiers. Call it between steps."""
        assert self.host_cache
        self.host_cache.move(moves)

    def read_adapter(self, adapter: Adapter) -> list[Matrices]:
        """Into host memory, for each rank. Any thread may call it."""
        assert self._adapter_reader
        return self._adapter_reader.read(adapter)

    def place_adapter(self, slot: int, matrices: list[Matrices]) -> None:
        """The first of `matrices` is this rank's."""
        assert self._runner.adapters
        self._runner.adapters.place(slot, matrices[0])

    def launch(self, plan: StepPlan, scored: Sequence[ScoredRun] = ()) -> PendingStep:
        """Queues a step. The one launched two before it must have been collected."""
        return self.finish(self.begin(plan, scored, shows_drafts=False), None)

    def begin(self, plan: StepPlan, scored: Sequence[ScoredRun], shows_drafts: bool) -> BegunStep:
        """The first half of `launch`. The host can make masks while it runs, and must then `finish` the step."""
        runner, graphs = self._runner, self._graphs
        if runner.adapters:
            runner.adapters.admit(plan)
        if plan.chunks and self._media:  # First, so that the towers run while the host stages the step.
            self._media.encode(plan, graphs)
        shape = self._shapes.pad(exact_shape(plan, self._long_context_tokens)) if self._shapes else exact_shape(plan)
        groups = self._prefixes.follow(plan) if self._prefixes else []
        if groups:
            shape = shape._replace(shares_prefixes=True)
        if runner.adapters:
            shape = shape._replace(reach=runner.adapters.reach(plan))
        num_drafting = self._shapes.pad_decodes(len(plan.decodes)) if self._shapes else len(plan.decodes)
        self._host_buffers.rotate()
        inputs, _ = self._host_buffers[0]
        words = self._stage(inputs, plan, shape, num_drafting, groups)
        self._admit(plan)
        self._last_shape = shape

        span = Span(self.device, timed=self.speculation is not None and self.speculation.adapts)
        runner.inputs[words].copy_(inputs[words], non_blocking=True)
        for slot, packed_ids in plan.reused.items():
            if slot in self._adjusted or (runner.drafting and runner.drafting.drafter.reads_history):
                runner.tables.restore_history(slot, packed_ids)
        if plan.max_drafts and plan.grants:
            runner.place_draft_pages(shape)
        if plan.max_drafts:
            graphs.run(runner.draft, num_drafting, plan.max_drafts)
        drafts = self._fetch_drafts() if plan.max_drafts and shows_drafts else None
        runner.gather_embeddings(shape)
        if scored:
            return BegunStep(plan, shape, span, runner.forward_and_score(shape, scored), drafts)
        (graphs.run_and_keep if shape in self._rare_shapes else graphs.run)(runner.forward, shape)
        return BegunStep(plan, shape, span, None, drafts)

    def new_masks(self, count: int) -> Masks:
        """On the host. Torch reuses the pinned memory of earlier ones, once their copies are done."""
        max_rows, vocab_size = self._runner.logits.shape
        return Masks(max_rows, count, vocab_size, torch.device("cpu"), pin=self.device.type == "cuda")

    def finish(self, step: BegunStep, masks: Masks | None) -> PendingStep:
        """Queues the step's sampling."""
        runner, plan, slots, (_, results) = self._runner, step.plan, step.plan.sampled_slots, self._host_buffers[0]
        self._num_outputs = outputs = plan.output_offsets[-1]
        if slots:
            if self._ranks is None or self._ranks.leads:
                self._sample(slots, step.shape.outputs, masks)
            if self._ranks:
                self._graphs.run(runner.broadcast_picks, step.shape.outputs)
            results[:outputs].copy_(runner.results[:outputs], non_blocking=True)
        if self._host_experts:
            self._host_experts.read_uses()
        step.span.end()
        if self._host_experts:
            self._host_experts.end_step()
        num_logprobs = [self._num_logprobs[slot] for slot in slots]
        return PendingStep(plan, results.numpy()[:outputs], num_logprobs, step.span, step.scores)

    def count_experts(self, plan: StepPlan) -> float:
        """The distinct experts of an average layer in the last step launched, which must be of decodes alone."""
        chosen, tokens = self._runner.repeat_routing(self._last_shape), plan.num_rows
        return float(np.mean([len(np.unique(layer[:tokens].cpu().numpy())) for layer in chosen]))

    def score_with_references(self) -> None:
        self._runner.score_with_references()

    def close(self) -> None:
        """Frees the device's memory. The executor is of no use afterwards."""
        if not hasattr(self, "_runner"):
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        if self.host_cache:
            self.host_cache.close()
        del self._graphs, self._media, self._runner, self._host_buffers, self.host_cache
        self._host_experts = None
        torch.cuda.empty_cache()

    def _prepare(self, config: EngineConfig, gpu: CheckedGpu, shapes: list[Shape], phases: Phases) -> None:
        runner, graphs, ranks = self._runner, self._graphs, self._ranks
        model = self._shard, config.model, config.revision, config.quantization, self.speculation
        reaches = tuple(Reach) if runner.adapters else (Reach.NONE,)
        by_reach = [[shape._replace(reach=reach) for shape in shapes] for reach in reaches]
        with graphs.own_stream(), ranks.alone() if ranks else contextlib.nullcontext():
            self._compile(gpu, by_reach)
            phases.end("kernels")
            step, try_towers = functools.partial(self._trial_step, gpu), functools.partial(self._try_towers, gpu)
            for reach, own in zip(reaches, by_reach, strict=True):
                key = (model, config.adapter_slots, config.max_lora_rank, config.max_expert_lora_rank)
                sizes = self.memory, self.model_config.vocab_size, covering(own)
                with runner.adapters.trial(reach) if runner.adapters else contextlib.nullcontext():
                    check_kernels(gpu, self.device, key if reach else model, *sizes, step, try_towers)
            if gpu.failed and not needs_references(gpu):
                self._compile(gpu, by_reach)
        phases.end("check")
        has_graphs = not config.enforce_eager and not needs_references(gpu)
        if ranks:  # NCCL requires that all record a collective, or none.
            has_graphs = all(ranks.gather("graphs", has_graphs and ranks.fits_in_graphs))
        if has_graphs:
            every = {shape for own in by_reach for shape in own}
            self._rare_shapes = set(filter(is_rare, every))
            graphs.expect(launches_of(runner, in_order_of_need(sorted(every - self._rare_shapes, reverse=True))))

    def _compile(self, gpu: CheckedGpu, by_reach: list[list[Shape]]) -> None:
        """After this no request waits for a compiler."""
        self._runner.inputs.zero_()  # Torch's own kernels do run, and would index by an earlier step's words.
        with gpu.precompiling():
            for shapes in by_reach:
                precompile_steps(self._runner, shapes)
            self._try_towers(gpu)

    def _try_towers(self, gpu: CheckedGpu) -> None:
        if self._media:
            self._media.precompile(gpu)

    def _trial_step(
        self, gpu: CheckedGpu, plan: StepPlan, scored: list[ScoredRun], like: Shape | None, compares: bool
    ) -> tuple[list[Sampled], list[int]]:
        assert self._shapes
        exact, num_decodes = exact_shape(plan), len(plan.decodes)
        padded = self._shapes.pad(exact)
        lengths = [(padded.tokens, exact.tokens), (self._shapes.pad_decodes(num_decodes), num_decodes or None)]
        lengths.append((padded.outputs, plan.output_offsets[-1]))
        real_rows = dict(sorted(((length, real) for length, real in lengths if real), reverse=True))
        in_graphs = contextlib.nullcontext() if needs_references(gpu) else self._graphs.transient()
        with self._imitating(like), gpu.checking(real_rows) if compares else in_graphs:
            results = self.launch(plan, scored).collect()
            checksums: list[int] = self.logits.view(torch.int32).sum(dim=1, dtype=torch.int32).tolist()
            if compares and padded.outputs:
                self._runner.try_full_head(padded.outputs)
        return results, checksums

    @contextlib.contextmanager
    def _imitating(self, shape: Shape | None) -> Iterator[None]:
        """A step inside takes this shape's attention kernels, though its context is too short to gain by them."""
        if shape and shape.has_long_context:
            self._long_context_tokens = 0
        if shape and self._prefixes:
            self._prefixes.is_forced = shape.shares_prefixes
        try:
            yield
        finally:
            self._long_context_tokens = LONG_CONTEXT_TOKENS
            if self._prefixes:
                self._prefixes.is_forced = False

    def _stage(self, inputs: Tensor, plan: StepPlan, shape: Shape, num_drafting: int, groups: list[Group]) -> slice:
        """Fills the host's inputs, and returns the part of them that the step reads."""
        runner, words, positions = self._runner, inputs.numpy(), np.array(plan.positions, dtype=np.int32)
        first = runner.first_step_word
        end = first + runner.layout(shape).write(words[first:], plan, positions, runner.tables.edits(plan), groups)
        if runner.drafting and plan.max_drafts:
            first = runner.draft_words(num_drafting).start
            runner.drafting.layout(num_drafting).write(words[first:], plan.decodes, positions)
        return slice(first, end)

    def _fetch_drafts(self) -> tuple[Tensor, Span]:
        assert self._runner.drafting
        self._graphs.run(self._runner.gather_drafts)
        gathered, copying = self._runner.drafting.gathered, Span(self.device, timed=False)
        on_host = torch.empty_like(gathered, device="cpu", pin_memory=gathered.is_cuda)
        on_host.copy_(gathered, non_blocking=True)
        copying.end()
        return on_host, copying

    def _sample(self, slots: list[int], num_rows: int, masks: Masks | None) -> None:
        runner, wanted = self._runner, self._wanted_logits(slots, num_rows)
        adapts_head = runner.adapters is not None and runner.adapters.adapts_head(slots)
        if adapts_head and wanted == Logits.SCREENED:  # The screen's bounds do not hold for that head.
            wanted = Logits.WHOLE
        if masks:
            runner.masks.load(masks)
            wanted = Logits.ADJUSTED if wanted == Logits.WHOLE else wanted
        elif self._has_stale_masks:
            runner.masks.indices.fill_(UNMASKED)
        self._has_stale_masks = masks is not None
        if adapts_head:
            self._graphs.run_and_keep(runner.sample, num_rows, wanted, True)
        else:
            self._graphs.run(runner.sample, num_rows, wanted)

    def _wanted_logits(self, slots: list[int], num_rows: int) -> Logits:
        if not self._adjusted.isdisjoint(slots):
            return Logits.ADJUSTED
        if self._runner.cheapest_logits(num_rows) == Logits.WHOLE or not self._need_whole_rows.isdisjoint(slots):
            return Logits.WHOLE
        guard = self._screen_guard
        return Logits.SCREENED if guard is None or guard.allows(self._num_outputs) else Logits.WHOLE

    def _admit(self, plan: StepPlan) -> None:
        for slot, sampling, *_ in plan.admissions:
            self._num_logprobs[slot] = sampling.logprobs
            (self._need_whole_rows.discard if suits_screen(sampling) else self._need_whole_rows.add)(slot)
            (self._adjusted.add if sampling.adjusts_logits else self._adjusted.discard)(slot)
