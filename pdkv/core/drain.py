"""An operator's drain, which comes from outside the engine's process.

It changes only the engine's health, so that routers stop choosing it. Requests that reach the
engine all the same are served: nobody outside can hold them back, and to refuse their KV would
fail them on a decode engine that cannot compute prompts.
"""

from pdkv.core.runtime import Runtime
from pdkv.wire.messages import Drain, Draining, Health

DRAINING = Health(
    "draining", "`pdkv drain` has asked routers to avoid it; it serves what still reaches it"
)


class DrainSwitch:
    """Each position has a name that never comes again, in this process or in its successor.

    A request must name the position that it changes, so a late or repeated one changes nothing.
    """

    def __init__(self, runtime: Runtime, agent: str) -> None:
        self.on = False
        self._runtime, self._agent, self._changes = runtime, agent, 0

    @property
    def _position(self) -> str:
        return f"{self._agent}-{self._changes}"

    def serve(self, request: Drain) -> Draining:
        if request.position == self._position and request.on != self.on:
            self.on = request.on
            self._changes += 1
            self._runtime.note(
                "info", "`pdkv drain` has " + ("begun" if self.on else "been undone")
            )
        return Draining(self.on, self._position)
