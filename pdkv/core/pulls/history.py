"""The pulls that have ended, as an operator sees them: counts, log lines, each peer's pace."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from pdkv.core.links.peers import Peers
from pdkv.core.pulls.result import PullResult
from pdkv.core.runtime import Runtime
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.ticket import Ticket

_PULLS = 32  # the latest of each peer, so that a link that turns slow soon shows it
_PEERS = 256
_FORGET_AFTER = 300.0  # seconds, so that old trouble does not show on a link that has fallen idle
_GONE = (Status.KV_CACHE_NOT_EXIST, Status.PREFIX_NOT_EXIST)
_NO_FAILURE = (Status.SUCCESS, Status.REQUEST_ALREADY_COMPLETED)  # the second is a cancel


class _Pull(Struct, frozen=True, gc=False):
    ended: float
    status: Status
    nbytes: int
    phases: Mapping[str, float]


class History:
    def __init__(self, runtime: Runtime, peers: Peers) -> None:
        self._runtime, self._peers = runtime, peers
        self._latest: dict[str, deque[_Pull]] = {}  # the peer that was used last comes last

    def add(self, request_id: str, ticket: Ticket, result: PullResult, refusal: str) -> None:
        """`refusal` is the cause for which the ticket was refused, if that is known."""
        runtime, phases, ok = self._runtime, result.phases, result.ok
        runtime.counters.add_phases(phases)
        # The time in which the prompt is still being computed is not the transfer's.
        own = dict(phases)
        prefill = own.pop("prefill", 0.0)
        if not ok and (refusal or result.status in _GONE):
            runtime.count_refusal(refusal or refusals.EXPIRED, result.message)
        elif result.nbytes or result.status not in _NO_FAILURE:
            latest = self._latest.pop(ticket.address, None) or deque(maxlen=_PULLS)
            latest.append(_Pull(runtime.now, result.status, result.nbytes, own))
            self._latest[ticket.address] = latest
            if len(self._latest) > _PEERS:
                del self._latest[next(iter(self._latest))]
        if result.seconds - prefill >= runtime.slow_pull:
            spent = ", ".join(f"{name} {seconds:.3f}" for name, seconds in phases.items())
            runtime.note(
                "warning",
                f"{refusals.subject(request_id, ticket.offer)}: slow pull from {ticket.address}: "
                f"{result.status} after {result.seconds:.3f} s and {result.nbytes:,} bytes; "
                f"{spent}",
            )

    def stats(self, open_pulls: Iterable[str]) -> dict[str, dict[str, Any]]:
        """By the peer's address. `open_pulls` has the address of each pull that has not ended."""
        linked, failing = set(self._peers.linked()), self._peers.breakers.failing()
        running, old = Counter(open_pulls), self._runtime.now - _FORGET_AFTER
        used = [address for address, latest in self._latest.items() if latest[-1].ended > old]
        peers = {}
        for address in list(dict.fromkeys([*running, *failing, *used, *sorted(linked)]))[:_PEERS]:
            latest = [pull for pull in self._latest.get(address, ()) if pull.ended > old]
            phases: dict[str, float] = {}
            for pull in latest:
                for name, seconds in pull.phases.items():
                    phases[name] = phases.get(name, 0.0) + seconds
            peers[address] = {
                "linked": address in linked,
                "failure": failing.get(address, ""),
                "open": running[address],
                "pulls": len(latest),
                "failed": sum(pull.status not in _NO_FAILURE for pull in latest),
                "busy": sum(pull.status is Status.LINK_BUSY for pull in latest),
                "bytes": sum(pull.nbytes for pull in latest),
                "phases": phases,
            }
        return peers
