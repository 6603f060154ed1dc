"""Every control message. Only durations cross the wire, and every request may be repeated.

A frame is a version header and a MessagePack list of (number, message); a reply carries the number
of its request. Unknown fields are ignored, so a release may add fields that have defaults.
"""

import struct
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdkv.cache.layout import Layout, Selection
from pdkv.config import WireAddress
from pdkv.status import OK, Outcome, Status

VERSION = 1
OLDEST_VERSION = 1  # that this release still works with
MAX_MESSAGE_BYTES = 16 << 20
MAX_NAME = 1024

_Name = Annotated[str, Meta(max_length=MAX_NAME)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_ClusterId = Annotated[int, Meta(ge=0)]


class RankInfo(Struct, frozen=True):
    """What a reader needs in order to link to one device. `cluster` is new at every start."""

    address: WireAddress
    data_address: WireAddress
    cluster: _ClusterId
    layout: Layout
    slot_bytes: Annotated[int, Meta(ge=0)]  # 0: no staging
    staging_id: int


class Health(Struct, frozen=True):
    """`reason` is empty when the agent is ready."""

    reason: str = ""
    message: str = ""
    details: dict[str, Any] = {}


class _Message(Struct, frozen=True, tag=True, omit_defaults=True):
    pass


class Hello(_Message, frozen=True):
    """Who is there? Answered with a Welcome."""


class Inspect(_Message, frozen=True):
    """How are you? Answered with a Report."""


class Reader(Struct, frozen=True, array_like=True):
    """One rank's attempt at an offer. `name` is shared by the ranks; `attempt` is unique."""

    name: _Name
    rank: Annotated[int, Meta(ge=0)]
    world_size: Annotated[int, Meta(ge=1)]
    attempt: _Name


class Claim(_Message, frozen=True):
    """To the desk: pin this offer for me. Answered with Claimed."""

    incarnation: str
    offer: str
    reader: Reader
    num_tokens: int
    digest: str


class Confirm(_Message, frozen=True):
    """To the desk: has the offer been held without a break? With `release`, I have finished."""

    incarnation: str
    offer: str
    reader: Reader
    release: bool = False


class Release(_Message, frozen=True):
    """To the desk: I will read no more of this offer."""

    incarnation: str
    offer: str
    reader: Reader


class Hold(_Message, frozen=True):
    """To the desk: this offer's request is still wanted."""

    incarnation: str
    offer: str


class Discard(_Message, frozen=True):
    """To the desk: one reader will not come."""

    incarnation: str
    offer: str
    holder: _Name


class Attach(_Message, frozen=True):
    """To a rank: I am about to link; drop your half if I fall silent for `silence` seconds."""

    cluster: int
    reader: _ClusterId
    generation: int
    silence: _Seconds


class Heartbeat(_Message, frozen=True):
    """To a rank: are you still this cluster, and still linked to me?"""

    cluster: int
    reader: _ClusterId


class Detach(_Message, frozen=True):
    """To a rank: drop your half of this link."""

    cluster: int
    reader: _ClusterId
    generation: int


class Stage(_Message, frozen=True):
    """To a rank: gather this into a slot, leased for `lease` seconds. Answered with Staged."""

    cluster: int
    reader: _ClusterId
    selection: Selection
    patience: _Seconds
    lease: _Seconds


class Unstage(_Message, frozen=True):
    """To a rank: was this slot mine without a break? It is free from now on."""

    cluster: int
    slot: int
    generation: int


class Done(_Message, frozen=True):
    """Yes."""


class Refusal(_Message, frozen=True):
    code: int
    message: str

    @property
    def outcome(self) -> Outcome:
        status = Status(self.code)
        return Outcome(Status.UNKNOWN_ERROR if status is Status.SUCCESS else status, self.message)


class Welcome(_Message, frozen=True):
    """`incarnation` is empty from a rank that has no desk."""

    incarnation: str
    ranks: tuple[RankInfo, ...]


class Report(_Message, frozen=True):
    incarnation: str
    health: Health
    stats: dict[str, Any]


class Claimed(_Message, frozen=True):
    blocks: list[int]


class NotReady(_Message, frozen=True):
    """The claim stands, but the KV is still being written. Ask again."""


class Staged(_Message, frozen=True):
    slot: int
    generation: int


DeskRequest = Claim | Confirm | Release | Hold | Discard
RankRequest = Attach | Heartbeat | Detach | Stage | Unstage
Request = Hello | Inspect | DeskRequest | RankRequest
Reply = Done | Refusal | Welcome | Report | Claimed | NotReady | Staged

DONE = Done()


def refuse(status: Status, message: str) -> Refusal:
    return Refusal(int(status), message)


def outcome_of(reply: Reply, expected: type[Reply] = Done) -> Outcome:
    if isinstance(reply, expected):
        return OK
    if isinstance(reply, Refusal):
        return reply.outcome
    return Outcome(Status.UNKNOWN_ERROR, f"the peer answered with {type(reply).__name__}")


class MalformedFrameError(Exception):
    pass


class VersionError(MalformedFrameError):
    pass


_HEADER = struct.Struct("!4sHH")
_OURS = _HEADER.pack(b"pdkv", VERSION, OLDEST_VERSION)
_encode = msgspec.msgpack.Encoder().encode
_requests = msgspec.msgpack.Decoder(list[tuple[int, Request]])
_replies = msgspec.msgpack.Decoder(list[tuple[int, Reply]])


def encode(messages: list[tuple[int, Any]]) -> bytes:
    return _OURS + _encode(messages)


def decode_requests(frame: bytes) -> list[tuple[int, Request]]:
    return _decode(_requests, frame)


def decode_replies(frame: bytes) -> list[tuple[int, Reply]]:
    return _decode(_replies, frame)


def _decode(decoder: Any, frame: bytes) -> list[Any]:
    if not frame.startswith(_OURS):
        if len(frame) < _HEADER.size or not frame.startswith(b"pdkv"):
            raise MalformedFrameError("not a pdkv frame")
        _, version, oldest = _HEADER.unpack_from(frame)
        if version < OLDEST_VERSION or oldest > VERSION:
            raise VersionError(
                f"protocol version differs: {version} there, {VERSION} here; "
                "upgrade one release at a time"
            )
    try:
        messages: list[Any] = decoder.decode(frame[_HEADER.size :])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise MalformedFrameError(str(error)) from None
    return messages
