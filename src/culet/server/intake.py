"""The way in: a bounded count of open requests, their bodies read against a deadline, and threads to prepare them."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from aiohttp import web

from culet.request import Request
from culet.server.body import Json, parse_body
from culet.server.connections import read_some
from culet.server.limits import RequestLimits

_Result = TypeVar("_Result")

_BYTES_PER_TOKEN = 64  # As Python's integers, in the lists of the server and of the engine.
_LARGE_BODY_BYTES = 1 << 20
_LARGE_BODY_THREADS = 2


@dataclass(slots=True)
class Place:
    """What one open request holds."""

    num_replies: int = 0
    num_bytes: int = 0


class Intake:
    """A request is let in unless the others have filled the queue, so a large one is as welcome as a small one."""

    def __init__(self, limits: RequestLimits) -> None:
        self.num_slots = 0  # Replies that run, and so are not in the queue.
        self.is_draining = False
        self._limits = limits
        self._held = Place()  # By all requests together.
        self._num_open = 0
        self._is_empty = asyncio.Event()
        # These can take seconds each, and would keep every other request from the usual threads.
        self._large_body_threads = ThreadPoolExecutor(_LARGE_BODY_THREADS, "culet-large-body")

    @contextmanager
    def place(self) -> Iterator[Place]:
        """Raises a 503 if there is none."""
        place = Place()
        self._grow(place)
        self._num_open += 1
        try:
            yield place
        finally:
            self._held.num_replies -= place.num_replies
            self._held.num_bytes -= place.num_bytes
            self._num_open -= 1
            if self.is_draining and not self._num_open:
                self._is_empty.set()

    async def prepare(
        self,
        place: Place,
        request: web.Request,
        work: Callable[[Json], _Result],
        parse: Callable[[bytes], Json] | None = None,
    ) -> _Result:
        """Gives the body's fields to `work`, on a thread: a long prompt takes dozens of steps to tokenise."""
        data = await self._read(place, request)
        self._grow(place, num_replies=1)  # Only now, so that slow senders cannot fill the queue.
        threads = self._large_body_threads if len(data) > _LARGE_BODY_BYTES else None
        parse = parse or partial(parse_body, limits=self._limits)
        return await asyncio.get_running_loop().run_in_executor(threads, lambda: work(parse(data)))

    def enqueue(self, place: Place, requests: list[Request]) -> None:
        """Once it is known what a request asks of the engine."""
        num_tokens = sum(len(request.prompt) for request in requests)
        num_bytes = sum(len(item.data) for request in requests for item in request.media)
        num_bytes += sum(len(request.grammar.source) for request in requests if request.grammar)
        self._grow(place, len(requests) - place.num_replies, num_tokens * _BYTES_PER_TOKEN + num_bytes)

    async def drain(self) -> None:
        """Returns when the last open request has ended."""
        self.is_draining = True
        if self._num_open:
            await self._is_empty.wait()

    async def _read(self, place: Place, request: web.Request) -> bytes:
        self._check_size(request.content_length or 0)
        chunks = []
        try:
            async with asyncio.timeout(self._limits.client_timeout):
                while chunk := await read_some(request):
                    chunks.append(chunk)
                    self._grow(place, num_bytes=len(chunk))
                    self._check_size(place.num_bytes)
        except TimeoutError:
            limit = self._limits.describe("client_timeout")
            raise web.HTTPRequestTimeout(text=f"The request body took too long to arrive; {limit} seconds.") from None
        return b"".join(chunks)

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > self._limits.max_body_bytes:
            text = f"The request body is too large; {self._limits.describe('max_body_bytes')}."
            raise web.HTTPRequestEntityTooLarge(self._limits.max_body_bytes, num_bytes, text=text)

    def _grow(self, place: Place, num_replies: int = 0, num_bytes: int = 0) -> None:
        held, limits = self._held, self._limits
        is_long = held.num_replies - place.num_replies >= self.num_slots + limits.max_queue_length
        if is_long or held.num_bytes - place.num_bytes >= limits.max_queue_bytes:
            limit = limits.describe("max_queue_length" if is_long else "max_queue_bytes")
            raise web.HTTPServiceUnavailable(text=f"The queue is full, so try again shortly; {limit}.")
        for holder in (held, place):
            holder.num_replies += num_replies
            holder.num_bytes += num_bytes
