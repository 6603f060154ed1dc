"""Remembers which peers are failing, keeps pulls away from them, and notices when they heal."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pdkv.core import limits
from pdkv.core.runtime.kernel import Signal
from pdkv.core.runtime.runtime import Context
from pdkv.status import Outcome

FIRST_PROBE, SLOWEST_PROBE = 0.5, 8.0
FORGET_AFTER = 120.0  # a peer that was scaled away is not probed for ever


@dataclass
class _Trouble:
    incarnation: str
    cause: Outcome
    since: float
    over: Signal[None]
    failures: int = 0
    pause: float = FIRST_PROBE
    probing: bool = False


class Breakers:
    """`probe` tries to link to an address."""

    def __init__(self, context: Context, probe: Callable[[str], Awaitable[Outcome]]) -> None:
        self._context = context
        self._probe = probe
        self._troubles: dict[str, _Trouble] = {}

    def _is_open(self, trouble: _Trouble) -> bool:
        return trouble.failures >= self._context.policy.breaker_failures

    @property
    def open(self) -> int:
        return sum(map(self._is_open, self._troubles.values()))

    def failing(self) -> dict[str, str]:
        """The peers that have not been reached since they failed."""
        return {
            address: f"{trouble.cause.status}: {trouble.cause.message}"
            for address, trouble in self._troubles.items()
            if trouble.probing
        }

    def refusal(self, address: str, incarnation: str) -> Outcome | None:
        trouble = self._troubles.get(address)
        if trouble is None or trouble.incarnation != incarnation or not self._is_open(trouble):
            return None
        status, message = trouble.cause
        return Outcome(status, f"the breaker for {address} is open, after: {message}")

    def failed(self, address: str, incarnation: str, cause: Outcome, weight: int) -> None:
        context = self._context
        trouble = self._troubles.get(address)
        if trouble is None:
            if len(self._troubles) >= limits.PEERS:
                self.forget(next(iter(self._troubles)))
            trouble = _Trouble(incarnation, cause, context.now, Signal(context))
            self._troubles[address] = trouble
        elif trouble.incarnation != incarnation:
            trouble.incarnation, trouble.failures = incarnation, 0
        was_open = self._is_open(trouble)
        trouble.cause, trouble.since = cause, context.now
        trouble.failures += weight
        if self._is_open(trouble) and not was_open:
            context.note("warning", f"the breaker for {address} is open: {cause.message}")
        if not trouble.probing:
            trouble.probing = True
            context.spawn(self._nurse(address, trouble))

    def forget(self, address: str) -> None:
        if trouble := self._troubles.pop(address, None):
            trouble.over.set(None)

    def forget_all(self) -> None:
        for address in list(self._troubles):
            self.forget(address)

    async def _nurse(self, address: str, trouble: _Trouble) -> None:
        context = self._context
        while True:
            await context.wait(trouble.over, seconds=trouble.pause)
            trouble.pause = min(2 * trouble.pause, SLOWEST_PROBE)
            if trouble.over.done:
                return
            if context.now - trouble.since > FORGET_AFTER:
                self.forget(address)
                return
            if (await self._probe(address)).ok:
                # A link proves less than a pull: one more failure opens the breaker again.
                trouble.failures = min(trouble.failures, context.policy.breaker_failures - 1)
                trouble.probing = False
                return
