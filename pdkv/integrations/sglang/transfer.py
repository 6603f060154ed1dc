"""What the prefill side and the decode side have in common, of all that SGLang asks of them."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from pdkv.integrations.sglang.retraction import Origin

ABORTED = "Aborted by AbortReq."  # SGLang's own words, by which it knows an abort from a failure
UPDATED = "the weights were updated while the request was in flight; send it again"


@dataclass(frozen=True)
class Prompt:
    """What SGLang knows of a request and tells neither a sender nor a receiver."""

    request_id: str
    tokens: Sequence[int]
    identity: dict[str, str]  # all but the weights
    epoch: int  # of the weights, when the request arrived
    priority: int = 0  # as pdkv takes it: a lower one goes first
    trace: dict[str, str] = field(default_factory=dict)  # headers that name its span, if it has one
    # Gives its row in SGLang's pools of requests, which it has only once it has blocks.
    row: Callable[[], int] = field(kw_only=True)
    # These are for a request that a decode server may retract.
    origin: Origin = field(default_factory=Origin)
    recompute_with: dict[str, Any] = field(default_factory=dict)  # corrections to SGLang's post


class Poll(enum.IntEnum):
    """SGLang's `KVPoll`. The ranks of a server agree on the least of their answers."""

    FAILED = 0
    BOOTSTRAPPING = 1
    WAITING_FOR_INPUT = 2
    TRANSFERRING = 3
    SUCCESS = 4


class TransferError(Exception):
    """Why a transfer failed, with the attributes that SGLang's schedulers read."""

    def __init__(self, reason: str | None) -> None:
        self.is_from_another_rank = reason is None
        self.failure_reason = reason or "the transfer failed on another rank"
        super().__init__(self.failure_reason)


class Side:
    """SGLang's `BaseKVManager`."""

    supports_host_destination = False
    supports_role_switch = True
    # A receiver that has failed writes no more, so its blocks can be freed at once.
    supports_deferred_decode_kv_release = False
    enable_deferred_decode_kv_release = False

    def register_to_bootstrap(self) -> None:
        """There is nothing to register: a reader learns of a server's ranks when it links."""

    def has_parallel_info(self, bootstrap_addr: str) -> bool:
        return True

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        """pdkv's own `verify` does that. SGLang's sum has the rows after the last token too."""
        return False

    def take_over(self) -> None:
        """The server takes this role, at start-up or in a switch. A hook calls this."""
        raise NotImplementedError

    def teardown(self) -> None:
        """The server is idle, and leaves this role. It gets the same object if it comes back."""


class Transfer:
    """One request's sender or receiver, on one rank.

    The router gives both servers the same number for a request, its *room*, which names the offer.
    """

    def __init__(self, room: int | None) -> None:
        self.bootstrap_room = room
        self.name = f"room {room}"
        self._state = Poll.BOOTSTRAPPING
        self._failure: str | None = None

    def open(self, prompt: Prompt) -> None:
        """Take the request's prompt. A hook does this right after SGLang has made the transfer."""
        raise NotImplementedError

    def fail(self, reason: str) -> None:
        """Stop the transfer. If it has failed before, it keeps the first reason."""
        self._failure = self._failure or reason
        self._stop()

    def abort(self) -> None:
        self.fail(ABORTED)

    def failure_exception(self) -> None:
        """Raise the failure. SGLang then frees the blocks, also if only another rank has failed."""
        self.clear()
        raise TransferError(self._failure)

    def clear(self) -> None:
        """After this, the transfer no longer depends on the request's blocks."""
        self._stop()

    def _stop(self) -> None:
        """End the offer or cancel the pull, if there is one."""
        raise NotImplementedError
