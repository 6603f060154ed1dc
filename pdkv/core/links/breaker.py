"""Remembers which peers are failing, keeps pulls away from them, and notices when they heal."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.settings import limits
from pdkv.status import Outcome

FIRST_PROBE, SLOWEST_PROBE = 0.5, 8.0
FORGET_AFTER = 120.0  # a peer that was scaled away is not probed for ever


@dataclass
class _Failing:
    incarnation: str
    cause: Outcome
    since: float
    over: Signal[None]
    failures: int = 0
    pause: float = FIRST_PROBE
    probing: bool = False


class Breakers:
    """`probe` tries to link to an address."""

    def __init__(self, runtime: Runtime, probe: Callable[[str], Awaitable[Outcome]]) -> None:
        self._runtime = runtime
        self._probe = probe
        self._failing: dict[str, _Failing] = {}

    def _is_open(self, failing: _Failing) -> bool:
        return failing.failures >= self._runtime.policy.breaker_failures

    @property
    def open(self) -> int:
        return sum(map(self._is_open, self._failing.values()))

    def failing(self) -> dict[str, str]:
        """The peers that have not been reached since they failed."""
        return {
            address: f"{failing.cause.status}: {failing.cause.message}"
            for address, failing in self._failing.items()
            if failing.probing
        }

    def refusal(self, address: str, incarnation: str) -> Outcome | None:
        failing = self._failing.get(address)
        if failing is None or failing.incarnation != incarnation or not self._is_open(failing):
            return None
        status, message = failing.cause
        return Outcome(status, f"the breaker for {address} is open, after: {message}")

    def failed(self, address: str, incarnation: str, cause: Outcome, weight: int) -> None:
        runtime = self._runtime
        failing = self._failing.get(address)
        if failing is None:
            if len(self._failing) >= limits.PEERS:
                self.forget(next(iter(self._failing)))
            failing = _Failing(incarnation, cause, runtime.now, Signal(runtime))
            self._failing[address] = failing
        elif failing.incarnation != incarnation:
            failing.incarnation, failing.failures = incarnation, 0
        was_open = self._is_open(failing)
        failing.cause, failing.since = cause, runtime.now
        failing.failures += weight
        if self._is_open(failing) and not was_open:
            runtime.note("warning", f"the breaker for {address} is open: {cause.message}")
        if not failing.probing:
            failing.probing = True
            runtime.spawn(self._probe_until_healed(address, failing))

    def forget(self, address: str) -> None:
        if failing := self._failing.pop(address, None):
            failing.over.set(None)

    def forget_all(self) -> None:
        for address in list(self._failing):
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
            if (await self._probe(address)).ok:
                # A link proves less than a pull: one more failure opens the breaker again.
                failing.failures = min(failing.failures, runtime.policy.breaker_failures - 1)
                failing.probing = False
                return
