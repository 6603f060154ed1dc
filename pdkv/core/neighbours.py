"""The other engines that this agent knows of, by which `pdkv status` finds a fleet.

They are the engines that it reads from, those that read from it, and its data-parallel siblings.
Each is remembered for long after the last contact, since an engine that has frozen loses its links
within seconds, and is then the very one that an operator is looking for.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from pdkv.core.kernel import Signal
from pdkv.core.runtime import Runtime
from pdkv.wire.messages import MOST_NEIGHBOURS, Done, Introduce

_FORGET_AFTER = 3600.0  # seconds
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0  # between introductions


class Neighbours:
    """`address` is this agent's own."""

    def __init__(self, runtime: Runtime, address: str) -> None:
        self.engine = address  # of this agent's engine; for a rank, its scheduler's once known
        self._runtime = runtime
        self._address = address
        self._present: Counter[str] = Counter()
        self._met: dict[str, float] = {}  # when; the latest comes last
        self._sibling = ""

    def meet(self, address: str) -> None:
        self._met.pop(address, None)
        self._met[address] = self._runtime.now
        if len(self._met) > MOST_NEIGHBOURS:
            del self._met[next(iter(self._met))]

    def keep(self, address: str, until: Signal[Any]) -> None:
        """The contact lasts until this signal."""

        def part(_: object) -> None:
            self._present -= Counter([address])
            self.meet(address)

        self._present[address] += 1
        until.then(part)

    def introduce_to(self, sibling: str) -> None:
        """Siblings move no KV between them, so one of two must tell the other that it is there."""
        if sibling != self._sibling:
            self._sibling = sibling
            self._runtime.spawn(self._keep_introducing(sibling))

    async def _keep_introducing(self, sibling: str) -> None:
        """Again and again, since the sibling may start late, or restart."""
        runtime = self._runtime
        pause = _FIRST_PAUSE
        while sibling == self._sibling and not runtime.dead.done:
            if isinstance(await runtime.requests.send(sibling, Introduce(self._address)), Done):
                self.meet(sibling)
            await runtime.wait(runtime.dead, seconds=pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    def addresses(self, of_ranks: Iterable[str]) -> tuple[str, ...]:
        """These, and those that the engine's ranks know. The latest come first."""
        old = self._runtime.now - _FORGET_AFTER
        met = [address for address, when in reversed(self._met.items()) if when > old]
        return tuple(dict.fromkeys([*self._present, *met, *of_ranks]))[:MOST_NEIGHBOURS]
