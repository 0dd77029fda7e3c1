"""The order in which cached pages are given up."""

from collections import OrderedDict

_SPECULATIVE_SHARE = 1 / 8


class IdleSlabs:
    """Slabs that no sequence uses and that hold cached pages.

    Those that a later request is expected to want leave in order of last use. The others are kept on speculation: they
    leave first, down to a small share, in which the most recent of them still get their chance.
    """

    def __init__(self) -> None:
        self.clock = 0  # Counts the slabs that have been added.
        self._wanted: OrderedDict[int, int] = OrderedDict()  # With the clock at which each was added.
        self._speculative: OrderedDict[int, int] = OrderedDict()

    @property
    def horizon(self) -> int:
        """The clock at the last use of the wanted slab that is next to leave."""
        return next(iter(self._wanted.values()), 0)

    def add(self, slab: int, wanted: bool) -> None:
        self.clock += 1
        (self._wanted if wanted else self._speculative)[slab] = self.clock

    def remove(self, slab: int) -> None:
        del (self._wanted if slab in self._wanted else self._speculative)[slab]

    def pop(self) -> int:
        is_over_share = len(self._speculative) > _SPECULATIVE_SHARE * (len(self._speculative) + len(self._wanted))
        return (self._speculative if is_over_share else self._wanted).popitem(last=False)[0]
