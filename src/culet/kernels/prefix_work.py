"""How attention divides the prefixes that decodes share, so that a block reads their keys once for many sequences.

Its work items are as in `attention_work`, but count rows in the order of the groups. Beside them each row of the step
has a `struct Share` of attention_work.cuh.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from culet.config.model import AttentionKind
from culet.kernels.attention_work import AttentionTiles, Ints, prefill_tiles
from culet.kernels.runtime.gpu import Target

SPLIT_KEYS = 64  # As in warpgroup_block.cuh.
NUM_KEYS, FIRST_INDEX, NUM_SPLITS, MEMBER = range(4)
_MIN_SPLITS = 3  # On average. With fewer, rounding them down would leave too many SMs idle.


class Group(NamedTuple):
    """Two or more decodes whose first keys lie in the same pages."""

    sequences: list[int]  # By their order in the step.
    num_keys: int  # A multiple of `SPLIT_KEYS`.


@dataclass(frozen=True, slots=True)
class PrefixWork:
    """Cuts groups into runs of rows that fill a block's queries, and splits their keys to fill whole waves."""

    kind: AttentionKind
    num_heads: int
    num_sequences: int
    rows_each: int
    target: Target

    @property
    def tiles(self) -> AttentionTiles:
        return prefill_tiles(self.kind.head_dim, self.kind.fp8_cache, False, True, self.target)

    @property
    def capacity(self) -> int:
        most_runs = self.num_sequences * self.rows_each // self._run + self.num_sequences // 2
        return self._wanted_items(most_runs) + most_runs

    def fill(self, work: Ints, shares: Ints, groups: Sequence[Group]) -> None:
        """Writes to the start of zeroed `work`, and to zeroed `shares`."""
        heads, block_queries = self.num_heads // self.kind.num_kv_heads, self.kind.num_kv_heads * self.tiles.queries
        runs = []
        for group in groups:
            rows = np.add.outer(np.array(group.sequences) * self.rows_each, np.arange(self.rows_each)).ravel()
            runs += [(rows[first : first + self._run], group.num_keys) for first in range(0, len(rows), self._run)]
        runs.sort(key=lambda run: -run[1])
        wanted, all_keys = self._wanted_items(len(runs)), sum(num_keys for _, num_keys in runs)
        place = item = 0
        for rows, num_keys in runs:
            splits = min(max(wanted * num_keys // all_keys, 1), num_keys // SPLIT_KEYS)
            work[item : item + splits] = [(place, len(rows), split, splits) for split in range(splits)]
            shares[place : place + len(rows), MEMBER] = rows
            shares[rows, NUM_KEYS], shares[rows, NUM_SPLITS] = num_keys, splits
            shares[rows, FIRST_INDEX] = item * block_queries + heads * np.arange(len(rows))
            place, item = place + len(rows), item + splits

    @property
    def _run(self) -> int:
        return self.tiles.queries // (self.num_heads // self.kind.num_kv_heads)

    def _wanted_items(self, num_runs: int) -> int:
        wave = max(self.target.num_sms // self.kind.num_kv_heads, 1)
        return -(-_MIN_SPLITS * num_runs // wave) * wave
