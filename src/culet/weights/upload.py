"""Copies from a mapped file to the model's device."""

import torch
from torch import Tensor

_STAGING_BYTES = 64 << 20


class Uploader:
    """Goes through one pinned buffer, which a GPU reads several times faster than pageable memory."""

    def __init__(self, device: torch.device, staging_bytes: int = _STAGING_BYTES) -> None:
        self._device = device
        self._staging = torch.empty(staging_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def send(self, source: Tensor) -> Tensor:
        """A contiguous copy of `source` on the device."""
        target = torch.empty(source.shape, dtype=source.dtype, device=self._device)
        staging = self._staging.view(source.dtype)
        flat_target, flat_source = target.view(-1), source.reshape(-1)
        for start in range(0, len(flat_source), len(staging)):
            piece = flat_source[start : start + len(staging)]
            staged = staging[: len(piece)].copy_(piece)
            flat_target[start : start + len(piece)].copy_(staged)  # Blocks, so the buffer is free for the next piece.
        return target
