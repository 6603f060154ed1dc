"""Asks engines for their health and stats. Each gives a Reading, even if it does not answer.

Some things can be told only from several readings, so the Observer remembers which engines have
answered. A closed port means death if the engine has, and otherwise that it may still be starting.
A death is a failure unless the engine was drained first. That may have been between two readings,
so a monitor also follows its engines (core/service.py).
"""

import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec

from pdkv.core.health import is_about_a_peer
from pdkv.core.service import RESTING, Follower
from pdkv.driver.client import ControlClient
from pdkv.settings.parse import Address
from pdkv.settings.settings import Settings
from pdkv.status import Outcome, Status
from pdkv.wire.messages import Health, Inspect, Inspected, outcome_of
from pdkv.wire.stats import Stats

NO_CONNECTION = Health("no_answer", "it neither accepts a connection nor refuses one")


def is_puller(stats: Stats) -> bool:
    """Whether the engine pulls, or holds tickets for ranks that do.

    A role is only a label: a prompt engine may pull too, for the earlier turns of its chats.
    """
    return stats.role in ("decode", "both") or stats.pulls_running is not None


def offers_awaited(stats: Stats) -> int | None:
    """The open offers that a reader is expected for. None if the engine makes no offers."""
    if stats.offers_open is None:
        return None
    return stats.offers_open - (stats.offers_shared or 0)


def cache_tokens(stats: Stats) -> int | None:
    """For how many tokens the engine's cache has room. None if it has no cache."""
    if stats.num_blocks and stats.block_size:
        return stats.num_blocks * stats.block_size
    return None


def pulls_ended(stats: Stats) -> int:
    return sum(stats.pulls.values())


def pulls_cancelled(stats: Stats) -> int:
    """A pull whose ticket was spent has this code too. It is among the refused tickets."""
    return stats.pulls.get(Status.REQUEST_ALREADY_COMPLETED.name, 0)


def pulls_failed(stats: Stats) -> int:
    return pulls_ended(stats) - stats.pulls.get(Status.SUCCESS.name, 0) - pulls_cancelled(stats)


def pulls_open(stats: Stats) -> int | None:
    """None if the engine has no device that pulls."""
    if stats.pulls_running is None:
        return None
    return stats.pulls_running + (stats.pulls_waiting or 0)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What is known of one engine at one moment."""

    index: int = 0  # the engine's number in its pool, which SGLang and the metrics call `dp_rank`
    address: Address
    timestamp: float = field(default_factory=time.time)
    health: Health
    stats: Stats | None = None  # None unless the engine has given an answer that can be read
    incarnation: str = ""
    engine: str | None = None  # if it is a rank, the address of its scheduler
    neighbours: tuple[str, ...] = ()  # the addresses of other engines that it knows of
    # Whether it is meant to serve, so that its trouble is worth an alert. False until it first
    # answers, and from a drain or a sleep until it serves again. Of an engine that is dead or
    # silent, only an Observer that follows it can say so.
    in_service: bool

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
        """The engine's health, as JSON values."""
        return {
            "address": str(self.address),
            "ready": self.ready,
            "reason": self.health.reason or None,
            "message": self.health.message,
            "details": self.health.details,
        }


