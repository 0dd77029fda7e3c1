"""The Ray actor that holds one replica's GPUs on some node, and runs its worker there."""

import hmac
import secrets
import socket
import subprocess
import time
from contextlib import suppress

import ray

from culet.engine.process import start_worker

_CONNECT_S, _SECRET_S = 60.0, 2.0


class WorkerHost:
    """Hands the worker a connection from the server, so that neither requests nor tokens pass through Ray."""

    def __init__(self) -> None:
        address = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._listener = socket.create_server(
            (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        )
        self._secret = secrets.token_bytes(32)
        self._child: subprocess.Popen[bytes] | None = None

    def invitation(self) -> tuple[str, int, bytes]:
        """Where the server is to connect, and what it must say first."""
        host, port = self._listener.getsockname()[:2]
        return host, port, self._secret

    def run(self, log_level: int, name: str, environment: dict[str, str]) -> int:
        """Returns the worker's exit status."""
        with self._listener, accept_invited(self._listener, self._secret) as connection:
            self._child = start_worker(connection, log_level, name, environment)
        return self._child.wait()

    def kill(self) -> None:
        if self._child:
            self._child.kill()


def accept_invited(listener: socket.socket, secret: bytes) -> socket.socket:
    """The first connection that opens with `secret`. Raises `TimeoutError` if none comes."""
    deadline = time.monotonic() + _CONNECT_S
    while (left_s := deadline - time.monotonic()) > 0:
        listener.settimeout(left_s)
        connection, _ = listener.accept()
        connection.settimeout(_SECRET_S)
        with suppress(OSError):
            if hmac.compare_digest(connection.recv(len(secret)), secret):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                return connection
        connection.close()
    raise TimeoutError("The server never connected.")
