"""A naive device that stores a digest of the context where a real one stores keys and values, and checks every read."""

import random
import zlib
from collections import defaultdict, deque

from culet.pages.geometry import PAGE_TOKENS, ArenaGeometry
from culet.request import TokenLogprobs, pack_ids
from culet.scheduler.step import Sampled

VOCAB_SIZE = 50


def next_token(context, seed):
    return zlib.crc32(bytes(context), seed % 2**32) % VOCAB_SIZE


def expected_reply(request):
    """The tokens and the finish reason of a request that is served alone, one token at a time."""
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(next_token(tokens, request.sampling.seed))
        if tokens[-1] in request.stop_token_ids:
            return tokens[len(request.prompt) :], "stop"
    return tokens[len(request.prompt) :], "length"


def smallest_arena(kinds, limits):
    """The least that the memory plan promises: one sequence of the full length, with its steps in flight."""
    shape, num_slabs = ArenaGeometry(kinds, 0), 0
    for index, kind in enumerate(kinds):
        num_tokens = min(limits.max_model_len, (kind.window or limits.max_model_len) + limits.late_tokens)
        num_pages = -(-num_tokens // PAGE_TOKENS) + (2 if kind.window else 0)
        num_slabs += -(-num_pages // shape.pages_per_slab(index)) + 1
    return ArenaGeometry(kinds, num_slabs)


def placed_pages(plan):
    """The kind, slot and index of each page that a plan puts in a table, and the page."""
    reused = [(*run[:2], *each) for run in plan.reused_pages for each in enumerate(run.pages, run.first_index)]
    return reused + plan.grants


def _copied(kind, pages):
    return kind, defaultdict(pages.default_factory, {page: list(states) for page, states in pages.items()})


class Slot:
    def __init__(self, sampling, salt, reused, pages):
        self.sampling, self.pages = sampling, pages
        self.context, self.states = [], [salt]  # A position's state stands for the salt and every token up to it.
        self.last_token = None
        for token_id in reused:
            self.append(token_id)

    def append(self, token_id):
        self.context.append(token_id)
        self.states.append(hash((self.states[-1], token_id)))


class SimulatedDevice:
    """Runs a step only when it is collected: the latest moment, at which an early release does the most harm."""

    def __init__(self, limits, geometry, is_live=lambda kind, page: True, is_writable=lambda kind, page: True):
        self.limits, self.geometry, self.is_live, self.is_writable = limits, geometry, is_live, is_writable
        self.pages_per_slab = list(map(geometry.pages_per_slab, range(len(geometry.kinds))))
        self.salts = {}  # By seed.
        self.poisoned_seeds = set()
        self.queue = deque()
        self.slots, self.tables = {}, defaultdict(dict)
        self.memory = {}  # By slab: its kind, and each of its pages as a list of states.
        self.num_fed_tokens = 0
        self.rng = random.Random(0)
        self.host_memory, self.num_host_slabs = {}, 0
        self.copies = deque()  # Each with the count of steps that must have run before it.
        self.num_launched = self.num_run = self.num_copied = 0
        self.barriers = {}  # By step: the count of copies that must have run before it.

    def move(self, moves):
        self.num_host_slabs = moves.num_host_slabs
        self.copies += [(self.num_launched, each) for each in moves.awaited]
        if moves.waits:
            self.barriers[self.num_launched] = self.num_copied + len(self.copies)
        self.copies += [(self.num_launched, each) for each in moves.background]

    def run_copies(self, most):
        """In order, as far as the steps before them have run."""
        for _ in range(most):
            if self.copies and self.copies[0][0] <= self.num_run:
                slab, host_slab, to_host = self.copies.popleft()[1]
                assert host_slab < self.num_host_slabs
                if to_host:
                    self.host_memory[host_slab] = _copied(*self.memory[slab])
                else:
                    self.memory[slab] = _copied(*self.host_memory[host_slab])
                self.num_copied += 1

    def launch(self, plan):
        slots = plan.decodes + [chunk.slot for chunk in plan.chunks]
        assert slots and len(set(slots)) == len(slots)
        assert all(0 <= slot < self.limits.max_num_seqs for slot in slots)
        num_fed = sum(len(chunk.token_ids) for chunk in plan.chunks)
        assert len(plan.decodes) + sum(plan.draft_lengths) + num_fed == plan.num_rows <= self.limits.max_step_tokens
        assert len({placed[:3] for placed in placed_pages(plan)}) == len(placed_pages(plan))
        self.num_fed_tokens += num_fed
        # With the drafts in flight all accepted, a decode's position is its bound.
        for slot, position in zip(plan.decodes, plan.positions, strict=True):
            assert position == self._position_after_queue(slot)
        self.queue.append(plan)
        self.num_launched += 1
        assert len(self.queue) <= 2

    def _position_after_queue(self, slot):
        for plan in self.queue:
            if chunk := next((chunk for chunk in plan.chunks if chunk.slot == slot), None):
                return chunk.start + len(chunk.token_ids)
            if slot in plan.decodes:
                return len(self.slots[slot].context) + 1 + plan.draft_lengths[plan.decodes.index(slot)]
        return len(self.slots[slot].context)

    def collect(self):
        self.run_copies(self.barriers.pop(self.num_run, 0) - self.num_copied)
        self.num_run += 1
        plan = self.queue.popleft()
        for slot, sampling, *_ in plan.admissions:
            self.slots[slot] = Slot(
                sampling, self.salts.get(sampling.seed), pack_ids(plan.reused.get(slot, b"")), self.tables[slot]
            )
        for kind, slot, page_index, page in placed_pages(plan):
            assert 0 <= page_index * PAGE_TOKENS < self.limits.max_model_len
            assert 0 <= page < self.geometry.num_slabs * self.pages_per_slab[kind]
            self.tables[slot][kind, page_index] = page

        results, reads = [], []
        for slot, num_drafts in zip(map(self.slots.get, plan.decodes), plan.draft_lengths, strict=True):
            start = len(slot.context)
            assert self.limits.decode_tokens > 1 or start + 1 < self.limits.max_model_len
            assert start + num_drafts < self.limits.max_model_len
            token_ids = []
            for _ in range(self.rng.randint(1, 1 + num_drafts)):
                self._feed(slot, slot.last_token)
                token_ids.append(self._sample(slot))
            for position in range(len(slot.context), start + 1 + num_drafts):
                self._write(slot, position, "rejected draft")
            reads.append((slot, start))
            results.append(self._result(slot, token_ids))
        for chunk in plan.chunks:
            slot = self.slots[chunk.slot]
            assert chunk.token_ids and chunk.start == len(slot.context)
            for token_id in chunk.token_ids:
                self._feed(slot, token_id)
            reads.append((slot, chunk.start))
            if chunk.samples:
                results.append(self._result(slot, [self._sample(slot)]))
        for slot, first_query in reads:
            self._check_visible(slot, first_query)
        return results

    def _sample(self, slot):
        slot.last_token = next_token(slot.context, slot.sampling.seed)
        return slot.last_token

    def _result(self, slot, token_ids):
        if slot.sampling.seed in self.poisoned_seeds:
            return Sampled([], None)
        if slot.sampling.logprobs is None:
            return Sampled(token_ids, None)
        tops = [[((token + i) % VOCAB_SIZE, -token - i) for i in range(slot.sampling.logprobs)] for token in token_ids]
        return Sampled(token_ids, [TokenLogprobs(-token, top, 1) for token, top in zip(token_ids, tops, strict=True)])

    def _locate(self, slot, kind, position):
        page = slot.pages[kind, position // PAGE_TOKENS]
        assert self.is_live(kind, page)
        return page // self.pages_per_slab[kind], page

    def _feed(self, slot, token_id):
        slot.append(token_id)
        self._write(slot, len(slot.context) - 1, slot.states[-1])

    def _write(self, slot, position, state):
        for kind in range(len(self.geometry.kinds)):
            slab, page = self._locate(slot, kind, position)
            assert self.is_writable(kind, page)
            if slab not in self.memory or self.memory[slab][0] != kind:
                # Another kind's pages lay in the same bytes.
                self.memory[slab] = (kind, defaultdict(lambda: ["unwritten"] * PAGE_TOKENS))
            self.memory[slab][1][page % self.pages_per_slab[kind]][position % PAGE_TOKENS] = state

    def _check_visible(self, slot, first_query):
        for kind, page_kind in enumerate(self.geometry.kinds):
            first_key = max(0, first_query - page_kind.window + 1) if page_kind.window else 0
            skipped, states = first_key % PAGE_TOKENS, []
            for position in range(first_key - skipped, len(slot.context), PAGE_TOKENS):
                slab, page = self._locate(slot, kind, position)
                assert self.memory[slab][0] == kind
                states += self.memory[slab][1][page % self.pages_per_slab[kind]]
            assert states[skipped:][: len(slot.context) - first_key] == slot.states[first_key + 1 :]
