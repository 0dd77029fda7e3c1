"""Runs decoders on threads, within one budget of memory.

A decoder says what it will need before it allocates, usually from the file's header. Every job starts on a thread for
small files, which never waits for memory. If it needs more than such a thread's share, it starts again in the queue
for large files. So a screenshot never waits behind a panorama, and no job waits while it holds memory.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from culet.text.media.attachments import MediaError

_Result = TypeVar("_Result")

_THREADS = 4  # For small files, and as many again for large ones.
_SMALL_SHARE, _SMALL_BYTES = 32, 32 << 20  # A small file takes at most one part in so many of the budget, and so much.


class MoreMemoryError(Exception):
    """Asks the pool to run the job again with more. A job must let it through."""

    def __init__(self, needed_bytes: int) -> None:
        self.needed_bytes = needed_bytes


@dataclass(eq=False, slots=True)
class Allowance:
    """What the pool has granted to one job."""

    num_bytes: float = math.inf
    is_large: bool = False
    is_cancelled: bool = False
    most_bytes: float = math.inf  # That it could be granted, for a job that can trade memory for speed.

    def require(self, num_bytes: int) -> None:
        """Call this with the job's peak before allocating it. The job may be ended here and run again with more."""
        self.check_wanted()
        if num_bytes > self.num_bytes:
            raise MoreMemoryError(num_bytes)

    def check_wanted(self) -> None:
        """Ends the job if its caller has left."""
        if self.is_cancelled:
            raise MediaError("is no longer wanted")


class DecodePool:
    """Any event loop may use it."""

    def __init__(self, budget_bytes: int) -> None:
        self._small_bytes = min(budget_bytes // _SMALL_SHARE, _SMALL_BYTES)
        self.max_job_bytes = budget_bytes - _THREADS * self._small_bytes
        self._small_threads = ThreadPoolExecutor(_THREADS, "media")
        self._large_threads = ThreadPoolExecutor(_THREADS, "large-media")
        self._changed = threading.Condition()
        self._free_bytes: float = self.max_job_bytes
        self._waiting: deque[Allowance] = deque()

    async def run(self, job: Callable[[Allowance], _Result]) -> _Result:
        loop, allowance = asyncio.get_running_loop(), Allowance(self._small_bytes, most_bytes=self.max_job_bytes)
        running = loop.run_in_executor(self._small_threads, _run, job, allowance)
        while True:
            try:
                return await running
            except MoreMemoryError as error:
                allowance = Allowance(error.needed_bytes, is_large=True, most_bytes=self.max_job_bytes)
            except asyncio.CancelledError:
                with self._changed:
                    allowance.is_cancelled = True
                    self._changed.notify_all()
                raise
            if allowance.num_bytes > self.max_job_bytes:
                raise MediaError(
                    f"needs {allowance.num_bytes / 2**20:,.0f} MiB to decode, and --max-decode-bytes leaves "
                    f"{self.max_job_bytes >> 20:,} MiB for one file; send a smaller one"
                )
            running = loop.run_in_executor(self._large_threads, self._run_in_turn, job, allowance)

    def _run_in_turn(self, job: Callable[[Allowance], _Result], allowance: Allowance) -> _Result:
        def may_go() -> bool:
            return allowance.is_cancelled or (self._waiting[0] is allowance and allowance.num_bytes <= self._free_bytes)

        with self._changed:
            self._waiting.append(allowance)
            self._changed.wait_for(may_go)
            self._waiting.remove(allowance)
            self._changed.notify_all()
            allowance.check_wanted()
            self._free_bytes -= allowance.num_bytes
        try:
            return _run(job, allowance)
        finally:
            with self._changed:
                self._free_bytes += allowance.num_bytes
                self._changed.notify_all()


def _run(job: Callable[[Allowance], _Result], allowance: Allowance) -> _Result:
    """An error leaves without its traceback, whose frames would keep the pixels alive until a garbage collection."""
    try:
        return job(allowance)
    except (MediaError, MoreMemoryError) as error:
        error.__context__ = None
        raise error.with_traceback(None) from None
