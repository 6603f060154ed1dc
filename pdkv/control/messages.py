"""Every control message. Only durations cross the wire, and every request may be repeated.

Older releases read these messages, so tags and field names never change, whatever a class or an
attribute is renamed to. A reader ignores fields that it does not know, which is safe only for a
hint. Anything that changes a message's meaning, and any new message, goes only to a peer that has
listed the feature.
"""

from typing import Annotated, Any

from msgspec import Meta, Struct

from pdkv import refusals
from pdkv.cache.layout import Layout, Selection
from pdkv.parse import MAX_NAME, WireAddress
from pdkv.status import OK, Outcome, Status
from pdkv.ticket import Ticket

RANGE_HEARTBEAT = 0.02  # seconds between the Heartbeats of a reader that holds a staging range

# What this release can do and 0.1.0 cannot. Each side lists these to its peers.
PAGES = "pages"  # a rank leases any range of its staging area, which is read as pages
LINK_QUEUE = "link queue"  # a reader understands Attached
DIGESTS = "digests"  # a rank answers Digest
DRAIN = "drain"  # an agent answers Drain
MISMATCHES = "mismatches"  # a desk understands Mismatch
GROUPS = "groups"  # an agent knows caches that are not `Layout.plain`
GROWING = "growing"  # a reader keeps below `Claimed.written`, and a desk answers Find
FEATURES: tuple[str, ...] = (PAGES, LINK_QUEUE, DIGESTS, DRAIN, MISMATCHES, GROUPS, GROWING)

MOVED = "moved"  # a Refusal's cause: the blocks were taken back, but the offer may be made again
OTHER_SECRET = "it refused the handshake; check that both sides have the same secret"

_Name = Annotated[str, Meta(max_length=MAX_NAME)]
_Seconds = Annotated[float, Meta(gt=0, le=1e9)]
_ClusterId = Annotated[int, Meta(ge=0)]
_Count = Annotated[int, Meta(ge=0)]


class RankInfo(Struct, frozen=True):
    """What a reader needs in order to link to one device. `cluster` is new at every start."""

    address: WireAddress
    data_address: WireAddress
    cluster: _ClusterId
    layout: Layout
    slot_bytes: _Count  # 0: no staging
    staging_id: int
    features: tuple[str, ...] = ()
    staging_bytes: _Count = 0  # these two come with PAGES
    page_bytes: _Count = 0


class Health(Struct, frozen=True):
    """`reason` is empty when the agent is ready."""

    reason: str = ""
    message: str = ""
    details: dict[str, Any] = {}


class _Message(Struct, frozen=True, omit_defaults=True):
    pass


class Hello(_Message, frozen=True, tag="Hello"):
    """Who is there? Answered with a Welcome."""


class Inspect(_Message, frozen=True, tag="Inspect"):
    """How are you? Answered with a Report."""


class Drain(_Message, frozen=True, tag="Drain"):
    """To an agent with DRAIN: start or end a drain, if your switch is still at `position`.

    Answered with Draining. With no position, it only asks.
    """

    position: _Name = ""
    on: bool = True


class Mismatch(_Message, frozen=True, tag="Mismatch"):
    """To a desk with MISMATCHES: I cannot read your cache, which only my side can tell."""

    address: WireAddress
    why: _Name


class Reader(Struct, frozen=True, array_like=True):
    """One rank's attempt at an offer. `name` is shared by the ranks; `attempt` is unique."""

    name: _Name
    rank: Annotated[int, Meta(ge=0)]
    world_size: Annotated[int, Meta(ge=1)]
    attempt: _Name


class Claim(_Message, frozen=True, tag="Claim"):
    """To the desk: pin this offer for me. Answered with Claimed, or after a while with NotReady.

    With GROWING, it is answered once more than `beyond` tokens are written; otherwise, all.
    """

    incarnation: str
    offer: str
    reader: Reader
    num_tokens: int
    digest: str
    features: tuple[str, ...] = ()
    identity: dict[_Name, _Name] = {}  # compared where the offer has the same part
    beyond: _Count = 0
    patience: _Seconds = 1.0


class Confirm(_Message, frozen=True, tag="Confirm"):
    """To the desk: has the offer been held without a break? With `release`, I have finished."""

    incarnation: str
    offer: str
    reader: Reader
    release: bool = False
    epoch: _Count = 0  # as Claimed gave it


class Find(_Message, frozen=True, tag="Find"):
    """To a desk with GROWING: which offer has this name? Answered with Found or NotReady."""

    name: _Name
    patience: _Seconds


