"""Builds kernels with NVRTC, which needs no GPU and no CUDA toolkit, and keeps the binaries on disk."""

import contextlib
import functools
import hashlib
import os
import uuid
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from culet.kernels.runtime.gpu import Kernel
from culet.kernels.runtime.source import SOURCE_FOLDER, program_text

_DIGEST_BYTES = 32


def compile_kernel(kernel: Kernel, arch: int) -> bytes:
    """The kernel's cubin for one architecture. Safe to call from several threads, which then compile in parallel."""
    headers = _headers()
    text = program_text(kernel).encode()
    program = _checked(nvrtc.nvrtcCreateProgram(text, b"kernel", len(headers), list(headers.values()), list(headers)))
    try:
        name = "sm_90a" if arch == 90 else f"sm_{arch}"  # Warpgroup products are in Hopper's own instruction set.
        options = [f"--gpu-architecture={name}".encode(), b"--std=c++17"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"{kernel} does not compile for sm_{arch}:\n{log.decode(errors='replace')}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(kernel: Kernel, arch: int) -> bytes:
    """`compile_kernel` through the disk cache. A damaged entry or a cache that cannot be written costs only time."""
    key = hashlib.sha256(repr((program_text(kernel), _headers(), arch, nvrtc.nvrtcVersion())).encode()).hexdigest()
    path = _cache_folder() / f"{kernel.name}-{key[:32]}"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        digest, cubin = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        if hashlib.sha256(cubin).digest() == digest:
            return cubin
    cubin = compile_kernel(kernel, arch)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{uuid.uuid4().hex}")
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        draft.replace(path)
    return cubin


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "culet" / "kernels"


@functools.cache
def _headers() -> dict[bytes, bytes]:
    return {path.name.encode(): path.read_bytes() for path in sorted(SOURCE_FOLDER.glob("*.cuh"))}


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise RuntimeError(f"NVRTC failed with {status.name}")
    return values[0] if values else None
