"""The engine's process. `start_worker` passes it a level and a name for the log."""

import ctypes
import gc
import logging
import select
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, NoReturn

from culet.config.engine import EngineConfig
from culet.engine.children import connect_to_parent
from culet.engine.logs import log_to_stderr, running_logger
from culet.engine.messages import (
    Add,
    AskStats,
    Cancel,
    Command,
    Failed,
    FrameReader,
    Ready,
    Report,
    Start,
    Stats,
    Stepped,
    frame,
)
from culet.errors import CuletError, InvalidRequestError
from culet.request import Update

if TYPE_CHECKING:
    from culet.engine.engine import Engine

logger = logging.getLogger("culet.engine")

_IDLE_MS = 250
_COMMANDS_SECONDS = 0.005  # Between two steps. A burst of long prompts would otherwise pause every stream.


class _Channel:
    """The engine's end of the socket. What the parent is slow to read waits here, so the device never does."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection = connection
        self._poller = select.poll()
        self._poller.register(connection)
        self._reader = FrameReader[Command](Command)
        self._inbox: deque[Command] = deque()
        self._outbox = bytearray()
        self.while_idle: Callable[[], None] | None = None

    def send(self, report: Report) -> None:
        self._outbox += frame(report)
        self._write()

    def send_last(self, report: Report) -> None:
        self._connection.setblocking(True)
        self._connection.sendall(self._outbox + frame(report))

    def receive(self, wait: bool) -> Command | None:
        """The next command, if one has come or `wait` is set. Raises `ConnectionError` once the parent hangs up."""
        while not self._inbox:
            self._poller.modify(self._connection, select.POLLIN | (select.POLLOUT if self._outbox else 0))
            ready = self._poller.poll((_IDLE_MS if self.while_idle else None) if wait else 0)
            events = ready[0][1] if ready else 0
            if events & select.POLLOUT:
                self._write()
            if events & ~select.POLLOUT:
                self._inbox += self._reader.receive(self._connection)
            elif not wait:
                return None
            elif self.while_idle:
                self.while_idle()
        return self._inbox.popleft()

    def has_request(self) -> bool:
        """Other commands do not count, or frequent calls for metrics could keep a graph from ever being recorded."""
        if any(events & ~select.POLLOUT for _, events in self._poller.poll(0)):
            self._inbox += self._reader.receive(self._connection)
        return any(isinstance(command, Add) for command in self._inbox)

    def _write(self) -> None:
        with suppress(BlockingIOError):
            del self._outbox[: self._connection.send(self._outbox)]


def run_worker(connection: socket.socket, load_engine: Callable[[EngineConfig], "Engine"]) -> int:
    """Serves the parent until it hangs up or the engine fails. Returns the exit status."""
    channel = _Channel(connection)
    try:
        start = channel.receive(wait=True)
        assert isinstance(start, Start)
        with closing(load_engine(start.config)) as engine:
            channel.send(Ready(engine.limits, engine.model_config.vocab_size, engine.setup))
            if start.config.tensor_parallel_size > 1:
                channel.while_idle = engine.check_ranks
            _serve(engine, channel)
    except (BrokenPipeError, ConnectionResetError):
        return 0
    except CuletError as error:
        reason = str(error)
    except Exception as error:
        logger.exception("The engine failed.")
        reason = f"The engine failed with {type(error).__name__}: {error}".splitlines()[0]
    with suppress(ConnectionError):
        channel.send_last(Failed(reason))
    return 1


def _serve(engine: "Engine", channel: _Channel) -> NoReturn:
    while True:
        deadline = 0.0
        while command := channel.receive(wait=not engine.busy and engine.is_warm):
            deadline = deadline or time.monotonic() + _COMMANDS_SECONDS
            _obey(command, engine, channel)
            if not engine.busy:
                deadline = 0.0
            elif time.monotonic() > deadline:
                break
        if not engine.busy:
            engine.warm_up(channel.has_request)
        elif updates := engine.step():
            channel.send(Stepped(updates))


def _obey(command: Command, engine: "Engine", channel: _Channel) -> None:
    match command:
        case Add(request, siblings):
            try:
                engine.add(command.whole_request(), siblings)
            except InvalidRequestError as error:
                channel.send(Stepped([Update.refusal(each, error) for each in (request.id, *dict(siblings))]))
        case Cancel(request_ids):
            for request_id in reversed(
                request_ids
            ):  # So that no queued reply is prepared just before its own cancellation.
                engine.cancel(request_id)
        case AskStats():
            channel.send(Stats(engine.stats()))


def _load_engine(config: EngineConfig) -> "Engine":
    if config.device != "cpu":
        threading.Thread(target=_wake_driver, daemon=True).start()
    gc.disable()  # Importing torch makes many objects and no garbage.
    # Imported here so that a broken install of torch is reported like any other failure to start.
    from culet.engine.engine import Engine
    from culet.parallel.tensor import new_executor

    gc.freeze()
    gc.enable()
    engine = Engine(config, new_executor, preload_grammars=True, defer_graphs=True)
    # A full collection walks every object of torch's, which stalls the device for tens of steps.
    gc.collect()
    gc.freeze()
    return engine


def _wake_driver() -> None:
    """While torch is being imported, which would otherwise do this afterwards. Any fault is for torch to find."""
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuInit(0)


if __name__ == "__main__":
    log_to_stderr(sys.argv[2])
    running_logger().setLevel(int(sys.argv[1]))
    sys.exit(run_worker(connect_to_parent(), _load_engine))
