"""Runs a decoder in a child process, where the kernel limits its memory and time and a kill can stop it.

A thread could do none of that. FFmpeg allocates what a header asks for while it opens a file, so an MP4 of 2 KB can
take gigabytes, and Pillow holds the GIL while it decodes a WebP, which pauses every stream. Children are kept between
files, since starting one takes longer than decoding most.
"""

import atexit
import ctypes
import io
import os
import pickle
import resource
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import TypeVar

from culet.engine.children import ChildProcess, connect_to_parent
from culet.text.media.attachments import MediaError
from culet.text.media.pool import Allowance

_Piece = TypeVar("_Piece")

_BASE_BYTES = 192 << 20  # For Python and its libraries, which touch about half of it.
_NATIVE_STACK_BYTES = 8 << 20  # Of a library's own thread. It counts against the limit, untouched.
NATIVE_STACKS_BYTES = 16 * _NATIVE_STACK_BYTES
_VARIABLES = {
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),  # glibc returns a freed block of that size at once. A 1080p frame is less.
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),  # Small ones go back after a job, and are not faulted in for each frame.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_STACK_BYTES = 1 << 20
_POLL_SECONDS = 0.05
_NICENESS = 10  # Streams come first.


class _Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.connection = Connection(ours.detach())
        self.process = ChildProcess(__name__, theirs, environment=_VARIABLES, leads_group=True)

    def send(self, *messages: object) -> None:
        """Pickled straight into the socket, so that neither side makes a copy of a file."""
        with open(self.connection.fileno(), "wb", closefd=False) as jobs:
            for message in messages:
                pickle.dump(message, jobs)

    def receive(self, allowance: Allowance) -> object:
        while True:
            allowance.check_wanted()
            if self.connection.poll(_POLL_SECONDS):
                return self.connection.recv()

    def close(self) -> None:
        with self.connection, self.process:
            if self.process.poll() is None:
                self.process.kill()


_idle: list[_Child] = []  # At most one for each thread that decodes large files.


def run_in_child(
    decode: Callable[[], Iterator[_Piece]], max_bytes: int, max_cpu_seconds: float, allowance: Allowance
) -> Iterator[_Piece]:
    """Yields what `decode` yields, and raises what it raises. It must be picklable."""
    child = _take_child()
    try:
        child.send((max_bytes, max_cpu_seconds), decode)
        while isinstance(message := child.receive(allowance), list):
            yield from message
    except (EOFError, ConnectionError):
        child.close()
        raise MediaError("is damaged, or takes too much time or memory to decode") from None
    except BaseException:
        child.close()
        raise
    _idle.append(child)
    if isinstance(message, Exception):
        raise message


def _take_child() -> _Child:
    with suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:
            child.close()
        return child
    return _Child()


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.pop().close()


def _serve() -> None:
    """Answers each job with a list for each piece, and then with None or an exception."""
    threading.stack_size(_STACK_BYTES)
    _set_native_stack_size()
    os.nice(_NICENESS)
    connection = Connection(connect_to_parent().detach())
    jobs = io.BufferedReader(io.FileIO(connection.fileno(), closefd=False))
    _set_limit(resource.RLIMIT_CORE, 0)
    while True:
        max_bytes, max_cpu_seconds = pickle.load(jobs)
        _set_limit(resource.RLIMIT_DATA, _BASE_BYTES + max_bytes)
        signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)  # Its signal kills.
        try:
            for piece in pickle.load(jobs)():
                connection.send([piece])
            connection.send(None)
        except MemoryError:
            return
        except Exception as error:
            connection.send(error)
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
            trim(0)


def _set_native_stack_size() -> None:
    """It would follow `ulimit -s`, which is often 64 MiB in containers for GPUs."""
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()  # Larger than any pthread_attr_t.
    if hasattr(libc, "pthread_setattr_default_np"):
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_NATIVE_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


def _set_limit(kind: int, limit: int) -> None:
    with suppress(ValueError):  # The hard limit is lower.
        resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        _serve()
