"""The memory of the prefix cache's second tier, and the copies to and from it. `culet.pages.host` decides on them."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from culet.executor.device import Device, whole_pages
from culet.kernels.attention.cache import KindCache
from culet.pages.host import Copy, Moves
from culet.plan.host_limits import can_spare
from culet.plan.memory import MemoryPlan

logger = logging.getLogger("culet.engine")

_CHUNK_BYTES = 64 << 20  # Pinned at a time, since the driver may hold up launches meanwhile.
_HEADROOM_BYTES = 128 << 20


class _Chunk(NamedTuple):
    slabs: Tensor  # [slabs, bytes]
    pin: Tensor | None  # They stay pinned while this lives.


class HostCache:
    """It starts empty, and grows on a thread as it is asked to."""

    def __init__(self, device: Device, caches: tuple[KindCache, ...], memory: MemoryPlan) -> None:
        self._device, self._max_slabs, self._slab_bytes = device, memory.host_slabs, memory.arena.slab_bytes
        arena = torch.empty(0, dtype=torch.uint8, device=device.torch_device).set_(caches[0].pages.untyped_storage())
        self._slabs = arena.view(memory.arena.num_slabs, self._slab_bytes)
        self._chunk_slabs = max(1, _CHUNK_BYTES // self._slab_bytes)
        self._chunks: list[Future[_Chunk]] = []
        self._num_pinned_chunks = 0
        self._pinner, self._is_refused = ThreadPoolExecutor(1, "culet-pin"), False
        self._headroom: _Chunk | None = None
        self._stream: Any = torch.cuda.Stream() if device.is_cuda else None  # type: ignore[no-untyped-call]

    @property
    def num_ready(self) -> int:
        """The slabs that are pinned."""
        while self._num_pinned_chunks < len(self._chunks):
            chunk = self._chunks[self._num_pinned_chunks]
            if not chunk.done() or chunk.result().pin is None:
                break
            self._num_pinned_chunks += 1
        return min(self._num_pinned_chunks * self._chunk_slabs, self._max_slabs)

    def has_finished(self) -> bool:
        return self._stream is None or bool(self._stream.query())

    def move(self, moves: Moves) -> None:
        """Queues them between two steps, so never while a graph is being captured."""
        while (first := len(self._chunks) * self._chunk_slabs) < moves.num_host_slabs:
            self._chunks.append(self._pinner.submit(self._new_chunk, min(self._chunk_slabs, self._max_slabs - first)))
        if self._stream is None:
            wait(self._chunks[-1:])
            self._copy(moves.awaited + moves.background)
            return
        steps = torch.cuda.current_stream()
        self._copy_after(steps, moves.awaited)
        if moves.waits:
            steps.wait_stream(self._stream)
        self._copy_after(steps, moves.background)

    def close(self) -> None:
        """Unpins the memory, so the device must be idle."""
        self._pinner.shutdown(cancel_futures=True)
        self._chunks, self._headroom = [], None

    def _copy_after(self, steps: Any, copies: list[Copy]) -> None:
        """They start once the steps queued so far have ended."""
        if copies:
            self._stream.wait_stream(steps)
            with torch.cuda.stream(self._stream):
                self._copy(copies)

    def _copy(self, copies: list[Copy]) -> None:
        for slab, host_slab, to_host in copies:
            chunk, index = divmod(host_slab, self._chunk_slabs)
            # Rank 0 says what is ready. Another rank may have to wait here, or to make do with pageable memory.
            on_device, on_host = self._slabs[slab], self._chunks[chunk].result().slabs[index]
            target, source = (on_host, on_device) if to_host else (on_device, on_host)
            target.copy_(source, non_blocking=True)

    def _new_chunk(self, num_slabs: int) -> _Chunk:
        """On the thread. After a refusal, chunks are pageable, and take no memory until they are written."""
        if not self._is_refused:
            try:
                if self._device.is_cuda and self._headroom is None:
                    torch.cuda.set_device(self._device.torch_device)  # Each thread has its own.
                    self._headroom = self._pinned(1, _HEADROOM_BYTES)
                return self._pinned(num_slabs, self._slab_bytes)
            except Exception as error:  # The engine can serve without it.
                # Where pinning is capped, as on WSL2, this leaves room for what steps pin as they go.
                self._is_refused, self._headroom = True, None
                logger.warning("The KV cache in host memory will grow no further: %s.", error)
        return _Chunk(torch.empty(num_slabs, self._slab_bytes, dtype=torch.uint8), None)

    def _pinned(self, num_rows: int, row_bytes: int) -> _Chunk:
        if not can_spare(num_rows * row_bytes):
            raise MemoryError("the host has little memory left")
        slabs = whole_pages(num_rows * row_bytes).view(num_rows, row_bytes)
        slabs.numpy().fill(0)  # Takes the page faults here, without the GIL or the driver's lock.
        if (pin := self._device.pinned_view(slabs)) is None:
            raise MemoryError("the system will pin no more")
        return _Chunk(slabs, pin)
