"""Continuous batching: every stream decodes in every step, and prompt chunks fill the rest.

A step is planned while the one before it still runs, so the host does not know the latest tokens. It grants pages by
an upper bound on each length, and caches or takes back pages and slots only on the evidence of collected steps.

A group is the replies that one caller asked for at once. It has one place in the queue, goes to the back each time that
one of its replies starts, and gives up slots to callers that hold fewer.

Priority comes before all of that: no request starts while a more urgent one waits, and the least urgent is preempted.
"""

import bisect
import itertools
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import NamedTuple

from culet.pages.arena import PageArena
from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry
from culet.pages.host import HostTier, Moves
from culet.pages.prefixes import Hit, PageKeys, Prefixes
from culet.pages.table import PageTable
from culet.request import MediaItem, Request, Update, pack_ids
from culet.scheduler.adapters import AdapterSlots
from culet.scheduler.drafts import Acceptance
from culet.scheduler.prefill import Prompts, Room
from culet.scheduler.sequence import Sequence
from culet.scheduler.step import MAX_STEPS_IN_FLIGHT, Admission, Chunk, Limits, PageGrant, PageRun, Sampled, StepPlan
from culet.scheduler.waiting import WaitingQueue

_LOOK_AHEAD = 512  # How far into the queue a step looks for a request that can start.
# Host work grows with a sequence's length, cached or not. Each of these takes a few milliseconds, and what is past
# them waits for the next step. Long and short prompts are counted apart, so that neither holds up the other.
_MAX_EXAMINED_TOKENS = 1 << 15  # Hashed, looked up in the cache and given pages.
_MAX_RELEASED_TOKENS = 1 << 17
# Towers run ahead of the step that needs their tokens, and so lengthen the gap between each stream's tokens.
_ITEMS_BESIDE_STREAMS, _ITEMS_ALONE = 1, 4
_ITEM_TOKENS = 280  # Frames of video are encoded together, so as many as have this many tokens count as one item.
_GROUP_SHARE = 8  # A group never has to give up slots if it holds at most one in this many.
_MAX_TIMES_PASSED = 64  # After so many short requests, a long one that waits for room has the arena drained for it.
_priority_of = attrgetter("request.priority")

Drafts = int | Callable[[list[int]], list[int]]  # How many each decode gets, or what tells that from their slots.


class _Batch(NamedTuple):
    """The sequences of one step."""

    decoding: list[Sequence]
    feeding: list[tuple[Sequence, Chunk]]
    draft_lengths: list[int]  # Of each decode.


