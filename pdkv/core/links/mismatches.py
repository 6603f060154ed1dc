"""The peers that this engine cannot work with. The decode side finds out, and tells the other."""

from pdkv.core.runtime import Runtime
from pdkv.settings.limits import NAME_CHARACTERS
from pdkv.status import Status
from pdkv.wire import refusals
from pdkv.wire.messages import OTHER_SECRET, Mismatch, Refusal, Reply

# In seconds. A peer that is still wanted is greeted again well within this, which renews its entry.
FORGET_AFTER = 30.0
_MOST = 256


class Mismatches:
    """Remembers each for a while, so that health can name it. `address` is this agent's own."""

    def __init__(self, runtime: Runtime, address: str) -> None:
        self._runtime = runtime
        self._address = address
        self._found: dict[str, tuple[float, str]] = {}  # until when, and why; the newest is last

    def current(self) -> dict[str, str]:
        """Why, by the peer's address."""
        now = self._runtime.now
        return {peer: why for peer, (until, why) in self._found.items() if until > now}

    def greeted(self, peer: str, reply: Reply) -> None:
        """A peer has answered a Hello, or failed to. That replaces what was known of it."""
        self._found.pop(peer, None)
        if isinstance(reply, Refusal) and reply.message == OTHER_SECRET:
            self.add(peer, refusals.SIGNATURE, reply.message)
        elif isinstance(reply, Refusal) and reply.code == Status.CACHE_INCOMPATIBLE:
            self.add(peer, refusals.VERSION, reply.message)

    def caches_differ(self, peer: str, why: str) -> None:
        self.add(peer, refusals.OTHER_MODEL, why)
        self._runtime.requests.send(peer, Mismatch(self._address, why[:NAME_CHARACTERS]))

    def add(self, peer: str, cause: str, why: str) -> None:
        runtime = self._runtime
        runtime.stats.refused_links[cause] += 1
        runtime.warn(f"link/{cause}", f"cannot work with {peer} ({cause}): {why}")
        self._found.pop(peer, None)
        self._found[peer] = runtime.now + FORGET_AFTER, why
        if len(self._found) > _MOST:
            del self._found[next(iter(self._found))]
