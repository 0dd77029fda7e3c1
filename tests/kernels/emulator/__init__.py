"""Runs the kernels' own CUDA source on CPU tensors, built by g++ against a host version of ptx.cuh."""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
from pathlib import Path

from culet.kernels.runtime.gpu import Target
from culet.kernels.runtime.source import SOURCE_FOLDER, pack_arguments, program_text

_FLAGS = "-std=c++17 -O1 -shared -fPIC -fno-strict-aliasing -fno-gnu-unique -fcf-protection=none -U_FORTIFY_SOURCE"
_CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error"
# Parsing and linking libraries would take longer than the kernel itself. It needs only C's, which Python has loaded.
_NO_LIBRARIES = "-nostdinc++ -fno-exceptions -fno-threadsafe-statics -nostdlib -lgcc"


@functools.cache
def _build(kernel):
    text = program_text(kernel)
    library = Path(os.environ["CULET_TEST_BUILDS"]) / f"{kernel.name}-{hashlib.sha256(text.encode()).hexdigest()}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")  # Another worker may be building the same kernel.
        includes = ["-I", Path(__file__).parent, "-I", SOURCE_FOLDER]
        command = ["g++", "-x", "c++", "-", *f"{_FLAGS} {_CHECKS} {_NO_LIBRARIES}".split(), *includes, "-o", partial]
        result = subprocess.run(command, input=text, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        partial.replace(library)
    launch = ctypes.CDLL(str(library)).launch
    launch.restype = ctypes.c_bool
    return launch


class EmulatedGpu:
    def __init__(self, arch=90, num_sms=6):
        self.target, self._is_rehearsing = Target(arch, num_sms), False

    @contextlib.contextmanager
    def rehearsal(self):
        """Kernels are built when they first run, since g++ is too slow to build those that never do."""
        self._is_rehearsing = True
        yield
        self._is_rehearsing = False

    def launch(self, kernel, grid, /, **arguments):
        assert kernel.shared_bytes <= self.target.dynamic_shared_bytes
        assert min(grid) > 0
        if self._is_rehearsing:
            return
        sound = _build(kernel)(pack_arguments(kernel.name, arguments), *(*grid, 1, 1)[:3])
        assert sound, f"{kernel} deadlocked or wrote past its shared memory"
