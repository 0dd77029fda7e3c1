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
        self.send_response({"/to": 302, "/loop": 307, "/missing": 404}.get(route, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(self.server.image)
        if route == "/slow":
            self.server.is_done.wait(60)

    def log_message(self, *_):
        pass


@pytest.fixture
def host():
    """One for each test, since a request that its client has abandoned may be read after the test ends."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.image, server.url = saved(noise(12, 9)), f"http://127.0.0.1:{server.server_port}"
        server.paths, server.is_called, server.is_done = [], threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.is_done.set()
        server.shutdown()
