"""Copies from a mapped file to the model's device."""

import torch
from torch import Tensor

_STAGING_BYTES = 64 << 20


class Uploader:
    """Goes through one pinned buffer, which a GPU reads several times faster than pageable memory.

    Values are converted on their way into the buffer, so the device never holds a tensor in two dtypes.
    """

    def __init__(self, device: torch.device, staging_bytes: int = _STAGING_BYTES) -> None:
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Fills the contiguous `target` from `source`, and returns it."""
        staging = self._staging.view(target.dtype)
        pieces = zip(target.view(-1).split(len(staging)), source.reshape(-1).split(len(staging)), strict=True)
        for target_piece, source_piece in pieces:
            # A blocking copy, so the buffer is free again when it returns.
            target_piece.copy_(staging[: len(source_piece)].copy_(source_piece))
        return target
