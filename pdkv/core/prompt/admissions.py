"""Which hosts may reach a rank's data port now: those that have just proved the secret.

Any request on the control port is such a proof. A reader makes one that asks for admission before
its library dials, and repeats it for as long as that call lasts. The library dials from the same
address as the control connection does, since both take the route to the same host.
"""

from collections.abc import Sequence
from typing import Protocol

from pdkv.control.messages import ADMISSION_SECONDS, DONE, Reply, refuse
from pdkv.core.runtime.kernel import Timer
from pdkv.core.runtime.runtime import Runtime
from pdkv.status import Status


class Gate(Protocol):
    def admit(self, hosts: Sequence[str], /) -> None:
        """Only these, from now on. If it raises, nothing has changed."""


class Admissions:
    """Without a gate, every host is always admitted."""

    def __init__(self, runtime: Runtime, gate: Gate | None) -> None:
        self._runtime, self._gate = runtime, gate
        self._timers: dict[str, Timer] = {}  # by host

    def admit(self, host: str, seconds: float = ADMISSION_SECONDS) -> Reply:
        if host in self._timers:
            self._timers[host].cancel()
        elif why := self._let_in([*self._timers, host]):
            return refuse(Status.LINK_FAILED, f"its data port cannot admit {host}: {why}")
        self._timers[host] = self._runtime.after(seconds, lambda: self._expire(host))
        return DONE

    def _expire(self, host: str) -> None:
        if why := self._let_in([other for other in self._timers if other != host]):
            self._runtime.warn("gate", f"the data port still admits {host}: {why}")
            self.admit(host)
        else:
            del self._timers[host]

    def _let_in(self, hosts: list[str]) -> str:
        """Gives the cause of a failure."""
        try:
            if self._gate:
                self._gate.admit(hosts)
        except (OSError, MemoryError) as error:
            return str(error)
        return ""
