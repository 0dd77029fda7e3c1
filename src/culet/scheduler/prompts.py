"""The prompts in progress: how they divide a step, and who should wait for one of them."""

import bisect

from culet.pages.prefixes import Hit
from culet.scheduler.media import end_outside_images
from culet.scheduler.sequence import Sequence
from culet.scheduler.step import Limits


class Prompts:
    """A prompt is long if it needs more than one step. The oldest has a share of each step, and the shortest the rest.

    Beside running streams a long prompt gets only that share, as the step's time is the gap between their tokens.
    """

    def __init__(self, limits: Limits) -> None:
        self._step_tokens, self._whole_images = limits.max_step_tokens, limits.whole_images
        self.sequences: list[
            Sequence
        ] = []  # Oldest first, from admission until the last chunk is collected or it ends.

    def discard(self, sequence: Sequence) -> None:
        if sequence in self.sequences:
            self.sequences.remove(sequence)

    def share(self, num_decode_rows: int) -> int:
        """What brings the decodes to a quarter of a step, which on a large GPU still has a graph."""
        wanted = max(self._step_tokens // 4 - num_decode_rows, self._step_tokens // 8)
        return max(1, min(wanted, (self._step_tokens - num_decode_rows) // 2))

    def claim(self, sequence: Sequence, num_decode_rows: int) -> int:
        """The tokens of the next step that a newcomer cannot count on. So streams drain for an image that waits."""
        if not sequence.is_long:
            return sequence.num_unfed
        return self._cut(sequence, min(sequence.num_unfed, self.share(num_decode_rows)), sequence.num_unfed)

    def divide(self, num_decode_rows: int) -> list[tuple[Sequence, int]]:
        """How many tokens each prompt feeds to a step, if any."""
        sizes = {sequence: 0 for sequence in self.sequences if sequence.num_unfed}
        spare_tokens = self._step_tokens - num_decode_rows
        if oldest := next(iter(sizes), None):
            sizes[oldest] = self._cut(oldest, min(oldest.num_unfed, self.share(num_decode_rows)), spare_tokens)
            spare_tokens -= sizes[oldest]
        for sequence in sorted(sizes, key=lambda sequence: sequence.num_unfed):
            most = self.claim(sequence, num_decode_rows) if num_decode_rows else sequence.num_unfed
            room = sizes[sequence] + spare_tokens
            added = self._cut(sequence, min(most, room), room) - sizes[sequence]
            sizes[sequence] += added
            spare_tokens -= added
        return [(sequence, size) for sequence, size in sizes.items() if size]

    def hold_back(self, sequence: Sequence, hit: Hit) -> bool:
        """Make a waiting sequence follow a prompt in progress, if it should, and say whether it does."""
        keys = sequence.reusable_keys()
        if hit.num_pages < len(keys):
            next_key = keys[hit.num_pages : hit.num_pages + 1]
            for leader in self.sequences:
                if leader.keys.digests[hit.num_pages : hit.num_pages + 1] != next_key:
                    continue
                num_shared = _count_shared(keys, leader.keys.digests)
                if num_shared > leader.table.num_published:
                    leader.table.junctions.add(num_shared)
                    sequence.leader, sequence.num_awaited_pages = leader, num_shared
                    return True
        # Long prompts of like size all finish sooner in turn than side by side, and hold less memory meanwhile.
        num_missing = len(sequence.tokens) - hit.num_tokens
        if num_missing > self._step_tokens:
            for leader in self.sequences:
                if leader.is_long and 0 < leader.num_unfed <= 2 * num_missing:
                    sequence.leader, sequence.num_awaited_pages = leader, None
                    return True
        return False

    def _cut(self, sequence: Sequence, num_tokens: int, max_tokens: int) -> int:
        """A size near `num_tokens` that its next chunk may have."""
        if not self._whole_images or not sequence.request.media:
            return num_tokens
        start = sequence.num_fed
        return end_outside_images(sequence.request.media, start, start + num_tokens, start + max_tokens) - start


def _count_shared(keys: list[bytes], others: list[bytes]) -> int:
    return bisect.bisect_left(range(min(len(keys), len(others))), True, key=lambda index: keys[index] != others[index])
