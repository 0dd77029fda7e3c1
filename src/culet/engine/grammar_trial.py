"""Compiles a grammar once in another process, to learn whether the engine can afford to.

llguidance follows references by recursion, so a long chain of them overflows its stack and kills the process. Nor can
it be interrupted, and a grammar of a few kilobytes can take minutes or gigabytes.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
import time

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 8 << 20
SAFE_STACK_BYTES = 8 * _STACK_BYTES  # For a grammar that has passed.
_MAX_CPU_S = 5.0
_MAX_MEMORY_BYTES = 2 << 30
_LIGHT_CPU_S = 0.25  # A longer trial may leave its process large, so that one is not used again.
_PASSED, _PASSED_HEAVILY = b"l", b"h"


class Trials:
    """Safe to share between threads. Processes are kept, since starting one takes far longer than a usual trial."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may close this on any thread, at any moment.
        self._idle: list[subprocess.Popen[bytes]] = []
        self._busy: set[subprocess.Popen[bytes]] = set()
        self._is_closed = False

    def passes(self, source: str) -> bool:
        """Says nothing of whether the grammar is valid. Raises `OSError` if it cannot be tried."""
        process, verdict, data = self._take(), b"", source.encode()
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(b"%d\n%b" % (len(data), data))
            process.stdin.flush()
            verdict = process.stdout.read(1)
        with self._lock:
            self._busy.remove(process)
            if verdict == _PASSED and not self._is_closed:
                self._idle.append(process)
                return True
        process.communicate()
        if not verdict and process.returncode >= 0:
            raise OSError(f"the process of its trial exited with status {process.returncode}")
        return bool(verdict)

    def close(self) -> None:
        with self._lock:
            idle, self._idle, self._is_closed = self._idle, [], True
            for process in (*idle, *self._busy):
                process.kill()
        for process in idle:
            process.communicate()

    def _take(self) -> subprocess.Popen[bytes]:
        with self._lock:
            if self._is_closed:
                raise OSError("the engine is closed")
            while self._idle and self._idle[-1].poll() is not None:
                self._idle.pop().communicate()
            process = self._idle.pop() if self._idle else _start()
            self._busy.add(process)
        return process


def _start() -> subprocess.Popen[bytes]:
    """It exits when its input closes, however we end."""
    command = [sys.executable, "-P", __file__, str(_MAX_CPU_S)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)


def _try_each(max_cpu_s: float) -> None:
    tokenizer = LLTokenizer("byte")
    while length := sys.stdin.buffer.readline():
        source, started_s = sys.stdin.buffer.read(int(length)).decode(), time.process_time()
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)  # Its signal kills.
        _compile(tokenizer, source)
        os.write(sys.stdout.fileno(), _PASSED if time.process_time() - started_s < _LIGHT_CPU_S else _PASSED_HEAVILY)


def _compile(tokenizer: LLTokenizer, source: str) -> None:
    matcher = LLMatcher(tokenizer, source, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():  # It may have stopped early, at a special token that only the real vocabulary has.
        LLMatcher.validate_grammar(source)


if __name__ == "__main__":
    for number in signal.SIGINT, signal.SIGTERM:  # They reach a whole group, and would pass for a grammar's fault.
        signal.signal(number, signal.SIG_IGN)
    for kind, limit in (resource.RLIMIT_AS, _MAX_MEMORY_BYTES), (resource.RLIMIT_CORE, 0):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_try_each, args=[float(sys.argv[1])]).start()
