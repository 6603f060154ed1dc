"""The addresses of the host names in readers' OfferNames.

A lookup may take seconds, or never return. So each is a job, which all who want that name share,
and only they wait for it. Every pull asks again, since a name's address changes when its server is
replaced. If the name server is slow or down, the last answer serves.

The router looks the name up for itself, and may hear of a change earlier or later than we do. So a
name's former addresses are remembered for a while, and an offer is sought at those too.
"""

from dataclasses import dataclass, field
from typing import Any

from pdkv.core.effects import JobResult, Resolve
from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import OK, Outcome, Status

BRIEFLY = 0.05  # seconds to wait for a new answer, where the last one is likely to be right
_ADDRESSES = 4  # that are remembered for one name


@dataclass
class _Host:
    seen: dict[str, float] = field(default_factory=dict)  # when each address was last the answer
    lookup: Signal[None] | None = None  # while one is running
    asked: float = 0.0  # when the latest began
    outcome: Outcome = OK  # of the latest that has ended


class Hosts:
    """A name here is `host:port`, and an address is `ip:port`."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._hosts: dict[str, _Host] = {}  # the one that was used last comes last
        self._lookups = 0

    async def look_up(
        self, name: str, unless: Signal[Any], *, patience: float, fresh_for: float = 0.0
    ) -> list[str] | Outcome:
        """Its addresses, the latest first.

        If any is known, the lookup is awaited only until it has run for `patience` seconds. An
        answer that was asked for within the last `fresh_for` seconds is not asked for again.
        """
        runtime = self._runtime
        host = self._hosts.pop(name, _Host())
        self._hosts[name] = host
        if len(self._hosts) > limits.PEERS:
            del self._hosts[next(iter(self._hosts))]
        if not host.lookup and not (host.seen and runtime.now - host.asked < fresh_for):
            self._start_lookup(name, host)
        if host.lookup:
            left = max(0.0, host.asked + patience - runtime.now) if host.seen else None
            await runtime.wait(host.lookup, unless, seconds=left)
        if not host.seen:
            unanswered = Outcome(Status.WAIT_PROC_TIMEOUT, "the name server has not answered")
            return unanswered if host.lookup else host.outcome
        latest, *former = reversed(host.seen)
        since = runtime.now - runtime.policy.name_timeout
        return [latest, *(address for address in former if host.seen[address] > since)]

    def _start_lookup(self, name: str, host: _Host) -> None:
        if self._lookups >= limits.LOOKUPS:
            cause = f"{limits.LOOKUPS} lookups of host names are running, which is the limit"
            host.outcome = Outcome(Status.LINK_BUSY, cause)
            return
        self._lookups += 1
        host.asked = self._runtime.now
        host.lookup = self._runtime.spawn(self._note(host, self._runtime.jobs.start(Resolve(name))))

    async def _note(self, host: _Host, job: Signal[JobResult]) -> None:
        result = await job
        self._lookups -= 1
        host.lookup = None
        host.outcome = result.outcome
        if result.outcome.status is Status.PARAM_INVALID:  # it now names what must not be dialled
            host.seen.clear()
        elif result.outcome.ok:
            now = self._runtime.now
            if host.seen:  # we took it for the name's address until now
                host.seen[next(reversed(host.seen))] = now
            host.seen.pop(result.value, None)
            host.seen[result.value] = now
            if len(host.seen) > _ADDRESSES:
                del host.seen[next(iter(host.seen))]
