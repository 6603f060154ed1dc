"""Asks agents on their control ports how they are, for the monitor and the doctor."""

from collections.abc import Sequence

from pdkv.core.service import Follower
from pdkv.driver.loop import Loop
from pdkv.driver.resources import naming_refusals
from pdkv.settings.settings import Settings
from pdkv.wire.messages import Reply, Request


class ControlClient:
    """Sends requests from any thread. It opens no port, and keeps its connections open."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        with naming_refusals():
            self._loop = Loop(settings, "visitor", listen=False)

    def ask(self, addresses: Sequence[str], request: Request) -> list[Reply]:
        """Ask every `ip:port` at once. An agent that fails or is silent gives a Refusal."""
        runtime = self._loop.node.runtime
        for address in addresses:
            self._settings._check_reach(address)

        async def ask() -> list[Reply]:
            return await runtime.all_of(runtime.requests.send(at, request) for at in addresses)

        return self._loop.call(ask)

    def follow(self, address: str) -> Follower:
        """From now on, keep track of whether the engine at this `ip:port` is in service."""
        self._settings._check_reach(address)
        runtime = self._loop.node.runtime
        follower = Follower(runtime, address)
        self._loop.ask(lambda: runtime.spawn(follower.follow()))
        return follower

    def catch_up(self, follower: Follower) -> None:
        self._loop.call(follower.catch_up)

    def close(self) -> None:
        self._loop.stop()
