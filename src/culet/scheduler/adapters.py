"""Which LoRA adapter has each of the device's slots for them.

With more adapters than slots, they take turns. While another adapter waits, a turn serves only the requests that had
arrived when it began. They then run as one batch and end together, whereas each latecomer would prolong the turn.
"""

from collections import OrderedDict
from dataclasses import dataclass

from culet.scheduler.sequence import Sequence


@dataclass(slots=True)
class _Turn:
    last_arrival: int  # The latest `Sequence.arrival` when it began.
    num_users: int = 0  # Running sequences.
    num_passes: int = 0  # Of its sequences, past an adapter that waited.


class AdapterSlots:
    def __init__(self, count: int, max_passes: int) -> None:
        """`max_passes` bounds a turn, since a group of any size has one arrival."""
        self._count, self._max_passes = count, max_passes
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # By digest. The least recently used is first.
        self._turns: dict[bytes, _Turn] = {}
        self._is_wanted = False

    def begin_round(self) -> None:
        """Call before asking about the queue's sequences, in its order."""
        self._is_wanted = False

    def admits(self, sequence: Sequence) -> bool:
        if (adapter := sequence.request.adapter) is None:
            return True
        if turn := self._turns.get(adapter.digest):
            may_pass = sequence.arrival <= turn.last_arrival and turn.num_passes < self._max_passes
            return may_pass or not self._is_wanted
        self._is_wanted |= (is_full := len(self._turns) == self._count)
        return not is_full

    def take(self, sequence: Sequence, last_arrival: int) -> int | None:
        if (adapter := sequence.request.adapter) is None:
            return None
        digest, slots = adapter.digest, self._slots
        if digest not in slots:
            idle = (each for each in slots if each not in self._turns)
            slots[digest] = len(slots) if len(slots) < self._count else slots.pop(next(idle))
        slots.move_to_end(digest)
        turn = self._turns.setdefault(digest, _Turn(last_arrival))
        turn.num_users += 1
        turn.num_passes += self._is_wanted
        return slots[digest]

    def release(self, sequence: Sequence) -> None:
        if adapter := sequence.request.adapter:
            turn = self._turns[adapter.digest]
            turn.num_users -= 1
            if not turn.num_users:
                del self._turns[adapter.digest]
