"""The outline of a GGUF file on the hub: its header at the start of a sparse file, with holes for the weights.

It reads as the file does, so a model is planned, or refused, for a few megabytes of range requests.
"""

import tempfile
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from culet.config.gguf_file import ROPE_DIVISORS, GgufFile, UnreadableHeaderError, read_part
from culet.errors import CheckpointError
from culet.kernels.runtime.disk import cache_folder

_FIRST_BYTES = 1 << 20
_MAX_HEADER_BYTES = 1 << 27  # Gemma 4's, nearly all of it vocabulary, is a tenth of this.


def fetch_outline(repository: str, revision: str | None, name: str) -> Path:
    """Raises `CheckpointError` for a fault in the file. Any other error says only that no outline can be had."""
    metadata = get_hf_file_metadata(hf_hub_url(repository, name, revision=revision))
    if not (metadata.size and metadata.commit_hash):
        raise OSError("the hub gives no size or commit")
    path = (_folder() / metadata.commit_hash / name).resolve()
    if not is_outline(path):
        raise OSError("the name leads out of the cache")
    if not path.is_file():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as drafts:  # Another process may be at the same work.
            draft = Path(drafts, path.name)
            try:
                _write(draft, hf_hub_url(repository, name, revision=metadata.commit_hash), metadata.size)
            except CheckpointError as error:
                raise CheckpointError(str(error).replace(str(draft), f"{repository}:{name}")) from error
            draft.replace(path)
    return path


def is_outline(path: Path) -> bool:
    return path.is_relative_to(_folder())


def _folder() -> Path:
    return (cache_folder() / "outlines").resolve()


def _write(path: Path, url: str, whole_bytes: int) -> None:
    with path.open("wb") as file:
        if divisors := _copy_header(url, file, whole_bytes).tensors.get(ROPE_DIVISORS):
            _copy(url, file, divisors.start, divisors.start + divisors.num_bytes)
        file.truncate(whole_bytes)


def _copy_header(url: str, file: BinaryIO, whole_bytes: int) -> GgufFile:
    """Nothing states a header's length, so the stretch is doubled until it can be read."""
    start, most = 0, min(whole_bytes, _MAX_HEADER_BYTES)
    while True:
        end = min(2 * start or _FIRST_BYTES, most)
        _copy(url, file, start, end)
        try:
            return read_part(Path(file.name), whole_bytes)
        except UnreadableHeaderError:
            if end == most:
                raise
        start = end


def _copy(url: str, file: BinaryIO, start: int, end: int) -> None:
    headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
    with get_session().stream("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT) as response:
        hf_raise_for_status(response)
        if response.status_code != 206 or len(data := response.read()) != end - start:
            raise OSError("the hub serves no ranges")
    file.seek(start)
    file.write(data)
    file.flush()
