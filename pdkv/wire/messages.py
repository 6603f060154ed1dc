"""Every control message, and the frames that carry them.

Only durations cross the wire, and every request may be repeated. A frame is a version header and a
MessagePack list of (number, message), and a reply carries the number of its request. Two agents
speak the same version or refuse each other, so a change to any message needs a new `VERSION`.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from pdkv.cache.layout import Layout, Selection, Tables
from pdkv.settings import limits
from pdkv.settings.parse import WireAddress
from pdkv.status import OK, Outcome, Status
from pdkv.wire import refusals
from pdkv.wire.stats import Stats
from pdkv.wire.ticket import Ticket

MOVED = "moved"  # a Refusal's cause: the blocks were taken back, but the offer may be made again
GIVEN_UP = "given up"  # another: the offering side has cancelled the request
ADMISSION_SECONDS = 3.0  # for which an Attach or a Knock opens a rank's data port to its host
MOST_NEIGHBOURS = 1024
OTHER_SECRET = "it refused the handshake; check that both sides have the same secret"

_Name = Annotated[str, Meta(max_length=limits.NAME_CHARACTERS)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_ClusterId = Annotated[int, Meta(ge=0)]
_Count = Annotated[int, Meta(ge=0)]


class RankInfo(Struct, frozen=True):
    """What a reader needs in order to link to one device. `cluster` is new at every start.

    `transfer_backend` is the library's: "default", "hixl" or "hixl_cs".
    """

    address: WireAddress
    data_address: WireAddress
    cluster: _ClusterId
    layout: Layout
    transfer_backend: _Name
    staging_bytes: _Count  # 0: no staging
    cell_bytes: _Count
    pulls: bool = False  # it reads too, so a failed read of its own may make it drop a link


class Health(Struct, frozen=True):
    """Why an agent is not ready. `reason` is one word, and is empty if the agent is ready."""

    reason: str = ""
    message: str = ""
    details: dict[str, Any] = {}


class _Message(Struct, frozen=True, omit_defaults=True, tag=True, gc=False):
    pass


class Hello(_Message, frozen=True):
    """Who is there? Answered with a Welcome."""


class Locate(_Message, frozen=True):
    """What is your own address? The one that I have dialled may be forwarded. Gives Located."""


class Inspect(_Message, frozen=True):
    """How are you? Answered with Inspected. A scheduler tells its ranks its `engine`'s address."""

    engine: WireAddress | None = None
    has_desk: bool = False


class Introduce(_Message, frozen=True):
    """To an engine: I am your data-parallel sibling, at this address."""

    address: WireAddress


class Drain(_Message, frozen=True):
    """To an agent: start or end a drain, if your drain switch is still at `position`.

    Answered with Draining, which gives the position. With no position, nothing changes.
    """

    position: _Name = ""
    on: bool = True


class Follow(_Message, frozen=True):
    """From the monitor of this `name`: are you in service? Answered with Followed.

    If I have `heard` your latest news, answer only when there is more, or after `patience`.
    """

    name: _Name
    heard: _Name
    patience: _Seconds


class Mismatch(_Message, frozen=True):
    """To the desk: our caches do not match. Only the reader finds that out, so it tells you."""

    address: WireAddress
    why: _Name


class Reader(Struct, frozen=True, array_like=True):
    """One rank's attempt at an offer. `name` is shared by the ranks; `attempt` is unique."""

    name: _Name
    rank: Annotated[int, Meta(ge=0)]
    world_size: Annotated[int, Meta(ge=1)]
    attempt: _Name


class Compare(_Message, frozen=True):
    """To the desk: are these the digests of the offer's first tokens? Answered with Compared.

    There is one for each number of tokens in `ends`, which increase.
    """

    incarnation: str
    offer: str
    ends: Annotated[list[_Count], Meta(max_length=limits.PREFIXES)]
    digests: Annotated[list[_Name], Meta(max_length=limits.PREFIXES)]


class Claim(_Message, frozen=True):
    """To the desk: pin this offer for me. Answered with Claimed, or after a while with NotReady.

    I want its first `num_tokens`, which have this `digest`. Claimed comes once more than `beyond`
    tokens are written. Of each group's table, I have the number of entries that `known` says, as
    they were in `epoch`.
    """

    incarnation: str
    offer: str
    reader: Reader
    num_tokens: int
    digest: str
    identity: dict[_Name, _Name] = {}  # compared where the offer has the same part
    beyond: _Count = 0
    patience: _Seconds = 1.0
    epoch: _Count = 0
    known: list[_Count] = []


class Confirm(_Message, frozen=True):
    """To the desk: has the offer been held without a break? With `release`, I have finished."""

    incarnation: str
    offer: str
    reader: Reader
    release: bool = False
    epoch: _Count = 0  # as Claimed gave it


class Find(_Message, frozen=True):
    """To the desk: which offer has this name? Answered with Found or NotReady."""

    name: _Name
    patience: _Seconds


class Listing(_Message, frozen=True):
    """To the desk that is my front: pass a Find of this name on to me, at `address`."""

    name: _Name
    address: WireAddress


class Deliver(_Message, frozen=True):
    """To the agent that made an invitation: here is the ticket that you asked for."""

    invitation: _Name
    ticket: Ticket


class Release(_Message, frozen=True):
    """To the desk: I will read no more of this offer."""

    incarnation: str
    offer: str
    reader: Reader


class Hold(_Message, frozen=True):
    """To the desk: this offer's request is still wanted."""

    incarnation: str
    offer: str
    holder: _Name  # the same as in its Discard


class Discard(_Message, frozen=True):
    """To the desk: one reader will not come. From a `scheduler`: or else my ranks have come."""

    incarnation: str
    offer: str
    holder: _Name
    scheduler: bool = False


