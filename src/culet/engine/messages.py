"""What the engine's process and its parent say to each other: MessagePack values, each after its length."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

from culet.config.engine import EngineConfig
from culet.config.setup import Setup
from culet.request import Request, Update
from culet.scheduler.step import Limits


class _Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """Encoded as its class's name and then its fields."""


class Start(_Message, frozen=True):
    config: EngineConfig


class Add(_Message, frozen=True):
    requests: list[Request]


class Cancel(_Message, frozen=True):
    request_ids: list[int]


class AskStats(_Message, frozen=True):
    """Answered with `Stats` between two steps."""


class Ready(_Message, frozen=True):
    limits: Limits
    vocab_size: int
    setup: Setup


class Stepped(_Message, frozen=True):
    updates: list[Update]


class Stats(_Message, frozen=True):
    counters: dict[str, int | float]


class Failed(_Message, frozen=True):
    """The engine's last message. The reason is written for the user."""

    reason: str


Command = Start | Add | Cancel | AskStats
Report = Ready | Stepped | Stats | Failed

_LENGTH = struct.Struct("<I")
_encoder = msgspec.msgpack.Encoder()
_Received = TypeVar("_Received")


def frame(message: Command | Report) -> bytes:
    payload = _encoder.encode(message)
    return _LENGTH.pack(len(payload)) + payload


class FrameReader(Generic[_Received]):
    """Recovers messages from a byte stream that is cut anywhere."""

    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[_Received] = msgspec.msgpack.Decoder(message_type)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[_Received]:
        self._buffer += data
        messages = []
        while len(self._buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                break
            messages.append(self._decoder.decode(self._buffer[_LENGTH.size : end]))
            del self._buffer[:end]
        return messages
