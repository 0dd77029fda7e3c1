"""What the engine's process and its parent say to each other: MessagePack values, each after its length."""

import socket
import struct
from array import array
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import msgspec

from culet.config.engine import EngineConfig
from culet.request import Request, Update, pack_ids
from culet.scheduler.step import Limits


class Message(msgspec.Struct, tag=True, array_like=True, frozen=True):
    """Encoded as its class's name and then its fields."""


class Start(Message, frozen=True):
    config: EngineConfig


class Add(Message, frozen=True):
    request: Request
    siblings: tuple[tuple[int, int], ...] = ()  # The id and seed of each further reply to the same prompt.
    packed_prompt: bytes = b""  # In place of the request's own.

    @staticmethod
    def of(request: Request, siblings: tuple[tuple[int, int], ...]) -> "Add":
        if not isinstance(request.prompt, array):
            return Add(request, siblings)
        return Add(replace(request, prompt=[]), siblings, request.prompt.tobytes())

    def whole_request(self) -> Request:
        return replace(self.request, prompt=pack_ids(self.packed_prompt)) if self.packed_prompt else self.request


class Cancel(Message, frozen=True):
    request_ids: list[int]


class AskStats(Message, frozen=True):
    """Answered with `Stats` between two steps."""


@dataclass(frozen=True, slots=True)
class Setup:
    """What an engine's settings came to once its model was loaded."""

    device: str
    weight_format: str
    draft_method: str | None


class Ready(Message, frozen=True):
    limits: Limits
    vocab_size: int
    setup: Setup


class Stepped(Message, frozen=True):
    updates: list[Update]


class Stats(Message, frozen=True):
    counters: dict[str, int | float]


class Failed(Message, frozen=True):
    """The engine's last message. The reason is written for the user."""

    reason: str


Command = Start | Add | Cancel | AskStats
Report = Ready | Stepped | Stats | Failed

_LENGTH = struct.Struct("<I")
_READ_BYTES, _KEPT_BYTES = 1 << 20, 8 << 20
_encoder = msgspec.msgpack.Encoder()
_Received = TypeVar("_Received")


def frame(message: Message) -> bytearray:
    framed = bytearray(_LENGTH.size)
    _encoder.encode_into(message, framed, _LENGTH.size)
    _LENGTH.pack_into(framed, 0, len(framed) - _LENGTH.size)
    return framed


class FrameReader(Generic[_Received]):
    """Recovers messages from a byte stream that is cut anywhere."""

    def __init__(self, message_type: Any) -> None:
        self._decoder: msgspec.msgpack.Decoder[_Received] = msgspec.msgpack.Decoder(message_type)
        # It keeps its size from one message to the next. Fresh pages for an image cost more than copying it does.
        self._buffer = bytearray()
        self._num_held = 0

    def feed(self, data: bytes | memoryview) -> list[_Received]:
        stop = self._num_held + len(data)
        self._buffer[self._num_held : stop] = data
        return self._decode_up_to(stop)

    def receive(self, connection: socket.socket) -> list[_Received]:
        """As `feed`, with one copy fewer. Raises `ConnectionResetError` once the other end hangs up."""
        self._buffer += bytes(max(self._num_held + _READ_BYTES - len(self._buffer), 0))
        with memoryview(self._buffer) as view:
            count = connection.recv_into(view[self._num_held :])
        if not count:
            raise ConnectionResetError
        return self._decode_up_to(self._num_held + count)

    def _decode_up_to(self, stop: int) -> list[_Received]:
        messages, start = [], 0
        with memoryview(self._buffer) as view:
            while (body := start + _LENGTH.size) <= stop:
                if (end := body + _LENGTH.unpack_from(view, start)[0]) > stop:
                    break
                messages.append(self._decoder.decode(view[body:end]))
                start = end
            self._num_held = stop - start
            if start:
                view[: self._num_held] = view[start:stop]
        del self._buffer[max(self._num_held + _READ_BYTES, _KEPT_BYTES) :]
        return messages
