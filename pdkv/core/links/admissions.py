"""Which hosts may reach a rank's data port now: those that have just proved the secret.

Only one who has the secret can send a request to the control port. A reader sends an Attach or a
Knock before its library dials, and knocks again for as long as that call lasts. The library dials
from the same address as the control connection does, since both take the route to the same host.
"""

from collections.abc import Sequence
from typing import Protocol

from pdkv.core.runtime import Runtime
from pdkv.status import Status
from pdkv.wire.messages import ADMISSION_SECONDS, DONE, Reply, refuse


class Gate(Protocol):
    def admit(self, hosts: Sequence[str], /) -> None:
        """Admit only these hosts from now on. If it raises, nothing has changed."""


class Admissions:
    """Without a gate, every host is always admitted."""

    def __init__(self, runtime: Runtime, gate: Gate | None) -> None:
        self._runtime = runtime
        self._gate = gate
        self._until: dict[str, float] = {}  # by host

    def admit(self, host: str, seconds: float = ADMISSION_SECONDS) -> Reply:
        until = self._runtime.now + seconds
        if host in self._until:
            self._until[host] = max(self._until[host], until)
        elif why := self._let_in([*self._until, host]):
            return refuse(Status.LINK_FAILED, f"its data port cannot admit {host}: {why}")
        else:
            self._until[host] = until
            self._runtime.after(seconds, lambda: self._expire(host))
        return DONE

    def _expire(self, host: str) -> None:
        runtime = self._runtime
        if (left := self._until[host] - runtime.now) > 0:
            runtime.after(left, lambda: self._expire(host))
        elif why := self._let_in([other for other in self._until if other != host]):
            runtime.warn("gate", f"the data port still admits {host}: {why}")
            runtime.after(ADMISSION_SECONDS, lambda: self._expire(host))
        else:
            del self._until[host]

    def _let_in(self, hosts: list[str]) -> str:
        """Set the gate to these hosts. Gives why that failed, or "" if it did not."""
        try:
            if self._gate:
                self._gate.admit(hosts)
        except (OSError, MemoryError) as error:
            return str(error)
        return ""
