"""Compiles a grammar once in a process of its own, to learn whether the engine can afford to.

llguidance follows references by recursion, so a long chain of them overflows its stack and kills the process. Nor can
it be interrupted, and some large grammars take minutes or gigabytes.
"""

import contextlib
import re
import resource
import subprocess
import sys
import threading

from llguidance import LLMatcher, LLTokenizer

_STACK_BYTES = 8 << 20
SAFE_STACK_BYTES = 8 * _STACK_BYTES  # For a grammar that has passed, or that needs no trial.
_LONGEST_UNTRIED_CHARS = 16_384
# Short ones can do it too: the least 64-bit integer recurses without end, and a large multipleOf takes seconds.
_RISKY = re.compile(r"\d{19}|\d[eE][+-]?\d|multipleOf")
_MAX_CPU_S = 5
_MAX_MEMORY_BYTES = 2 << 30


def passes_trial(source: str) -> bool:
    """Says nothing of whether the grammar is valid."""
    if len(source) <= _LONGEST_UNTRIED_CHARS and not _RISKY.search(source):
        return True
    command, nowhere = [sys.executable, "-P", __file__], subprocess.DEVNULL
    return subprocess.run(command, input=source.encode(), stdout=nowhere, stderr=nowhere, check=False).returncode >= 0


def _compile(source: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte"), source, log_level=0)
    matcher.compute_bitmask()
    if matcher.is_error():  # It may have stopped early, at a special token that only the real vocabulary has.
        LLMatcher.validate_grammar(source)


if __name__ == "__main__":
    for kind, limit in ("CPU", _MAX_CPU_S), ("AS", _MAX_MEMORY_BYTES), ("CORE", 0):
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(getattr(resource, f"RLIMIT_{kind}"), (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile, args=[sys.stdin.read()]).start()
