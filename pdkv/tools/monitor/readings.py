"""Asks engines for their health and stats. Each gives a Reading, even if it does not answer."""

import json
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from pdkv.core.health import is_about_a_peer
from pdkv.driver.client import ControlClient
from pdkv.settings.parse import Address, WireAddress
from pdkv.settings.settings import Settings
from pdkv.status import Outcome, Status
from pdkv.tools.monitor.peers import Peer
from pdkv.wire.messages import Health, Inspect, Inspected, outcome_of

_Count = Annotated[int, Meta(ge=0)]
_RESTING = ("draining", "sleeping")


class LastRefusal(Struct, frozen=True):
    seconds_ago: float
    message: str


class Stats(Struct, frozen=True):
    """The part of `stats()` that the tools show. None: an engine of this role has no such thing."""

    role: str
    offers: _Count
    released: dict[str, _Count]
    late_messages: _Count
    reaped_peers: _Count
    pulls: dict[str, _Count]
    decisions: dict[str, _Count]
    waves: dict[str, _Count]
    loaded_tokens: _Count
    skipped_tokens: _Count
    recomputed_tokens: _Count
    bytes: _Count
    reads: _Count
    pull_seconds: float
    pull_latency: dict[str, _Count]
    holds: _Count
    num_blocks: _Count | None = None
    block_size: _Count | None = None
    links: _Count | None = None
    open_breakers: _Count | None = None
    offers_open: _Count | None = None
    offered_tokens: _Count | None = None
    claims_open: _Count | None = None
    names_awaited: _Count | None = None
    pulls_running: _Count | None = None
    pulls_waiting: _Count | None = None
    pulling_tokens: _Count | None = None
    staging_bytes: _Count | None = None
    staging_bytes_used: _Count | None = None
    verified_bytes: _Count | None = None
    verify_mismatches: _Count | None = None
    version: str = "unknown"
    weights: str | None = None
    phase_seconds: dict[str, float] = {}
    phase_latency: dict[str, dict[str, _Count]] = {}
    refused_tickets: dict[str, _Count] = {}
    last_refusals: dict[str, LastRefusal] = {}
    refused_links: dict[str, _Count] = {}
    peers: dict[WireAddress, Peer] = {}

    @property
    def cache_tokens(self) -> int | None:
        return self.num_blocks * self.block_size if self.num_blocks and self.block_size else None

    @property
    def pulls_ended(self) -> int:
        return sum(self.pulls.values())

    @property
    def pulls_open(self) -> int | None:
        if self.pulls_running is None:
            return None
        return self.pulls_running + (self.pulls_waiting or 0)


class Pace(NamedTuple):
    """The mean of the pulls that ended between the last two readings that differed."""

    seconds: float
    bytes_per_second: float


@dataclass(frozen=True)
class Reading:
    """`stats` is None unless the engine answered. `reported` is all of its stats, as JSON."""

    rank: int
    address: Address
    timestamp: float
    health: Health
    stats: Stats | None = None
    reported: dict[str, Any] | None = None
    pace: Pace | None = None
    in_service: bool = False  # it has answered, and was not draining or asleep when last alive

    @property
    def ready(self) -> bool:
        return not self.health.reason

    @property
    def routable(self) -> bool:
        """Whether it should get requests, whatever may be wrong with its peers."""
        return self.ready or is_about_a_peer(self.health)

    @property
    def live(self) -> bool:
        """False if only a restart will help: the agent is dead, or one of its ranks is."""
        return self.health.reason != "dead" and not self.health.details.get("dead")

    def verdict(self) -> dict[str, Any]:
        return {
            "address": str(self.address),
            "ready": self.ready,
            "reason": self.health.reason or None,
            "message": self.health.message,
            "details": self.health.details,
        }


class Observer:
    """For one thread. Each engine is asked on a thread of its own, so none waits for another."""

    def __init__(self, settings: Settings, engines: Mapping[int, Address]) -> None:
        for address in engines.values():
            settings._check_reach(str(address))
        self.engines = engines
        self._timeout = settings.policy.call_timeout
        self._client = ControlClient(settings)
        self._threads = ThreadPoolExecutor(len(engines), "pdkv-observer")
        self._asking: dict[int, Future[Reading]] = {}
        self._answered: dict[int, Reading] = {}  # the latest that had stats

    def read(self, rank: int) -> "Future[Reading]":
        """Callers share an open request, so requests do not pile up at a silent engine."""
        if rank not in self._asking or self._asking[rank].done():
            self._asking[rank] = self._threads.submit(self._read, rank)
        return self._asking[rank]

    def _read(self, rank: int) -> Reading:
        address, before = self.engines[rank], self._answered.get(rank)
        (reply,) = self._client.ask([str(address)], Inspect())
        served = bool(before and before.in_service)
        if not isinstance(reply, Inspected):
            health = self._explain(address, outcome_of(reply, Inspected), seen=before is not None)
            return Reading(rank, address, time.time(), health, in_service=served)
        try:
            # MessagePack has values that JSON lacks, such as bytes and NaN.
            details, reported = json.loads(
                msgspec.json.encode([reply.health.details, reply.stats.to_dict()])
            )
            stats = msgspec.convert(reported, Stats)
        except (msgspec.ValidationError, TypeError, RecursionError) as error:
            health = Health("incompatible", f"its report cannot be read: {error}")
            return Reading(rank, address, time.time(), health, in_service=True)
        health = msgspec.structs.replace(reply.health, details=details)
        # An engine that was drained, and is now closing, has not failed.
        serves = served if before and health.reason == "dead" else health.reason not in _RESTING
        pace = _pace(stats, before)
        reading = Reading(rank, address, time.time(), health, stats, reported, pace, serves)
        self._answered[rank] = reading
        return reading

    def _explain(self, address: Address, outcome: Outcome, *, seen: bool) -> Health:
        details = {"status": outcome.status.name}
        if outcome.status is Status.WAIT_PROC_TIMEOUT:
            return Health("no_answer", outcome.message, details)
        if outcome.status is not Status.LINK_FAILED:
            return Health("incompatible", outcome.message, details)
        if seen and self._is_closed(address):  # one that was never seen may be starting
            return Health("dead", "it answered before, and now its control port is closed", details)
        return Health("unreachable", outcome.message, details)

    def _is_closed(self, address: Address) -> bool:
        try:
            socket.create_connection(address, self._timeout).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False

    def close(self) -> None:
        self._client.close()
        self._threads.shutdown(cancel_futures=True)


def _pace(stats: Stats, before: Reading | None) -> Pace | None:
    pulls, seconds, nbytes = stats.pulls_ended, stats.pull_seconds, stats.bytes
    if before and (old := before.stats):
        if (pulls, seconds) == (old.pulls_ended, old.pull_seconds):
            return before.pace
        if pulls > old.pulls_ended and seconds >= old.pull_seconds and nbytes >= old.bytes:
            pulls -= old.pulls_ended  # otherwise it has restarted, and counts from zero
            seconds -= old.pull_seconds
            nbytes -= old.bytes
    return Pace(seconds / pulls, nbytes / seconds) if pulls and seconds > 0 else None
