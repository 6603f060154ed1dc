"""What every agent has, whichever parts it is made of: its settings, its life and its health.

An agent's methods run on its caller's threads, where a signal may land at any point. So they take
no lock and change no protocol state. They check their arguments, and post the work to the loop.
"""

import atexit
import contextlib
import importlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, TypeVar
from weakref import WeakSet

from pdkv import errors
from pdkv._version import __version__
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import torch_for
from pdkv.core.node import State
from pdkv.driver import threads
from pdkv.driver.executor import Executor, clear_locals, return_to_device
from pdkv.driver.loop import Loop
from pdkv.driver.resources import naming_refusals
from pdkv.driver.threads import SpanQueue, Worker
from pdkv.pump.library import select_device
from pdkv.settings import futile, limits
from pdkv.settings.parse import invalid, parse_address, parse_seconds
from pdkv.settings.settings import Settings
from pdkv.status import Status
from pdkv.wire.keys import derive
from pdkv.wire.ticket import Ticket, admit, parse_identity


class CallerStreams:
    """Orders pdkv's reads and writes after the work that a caller has queued on its device.

    A device runs a kernel long after Python has launched it. So a call that hands blocks to pdkv
    records an event on the caller's current stream. The core waits for that event, and the caller
    does not.
    """

    def __init__(self, device: str) -> None:
        self.on_a_device = device != "cpu"
        self._device = device
        self._this_thread = threading.local()

    def event(self, name: str, given: object) -> object:
        """The caller's own event, or one for all that it has queued. A CPU queues nothing."""
        if given is not None and not callable(getattr(given, "query", None)):
            raise invalid(name, given, "a recorded device event, or anything else with query()")
        if given is None and self.on_a_device:
            return self.mark()[1]
        return given

    def mark(self) -> tuple[Any, Any]:
        """The current stream, and an event at its end."""
        # On a thread that has set no device, even asking for a stream would open device 0.
        if not hasattr(self._this_thread, "has_device"):
            select_device(self._device)
            self._this_thread.has_device = True
        npu = torch_for(self._device).npu
        stream = npu.current_stream(self._device)
        event = npu.Event()
        event.record(stream)
        return stream, event


def spans() -> ModuleType:
    """agents/spans.py, which imports OpenTelemetry."""
    return importlib.import_module("pdkv.agents.spans")


def tracer() -> Any:
    """The OpenTelemetry tracer of pdkv's spans. Its ids stay unique though `random` is seeded."""
    return spans().tracer()


A = TypeVar("A", bound="AgentBase")

_serving_here: "WeakSet[AgentBase]" = WeakSet()  # the agents whose devices others may read


