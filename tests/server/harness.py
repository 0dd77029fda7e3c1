"""A real `culet serve` process on a free loopback port."""

import json
import queue
import re
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from pathlib import Path

PATIENCE_SECONDS = 120  # Reached only when something hangs.

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, model, *flags, process_group=None):
        command = [sys.executable, "-m", "culet", "serve", str(model), "--port", "0", *flags]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=process_group)
        self.log = ""
        self._lines = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        try:
            self.wait_exit()
        finally:
            self.process.kill()

    def wait_listening(self):
        self.url = self._wait_for(r"Listening on (\S+)")[1]
        return self

    def wait_ready(self):
        self.url = self._wait_for(r"Ready at (\S+)/v1")[1]
        return self

    def wait_exit(self):
        """The log ends only when the engine's process, which shares it, has gone too."""
        status = self.process.wait(PATIENCE_SECONDS)
        self._reader.join(PATIENCE_SECONDS)
        assert not self._reader.is_alive(), "The engine's process outlived the server."
        return status

    @property
    def engine_pid(self):
        (pid,) = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        return int(pid)

    def fetch(self, path, body=None):
        """The status and the JSON of one plain request, for what the `openai` client would never send."""
        try:
            response = _direct.open(self.url + path, body, timeout=PATIENCE_SECONDS)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.loads(response.read() or "null")

    def client(self, api_key="unused"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE_SECONDS)

    def _read_log(self):
        with self.process.stderr as lines:
            for line in lines:
                self.log += line
                self._lines.put(line)
        self._lines.put(None)

    def _wait_for(self, pattern):
        while (line := self._lines.get(timeout=PATIENCE_SECONDS)) is not None:
            if match := re.search(pattern, line):
                return match
        raise AssertionError(f"The server ended early:\n{self.log}")