class Deliver(_Message, frozen=True, tag="Deliver"):
    """To the agent that made an invitation: here is the ticket that you asked for."""

    invitation: _Name
    ticket: Ticket


class Release(_Message, frozen=True, tag="Release"):
    """To the desk: I will read no more of this offer."""

    incarnation: str
    offer: str
    reader: Reader


class Hold(_Message, frozen=True, tag="Hold"):
    """To the desk: this offer's request is still wanted."""

    incarnation: str
    offer: str
    holder: _Name = ""  # the same as in its Discard


class Discard(_Message, frozen=True, tag="Discard"):
    """To the desk: one reader will not come."""

    incarnation: str
    offer: str
    holder: _Name


class Attach(_Message, frozen=True, tag="Attach"):
    """To a rank: I am about to link; drop your half if I fall silent for `silence` seconds."""

    cluster: int
    reader: _ClusterId
    generation: int
    silence: _Seconds
    features: tuple[str, ...] = ()


class Heartbeat(_Message, frozen=True, tag="Heartbeat"):
    """To a rank: are you still this cluster, and still linked to me?"""

    cluster: int
    reader: _ClusterId


class Detach(_Message, frozen=True, tag="Detach"):
    """To a rank: drop your half of this link."""

    cluster: int
    reader: _ClusterId
    generation: int


class Stage(_Message, frozen=True, tag="Stage"):
    """To a rank: gather this into staging, leased for `lease` seconds. Answered with Staged.

    Without `anywhere`, it goes to the start of the area: see Staged.
    """

    cluster: int
    reader: _ClusterId
    selection: Selection
    patience: _Seconds
    lease: _Seconds
    anywhere: bool = False  # needs PAGES
    siblings: Annotated[int, Meta(ge=1)] = 1  # the ranks of my engine that read from you


class Unstage(_Message, frozen=True, tag="Unstage"):
    """To a rank: was this range mine without a break? It is free from now on."""

    cluster: int
    slot: int
    generation: int


class Digest(_Message, frozen=True, tag="Digest"):
    """To a rank with DIGESTS: what is the digest of these tokens? Answered with Digested."""

    cluster: int
    selection: Selection
    patience: _Seconds


class Done(_Message, frozen=True, tag="Done"):
    """Yes."""


class Refusal(_Message, frozen=True, tag="Refusal"):
    code: int
    message: str
    cause: str = ""  # a hint for the metrics, from refusals.py

    @property
    def outcome(self) -> Outcome:
        status = Status(self.code)
        return Outcome(Status.UNKNOWN_ERROR if status is Status.SUCCESS else status, self.message)


class Welcome(_Message, frozen=True, tag="Welcome"):
    """`incarnation` is empty from a rank that has no desk."""

    incarnation: str
    ranks: tuple[RankInfo, ...]
    features: tuple[str, ...] = ()


class Report(_Message, frozen=True, tag="Report"):
    incarnation: str
    health: Health
    stats: dict[str, Any]


class Draining(_Message, frozen=True, tag="Draining"):
    on: bool
    position: _Name


class Found(_Message, frozen=True, tag="Found"):
    ticket: Ticket


class Claimed(_Message, frozen=True, tag="Claimed"):
    """`blocks` is the first group's table. Each preemption starts a new `epoch`."""

    blocks: list[int]
    tables: list[list[int]] = []  # of the other groups
    written: _Count | None = None  # None: all of it
    epoch: _Count = 0
    growing: bool = False
    attachment: bytes = b""


class NotReady(_Message, frozen=True, tag="NotReady"):
    """The KV is still being written. Ask again; if it is `growing`, that may go on for long."""

    growing: bool = False


class Staged(_Message, frozen=True, tag="Staged"):
    """A rank with PAGES always names slot 0, and adds the offset.

    A reader of 0.1.0 looks for a slot by its own slot size, so it is sure to find only slot 0.
    """

    slot: _Count
    generation: int
    offset: _Count = 0
    share: _Count = 0  # the bytes that this reader should hold at most, from now on


class Attached(_Message, frozen=True, tag="Attached"):
    """Yes, and up to `ahead` other readers are linking to this rank."""

    ahead: _Count


class Digested(_Message, frozen=True, tag="Digested"):
    value: bytes


DeskRequest = Claim | Confirm | Release | Hold | Discard
RankRequest = Attach | Heartbeat | Detach | Stage | Unstage | Digest
Request = Hello | Inspect | Drain | Mismatch | Find | Deliver | DeskRequest | RankRequest
Reply = (
    Done
    | Refusal
    | Welcome
    | Report
    | Draining
    | Found
    | Claimed
    | NotReady
    | Staged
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
