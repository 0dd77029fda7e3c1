"""The process of a rank after the first. It is given a socket's descriptor, the meeting's folder and its rank."""

import contextlib
import gc
import logging
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

from culet.engine.followers import Join, Launch, Parting
from culet.engine.logs import log_to_stderr
from culet.engine.messages import FrameReader, frame
from culet.engine.ranks import Follower
from culet.errors import CuletError

logger = logging.getLogger("culet.engine")


def follow(connection: socket.socket) -> None:
    """Runs the steps that rank 0 sends, until it hangs up or one fails."""
    messages = _messages(connection)
    try:
        Follower(next(messages)).follow(messages)
    except Exception as error:
        if isinstance(error, CuletError):
            parting = Parting(type(error).__name__, str(error))
        else:
            logger.exception("This rank failed.")
            parting = Parting("EngineError", f"{type(error).__name__}: {error}".splitlines()[0])
        with contextlib.suppress(OSError):
            connection.sendall(frame(parting))


def _messages(connection: socket.socket) -> Iterator[Any]:
    reader = FrameReader[Join | Launch](Join | Launch)
    while data := connection.recv(1 << 20):
        yield from reader.feed(data)


def _exit_with_leader(folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # They reach a whole group, and rank 0 may still need us.
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_leader, args=[sys.argv[2]], daemon=True).start()
    log_to_stderr(f"rank {sys.argv[3]}")
    logging.getLogger("culet").setLevel(logging.WARNING)  # The rest would repeat rank 0.
    gc.freeze()  # A full collection of torch's objects would stall every rank.
    follow(socket.socket(fileno=int(sys.argv[1])))
    os._exit(1)  # NCCL's destructors would wait for the other ranks.
