"""One side of the checks that run real agents. It lives in a child process.

The other host may ask for some of these methods, so all take and give plain values.
"""

import contextlib
import errno
import time
from collections import Counter
from typing import Any, Literal

from msgspec import Struct

import pdkv
import pdkv.sim
from pdkv import _native
from pdkv.cache.memory import torch_for
from pdkv.pump.datadist import DataDist
from pdkv.pump.gate import remedy_for
from pdkv.pump.library import select_device
from pdkv.settings.parse import Address
from pdkv.tools.doctor import npu
from pdkv.tools.doctor.cache import Contents, Form, KnownCache
from pdkv.tools.doctor.subject import Place
from pdkv.tools.rig.engine import Engine

_PULL_SECONDS = 60.0
_REPLAYS = 1000
_AGENTS = {"prompt": pdkv.PromptAgent, "decode": pdkv.DecodeAgent, "both": pdkv.Agent}

Role = Literal["prompt", "decode", "both"]


class Offer(Struct):
    ticket: dict[str, Any]
    contents: Contents


class DoctorEngine(Engine):
    """An engine with a `KnownCache`. It has one pull at a time."""

    def __init__(self, place: Place) -> None:
        super().__init__(None)
        self._place = place
        self._memory: npu.SleepMemory | None = None
        self._backlog: npu.Backlog | None = None
        self._after: object = None  # the event that offers and pulls wait for, if not the default
        select_device(place.device)

    def hold(self, form: Form) -> None:
        """Allocate and fill a cache. As in an engine, that comes before the agent."""
        with self._memory.pool() if self._memory else contextlib.nullcontext():
            self._known = KnownCache(form, self._place.npu)
        self.refill()

    def refill(self) -> None:
        self._known.fill()

    def start(self, role: Role, path: str = "auto", verify: str = "off") -> str:
        """Start a new agent, and give its address."""
        settings = self._place.settings.for_rank() | {"path": path, "verify": verify}
        if role == "both" and not self._place.npu:
            # Given as a module, the simulator counts as real, and so gets the pin. It would then
            # need a gate too, although its own handshake asks for the secret.
            settings |= {"backend": pdkv.sim, "data_port_fenced": True}
        self.close_agents()
        self.adopt(_AGENTS[role](self._known.cache, **settings))
        return self.address

    def keep_busy(self) -> None:
        self.set_activity("busy")

    # Links

    def time_link(self, address: str) -> float:
        started = time.perf_counter()
        self.link([address])
        return time.perf_counter() - started

    def unlink(self, address: str) -> None:
        for status in self.agent.unlink([address]).values():
            if status is not pdkv.Status.SUCCESS:
                raise pdkv.PdkvError(f"an unlink gave {status}")

    @property
    def _library(self) -> DataDist:
        library: DataDist = self.agent._loop.executor.library
        return library

    def library_engine(self) -> str:
        return self._library.transfer_backend

    def pin_holds(self) -> bool:
        pin = self._library.pin
        return pin is not None and pin.holds

    def data_address(self) -> Address:
        return Address(self._place.settings.host, self._library.port)

    def why_no_gate(self) -> str:
        """Why this agent is meant to have no gate, or "" if it is meant to have one."""
        settings = self._place.settings
        if not settings.secret:
            return "there is no secret"
        if settings.data_port_fenced:
            return "data_port_fenced is set"
        if self._library.gate is None:  # an agent on loopback goes without, and says nothing
            try:
                _native.Gate(*self.data_address()).let_go()
            except OSError as error:
                if error.errno == errno.EPERM:
                    return f"the kernel refuses one; {remedy_for(error)}"
                raise pdkv.PdkvError(f"no gate can be set on the library's port: {error}") from None
        return ""

    # Offers and pulls

    def make_offer(self, blocks: list[int], tokens: int) -> Offer:
        (ticket,) = self.offer([blocks], [tokens], ready=self._after)
        return Offer(ticket, Contents(self._known.seed, blocks, tokens))

    def release_reasons(self) -> list[str]:
        return [each.reason for each in self.released(_PULL_SECONDS)]

    def begin_pull(self, offer: Offer, into: list[int]) -> None:
        self._before = self.stats()
        self._pull = self.agent.pull(
            offer.ticket, into=into, after=self._after, timeout=_PULL_SECONDS
        )

    def wait_for_pull(self) -> None:
        self._pull.result()

    def judge_pull(self, offer: Offer, into: list[int]) -> dict[str, Any]:
        """The report's entry for the pull."""
        result = self._pull.result()
        before, after = self._before, self.stats()
        self.finish_backlog()
        return {
            "status": result.status.name,
            "message": result.message,
            "retries": [f"{each.status}/{each.action}" for each in result.attempts],
            "wrong_bytes": self._known.wrong_bytes(offer.contents, into),
            "bytes": result.nbytes,
            "reads": result.reads,
            "seconds": result.seconds,
            "paths": sorted(Counter(after["waves"]) - Counter(before["waves"])),
            "verified_bytes": after["verified_bytes"] - before["verified_bytes"],
            "verify_mismatches": after["verify_mismatches"] - before["verify_mismatches"],
        }

    # The engine's own work, on an NPU

    def launch_backlog(self) -> None:
        """Launch work that has nothing to do with the cache, so that no pull need wait for it."""
        self._backlog = npu.Backlog(self._place.device)
        self._after = self._backlog.began

    def refill_behind_a_backlog(self) -> None:
        self._backlog = npu.Backlog(self._place.device, self._known.prepare_fill())

    def backlog_runs(self) -> bool:
        return self._backlog is not None and self._backlog.running

    def wait_for_task_queue(self) -> float:
        return self._backlog.wait_for_task_queue() if self._backlog else 0.0

    def finish_backlog(self) -> None:
        if self._backlog:
            torch_for(self._place.device).npu.synchronize(self._place.device)
        self._backlog = None
        self._after = None

    def capture_graph(self) -> None:
        self._graph = npu.Graph(self._place.device)

    def replay_graph(self) -> None:
        """Launch many replays, and do not wait for them."""
        for _ in range(_REPLAYS):
            self._graph.replay()

    def graph_counts_rightly(self) -> bool:
        return self._graph.counts_rightly

    def free_streams(self) -> int | None:
        return npu.free_streams()

    # The engine's memory, on an NPU

    def free_bytes(self) -> int:
        return npu.free_bytes(self._place.device)

    def is_expandable(self) -> bool:
        return npu.is_expandable(self._place.device, self._known.pages[0])

    def churn(self) -> None:
        npu.churn(self._place.device)

    def use_sleep_memory(self) -> str:
        """Put later caches in the memory of sleep mode. Gives why that cannot be done, or ""."""
        try:
            self._memory = npu.SleepMemory(self._place.device)
        except pdkv.PdkvError as error:
            return str(error)
        except Exception as error:  # it imports much of vLLM, which may not suit this host
            return f"vllm-ascend's allocator cannot be loaded: {type(error).__name__}: {error}"
        return ""

    def sleep_and_wake(self) -> int:
        """As the vLLM connector does. Gives the bytes of the cache that the device got back."""
        assert self._memory
        self.agent.sleep()
        freed = self._memory.remap()
        self.refill()
        self.agent.wake()
        return freed
