"""A step's grammar masks as one run of int32, which the host fills while the forward pass runs."""

import numpy as np
import torch

from culet.kernels.adjustments import UNMASKED, WITHHELD, mask_words


class Masks:
    """For each of `max_rows` output rows the index of its mask, and then room for `num_masks` masks."""

    def __init__(self, max_rows: int, num_masks: int, vocab_size: int, device: torch.device, pin: bool = False) -> None:
        width = mask_words(vocab_size)
        self.words = torch.empty(max_rows + num_masks * width, dtype=torch.int32, device=device, pin_memory=pin)
        self.indices = self.words[:max_rows].fill_(UNMASKED)
        self.bits = self.words[max_rows:].view(num_masks, width)

    def withheld_rows(self) -> list[int]:
        return np.flatnonzero(self.indices.numpy() == WITHHELD).tolist()
