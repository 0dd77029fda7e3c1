"""An engine in a child process, as seen from an event loop. Nothing here imports torch."""

import asyncio
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Protocol, cast

from culet.config.engine import EngineConfig
from culet.engine.children import ChildProcess
from culet.engine.logs import running_logger
from culet.engine.messages import (
    Add,
    AskStats,
    Cancel,
    Failed,
    FrameReader,
    Ready,
    Report,
    Start,
    Stats,
    Stepped,
    frame,
)
from culet.errors import EngineError
from culet.request import Request, Update

_SEND_BUFFER_BYTES = 4 << 20
_BYTES_PER_TURN = 1 << 16  # Of requests, encoded in one turn of the event loop. One prompt is never split.
_EXIT_GRACE_SECONDS = 3.0
_REAPING_SECONDS = 1.0  # A socket closes before its process can be reaped, and on a busy machine well before.
_STATS_PATIENCE_SECONDS = 1.0
_GPU_STALL_SECONDS = 60.0
_CPU_STALL_SECONDS = 600.0  # There, one step of a large model takes minutes.
_SILENT_POLLS = 10  # Counted and not timed, so that a suspended machine or a busy event loop is no stall.


class Child(Protocol):
    """As much of `subprocess.Popen` as a worker on another machine has to offer."""

    def wait(self, timeout: float) -> int: ...

    def kill(self) -> None: ...

    def communicate(self) -> object:
        """Lets go of a worker that has been killed."""


def start_worker(connection: socket.socket, log_level: int, name: str, environment: Mapping[str, str]) -> ChildProcess:
    """`name` starts each line of its log, and `environment` is added to ours."""
    return ChildProcess("culet.engine.worker", connection, log_level, name, environment=environment, leads_group=True)


class Recipient(Protocol):
    def put(self, update: Update) -> None: ...


class Inbox:
    """Where updates gather until their reader comes for them."""

    def __init__(self) -> None:
        self.replica = 0  # That took the first of its requests.
        self._updates: list[Update] = []
        self._has_updates = asyncio.Event()

    def put(self, update: Update) -> None:
        self._updates.append(update)
        self._has_updates.set()

    async def take(self) -> list[Update]:
        """Everything that has gathered, so a reader that fell behind catches up in one turn."""
        await self._has_updates.wait()
        self._has_updates.clear()
        updates, self._updates = self._updates, []
        return updates


