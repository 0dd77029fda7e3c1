"""Loads a model on one device, and runs the steps that the scheduler plans without waiting for any of them."""

import collections
import logging
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from culet.config.engine import EngineConfig
from culet.config.parse import read_model_config
from culet.executor.device import open_device
from culet.executor.graphs import Graphs, prepare_steps
from culet.executor.runner import Runner
from culet.executor.shapes import PaddedShapes, exact_shape
from culet.executor.slots import allocate_caches
from culet.kernels.attention_work import Ints
from culet.kernels.sampling import decode_result
from culet.kernels.screen import Screen, screen_bytes, suits_screen
from culet.model.gemma4 import Gemma4
from culet.model.llama import Llama
from culet.plan.memory import STEPS_IN_FLIGHT, plan_memory
from culet.scheduler.step import Sampled, StepPlan
from culet.weights.hub import fetch_metadata
from culet.weights.load import open_weights
from culet.weights.tally import TalliedWeights

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class PendingStep:
    results: Ints  # The host's copy, which is complete once `done` is.
    num_logprobs: list[int | None]  # For each row.
    done: torch.cuda.Event | None

    def collect(self) -> list[Sampled]:
        """Waits for the step. The results are in the order of its plan's `sampled_slots`."""
        if self.done is not None:
            self.done.synchronize()
        picks = (decode_result(words, count) for words, count in zip(self.results, self.num_logprobs, strict=True))
        return [
            Sampled([token] if token >= 0 else [], None if logprobs is None else [logprobs])
            for token, logprobs in picks
        ]


class Executor:
    def __init__(self, config: EngineConfig) -> None:
        started = time.perf_counter()
        folder = fetch_metadata(config)
        self.model_config = read_model_config(folder).with_cache_dtype(config.kv_cache_dtype)
        device = open_device(config, self.model_config)
        self.device, self.device_name = device.torch_device, device.name

        weights = TalliedWeights(open_weights(config, folder, self.device, device.dtype))
        model = {"gemma4": Gemma4, "llama": Llama}[self.model_config.family](self.model_config, weights)
        self.weight_format = weights.main_format
        free_bytes, total_bytes = device.free_and_total_bytes()
        wanted_screen_bytes = screen_bytes(model.head) if device.gpu else 0
        self.memory = plan_memory(
            self.model_config,
            config,
            element_bytes=device.dtype.itemsize,
            weight_bytes=weights.num_bytes,
            free_bytes=free_bytes,
            total_bytes=total_bytes,
            on_gpu=device.is_cuda,
            screen_bytes=wanted_screen_bytes,
        )
        screen = Screen.of(model.head) if self.memory.screen_bytes else None
        if wanted_screen_bytes and not screen:
            logger.info("Not screening the head: its %.2f GB are needed for the KV cache", wanted_screen_bytes / 1e9)
        limits = self.memory.limits
        caches = allocate_caches(self.model_config, weights, self.memory.arena, device.dtype, self.device)
        self._runner = Runner(device.gpu, model, self.model_config, limits, caches, screen)
        loaded = time.perf_counter()

        self._shapes = PaddedShapes(limits) if device.gpu else None
        self._graphs = Graphs()
        if device.gpu and self._shapes and device.is_cuda:
            self._graphs = prepare_steps(device.gpu, self._runner, self._shapes.for_graphs(), not config.enforce_eager)
        # Each step in flight has its own inputs and results on the host.
        buffers = self._runner.inputs, self._runner.results
        self._host_buffers = collections.deque(
            [torch.empty_like(buffer, device="cpu", pin_memory=device.is_cuda) for buffer in buffers]
            for _ in range(STEPS_IN_FLIGHT)
        )
        self._next_positions = np.zeros(limits.max_num_seqs, dtype=np.int32)  # Upper bounds, for dividing work.
        self._num_logprobs: list[int | None] = [None] * limits.max_num_seqs
        self._need_whole_rows: set[int] = set()  # The slots whose requests a screened head cannot serve.
        self._num_sampled = 0
        logger.info(
            "%s: %.1f GB of %s weights in %.1f s; %d graphs in %.1f s; %.1f GB of KV cache; a context of %d tokens",
            device.name,
            weights.num_bytes / 1e9,
            self.weight_format,
            loaded - started,
            len(self._graphs.forward),
            time.perf_counter() - loaded,
            self.memory.arena.num_bytes / 1e9,
            limits.max_model_len,
        )

    @property
    def logits(self) -> Tensor:
        """Of the step launched last, in the order of its `sampled_slots`. Whole only if one asked for logprobs."""
        return self._runner.logits[: self._num_sampled]

    def launch(self, plan: StepPlan) -> PendingStep:
        """Queues a step. The one launched two before it must have been collected."""
        runner, slots = self._runner, plan.sampled_slots
        shape = self._shapes.pad(exact_shape(plan)) if self._shapes else exact_shape(plan)
        self._host_buffers.rotate()
        inputs, results = self._host_buffers[0]
        positions = self._next_positions[plan.decodes]
        num_words = runner.layout(shape).write(inputs.numpy(), plan, positions, runner.tables.edits(plan))

        runner.inputs[:num_words].copy_(inputs[:num_words], non_blocking=True)
        forward = self._graphs.forward.get(shape)
        forward.replay() if forward else runner.forward(shape)
        self._advance(plan)
        if slots:
            screened = runner.can_screen(shape.outputs) and self._need_whole_rows.isdisjoint(slots)
            sample = self._graphs.sample.get((shape.outputs, screened))
            sample.replay() if sample else runner.sample(shape.outputs, screened)
            results[: len(slots)].copy_(runner.results[: len(slots)], non_blocking=True)
        done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None

        self._num_sampled = len(slots)
        return PendingStep(results.numpy()[: len(slots)], [self._num_logprobs[slot] for slot in slots], done)

    def close(self) -> None:
        """Frees the device's memory. The executor is of no use afterwards."""
        if not hasattr(self, "_runner"):
            return
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        del self._graphs, self._runner, self._host_buffers
        torch.cuda.empty_cache()

    def _advance(self, plan: StepPlan) -> None:
        self._next_positions[plan.decodes] += 1
        for chunk in plan.chunks:
            self._next_positions[chunk.slot] = chunk.start + len(chunk.token_ids)
        for slot, sampling in plan.admissions:
            self._num_logprobs[slot] = sampling.logprobs
            (self._need_whole_rows.discard if suits_screen(sampling) else self._need_whole_rows.add)(slot)
