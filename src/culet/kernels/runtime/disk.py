"""What one start leaves on disk for the next. A damaged entry, or a folder that cannot be written, costs only time."""

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

_DIGEST_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("CULET_CACHE_DIR"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "culet"
    except RuntimeError:  # A container's user may have no home. In /tmp, another user could plant a kernel.
        return Path(os.devnull)


class DiskEntry:
    """`key` is everything that the content depends on, in values whose `repr` says it all."""

    def __init__(self, name: str, key: object) -> None:
        self._path = cache_folder() / "kernels" / f"{name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}"

    def read(self) -> bytes | None:
        try:
            entry = self._path.read_bytes()
        except OSError:
            return None
        digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def write(self, content: bytes) -> None:
        """In one step, so that an engine starting beside this one sees all of it or none."""
        draft = self._path.with_suffix(f".{uuid.uuid4().hex}")
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)  # On a full disk, each start would leave another.
