"""Turns control messages into frames, and back.

A frame is a version header and a MessagePack list of (number, message); a reply carries the number
of its request.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Any, get_args

import msgspec
from msgspec import Struct

from pdkv.control.messages import Refusal, Reply, Request, refuse
from pdkv.parse import quoted
from pdkv.status import Status

VERSION = 1
OLDEST_VERSION = 1  # that this release still works with
MAX_MESSAGE_BYTES = 16 << 20
_FRAME_BYTES = 1 << 20  # a frame of several messages is cut at this size


class MalformedFrameError(Exception):
    pass


class VersionError(MalformedFrameError):
    pass


_HEADER = struct.Struct("!4sHH")
_OURS = _HEADER.pack(b"pdkv", VERSION, OLDEST_VERSION)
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


class _Tagged(Struct):
    type: str


class _Decoder:
    """A message that cannot be read becomes a Refusal, and the rest of its frame is kept."""

    def __init__(self, kinds: Any) -> None:
        self._all = msgspec.msgpack.Decoder(list[tuple[int, kinds]])
        self._one = msgspec.msgpack.Decoder(kinds)
        self._tags = {kind.__struct_config__.tag for kind in get_args(kinds)}

    def decode(self, frame: bytes) -> list[Any]:
        if not frame.startswith(_OURS):
            _check_header(frame)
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
            tag = msgspec.msgpack.decode(raw, type=_Tagged).type
            if tag in self._tags:
                return self._one.decode(raw)
        except msgspec.ValidationError as error:
            return refuse(Status.PARAM_INVALID, f"malformed message: {str(error)[:200]}")
        return refuse(Status.FEATURE_NOT_ENABLED, f"this release has no message {quoted(tag)}")


def _check_header(frame: bytes) -> None:
    if len(frame) < _HEADER.size or not frame.startswith(b"pdkv"):
        raise MalformedFrameError("not a pdkv frame")
    _, version, oldest = _HEADER.unpack_from(frame)
    if version < OLDEST_VERSION or oldest > VERSION:
        raise VersionError(
            f"protocol version differs: {version} there, {VERSION} here; "
            "upgrade one release at a time"
        )


decode_requests: Callable[[bytes], list[tuple[int, Request | Refusal]]] = _Decoder(Request).decode
decode_replies: Callable[[bytes], list[tuple[int, Reply]]] = _Decoder(Reply).decode