class Observer:
    """Takes readings of some engines, which are given by their numbers in the pool.

    Use it from one thread. It asks each engine on a thread of its own, so none waits for another,
    and has threads for so many `visits` more.
    """

    def __init__(self, settings: Settings, engines: Mapping[int, Address], visits: int = 0) -> None:
        for address in engines.values():
            settings._check_reach(str(address))
        self.engines = engines
        self._settings = settings
        self._timeout = settings.policy.call_timeout
        self._client = ControlClient(settings)
        self._threads = ThreadPoolExecutor(len(engines) + visits, "pdkv-observer")
        self._asking: dict[int, Future[Reading]] = {}
        self._answered: set[int] = set()  # the engines that have ever given stats
        self._following: ControlClient | None = None
        self._followers: dict[int, Follower] = {}

    def follow(self) -> None:
        """From now on, hear of each engine's drains and sleeps as they happen."""
        # A client of its own, since a question that times out fails all others on its connection.
        self._following = ControlClient(self._settings)
        for index, address in self.engines.items():
            self._followers[index] = self._following.follow(str(address))

    def read(self, index: int) -> "Future[Reading]":
        """Ask one engine. If it is being asked already, share that question.

        So questions do not pile up at an engine that is silent.
        """
        if index not in self._asking or self._asking[index].done():
            self._asking[index] = self._threads.submit(self._read, index)
        return self._asking[index]

    def read_all(self) -> list[Reading]:
        """Ask all the engines at once, and wait for the readings."""
        asked = [self.read(index) for index in self.engines]
        return [each.result() for each in asked]

    def visit(self, address: Address) -> "Future[Reading | None]":
        """Ask an engine from outside the pool. None means that its port is closed."""
        return self._threads.submit(self._visit, address)

    def close(self) -> None:
        self._client.close()
        if self._following:
            self._following.close()
        self._threads.shutdown(cancel_futures=True)

    def _visit(self, address: Address) -> Reading | None:
        if error := _connect_error(address, self._timeout):
            if isinstance(error, ConnectionRefusedError):
                return None
            return Reading(address=address, health=NO_CONNECTION, in_service=False)
        reading = self._ask(address)
        has_just_gone = reading.health.reason == "unreachable" and self._is_closed(address)
        return None if has_just_gone else reading

    def _read(self, index: int) -> Reading:
        """What the engine says now, in the light of what it has said before."""
        reading = replace(self._ask(self.engines[index]), index=index)
        health = reading.health
        if reading.stats:
            self._answered.add(index)
            if self._following:
                self._following.catch_up(self._followers[index])
        if reading.in_service or health.reason in RESTING:
            return reading

        in_service = self._followers[index].in_service if self._following else None
        has_answered = in_service is not None or index in self._answered
        if health.reason == "unreachable" and has_answered and self._is_closed(reading.address):
            message = "it answered before, and now its control port is closed"
            health = Health("dead", message, health.details)
        elif health.reason == "no_answer" and self._following and in_service is None:
            # If something is there, the engine has started, and froze before we could hear of it.
            in_service = _connect_error(reading.address, self._timeout / 4) is None
        return replace(reading, health=health, in_service=bool(in_service))

    def _ask(self, address: Address) -> Reading:
        (reply,) = self._client.ask([str(address)], Inspect())
        if not isinstance(reply, Inspected):
            return _without_answer(address, outcome_of(reply, Inspected))
        try:
            health, stats = _checked(reply)
        except (ValueError, TypeError, RecursionError) as error:
            return _unreadable(address, str(error))
        return Reading(
            address=address,
            health=health,
            stats=stats,
            incarnation=reply.incarnation,
            engine=reply.engine,
            neighbours=reply.neighbours,
            in_service=health.reason not in (*RESTING, "dead"),
        )

    def _is_closed(self, address: Address) -> bool:
        """Whether nothing listens there. A failed link may also mean that the secret differs."""
        return isinstance(_connect_error(address, self._timeout), ConnectionRefusedError)


def _unreadable(address: Address, why: str) -> Reading:
    """Something answers there, so the engine has started, and its trouble is worth an alert."""
    health = Health("incompatible", f"its answer cannot be read: {why}")
    return Reading(address=address, health=health, in_service=True)


def _without_answer(address: Address, outcome: Outcome) -> Reading:
    status, message = outcome
    if status is Status.PARAM_INVALID:  # it stands in for a message that is malformed
        return _unreadable(address, message)
    reasons = {Status.WAIT_PROC_TIMEOUT: "no_answer", Status.LINK_FAILED: "unreachable"}
    health = Health(reasons.get(status, "incompatible"), message, {"status": status.name})
    return Reading(address=address, health=health, in_service=False)


def _connect_error(address: Address, timeout: float) -> OSError | None:
    """Why no connection is made. For a frozen process, the system makes the first thousand."""
    try:
        socket.create_connection(address, timeout).close()
    except OSError as error:
        return error
    return None


def _checked(reply: Inspected) -> tuple[Health, Stats]:
    """An engine's answer, in values that JSON can hold. It raises if the stats make no sense.

    The wire's MessagePack has values that JSON lacks. On the way through JSON, bytes become text,
    and NaN and infinities become null, which `Stats` refuses where it needs a number.
    """
    health = msgspec.json.decode(msgspec.json.encode(reply.health), type=Health)
    stats = msgspec.json.decode(msgspec.json.encode(reply.stats), type=Stats)
    # Every field has a default, so an answer with no stats would pass for an idle engine's.
    if not stats.role:
        raise ValueError("its stats name no role")
    return health, stats
