"""A batch's files at HTTP addresses, such as an object store's presigned URLs."""

import hashlib
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
from yarl import URL

from culet.errors import ConfigError

_TIMEOUT = aiohttp.ClientTimeout(sock_connect=60, sock_read=600)


@asynccontextmanager
async def local_input(place: str, folder: Path | None) -> AsyncIterator[Path]:
    if not _is_url(place):
        yield Path(place).expanduser()
        return
    with tempfile.NamedTemporaryFile(dir=folder, prefix="culet-input-") as file:
        async with _transfer("GET", place) as response:
            async for chunk in response.content.iter_any():
                file.write(chunk)
        file.flush()
        yield Path(file.name)


@asynccontextmanager
async def local_output(place: str, folder: Path | None) -> AsyncIterator[Path]:
    """For a URL, the results wait in a file that is named after it, so that a run resumes there too."""
    if not _is_url(place):
        yield Path(place).expanduser()
        return
    path = (folder or Path()) / f"culet-output-{hashlib.sha256(_unsigned(place).encode()).hexdigest()[:16]}.jsonl"
    yield path
    with path.open("rb") as file:
        async with _transfer("PUT", place, file):
            path.unlink()


@asynccontextmanager
async def _transfer(method: str, url: str, data: object = None) -> AsyncIterator[aiohttp.ClientResponse]:
    failure = f"Cannot {method} {_unsigned(url)}"
    try:
        # A signature covers the URL as it is spelled, and the content type if one is sent.
        async with (
            aiohttp.ClientSession(timeout=_TIMEOUT, trust_env=True, skip_auto_headers=["Content-Type"]) as session,
            session.request(method, URL(url, encoded=True), data=data) as response,
        ):
            if response.status >= 300:
                raise ConfigError(f"{failure}: HTTP {response.status} {response.reason}.")
            yield response
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ConfigError(f"{failure}: {type(error).__name__}.") from error  # Its message may quote the signature.


def _is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def _unsigned(url: str) -> str:
    """Without its signature or password."""
    return re.sub("//[^/]*@", "//", url.partition("?")[0], count=1)
