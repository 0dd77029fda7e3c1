"""Continuous batching: decodes first, then prompt chunks in order of arrival.

A step is planned while the one before it still runs, so the host does not know the latest tokens. It grants pages by
an upper bound on each length, and takes pages and slots back only on the evidence of collected steps.
"""

from collections import OrderedDict, deque
from typing import NamedTuple

from culet.pages.arena import PageArena
from culet.pages.geometry import ArenaGeometry
from culet.pages.table import PageTable, pages_for, peak_pages
from culet.request import Request, Update
from culet.scheduler.acceptance import Acceptance
from culet.scheduler.sequence import Sequence
from culet.scheduler.step import Admission, Chunk, Limits, PageGrant, Sampled, StepPlan

MAX_STEPS_IN_FLIGHT = 2
# A newcomer must leave the others room for this many steps, or its prompt would be computed only to be thrown away.
_HEADROOM_STEPS = 32


class _Batch(NamedTuple):
    """The sequences of one step."""

    decoding: list[Sequence]
    feeding: list[tuple[Sequence, Chunk]]
    num_drafts: int = 0


class Scheduler:
    def __init__(self, limits: Limits, geometry: ArenaGeometry) -> None:
        self.arena = PageArena(geometry)
        self.acceptance = Acceptance.none_yet(limits.decode_tokens - 1)
        self._limits = limits
        self._decode_tokens = limits.decode_tokens
        # No more slots than one step can decode, so that no stream is ever left out.
        num_slots = min(limits.max_num_seqs, limits.max_step_tokens // limits.decode_tokens)
        self._free_slots = list(reversed(range(num_slots)))
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()  # By request id, oldest first.
        self._running: dict[int, Sequence] = {}  # Likewise, and all older than those that wait.
        self._in_flight: deque[_Batch] = deque()
        self._unsent_grants: list[PageGrant] = []
        self._num_steps = self._num_preemptions = self._num_prompt_tokens = self._num_generated_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._in_flight)

    @property
    def num_running(self) -> int:
        return len(self._running)

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check_request`."""
        assert request.id not in self._waiting and request.id not in self._running, f"id {request.id} is in use"
        self._waiting[request.id] = Sequence(request, PageTable(self.arena), self._limits.max_model_len)

    def cancel(self, request_id: int) -> None:
        """Drop a request, which gets no further update. It may have finished already."""
        if request_id in self._running:
            self._end(self._running[request_id])
        else:
            self._waiting.pop(request_id, None)

    def plan(self, num_drafts: int = 0) -> StepPlan | None:
        """The next step, which the caller must launch; None if there is nothing to do until one is collected.

        It has no drafts if some could lie past the end of the context.
        """
        assert len(self._in_flight) < MAX_STEPS_IN_FLIGHT and num_drafts < self._decode_tokens
        while (batch := self._batch_running()) is None:
            if self._in_flight:
                # Collecting may free enough. If not, the victim then has no results on the way and its pages are
                # free at once, which is worth one gap between steps.
                return None
            self._preempt_youngest()
        admissions = self._admit_waiting(batch)
        if not batch.decoding and not batch.feeding:
            assert self._in_flight or not self.busy, "the arena is too small for one sequence"
            return None

        if num_drafts and batch.decoding:
            has_room = max(map(self._next_position, batch.decoding)) + num_drafts < self._limits.max_model_len
            batch = batch._replace(num_drafts=num_drafts if has_room else 0)
        for sequence in batch.decoding:
            sequence.pending_steps += 1
            sequence.pending_samples += 1
        for sequence, chunk in batch.feeding:
            sequence.pending_steps += 1
            sequence.pending_samples += chunk.samples
            sequence.num_unfed -= len(chunk.token_ids)
        self._in_flight.append(batch)
        grants, self._unsent_grants = self._unsent_grants, []
        decodes, chunks = [sequence.slot for sequence in batch.decoding], [chunk for _, chunk in batch.feeding]
        return StepPlan(admissions, grants, decodes, chunks, batch.num_drafts)

    def collect(self, results: list[Sampled]) -> list[Update]:
        """Take in the results of the oldest step in flight."""
        sampling, feeding, num_drafts = self._in_flight.popleft()
        if num_drafts:
            yields = [len(sampled.token_ids) for s, sampled in zip(sampling, results, strict=False) if not s.ended]
            self.acceptance = self.acceptance.plus(num_drafts, yields)
        self._num_steps += 1
        for sequence, chunk in feeding:
            if chunk.samples:
                sampling.append(sequence)
                continue
            sequence.pending_steps -= 1
            sequence.table.slide_to(chunk.start + len(chunk.token_ids))
            if sequence.ended:
                self._vacate_if_idle(sequence)

        updates = []
        for sequence, sampled in zip(sampling, results, strict=True):
            sequence.pending_steps -= 1
            sequence.pending_samples -= 1
            if sequence.ended:
                self._vacate_if_idle(sequence)
                continue
            if len(sequence.tokens) == len(sequence.request.prompt):
                self._num_prompt_tokens += len(sequence.tokens)
            update = sequence.accept(sampled)
            updates.append(update)
            self._num_generated_tokens += len(update.token_ids)
            if update.finish_reason:
                self._end(sequence)
            elif len(sequence.tokens) > sequence.table.next_slide_tokens:
                sequence.table.slide_to(len(sequence.tokens) - 1)  # The newest token has not been fed yet.
        return updates

    def stats(self) -> dict[str, int | float]:
        geometry, num_used_slabs = self.arena.geometry, self.arena.num_used_slabs
        return {
            "running": len(self._running),
            "waiting": len(self._waiting),
            "steps": self._num_steps,
            "preemptions": self._num_preemptions,
            "prompt_tokens": self._num_prompt_tokens,
            "generated_tokens": self._num_generated_tokens,
            **self.acceptance.counters(),
            "kv_cache_bytes": geometry.num_bytes,
            "kv_cache_used_bytes": num_used_slabs * geometry.slab_bytes,
            "kv_cache_usage": num_used_slabs / geometry.num_slabs,
        }

    def _batch_running(self) -> _Batch | None:
        """Find the running sequences' next work and give it pages; None if they run out. Safe to repeat."""
        batch = _Batch([], [])
        for sequence in self._running.values():
            if sequence.num_unfed:  # Only the youngest can be, since nobody is admitted past an unfinished prompt.
                if not self._feed(sequence, batch):
                    return None
                continue
            position = self._next_position(sequence)
            if len(sequence.tokens) + sequence.pending_samples >= sequence.max_len:
                continue
            if position >= self._limits.max_model_len:
                continue  # The step in flight may fill the context; collecting it will tell.
            max_written = position + self._decode_tokens
            if max_written > sequence.table.capacity_tokens and not self._grow(sequence, max_written):
                return None
            batch.decoding.append(sequence)
        return batch

    def _next_position(self, sequence: Sequence) -> int:
        """Of its next decode, at most."""
        return len(sequence.tokens) - 1 + sequence.pending_samples * self._decode_tokens

    def _admit_waiting(self, batch: _Batch) -> list[Admission]:
        admissions = []
        while self._waiting and self._free_slots and self._spare_tokens(batch):
            sequence = next(iter(self._waiting.values()))
            if not self._has_room_to_admit(sequence):
                break  # Letting a smaller one pass could starve it.
            self._running[sequence.request.id] = self._waiting.pop(sequence.request.id)
            sequence.slot, sequence.num_unfed = self._free_slots.pop(), len(sequence.tokens)
            admissions.append(Admission(sequence.slot, sequence.request.sampling, len(sequence.request.prompt)))
            fed = self._feed(sequence, batch)
            assert fed
        return admissions

    def _has_room_to_admit(self, sequence: Sequence) -> bool:
        """Whether all of its chunks fit, beside what the running sequences will add in the meantime and just after."""
        num_tokens, step_tokens = len(sequence.tokens), self._limits.max_step_tokens
        num_steps = num_tokens // (step_tokens - len(self._running) * self._decode_tokens) + _HEADROOM_STEPS
        growth_tokens = num_steps * self._decode_tokens
        own = [peak_pages(kind, num_tokens, MAX_STEPS_IN_FLIGHT * step_tokens) for kind in self.arena.geometry.kinds]
        # A bound that needs no walk over the sequences settles it, unless the arena is nearly full.
        if self.arena.has_room([pages + len(self._running) * pages_for(growth_tokens) for pages in own]):
            return True
        return self.arena.has_room(own) and self.arena.has_room(
            [pages + self._growth_pages(kind, growth_tokens) for kind, pages in enumerate(own)]
        )

    def _growth_pages(self, kind: int, growth_tokens: int) -> int:
        """How many more pages the running sequences need to decode so many tokens each."""
        page_kind, num_pages = self.arena.geometry.kinds[kind], 0
        for sequence in self._running.values():
            num_tokens = min(len(sequence.tokens) + growth_tokens, sequence.max_len)
            peak = peak_pages(page_kind, num_tokens, MAX_STEPS_IN_FLIGHT * self._decode_tokens)
            num_pages += max(0, peak - sequence.table.num_pages(kind))
        return num_pages

    def _spare_tokens(self, batch: _Batch) -> int:
        num_fed = sum(len(chunk.token_ids) for _, chunk in batch.feeding)
        return self._limits.max_step_tokens - len(batch.decoding) * self._decode_tokens - num_fed

    def _feed(self, sequence: Sequence, batch: _Batch) -> bool:
        """Add the sequence's next chunk to the batch, if there are pages for it."""
        start = len(sequence.tokens) - sequence.num_unfed
        end = start + min(sequence.num_unfed, self._spare_tokens(batch))
        if not self._grow(sequence, end):
            return False
        chunk = Chunk(sequence.slot, start, sequence.tokens[start:end], samples=end == len(sequence.tokens))
        batch.feeding.append((sequence, chunk))
        return True

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        added = sequence.table.grow_to(min(num_tokens, self._limits.max_model_len))
        if added is None:
            return False
        self._unsent_grants += [PageGrant(kind, sequence.slot, page_index, page) for kind, page_index, page in added]
        return True

    def _preempt_youngest(self) -> None:
        """Send it back to the head of the queue, to recompute its prompt and its output so far.

        A sequence that runs alone can be the victim too, when its pages are scattered over every slab. It then starts
        again in an empty arena, where it is sure to fit.
        """
        request_id, sequence = self._running.popitem()
        self._vacate_if_idle(sequence)
        self._waiting[request_id] = sequence
        self._waiting.move_to_end(request_id, last=False)
        self._num_preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        del self._running[sequence.request.id]
        sequence.ended = True
        self._vacate_if_idle(sequence)

    def _vacate_if_idle(self, sequence: Sequence) -> None:
        """Take back the slot and the pages, unless a step in flight uses them: collecting that one will."""
        if sequence.pending_steps:
            return
        sequence.table.clear()
        self._free_slots.append(sequence.slot)
        self._unsent_grants = [grant for grant in self._unsent_grants if grant.slot != sequence.slot]
