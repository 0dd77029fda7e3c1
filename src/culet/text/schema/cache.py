"""Remembers what was made of recent schemas and grammars, since an agent sends the same ones with every turn."""

import functools
import hashlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar, TypeVarTuple

import msgspec

_MAX_ENTRIES = 32
_MAX_RESULT_BYTES = 1 << 20

# Which API key sent the current request. Keys share no entry, or timing would tell one what another had sent.
current_tenant: ContextVar[int | None] = ContextVar("current_tenant", default=None)

_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")


def cached_as_json(function: Callable[[*_Args], _Result]) -> Callable[[*_Args], _Result]:
    """For a pure function of JSON values that returns one. Each caller gets a copy of its own."""
    slot_for: Callable[[bytes], list[bytes]] = functools.lru_cache(_MAX_ENTRIES)(lambda digest: [])

    def cached(*args: *_Args) -> _Result:
        try:
            slot = slot_for(hashlib.sha256(msgspec.json.encode((current_tenant.get(), args))).digest())
        except (TypeError, ValueError, RecursionError):
            return function(*args)
        result: _Result = msgspec.json.decode(slot[0]) if slot else function(*args)
        if not slot and len(encoded := msgspec.json.encode(result)) <= _MAX_RESULT_BYTES:
            slot[:] = [encoded]
        return result

    return cached
