import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.media.files import noise, saved


class Files(BaseHTTPRequestHandler):
    """`/to?URL` redirects, `/slow` does not end, and most other paths are an image."""

    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.is_called.set()
        route, _, target = self.path.partition("?")
        is_done = self.server.is_done
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(self.server.image)
        if route == "/slow":
            is_done.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="package")
def running_host():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.image, server.url = saved(noise(12, 9)), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def host(running_host):
    running_host.paths, running_host.is_called, running_host.is_done = [], threading.Event(), threading.Event()
    yield running_host
    running_host.is_done.set()
