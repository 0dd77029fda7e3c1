"""What the device remembers from step to step: the KV cache, and each slot's pages, settings and tokens."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from culet.config.model import AttentionKind, ModelConfig
from culet.kernels.attention.cache import CacheScales, KindCache
from culet.kernels.batch import SlotProgress
from culet.kernels.sampling.adjustments import ADJUSTMENTS_WIDTH, encode_adjustments
from culet.kernels.sampling.sampler import SETTINGS_WIDTH, encode_settings
from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry
from culet.scheduler.step import Limits, StepPlan
from culet.weights.source import WeightSource


def allocate_caches(
    model: ModelConfig, weights: WeightSource, geometry: ArenaGeometry, dtype: torch.dtype, device: torch.device
) -> tuple[KindCache, ...]:
    """Each attention kind's view of the one arena."""
    arena = torch.empty(geometry.num_bytes, dtype=torch.uint8, device=device)
    caches = []
    for page_kind, (cached, index) in zip(geometry.kinds, model.cached_kinds, strict=True):
        kind = cached.kinds[index]
        owners = [number for number, layer in enumerate(cached.layers) if layer.owns_kv and layer.kind == index]
        scales = tuple(weights.cache_scales(owner) if kind.fp8_cache else CacheScales() for owner in owners)
        elements = arena.view(-1, page_kind.page_bytes).view(torch.float8_e4m3fn if kind.fp8_cache else dtype)
        shape = len(owners), 2, kind.num_kv_heads, PAGE_TOKENS, kind.head_dim
        pages = elements[:, : math.prod(shape)].view(-1, *shape)
        caches.append(KindCache(pages, scales, dtype))
    return tuple(caches)


class SlotTables:
    """Page tables and sampling settings are parts of one array, so that a single list of edits keeps both current."""

    def __init__(self, limits: Limits, kinds: tuple[AttentionKind, ...], device: torch.device) -> None:
        self._num_slots, num_kinds = limits.max_num_seqs, len(kinds)
        self._num_pages = -(-limits.max_model_len // PAGE_TOKENS)
        self._first_adjustment_word = self._num_slots * SETTINGS_WIDTH
        self._first_page_word = self._first_adjustment_word + self._num_slots * ADJUSTMENTS_WIDTH
        num_words = self._first_page_word + num_kinds * self._num_slots * self._num_pages
        self.words = torch.zeros(num_words, dtype=torch.int32, device=device)
        self.settings = self.words[: self._first_adjustment_word].view(self._num_slots, SETTINGS_WIDTH)
        self.adjustments = self.words[self._first_adjustment_word : self._first_page_word].view(-1, ADJUSTMENTS_WIDTH)
        self.page_tables = self.words[self._first_page_word :].view(num_kinds, self._num_slots, self._num_pages)
        self.progress = SlotProgress(*torch.zeros(2, self._num_slots, dtype=torch.int32, device=device))
        # Each position's token. Drafts wait here, past the slot's length, to be checked.
        self.history = torch.zeros(self._num_slots, limits.max_model_len, dtype=torch.int32, device=device)
        frequencies = [frequency for kind in kinds for frequency in kind.rope_frequencies]
        self.rope_frequencies = torch.tensor(frequencies, dtype=torch.float32, device=device)
        self._frequencies_per_kind = [len(kind.rope_frequencies) for kind in kinds]

    def rope_by_kind(self, rope: Tensor) -> Sequence[Tensor]:
        """Divides the turns that were made from `rope_frequencies`."""
        return torch.split(rope, self._frequencies_per_kind, dim=1)

    def restore_history(self, slot: int, packed_ids: bytes) -> None:
        """Queues a copy of the tokens that a cached prefix spares the steps, for those that read the history."""
        tokens = torch.from_numpy(np.frombuffer(packed_ids, dtype=np.int32).copy())
        # From pageable memory, the copy would wait for the step in flight.
        self.history[slot, : len(tokens)].copy_(
            tokens.pin_memory() if self.history.is_cuda else tokens, non_blocking=True
        )

    def edits(self, plan: StepPlan) -> dict[int, int]:
        """The new values, by their index in `words`."""
        edits = {
            self._first_page_word + (kind * self._num_slots + slot) * self._num_pages + index: page
            for kind, slot, index, page in plan.grants
        }
        for kind, slot, index, pages in plan.reused_pages:
            first_word = self._first_page_word + (kind * self._num_slots + slot) * self._num_pages + index
            edits.update(enumerate(pages, start=first_word))
        for slot, sampling, prompt_length, *_ in plan.admissions:
            edits.update(enumerate(encode_settings(sampling), start=slot * SETTINGS_WIDTH))
            first_word = self._first_adjustment_word + slot * ADJUSTMENTS_WIDTH
            edits.update(enumerate(encode_adjustments(sampling, prompt_length), start=first_word))
        return edits