class EngineProcess(asyncio.Protocol):
    """Every request that is added ends with a finishing update or a cancellation, even if the child dies or stalls."""

    def __init__(self, child: Child, stall_timeout_s: float | None) -> None:
        self._child = child
        self._stall_timeout_s = stall_timeout_s
        self._num_silent_polls = 0
        self._reader = FrameReader[Report](Report)
        self._inboxes: dict[int, Recipient] = {}
        self._unsent = deque[Iterator[Add]]()  # One for each call of `add`.
        self._next_send: asyncio.Handle | None = None
        self._is_paused = False  # The transport's buffer is full.
        self._ready: Ready | None = None
        self._counters: dict[str, int | float] = {}
        self._has_counters = asyncio.Event()
        self._has_started_or_ended = asyncio.Event()
        self._has_ended = asyncio.Event()
        self.end_reason: str | None = None

    @classmethod
    async def spawn(
        cls, config: EngineConfig, name: str = "", environment: Mapping[str, str] | None = None
    ) -> "EngineProcess":
        """Returns while the model is still loading."""
        ours, theirs = socket.socketpair()
        child = start_worker(theirs, running_logger().level, name, environment or {})
        return await cls.attach(child, ours, config)

    @classmethod
    async def attach(cls, child: Child, connection: socket.socket, config: EngineConfig) -> "EngineProcess":
        """For a worker that has just started, at the other end of `connection`."""
        process = cls(child, config.stall_timeout)
        # So that an image crosses in one write. A busy engine reads only between steps.
        with suppress(OSError):
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        try:
            transport, _ = await asyncio.get_running_loop().create_connection(lambda: process, sock=connection)
        except BaseException:  # If this is cancelled, nobody gets a process to close.
            child.kill()
            raise
        transport.write(frame(Start(config)))
        return process

    @property
    def num_open(self) -> int:
        return len(self._inboxes)

    async def wait_ready(self) -> Ready:
        await self._has_started_or_ended.wait()
        if self._ready is None:
            raise EngineError(self.end_reason)
        return self._ready

    async def wait_ended(self) -> None:
        await self._has_ended.wait()

    def add(self, requests: list[Request], inbox: Recipient) -> None:
        """The requests form one group. A large one is sent over several turns of the loop, and others may pass it."""
        if self.end_reason is not None:
            raise EngineError(self.end_reason)
        self._inboxes.update((request.id, inbox) for request in requests)
        self._send_some(self._messages(requests))

    def cancel(self, request_ids: Iterable[int]) -> None:
        """Harmless for requests that have finished."""
        open_ids = [request_id for request_id in request_ids if self._inboxes.pop(request_id, None)]
        if open_ids and self.end_reason is None:
            self._transport.write(frame(Cancel(open_ids)))

    async def stats(self) -> dict[str, int | float]:
        """The engine's counters after its current step, or the last that it sent if it has ended or is slow."""
        if self.end_reason is None:
            self._has_counters.clear()
            self._transport.write(frame(AskStats()))
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_counters.wait(), _STATS_PATIENCE_SECONDS)
        return self._counters

    async def close(self) -> None:
        self._end("The server is shutting down.")
        self._transport.abort()
        try:
            # A child that is still loading would not notice the closed socket.
            if self._ready is not None:
                with suppress(subprocess.TimeoutExpired):
                    await asyncio.to_thread(self._child.wait, _EXIT_GRACE_SECONDS)
        finally:
            self._child.kill()
            await asyncio.to_thread(self._child.communicate)  # It may be stuck in the driver, while replicas serve.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._send_later()

    def data_received(self, data: bytes) -> None:
        self._num_silent_polls = 0
        for report in self._reader.feed(data):
            match report:
                case Stepped(updates):
                    self._deliver(updates)
                case Stats(counters):
                    self._counters = counters
                    self._has_counters.set()
                case Ready():
                    self._ready = report
                    self._has_started_or_ended.set()
                    usual_s = _CPU_STALL_SECONDS if report.setup.device == "CPU" else _GPU_STALL_SECONDS
                    if timeout_s := usual_s if self._stall_timeout_s is None else self._stall_timeout_s:
                        self._watch(timeout_s)
                case Failed(reason):
                    self._end(reason)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.end_reason is None:
            self.end_reason = self._describe_death(0)  # New requests are refused even before the cause is known.
            self._ending = asyncio.create_task(self._end_once_reaped())

    def _messages(self, requests: list[Request]) -> Iterator[Add]:
        """One for each prompt, without the replies that have been cancelled by the time it is made."""
        group, left = requests[0].id if len(requests) > 1 else None, deque(requests)
        while left:
            if (first := left.popleft()).id not in self._inboxes:
                continue
            siblings = []
            while left and left[0].prompt is first.prompt and left[0].sibling(first.id, first.sampling.seed) == first:
                if (sibling := left.popleft()).id in self._inboxes:
                    siblings.append((sibling.id, sibling.sampling.seed))
            yield Add.of(replace(first, group=group), tuple(siblings))

    def _send_some(self, messages: Iterator[Add]) -> None:
        num_bytes = 0
        for message in messages:
            self._transport.write(data := frame(message))
            if (num_bytes := num_bytes + len(data)) >= _BYTES_PER_TURN:
                self._unsent.append(messages)
                break
        self._send_later()

    def _send_later(self) -> None:
        if self._unsent and self._next_send is None:
            self._next_send = asyncio.get_running_loop().call_soon(self._send_next)

    def _send_next(self) -> None:
        self._next_send = None
        if not self._is_paused and self.end_reason is None:
            self._send_some(self._unsent.popleft())

    async def _end_once_reaped(self) -> None:
        thread = ThreadPoolExecutor(1)  # The loop's own may all be busy with requests.
        try:
            self.end_reason = await asyncio.wrap_future(thread.submit(self._describe_death, _REAPING_SECONDS))
        finally:
            thread.shutdown(wait=False)
            assert self.end_reason
            self._end(self.end_reason)

    def _describe_death(self, patience_s: float) -> str:
        return f"The engine's process {describe_exit(self._child, patience_s)}."

    def _watch(self, timeout_s: float) -> None:
        """An engine that yields tokens is never asked. One that is idle, or reads a long prompt, answers in a step."""
        if self.end_reason is not None:
            return
        if self._num_silent_polls > _SILENT_POLLS:
            self._end(f"The engine stalled: it was silent for {timeout_s:g} s, which is its --stall-timeout.")
            self._child.kill()
            return
        if self._num_silent_polls == 1:
            self._transport.write(frame(AskStats()))
        self._num_silent_polls += 1
        asyncio.get_running_loop().call_later(timeout_s / _SILENT_POLLS, self._watch, timeout_s)

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            # A request that we cancelled may have had updates on the way.
            if inbox := self._inboxes.get(update.request_id):
                inbox.put(update)
                if update.finish_reason:
                    del self._inboxes[update.request_id]

    def _end(self, reason: str) -> None:
        self.end_reason = self.end_reason or reason
        self._unsent.clear()
        self._deliver([Update(request_id, [], finish_reason="error", error=reason) for request_id in self._inboxes])
        self._has_started_or_ended.set()
        self._has_counters.set()
        self._has_ended.set()


def describe_exit(child: Child, patience_s: float = _REAPING_SECONDS) -> str:
    try:
        status = child.wait(timeout=patience_s)
    except subprocess.TimeoutExpired:
        return "died"
    if status == -signal.SIGKILL:
        return "was killed, perhaps because the machine ran out of memory"
    return f"died of signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
