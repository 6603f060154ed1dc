"""Turns control messages into frames, and back.

A frame is a version header and a MessagePack list of (number, message); a reply carries the number
of its request. Two agents speak the same version, or refuse each other.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from pdkv.status import Status
from pdkv.wire.messages import Refusal, Reply, Request, refuse

VERSION = 2
MAX_MESSAGE_BYTES = 16 << 20
_FRAME_BYTES = 1 << 20  # a frame of several messages is cut at this size


class MalformedFrameError(Exception):
    pass


class VersionError(MalformedFrameError):
    pass


# This header never changes its shape, so that any two versions can name each other. Its numbers
# are the newest and the oldest version that the sender speaks.
_HEADER = struct.Struct("!4sHH")
_OURS = _HEADER.pack(b"pdkv", VERSION, VERSION)
_encode = msgspec.msgpack.Encoder().encode
_numbered = msgspec.msgpack.Decoder(list[tuple[int, msgspec.Raw]])


def encode(messages: list[tuple[int, Any]]) -> bytes:
    return _OURS + _encode(messages)


def frames(messages: list[tuple[int, Any]]) -> Iterator[bytes]:
    """The messages in order, in frames that a peer will accept."""
    frame, half = encode(messages), len(messages) // 2
    if len(frame) <= _FRAME_BYTES or not half:
        yield frame
    else:
        yield from frames(messages[:half])
        yield from frames(messages[half:])


class _Decoder:
    """A message that cannot be read becomes a Refusal, and the rest of its frame is kept."""

    def __init__(self, kinds: Any) -> None:
        self._all = msgspec.msgpack.Decoder(list[tuple[int, kinds]])
        self._one = msgspec.msgpack.Decoder(kinds)

    def decode(self, frame: bytes) -> list[Any]:
        if not frame.startswith(_OURS):
            raise _wrong_header(frame)
        body = frame[_HEADER.size :]
        try:
            try:
                return self._all.decode(body)
            except msgspec.ValidationError:
                return [(number, self._message(raw)) for number, raw in _numbered.decode(body)]
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise MalformedFrameError(str(error)) from None

    def _message(self, raw: msgspec.Raw) -> Any:
        try:
            return self._one.decode(raw)
        except msgspec.ValidationError as error:
            return refuse(Status.PARAM_INVALID, f"malformed message: {str(error)[:200]}")


def _wrong_header(frame: bytes) -> MalformedFrameError:
    if len(frame) >= _HEADER.size:
        magic, version, _ = _HEADER.unpack_from(frame)
        if magic == b"pdkv" and version != VERSION:
            return VersionError(
                f"protocol version differs: {version} there, {VERSION} here; "
                "run the same release of pdkv on both sides"
            )
    return MalformedFrameError("not a pdkv frame")


decode_requests: Callable[[bytes], list[tuple[int, Request | Refusal]]] = _Decoder(Request).decode
decode_replies: Callable[[bytes], list[tuple[int, Reply]]] = _Decoder(Reply).decode
