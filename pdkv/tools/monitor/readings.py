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
from dataclasses import dataclass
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

    index: int  # the engine's number in its pool, which SGLang and the metrics call `dp_rank`
    address: Address
    timestamp: float
    health: Health
    stats: Stats | None = None  # None unless the engine has given an answer that can be read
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

    Use it from one thread. It asks each engine on a thread of its own, so none waits for another.
    """

    def __init__(self, settings: Settings, engines: Mapping[int, Address]) -> None:
        for address in engines.values():
            settings._check_reach(str(address))
        self.engines = engines
        self._timeout = settings.policy.call_timeout
        self._client = ControlClient(settings)
        self._threads = ThreadPoolExecutor(len(engines), "pdkv-observer")
        self._asking: dict[int, Future[Reading]] = {}
        self._answered: set[int] = set()  # the engines that have ever given stats
        self._settings = settings
        self._followers: dict[int, Follower] = {}
        self._following: ControlClient | None = None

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

    def close(self) -> None:
        self._client.close()
        if self._following:
            self._following.close()
        self._threads.shutdown(cancel_futures=True)

    def _read(self, index: int) -> Reading:
        address = self.engines[index]
        (reply,) = self._client.ask([str(address)], Inspect())
        if not isinstance(reply, Inspected):
            return self._without_answer(index, outcome_of(reply, Inspected))
        try:
            health, stats = _checked(reply)
        except (ValueError, TypeError, RecursionError) as error:
            return self._unreadable(index, str(error))
        if self._following:
            self._following.catch_up(self._followers[index])
        if health.reason == "dead":
            in_service = bool(self._last_word(index))
        else:
            in_service = health.reason not in RESTING
        self._answered.add(index)
        return Reading(
            index=index,
            address=address,
            timestamp=time.time(),
            health=health,
            stats=stats,
            in_service=in_service,
        )

    def _last_word(self, index: int) -> bool | None:
        """Whether the engine last said that it is in service. None if it has not been heard."""
        return self._followers[index].in_service if self._following else None

    def _unreadable(self, index: int, why: str) -> Reading:
        """Something answers there, so the engine has started, and its trouble is worth an alert."""
        return Reading(
            index=index,
            address=self.engines[index],
            timestamp=time.time(),
            health=Health("incompatible", f"its answer cannot be read: {why}"),
            in_service=True,
        )

    def _without_answer(self, index: int, outcome: Outcome) -> Reading:
        if outcome.status is Status.PARAM_INVALID:  # it stands in for a message that is malformed
            return self._unreadable(index, outcome.message)
        address = self.engines[index]
        in_service = self._last_word(index)
        has_answered = in_service is not None or index in self._answered
        message = outcome.message
        if outcome.status is Status.WAIT_PROC_TIMEOUT:
            reason = "no_answer"
            if self._following and in_service is None:  # it may have frozen before we started
                in_service = connect_error(address, self._timeout / 4) is None
        elif outcome.status is not Status.LINK_FAILED:
            reason = "incompatible"
        elif has_answered and self._is_closed(address):
            reason = "dead"
            message = "it answered before, and now its control port is closed"
        else:
            reason = "unreachable"
        return Reading(
            index=index,
            address=address,
            timestamp=time.time(),
            health=Health(reason, message, {"status": outcome.status.name}),
            in_service=bool(in_service),
        )

    def _is_closed(self, address: Address) -> bool:
        """Whether nothing listens there. A failed link may also mean that the secret differs."""
        return isinstance(connect_error(address, self._timeout), ConnectionRefusedError)


def connect_error(address: Address, timeout: float) -> OSError | None:
    """Why nothing accepts a connection there. The system accepts one even for a frozen process."""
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