class Scheduler:
    def __init__(
        self, limits: Limits, geometry: ArenaGeometry, caches_prefixes: bool = True, host_slabs: int = 0
    ) -> None:
        self.arena = PageArena(geometry)
        self.host = HostTier(self.arena, host_slabs, limits.max_step_tokens) if host_slabs else None
        self.acceptance = Acceptance.none_yet(limits.decode_tokens - 1)
        self._limits, self._caches_prefixes = limits, caches_prefixes
        self._prefixes, self._prompts = Prefixes(self.arena), Prompts(limits)
        self._decode_tokens = limits.decode_tokens
        # No more slots than one step can decode, so that no stream is ever left out.
        num_slots = min(limits.max_num_seqs, limits.max_step_tokens // limits.slot_rows)
        self._free_slots = list(reversed(range(num_slots)))
        self._sure_slots = max(1, num_slots // _GROUP_SHARE)
        self._waiting = WaitingQueue()
        self._adapters = AdapterSlots(limits.max_adapters, limits.max_num_seqs)
        self._last_arrival = 0
        self._running: dict[int, Sequence] = {}  # By request id, in order of admission.
        # By group and then by id: the replies behind the one that holds the group's place in `_waiting`.
        self._backlogs: dict[int, OrderedDict[int, Request]] = {}
        self._group_sizes = Counter[int]()  # Of running sequences, without the evicted.
        self._evicted: list[Sequence] = []
        self._unreleased: deque[Sequence] = deque()  # Ended, and still holding their slots and pages.
        self._num_released_tokens = 0  # In this step.
        self._in_flight: deque[_Batch] = deque()
        self._unsent_grants: list[PageGrant] = []
        self._num_steps = self._num_preemptions = self._num_prompt_tokens = self._num_generated_tokens = 0
        self._num_queried_tokens = self._num_cached_tokens = 0

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting or self._in_flight or self._unreleased)

    def add(self, request: Request) -> None:
        """Queue a request that has passed `check_request`."""
        assert request.id not in self._waiting and request.id not in self._running, f"id {request.id} is in use"
        if request.group in self._backlogs:
            self._backlogs[request.group][request.id] = request
            return
        if request.group is not None:
            self._backlogs[request.group] = OrderedDict()
        self._last_arrival += 1
        self._enqueue(request, self._last_arrival)

    def cancel(self, request_id: int) -> None:
        """Drop a request, which gets no further update. It may have finished already."""
        if request_id in self._running:
            self._end(self._running[request_id])
        elif request_id in self._waiting:
            self._enqueue_successor(self._waiting.pop(request_id))
        else:
            for backlog in self._backlogs.values():
                backlog.pop(request_id, None)

    def plan(self, drafts: Drafts = 0) -> StepPlan | None:
        """The next step, which the caller must launch; None if there is nothing to do until one is collected.

        It has no drafts if some could lie past the end of the context.
        """
        assert len(self._in_flight) < MAX_STEPS_IN_FLIGHT
        self._num_released_tokens = 0
        while self._unreleased and self._num_released_tokens < _MAX_RELEASED_TOKENS:
            self._vacate_if_idle(self._unreleased.popleft())
        if self._evicted:
            self._preempt_evicted()
        while (batch := self._next_batch(drafts)) is None:
            if self._in_flight or self._unreleased or self._evicted or not self.busy:
                # Collecting may free enough. If not, the victim then has no results on the way and its pages are
                # free at once, which is worth one gap between steps.
                return None
            assert self._running, "the arena is too small for one sequence"
            self._preempt_least_urgent()

        positions = [sequence.next_position for sequence in batch.decoding]
        for sequence, num_drafts in zip(batch.decoding, batch.draft_lengths, strict=True):
            sequence.pending_steps += 1
            sequence.pending_samples += 1
            sequence.next_position += 1 + num_drafts
        admissions, reused, reused_pages = [], {}, []
        for sequence, chunk in batch.feeding:
            if chunk.start == sequence.num_reused:
                request = sequence.request
                admissions.append(
                    Admission(sequence.slot, request.sampling, len(request.prompt), request.id, sequence.adapter_slot)
                )
                if chunk.start:
                    reused[sequence.slot] = sequence.tokens[: chunk.start].tobytes()
                    for kind, run in enumerate(sequence.reused_runs):
                        reused_pages.append(PageRun(kind, sequence.slot, chunk.start // PAGE_TOKENS - len(run), run))
            sequence.pending_steps += 1
            sequence.pending_samples += chunk.samples
            sequence.num_unfed -= len(chunk.token_ids)
            sequence.next_position = chunk.start + len(chunk.token_ids)
        self._in_flight.append(batch)
        grants, self._unsent_grants = self._unsent_grants, []
        decodes, chunks = [sequence.slot for sequence in batch.decoding], [chunk for _, chunk in batch.feeding]
        return StepPlan.of(
            admissions, grants, decodes, chunks, batch.draft_lengths, positions, reused, tuple(reused_pages)
        )

    def moves_before(self, plan: StepPlan | None) -> Moves | None:
        """With a `host` tier, call it after every `plan`, and have the device queue the result ahead of the step."""
        assert self.host
        if plan is None:
            return self.host.take_moves((), (), 0)
        pages_per_slab = self.arena.pages_per_slab
        written = (grant.page // pages_per_slab[grant.kind] for grant in plan.grants)
        read = (page // pages_per_slab[run.kind] for run in plan.reused_pages for page in run.pages)
        return self.host.take_moves(written, read, plan.num_rows)

    def collect(self, results: list[Sampled]) -> list[Update]:
        """Take in the results of the oldest step in flight."""
        sampling, feeding, draft_lengths = self._in_flight.popleft()
        has_drafts, rounds = any(draft_lengths), []
        for sequence, length, sampled in zip(sampling, draft_lengths, results, strict=False) if has_drafts else ():
            sequence.next_position -= 1 + length - len(sampled.token_ids)
            if not (sequence.ended or sampled.sat_out):
                rounds.append((length, len(sampled.token_ids)))
        if rounds:
            self.acceptance = self.acceptance.plus(rounds)
        self._num_steps += 1
        for sequence, chunk in feeding:
            if chunk.samples:
                sampling.append(sequence)
                self._prompts.discard(sequence)
                continue
            sequence.pending_steps -= 1
            sequence.confirm(chunk.start + len(chunk.token_ids))
            if sequence.ended:
                self._vacate_if_idle(sequence)

        updates = []
        for sequence, sampled in zip(sampling, results, strict=True):
            sequence.pending_steps -= 1
            sequence.pending_samples -= 1
            if sequence.ended:
                self._vacate_if_idle(sequence)
                continue
            if sampled.sat_out:
                sequence.next_position -= not has_drafts
                continue
            if len(sequence.tokens) == len(sequence.request.prompt):
                self._num_prompt_tokens += len(sequence.tokens)
            update = sequence.accept(sampled)
            updates.append(update)
            self._num_generated_tokens += len(update.token_ids)
            if len(sequence.tokens) > sequence.next_confirm_tokens and update.token_ids:
                sequence.confirm(len(sequence.tokens) - 1)  # The newest token has not been fed yet.
            if update.finish_reason:
                self._end(sequence)
        return updates

    def stats(self) -> dict[str, int | float]:
        geometry, num_used_slabs = self.arena.geometry, self.arena.num_used_slabs
        return {
            "running": len(self._running),
            "waiting": len(self._waiting) + sum(map(len, self._backlogs.values())),
            "steps": self._num_steps,
            "preemptions": self._num_preemptions,
            "prompt_tokens": self._num_prompt_tokens,
            "generated_tokens": self._num_generated_tokens,
            "prefix_cache_queries": self._num_queried_tokens,
            "prefix_cache_hits": self._num_cached_tokens,
            **self.acceptance.counters(),
            "kv_cache_bytes": geometry.num_bytes,
            "kv_cache_used_bytes": num_used_slabs * geometry.slab_bytes,
            "kv_cache_usage": num_used_slabs / geometry.num_slabs,
            **(self.host.stats() if self.host else {}),
        }

    def _enqueue(self, request: Request, arrival: int) -> Sequence:
        """Siblings take the keys of their prompt from one that is running, so that it is hashed once."""
        others = () if request.group is None else reversed(self._running.values())
        sibling = next((each for each in others if _have_one_prompt(each.request, request)), None)
        keys = (
            sibling.keys.prefix(len(request.prompt))
            if sibling
            else PageKeys(request.cache_salt, request.media, request.adapter)
        )
        caches = self._caches_prefixes
        max_len = min(len(request.prompt) + request.max_tokens, self._limits.max_model_len)
        takes_hits = caches and request.sampling.prompt_logprobs is None  # Those need every position's logits.
        table, tokens = PageTable(self.arena), pack_ids(request.prompt)
        sequence = Sequence(request, table, keys, tokens, max_len, caches, takes_hits, arrival)
        self._waiting.append(sequence)
        return sequence

    def _enqueue_successor(self, sequence: Sequence) -> Sequence | None:
        """For one that has just left the queue. A preempted one did not hold its group's place there."""
        group = sequence.request.group
        if group is None or sequence.num_cached_tokens is not None:
            return None
        if self._backlogs[group]:
            return self._enqueue(self._backlogs[group].popitem(last=False)[1], sequence.arrival)
        del self._backlogs[group]
        return None

    def _next_batch(self, drafts: Drafts) -> _Batch | None:
        """The next step's work, with pages for it; None if there is none, or a stream has no room. Safe to repeat."""
        batch = _Batch([], [], [])
        for sequence in self._running.values():
            if sequence.num_unfed or sequence.is_evicted:
                continue
            position = sequence.next_position
            if len(sequence.tokens) + sequence.pending_samples >= sequence.max_len:
                continue
            if position >= self._limits.max_model_len:
                continue  # The step in flight may fill the context; collecting it will tell.
            max_written = position + self._decode_tokens
            if max_written > sequence.table.capacity_tokens and not self._grow(sequence, max_written):
                return None
            batch.decoding.append(sequence)
        if batch.decoding:
            batch.draft_lengths.extend(self._draft_lengths(batch.decoding, drafts))
        num_decode_rows = len(batch.decoding) + sum(batch.draft_lengths)
        self._adapters.begin_round()
        if self._waiting and self._free_slots:
            self._admit_waiting(num_decode_rows)
        elif self._waiting and self._group_sizes:
            self._evict_for(filter(self._adapters.admits, itertools.islice(self._waiting, _LOOK_AHEAD)))
        if self._prompts.sequences:
            for sequence, num_tokens in self._prompts.divide(num_decode_rows):
                if not sequence.is_evicted:
                    self._feed(sequence, num_tokens, batch)
        return batch if batch.decoding or batch.feeding else None

    def _draft_lengths(self, decoding: list[Sequence], drafts: Drafts) -> list[int]:
        lengths = drafts([sequence.slot for sequence in decoding]) if callable(drafts) else [drafts] * len(decoding)
        if longest := max(lengths):  # A drafter writes that many for every decode.
            assert longest < self._decode_tokens and sum(lengths) <= self._limits.max_step_drafts
            if max(sequence.next_position for sequence in decoding) + longest >= self._limits.max_model_len:
                return [0] * len(decoding)
        return lengths

    def _admit_waiting(self, num_decode_rows: int) -> None:
        """In the queue's order, but for those that follow a prompt in progress, and a long one that waits for room."""
        prompts, step_tokens = self._prompts, self._limits.max_step_tokens
        spare_tokens = step_tokens - num_decode_rows - sum(prompts.claim(s, num_decode_rows) for s in prompts.sequences)
        room = Room(self.arena, self._limits, self._running.values(), prompts.sequences)
        passed, examined_tokens = None, {True: 0, False: 0}  # By whether they are short.
        candidates = list(itertools.islice(self._waiting, _LOOK_AHEAD))
        for sequence in candidates:
            if spare_tokens <= 0 or not self._free_slots or sequence.request.priority > self._waiting.first_priority:
                return
            is_short = len(sequence.tokens) <= step_tokens
            if sequence.is_held_back or (passed and not is_short) or not self._adapters.admits(sequence):
                continue
            if sequence.is_scored and prompts.has_enough_scored(num_decode_rows):
                continue
            if examined_tokens[is_short] >= _MAX_EXAMINED_TOKENS:
                continue
            examined_tokens[is_short] += len(sequence.tokens) + sequence.request.sampling.num_listed_tokens
            hit = self._find_or_load(sequence, room, num_decode_rows)
            if hit is None or prompts.hold_back(sequence, hit):
                continue
            if not room.fits(sequence, hit, prompts.share(num_decode_rows)):
                if not self.arena.num_used_slabs and hit.num_pages:
                    hit = self._prefixes.miss  # Its cached pages lie scattered over more slabs than new ones need.
                elif sequence.request.group in self._group_sizes:
                    continue  # Its group is being served, so it holds up nobody.
                elif is_short or sequence.times_passed >= _MAX_TIMES_PASSED:
                    self._evict_for([sequence])
                    return
                else:
                    passed = sequence
                    continue
            if successor := self._admit(sequence, hit):
                bisect.insort(candidates, successor, key=_priority_of)
            room.promise(sequence)
            spare_tokens -= prompts.claim(sequence, num_decode_rows)
            if passed:
                passed.times_passed += 1

    def _find_or_load(self, sequence: Sequence, room: Room, num_decode_rows: int) -> Hit | None:
        """Its cached prefix, from host memory if that is better. None while it waits for copies, so that streams don't.

        One prefix loads at a time. With no stream to hold up, it starts at once, and its first step waits instead.
        """
        host, keys = self.host, sequence.reusable_keys()
        must_queue = host is not None and host.is_loading and num_decode_rows > 0
        if must_queue and sequence.has_loaded:
            return None
        hit = self._prefixes.find(keys)
        found = host.find(keys, hit) if host else None
        if host is None or found is None or not room.fits(sequence, found, self._prompts.share(num_decode_rows)):
            return hit
        if must_queue:
            return None
        host.load(found, found.num_tokens - hit.num_tokens)
        # If it has lost an earlier load while it waited, it could lose this one too.
        waits, sequence.has_loaded = num_decode_rows > 0 and not sequence.has_loaded, True
        return None if waits else self._prefixes.find(keys)

    def _evict_for(self, blocked: Iterable[Sequence]) -> None:
        """Take a slot from the largest group for each of these whose own is smaller, and let those go first."""
        sizes, gains, favored = self._group_sizes, Counter[int | None](), []
        if self._evicted or self._unreleased:
            return  # Their slots are about to be free.
        largest = sizes.most_common(1)
        for sequence in blocked:
            if not largest or largest[0][1] <= self._sure_slots:
                break
            (group, size), own = largest[0], sequence.request.group
            if sequence.is_held_back or (own is not None and sizes[own] + gains[own] + 2 > size):
                continue
            victim = next(s for s in reversed(self._running.values()) if s.request.group == group and not s.is_evicted)
            if sequence.request.priority > min(victim.request.priority, self._waiting.first_priority):
                break
            self._leave_group(victim)
            victim.is_evicted = True
            self._evicted.append(victim)
            favored.append(sequence)
            gains[own] += 1
            largest = sizes.most_common(1)
        for sequence in reversed(favored):
            self._waiting.move_to_front(sequence)

    def _preempt_evicted(self) -> None:
        for sequence in self._evicted:
            if sequence.is_running and not sequence.pending_steps:
                self._preempt(sequence)
        self._evicted = [sequence for sequence in self._evicted if sequence.is_running or sequence.pending_steps]

    def _leave_group(self, sequence: Sequence) -> None:
        if (group := sequence.request.group) is not None and not sequence.is_evicted:
            self._group_sizes[group] -= 1
            if not self._group_sizes[group]:
                del self._group_sizes[group]

    def _admit(self, sequence: Sequence, hit: Hit) -> Sequence | None:
        """Returns the next of its group, which now joins the queue."""
        request, table = sequence.request, sequence.table
        self._running[request.id] = self._waiting.pop(request.id)
        successor = self._enqueue_successor(sequence)
        if request.group is not None:
            self._group_sizes[request.group] += 1
        self._prompts.sequences.append(sequence)
        sequence.is_running, sequence.leader, sequence.slot = True, None, self._free_slots.pop()
        sequence.adapter_slot = self._adapters.take(sequence, self._last_arrival)
        sequence.num_reused, sequence.num_unfed = hit.num_tokens, len(sequence.tokens) - hit.num_tokens
        sequence.is_long, sequence.next_confirm_tokens = sequence.num_unfed > self._limits.max_step_tokens, 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = hit.num_tokens
            self._num_queried_tokens += len(request.prompt) if sequence.takes_hits else 0
            self._num_cached_tokens += hit.num_tokens

        sequence.reused_runs, sequence.has_loaded = hit.runs, False
        table.start_from(hit.num_pages, hit.runs)
        horizon = self.host.horizon(len(sequence.keys.digests)) if self.host else self.arena.idle.horizon
        sequence.is_overdue = self._prefixes.is_overdue(sequence.keys.digests, hit, horizon)
        table.branch_points.add(hit.num_pages)
        if not sequence.is_overdue:
            # Where it parts from an earlier prompt, and where the next turn will part from it if it drops the thoughts.
            table.branch_points.update((hit.num_matched, len(request.prompt) // PAGE_TOKENS))
        return successor

    def _feed(self, sequence: Sequence, num_tokens: int, batch: _Batch) -> None:
        """Add the sequence's next chunk to the batch, if there are pages for it."""
        start, end = sequence.num_fed, sequence.num_fed + num_tokens
        if media := tuple(item for item in sequence.request.media if item.start < end and start < item.stop):
            most = _ITEMS_BESIDE_STREAMS if batch.decoding else _ITEMS_ALONE
            room = most - sum(_tower_share(item) for _, chunk in batch.feeding for item in chunk.media)
            num_allowed = sum(total <= room for total in itertools.accumulate(map(_tower_share, media)))
            if len(media) > num_allowed:
                end, media = media[num_allowed].start, media[:num_allowed]
        earlier = (chunk.start for step in self._in_flight for each, chunk in step.feeding if each is sequence)
        if sequence.pending_steps and end - next(earlier, start) > self._limits.late_tokens:
            return
        if end > start and self._grow(sequence, end):
            token_ids = sequence.tokens[start:end].tolist()
            chunk = Chunk(sequence.slot, start, token_ids, end == len(sequence.tokens), media)
            batch.feeding.append((sequence, chunk))

    def _grow(self, sequence: Sequence, num_tokens: int) -> bool:
        added = sequence.table.grow_to(min(num_tokens, self._limits.max_model_len))
        if added is None:
            return False
        self._unsent_grants += [PageGrant(kind, sequence.slot, page_index, page) for kind, page_index, page in added]
        return True

    def _preempt_least_urgent(self) -> None:
        """The youngest of them goes to the front of its equals, to recompute whatever the cache loses of it meanwhile.

        A sequence that runs alone can be the victim too, when its pages are scattered over every slab. It then starts
        again without them in an empty arena, where it is sure to fit.
        """
        sequence = max(reversed(self._running.values()), key=_priority_of)
        sequence.takes_hits &= len(self._running) > 1
        self._preempt(sequence)
        self._waiting.move_to_front(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        sequence.is_overdue = False
        self._stop(sequence)
        self._waiting.append(sequence)
        self._num_preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        self._stop(sequence)

    def _stop(self, sequence: Sequence) -> None:
        del self._running[sequence.request.id]
        self._leave_group(sequence)
        sequence.is_running = sequence.is_evicted = False
        self._prompts.discard(sequence)
        self._vacate_if_idle(sequence)

    def _vacate_if_idle(self, sequence: Sequence) -> None:
        """Take back the slot and the pages, unless a step in flight uses them: collecting that one will."""
        if sequence.pending_steps:
            return
        if sequence.ended and self._num_released_tokens >= _MAX_RELEASED_TOKENS:
            self._unreleased.append(sequence)
            return
        self._num_released_tokens += len(sequence.tokens)
        table, keys = sequence.table, sequence.keys.digests
        if not sequence.is_overdue:
            table.branch_points.add(table.num_cached_pages)
        self._prefixes.record_visit(keys[: table.num_cached_pages])
        table.clear(keys)
        self._free_slots.append(sequence.slot)
        self._adapters.release(sequence)
        self._unsent_grants = [grant for grant in self._unsent_grants if grant.slot != sequence.slot]


def _have_one_prompt(one: Request, other: Request) -> bool:
    return (
        one.prompt is other.prompt
        and one.media is other.media
        and (one.cache_salt, one.adapter) == (other.cache_salt, other.adapter)
    )


def _tower_share(item: MediaItem) -> float:
    return min(item.length / _ITEM_TOKENS, 1) if item.modality == "video" else 1
