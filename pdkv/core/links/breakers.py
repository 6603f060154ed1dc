"""The peers that fail. Each is probed until it links again, and may have an open breaker.

A breaker opens when several pulls in a row have used up their tries on one peer. It does not keep
new pulls from trying, since the peer may be back, and a refusal would then fail a request for
nothing. It only ends a pull at once if that fails as the others did. The exception is a peer in
quarantine, whose memory is suspect: nothing is read from it until it has linked again.

A peer that is only silent opens no breaker, but shows as failing.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.settings.parse import has_host_name
from pdkv.status import Outcome, Status
from pdkv.wire.ticket import Ticket

FIRST_PROBE, SLOWEST_PROBE = 0.5, 8.0
FORGET_AFTER = 120.0  # a peer that was scaled away is not probed for ever


@dataclass
class _Failing:
    incarnation: str
    cause: Outcome  # the latest
    since: float
    over: Signal[None]
    failures: int = 0  # the pulls in a row that have used up their tries
    status: Status | None = None  # of the last of those
    quarantine: Outcome | None = None
    pause: float = FIRST_PROBE
    probing: bool = False


class Breakers:
    """`probe` tries to link to a peer that is failing, given its address and incarnation."""

    def __init__(self, runtime: Runtime, probe: Callable[[str, str], Awaitable[Outcome]]) -> None:
        self.by_address: dict[str, _Failing] = {}
        self._runtime = runtime
        self._probe = probe

    def _is_open(self, failing: _Failing) -> bool:
        return failing.failures >= self._runtime.policy.breaker_failures

    @property
    def open(self) -> int:
        return sum(map(self._is_open, self.by_address.values()))

    def failing(self) -> dict[str, str]:
        """The peers that have not been reached since they failed."""
        return {
            address: f"{failing.cause.status}: {failing.cause.message}"
            for address, failing in self.by_address.items()
            if failing.probing
        }

    def refusal(self, ticket: Ticket, failure: Outcome | None = None) -> Outcome | None:
        """Why a pull must end now, if it must: before a try, or after one that had this failure."""
        failing = self.by_address.get(ticket.address)
        if failing is None or failing.incarnation != ticket.incarnation:
            return None
        as_before = failure and failure.status is failing.status and self._is_open(failing)
        cause = failure if as_before else failing.quarantine
        if cause is None:
            return None
        message = f"the breaker for {ticket.address} is open, after: {cause.message}"
        return Outcome(cause.status, message)

    def unreachable(self, address: str, incarnation: str, cause: Outcome) -> None:
        """The peer has been lost, or is silent."""
        if has_host_name(address):  # no peer has been found there, so there is none to probe
            return
        runtime = self._runtime
        failing = self.by_address.get(address)
        if failing is None or failing.incarnation != incarnation:
            self.forget(address)
            if len(self.by_address) >= limits.PEERS:
                self.forget(next(iter(self.by_address)))
            failing = _Failing(incarnation, cause, runtime.now, Signal(runtime))
            self.by_address[address] = failing
        failing.cause = cause
        failing.since = runtime.now
        if not failing.probing:
            failing.probing = True
            runtime.spawn(self._probe_until_healed(address, failing))

    def failed(self, ticket: Ticket, cause: Outcome, *, quarantine: bool) -> None:
        """A pull has given up, and the fault is its peer's."""
        runtime = self._runtime
        self.unreachable(ticket.address, ticket.incarnation, cause)
        if (failing := self.by_address.get(ticket.address)) is None:
            return
        was_open = self._is_open(failing)
        failing.status = cause.status
        failing.failures += 1
        if quarantine:
            failing.quarantine = cause
            failing.failures += runtime.policy.breaker_failures
        if self._is_open(failing) and not was_open:
            runtime.note("warning", f"the breaker for {ticket.address} is open: {cause.message}")

    def forget(self, address: str) -> None:
        if failing := self.by_address.pop(address, None):
            failing.over.set(None)

    def forget_all(self) -> None:
        for address in list(self.by_address):
            self.forget(address)

    async def _probe_until_healed(self, address: str, failing: _Failing) -> None:
        runtime = self._runtime
        while True:
            await runtime.wait(failing.over, seconds=failing.pause)
            failing.pause = min(2 * failing.pause, SLOWEST_PROBE)
            if failing.over.done:
                return
            if runtime.now - failing.since > FORGET_AFTER:
                self.forget(address)
                return
            if (await self._probe(address, failing.incarnation)).ok:
                # A link proves less than a pull: one more failure opens the breaker again.
                failing.failures = min(failing.failures, runtime.policy.breaker_failures - 1)
                failing.quarantine = None
                failing.probing = False
                return