class AgentBase:
    """Thread-safe, and safe in a signal handler. Close it, or use it in a `with` block."""

    _role: str
    _cache: KVCache | None = None
    _serves = False  # others may read its device
    _pulls = False  # its device reads others

    def _start_on_device(
        self, cache: KVCache, settings: dict[str, Any], *, serves: bool, pulls: bool
    ) -> None:
        if not isinstance(cache, KVCache):
            raise invalid("cache", type(cache), "a pdkv.KVCache")
        self._serves = serves
        self._pulls = pulls

        def start() -> None:
            self._add_parts(cache)
            self._open_device(cache)
            if serves:
                _serving_here.add(self)
            futile.warn_about_cache(
                staging_bytes=self._settings.staging_bytes,
                path=self._settings.path,
                largest_row=max(each.heads * each.width for each in cache._layout.tensors),
                unregistrable=cache._layout.unregistrable,
                pulls=pulls,
            )

        self._start(settings, device=cache.device, then=start)

    def _start_over_ranks(
        self, addresses: Iterable[str], settings: dict[str, Any], *, device: str
    ) -> None:
        def start() -> None:
            self._add_parts(None)
            self._watch_ranks(addresses)

        self._start(settings, device=device, then=start)

    def _add_parts(self, cache: KVCache | None) -> None:
        """Each class that gives an agent methods sets up here what those need."""

    @staticmethod
    def _device_of_this_process() -> str:
        """The library allows a process one instance, so at most one rank here is on a device."""
        for agent in list(_serving_here):
            if agent._forks == threads.forks and agent._cache and agent._cache.device != "cpu":
                return agent._cache.device
        return "cpu"

    def _start(self, settings: dict[str, Any], *, device: str, then: Callable[[], object]) -> None:
        """If this raises, nothing of the agent is left."""
        self._settings = Settings.load(**settings)
        self._ticket_keys = [derive(secret).ticket for secret in self._settings.secret]
        self._streams = CallerStreams(device)
        self._forks = threads.forks
        self._started = False
        # Starting, sleeping, waking and closing have many steps. On a thread of their own they
        # come one at a time, and no signal stops one halfway.
        self._life = Worker(f"pdkv-{self._role}-life", device)
        self._spans = SpanQueue(device)

        def start() -> None:
            self._loop = Loop(self._settings, self._role, device=device)
            self._node = self._loop.node
            self._started = True
            self._node.runtime.stats.version = __version__
            with contextlib.suppress(errors.InvalidArgumentError):  # the file may come later
                self._identity(None)
            atexit.register(self.close)
            then()

        try:
            with naming_refusals():
                self._life.start()
                self._life.call(start)
            if self._cache:
                select_device(self._cache.device)  # on the caller's thread too
        except BaseException:
            closed = self._life.begin(self._close)
            self._life.close()
            if self._life.running:
                closed.wait()
            raise

    def _change(self, change: Callable[[], object]) -> None:
        """Run a step of the agent's life on its thread for those, and wait."""
        self._check_process()
        with naming_refusals():
            self._life.call(change)

    def _open_device(self, cache: KVCache) -> None:
        node, sockets = self._node, self._loop.sockets
        try:
            executor = Executor(cache, self._settings, serves=self._serves, pulls=self._pulls)
        except BaseException as error:
            clear_locals(error)
            return_to_device(cache.device, self._settings.policy.call_timeout)
            raise
        self._cache = cache
        self._loop.executor = executor
        # Exit handlers run in reverse, and the library's own, which finalizes it, must come second.
        atexit.unregister(self.close)
        atexit.register(self.close)

        def start_parts() -> None:
            if self._serves:
                info = executor.rank_info(node.address)
                node.start_rank(info, executor.rank_pump(sockets), executor.library.gate)
            if self._pulls:
                node.start_puller(executor.puller_config(sockets))

        self._loop.ask(start_parts)

    def _close_device(self) -> None:
        if executor := self._loop.executor:
            executor.close()
            if not executor.stuck:
                return_to_device(executor.device, self._settings.policy.call_timeout)

    def _watch_ranks(self, addresses: Iterable[str]) -> None:
        given = self._addresses(addresses)
        if not given:
            raise invalid("addresses", addresses, "the address of each rank")
        ranks = [address for _, address in given]
        status, message = self._loop.call(lambda: self._node.watch_ranks(ranks))
        if status is Status.LINK_FAILED:
            raise errors.LinkError(f"{message}; start every rank first")
        if status is not Status.SUCCESS:
            raise errors.InvalidArgumentError(message, status=status)

    def _addresses(self, addresses: Iterable[str]) -> list[tuple[str, str]]:
        """Each address as given, and as dialled."""
        if isinstance(addresses, str):
            addresses = [addresses]
        if not isinstance(addresses, Iterable):
            raise invalid("addresses", addresses, "a list of 'host:port' strings")
        listed = list(itertools.islice(addresses, limits.PEERS + 1))
        if len(listed) > limits.PEERS:
            raise invalid("addresses", addresses, f"at most {limits.PEERS}, which is the limit")
        pairs = [(given, str(parse_address("an address", given))) for given in listed]
        for _, address in pairs:
            self._settings._check_reach(address)
        return pairs

    @property
    def address(self) -> str:
        """The `host:port` of the control port."""
        return self._node.address

    def check_health(self) -> None:
        """Raise AgentUnhealthyError, AgentSleepingError or AgentDeadError unless KV can flow."""
        health = self._loop.ask(self._node.health)
        if health.reason == "dead":
            raise self._loop.death()
        if health.reason == "sleeping":
            raise errors.AgentSleepingError(
                health.message, reason=health.reason, details=health.details
            )
        if health.reason:
            raise errors.AgentUnhealthyError(
                health.message, reason=health.reason, details=health.details
            )

    def _check_process(self) -> None:
        threads.check_not_forked(self._forks)

    def _identity(self, given: object) -> dict[str, str]:
        """The caller's identity, with the settings' name for the weights if it gives none."""
        identity, settings = parse_identity(given), self._settings
        if "weights" not in identity and (settings.weights or settings.weights_file):
            identity |= parse_identity({"weights": settings.weights_name()})
        if "weights" in identity:
            self._node.runtime.stats.weights = identity["weights"]
        return identity

    def _parent_span(self, trace: object) -> object:
        """The span under which a pull or an offer is traced, or None if it is not.

        A program that has not imported OpenTelemetry has no tracer, so it is never imported here.
        """
        if trace is False:
            return None
        api = sys.modules.get("opentelemetry.trace")
        if api is None or not hasattr(api, "get_current_span"):  # it may be half imported
            span = None
        elif trace is None:
            span = api.get_current_span()
        else:
            span = spans().span_in(trace)
        if span is None and not (trace is None or isinstance(trace, Mapping)):
            raise invalid("trace", type(trace), "a span, a context, trace headers or False")
        if span is None or not span.get_span_context().is_valid:
            return None
        if not self._spans.started:
            self._life.begin(self._spans.start)
        return span.get_span_context()

    def show_weights(self, name: str) -> None:
        """Name the weights in `stats()` now. Otherwise they are the latest request's."""
        self._identity({"weights": name})

    def show_role(self, role: str) -> None:
        """Say in `stats()` how the engine serves now: as "prompt", "decode" or "both".

        It is only a label for operators and routers, and changes nothing that the agent does.
        """
        if role not in ("prompt", "decode", "both"):
            raise invalid("role", role, "'prompt', 'decode' or 'both'")
        self._loop.post(lambda: setattr(self._node, "role", role))

    def _admit(self, ticket: object) -> Ticket:
        """Read a ticket from outside. Raises TicketError if it is malformed, or not trusted."""
        self._check_process()
        return admit(ticket, self._ticket_keys, self._settings.insecure)

    def _check_ready(self) -> None:
        threads.check_not_forked(self._forks)
        if self._node.state is not State.READY:
            self.check_health()

    def _check_alive(self) -> None:
        threads.check_not_forked(self._forks)
        if self._node.state is State.DEAD:
            raise self._loop.death()

    def stats(self) -> dict[str, Any]:
        """Counters and gauges, as JSON values. docs/operations.md describes them."""
        return self._loop.ask(self._node.stats).to_dict()

    def drain(self, timeout: float = 30.0) -> bool:
        """Refuse new work until `wake()`, and wait for the old. True if it ended in time."""
        seconds = parse_seconds("timeout", timeout, zero=True)
        self._check_alive()
        return self._loop.call(lambda: self._node.drain(seconds))

    def sleep(self) -> None:
        """End all work, and free pdkv's own memory. The cache's may then be unmapped."""
        self._change(self._sleep)

    def _sleep(self) -> None:
        self._check_alive()
        self._loop.call(self._node.sleep)
        self._check_alive()
        self._close_device()

    def wake(self) -> None:
        """Take work again. After a sleep, the tensors must be where they were."""
        self._change(self._wake)

    def _wake(self) -> None:
        self._check_alive()
        if self._cache and self._node.state is State.SLEEPING:
            self._open_device(self._cache)
        self._loop.call(self._node.wake)

    def close(self) -> None:
        """End every pull once its writes have stopped, release every offer, and free memory."""
        if self._forks == threads.forks:
            self._change(self._close)

    def _close(self) -> None:
        if not self._started:
            return
        with contextlib.ExitStack() as last:
            last.callback(self._life.close)
            last.callback(atexit.unregister, self.close)
            self._started = False
            last.callback(self._spans.close)
            last.callback(self._close_device)
            try:
                with contextlib.suppress(errors.AgentDeadError):  # its thread has failed
                    self._loop.call(self._node.close)
                self._loop.ask(lambda: None)  # a turn for what was posted before it was dead
            finally:
                self._loop.stop()
                self._cache = None

    def __enter__(self: A) -> A:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.address}, {self._node.state.value}>"
