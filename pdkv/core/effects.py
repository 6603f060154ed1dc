"""What the core asks of the driver: messages to send, lines to log, and jobs that may block."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from pdkv.cache.layout import Selection
from pdkv.status import Outcome
from pdkv.wire.messages import RankInfo, Reply, Request


class LinkClusters(Struct):
    """Gives an Outcome for each rank."""

    ranks: Sequence[RankInfo]
    timeout: float


class UnlinkClusters(Struct):
    """By force. Gives an Outcome for each cluster."""

    clusters: Sequence[int]


class DigestTokens(Struct):
    """Gives a Digested, as the request Digest does. One at a time on a copier."""

    selections: list[Selection]
    on_host: bool
    serving: bool  # it is for a reader of ours, and so runs on the copier that gathers


class Zero(Struct):
    """Each selection is either whole entries, or some rows of one."""

    selections: list[Selection]


class TakeBlocks(Struct):
    """Gives up to `count` blocks; or with `reclaim` gives none, and asks the owner for them."""

    pool: Any
    count: int
    reclaim: bool


class FreeBlocks(Struct):
    pool: Any
    blocks: list[int]


class QueryEvents(Struct):
    """Gives an Outcome for each device event, or None for one that has not passed."""

    events: list[Any]


class Resolve(Struct):
    """Gives the `ip:port` of a `host:port`. PARAM_INVALID means that it must not be dialled."""

    name: str


Job = (
    LinkClusters
    | UnlinkClusters
    | DigestTokens
    | Zero
    | TakeBlocks
    | FreeBlocks
    | QueryEvents
    | Resolve
)


class JobResult(Struct):
    outcome: Outcome
    value: Any = None


class Run(Struct):
    """Run the job, and hand its JobResult to `on_result` under this number."""

    number: int
    job: Job


class Send(Struct, gc=False):
    address: str
    number: int
    request: Request


class Answer(Struct, gc=False):
    sender: bytes
    number: int
    reply: Reply


class HangUp(Struct):
    address: str


class Note(Struct):
    """A log line: `level` is "info", "warning" or "error"."""

    level: str
    text: str


Output = Run | Send | Answer | HangUp | Note
