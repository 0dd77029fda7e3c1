"""A step's rows, as the kernels read them.

A row is four int32: the slot of its sequence (negative for padding), its position, its token, and, for a row that needs
logits, its index among the step's tokens. A sequence's rows are adjacent and in order.
"""

from dataclasses import dataclass

from torch import Tensor

SLOT, POSITION, TOKEN, SOURCE = range(4)
ROW_WIDTH = 4
PADDING = -1  # As a slot.
FROM_DEVICE = -1  # As a position: the row continues from its slot's length and last token.


@dataclass(frozen=True, slots=True)
class SlotProgress:
    """How far each sequence has come. It lives on the device, so a step can be queued before the last one is read."""

    lengths: Tensor  # [slots] int32: tokens in the cache, which is the position of the next.
    last_tokens: Tensor  # [slots] int32: picked, and not yet in the cache.