class CheckBlocks(_Message, frozen=True):
    """To the desk of my own engine: I am about to write these blocks. Refuse if any is on offer."""

    blocks: Tables


class Report(_Message, frozen=True):
    """To the desk of my own engine: my caller has this to tell yours."""

    data: Annotated[bytes, Meta(max_length=limits.REPORT_BYTES)]


class Attach(_Message, frozen=True):
    """To a rank: I want to read from you. Forget me if I fall silent for `silence` seconds.

    It admits the reader to the data port, as a Knock does. It is answered with Attached; or with
    NotReady, if the rank is itself dialling the reader.
    """

    cluster: int
    reader: _ClusterId
    generation: int  # higher for each new attempt of this reader
    silence: _Seconds
    link: _Name = ""  # a link between us that I know to be made
    engine: WireAddress | None = None  # the reader's


class Knock(_Message, frozen=True):
    """To a rank, whichever cluster it is by now: my library is about to dial your data port."""


class Heartbeat(_Message, frozen=True):
    """To a rank: are you still this cluster, and have you kept your half of this link?"""

    cluster: int
    reader: _ClusterId
    link: _Name
    confirming: bool = False  # a pull is waiting for the answer


class Detach(_Message, frozen=True):
    """To a rank: I read from you no more. Keep the link only if you read from me over it."""

    cluster: int
    reader: _ClusterId
    generation: int


class Drop(_Message, frozen=True):
    """To a rank, from a `peer` that has read from it: my half of this link is gone. Drop yours."""

    cluster: int
    peer: _ClusterId
    link: _Name


class Digest(_Message, frozen=True):
    """To a rank: what is the digest of these tokens? Answered with Digested.

    With `on_host`, their bytes are copied to the host and hashed there.
    """

    cluster: int
    selections: Annotated[list[Selection], Meta(min_length=1)]
    patience: _Seconds
    on_host: bool = False


class Done(_Message, frozen=True):
    """Yes."""


class Refusal(_Message, frozen=True):
    code: int
    message: str
    cause: str = ""  # for the metrics, from refusals.py

    @property
    def outcome(self) -> Outcome:
        status = Status(self.code)
        return Outcome(Status.UNKNOWN_ERROR if status is Status.SUCCESS else status, self.message)


class Welcome(_Message, frozen=True):
    """The answer to Hello. `incarnation` is that of the agent's desk, or empty if it has none."""

    incarnation: str
    ranks: tuple[RankInfo, ...]
    joins: bool = False  # it is one device, which another agent may take as one of its ranks


class Located(_Message, frozen=True):
    address: WireAddress


class Inspected(_Message, frozen=True):
    """The answer to Inspect. `incarnation` changes when the agent restarts or wakes."""

    incarnation: str
    health: Health
    stats: Stats
    engine: WireAddress | None = None  # if it is a rank, that of its scheduler
    neighbours: Annotated[tuple[WireAddress, ...], Meta(max_length=MOST_NEIGHBOURS)] = ()


class Draining(_Message, frozen=True):
    on: bool
    position: _Name


class Followed(_Message, frozen=True):
    """Each piece of news has a `number` that never comes again, even after a restart."""

    in_service: bool
    number: _Name


class Found(_Message, frozen=True):
    ticket: Ticket


class Compared(_Message, frozen=True):
    """The first `count` digests are right. Only a `divisible` offer is of any use in part."""

    count: _Count
    divisible: bool


class Claimed(_Message, frozen=True):
    """The first `written` tokens may be read. Each preemption starts a new `epoch`.

    In the Claim's own epoch, `tables` has only the entries that follow those which were known.
    """

    tables: Tables
    written: _Count
    epoch: _Count = 0
    growing: bool = False
    attachment: bytes = b""


class NotReady(_Message, frozen=True):
    """The KV is still being written. Ask again; if it is `growing`, that may go on for long."""

    growing: bool = False


class Attached(_Message, frozen=True):
    """Read over the link of this name. Either `dial` it now, or join it, since it exists."""

    link: _Name
    dial: bool
    ahead: _Count = 0  # the other readers that may be linking to this rank


class Digested(_Message, frozen=True):
    """With `on_host`, `uniform` says whether all the selections start with the same bytes."""

    value: bytes
    uniform: bool = False


AgentRequest = Hello | Locate | Inspect | Introduce | Drain | Follow | Mismatch | Deliver
DeskRequest = Compare | Claim | Confirm | Release | Hold | Discard
RankRequest = Attach | Knock | Heartbeat | Detach | Digest
Request = AgentRequest | Find | Listing | CheckBlocks | Report | DeskRequest | RankRequest | Drop
Reply = (
    Done
    | Refusal
    | Welcome
    | Located
    | Inspected
    | Draining
    | Followed
    | Found
    | Compared
    | Claimed
    | NotReady
    | Attached
    | Digested
)

DONE = Done()


def refuse(status: Status, message: str, cause: str = "") -> Refusal:
    return Refusal(int(status), message, cause)


def cause_of(reply: Reply) -> str:
    """Why a desk has refused a Claim; or "", if it has not or does not say."""
    if not isinstance(reply, Refusal):
        return ""
    if reply.code in (Status.REPEAT_REQUEST, Status.REQUEST_ALREADY_COMPLETED):
        return refusals.SPENT
    return reply.cause if reply.cause in refusals.TICKET_CAUSES else ""


def outcome_of(reply: Reply, expected: type[Reply] = Done) -> Outcome:
    if isinstance(reply, expected):
        return OK
    if isinstance(reply, Refusal):
        return reply.outcome
    return Outcome(Status.UNKNOWN_ERROR, f"the peer answered with {type(reply).__name__}")


VERSION = 2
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
