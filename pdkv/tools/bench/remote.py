"""`pdkv bench` on two hosts: the decode role asks the prompt role for caches and tickets."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import msgspec

import pdkv
from pdkv.settings.parse import Address
from pdkv.tools.rig import roles
from pdkv.tools.rig.gauge import Growth
from pdkv.tools.rig.prompt import Host, LocalPrompt
from pdkv.tools.rig.workloads import Side

_ROLES = roles.Roles("pdkv bench --role prompt", "pdkv bench --role decode --peer")


class Open(msgspec.Struct, tag=True):
    side: Side


class Offer(msgspec.Struct, tag=True):
    prompts: list[list[int]]


class WatchMemory(msgspec.Struct, tag=True):
    pass


class ReadMemory(msgspec.Struct, tag=True):
    pass


Request = Open | Offer | WatchMemory | ReadMemory


def serve(settings: pdkv.Settings, host: Host, say: Callable[[str], object]) -> None:
    """Be the prompt role, until a decode role has finished."""
    prompt: LocalPrompt | None = None

    def answer(request: Request) -> object:
        nonlocal prompt
        if isinstance(request, Open):
            processes.close()
            prompt = None
            say(f"Serving {request.side.workload.name!a}")
            prompt = LocalPrompt(processes, request.side, host)
            return prompt.address
        if not prompt:
            raise pdkv.PdkvError("it has no cache open; was it restarted?")
        match request:
            case Offer(prompts):
                return prompt.offer(prompts)
            case WatchMemory():
                prompt.watch_memory()
            case ReadMemory():
                return prompt.memory_growth()
        return None

    with ExitStack() as processes:
        roles.serve(_ROLES, settings, Request, answer, say)


class RemotePrompt:
    """The prompt role, as the decode role sees it. It is told to finish when `stack` ends."""

    def __init__(
        self, stack: ExitStack, peer: Address, settings: pdkv.Settings, wait: float
    ) -> None:
        self.address = ""
        self._ask = roles.RoleClient(stack, _ROLES, peer, settings, wait).ask

    def open(self, side: Side) -> "RemotePrompt":
        self.address = self._ask(Open(side), str)
        return self

    def offer(self, prompts: Sequence[list[int]]) -> list[dict[str, Any]]:
        return list(self._ask(Offer(list(prompts)), list[dict[str, Any]]))

    def watch_memory(self) -> None:
        self._ask(WatchMemory(), None)

    def memory_growth(self) -> Growth | None:
        growth: Growth | None = self._ask(ReadMemory(), Growth | None)
        return growth
