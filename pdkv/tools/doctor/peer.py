"""Checks the way from this host to a peer, in the order in which a decode agent would travel it.

The steps are the control port, the secret, the version, the peer's health, each rank's ports, and a
real link to each rank. A failure that would make the later steps fail too ends the check, so the
user sees the first cause and its fix.
"""

import contextlib
import socket
import time
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any

from pdkv.cache.kv_cache import KVCache
from pdkv.core.effects import JobResult, LinkClusters, UnlinkClusters
from pdkv.driver.client import ControlClient
from pdkv.driver.executor import Executor
from pdkv.driver.threads import Worker
from pdkv.errors import PdkvError
from pdkv.plan.checks import IncompatibleError, check_transfer_backends
from pdkv.plan.cost import loss
from pdkv.pump.datadist import outcome_of_error
from pdkv.settings.parse import Address, parse_address
from pdkv.settings.settings import Settings
from pdkv.status import OK, Outcome, Status
from pdkv.tools.doctor.findings import Finding
from pdkv.wire import messages
from pdkv.wire.messages import Attach, Detach, Hello, Inspect, Inspected, Knock, RankInfo, Welcome

_ZEROMQ_GREETING = b"\xff"
_TYPICAL_READ = 32 << 10
_GENERATION = 1  # of an attempt to link; the doctor makes only one for each rank
# The library needs some cache to start. A link does not need it to match the peer's.
_ANY_SHAPE: dict[str, Any] = {
    "layers": 1, "num_blocks": 64, "block_size": 128, "kv_heads": 1, "head_dim": 128,
}  # fmt: skip
_FROZEN = "its process is stopped or overloaded; look at it on its host, or raise --timeout"
_HEALTH_FIXES = {
    "draining": "call wake() on it when it should take work again",
    "sleeping": "call wake() on it",
    "dead": "restart that engine",
    "stuck_worker": "run the doctor on that host, and restart the engine if the call never returns",
    "rank_missing": "restart the rank that is named",
    "peer_frozen": "resume or kill the prompt rank that is named",
    "link_stuck": "restart the prompt engine that is named on another port, or restart this engine",
    "no_peer_reachable": "on that host, run the doctor with the address of its prompt engine",
}
_LINK_FIXES = {
    "sim": "the peer must use the simulator too (for an Ascend peer, give --devices npu:N), and "
    "PDKV_SIM_TRANSPORT must be unset or possible",
    "npu": "check that the two devices reach each other (hccn_tool -i N -ping -g address IP), "
    "that their TLS switches agree (hccn_tool -i N -tls -g), that both ends have the same "
    "backend_options, and that no engine is using this NPU",
}

# Yields findings, and returns whether the later steps are worth taking.
Steps = Generator[Finding, None, bool]


def check_peer(address: Address, settings: Settings, device: str) -> Iterator[Finding]:
    with contextlib.closing(ControlClient(settings)) as client:
        peer = _Peer(settings, client)
        if not (yield from peer.control_port(address)):
            return
        (welcome,) = client.ask([str(address)], Hello())
        if not isinstance(welcome, Welcome):
            why = messages.outcome_of(welcome, Welcome).message
            yield Finding("FAIL", "data ports", f"it names none: {why}", "mend its health first")
        elif not welcome.ranks:
            found = "a decode engine has none; run the doctor there, with a prompt engine's address"
            yield Finding("skip", "data ports", found)
        else:
            reached = []
            for rank in welcome.ranks:
                reached.append((yield from peer.data_port(rank)))
            if all(reached):
                yield from peer.links(welcome.ranks, device)


class _Peer:
    def __init__(self, settings: Settings, client: ControlClient) -> None:
        self._settings = settings
        self._client = client
        self._timeout = settings.policy.call_timeout

    def control_port(self, address: Address) -> Steps:
        if fault := self._greeting(address):
            yield fault
            return False
        (answer,) = self._client.ask([str(address)], Inspect())
        status, message = messages.outcome_of(answer, Inspected)
        if status is Status.WAIT_PROC_TIMEOUT:
            yield Finding("FAIL", "control port", f"it connects, but gives {message}", _FROZEN)
            return False
        yield Finding("ok", "control port", f"{address} answers")
        secret = self._settings.secret
        if status is Status.LINK_FAILED:
            found = "it has another secret, or none" if secret else "it wants one, and none is set"
            fix = "give both sides the same, in PDKV_SECRET, PDKV_SECRET_FILE or --secret-file"
            yield Finding("FAIL", "secret", found, fix)
            return False
        yield Finding("ok", "secret", "it is accepted" if secret else "neither side has one")
        if not isinstance(answer, Inspected):
            yield Finding("FAIL", "version", message, "run the same release of pdkv on both sides")
            return False
        yield Finding("ok", "version", f"it speaks protocol {messages.VERSION}")
        health = answer.health
        if health.reason:
            fix = _HEALTH_FIXES.get(health.reason, "see its log")
            yield Finding("FAIL", "health", f"{health.reason}: {health.message}", fix)
        else:
            yield Finding("ok", "health", f"ready, with the role {answer.stats.role!r}")
        return health.reason not in ("sleeping", "dead", "rank_missing")

    def _greeting(self, address: Address) -> Finding | None:
        """The fault, if `address` is not a control port.

        ZeroMQ sends its greeting before any secret is asked for, so this works without the secret.
        """
        try:
            connection = socket.create_connection(address, self._timeout)
        except OSError as error:
            return _unreached("control port", address, error, "its listen= setting")
        other = "give the address in its listen= setting, not a data port or an HTTP port"
        try:
            with connection:
                first = connection.recv(1)
        except TimeoutError:
            found = f"{address} connects, but says nothing in {self._timeout:g} s"
            return Finding("FAIL", "control port", found, f"{_FROZEN}; or {other}")
        except OSError:
            first = b""
        if first != _ZEROMQ_GREETING:
            return Finding("FAIL", "control port", f"{address} is some other service", other)
        return None

    def data_port(self, rank: RankInfo) -> Steps:
        """Connect to a rank's control port, and then to the library's port beside it."""
        for name, text in (("control", rank.address), ("data", rank.data_address)):
            check = f"rank {rank.layout.rank} {name} port"
            try:
                address = parse_address("its address", text)
                self._settings._check_reach(str(address))
                if name == "data":  # its gate drops our packets until we have knocked
                    self._client.ask([rank.address], Knock())
                # Closed at once: a few idle connections to the library's port stop all linking.
                socket.create_connection(address, self._timeout).close()
            except PdkvError as error:
                yield Finding("FAIL", check, str(error), "correct its advertise= setting")
                return False
            except OSError as error:
                yield _unreached(check, address, error, "its advertise= and ports= settings")
                return False
        yield Finding("ok", check, f"{address} accepts connections; {_describe(rank)}")
        return True

    def links(self, ranks: tuple[RankInfo, ...], device: str) -> Iterator[Finding]:
        """Link to each rank, and time reads of the memory that it keeps for probes, not its KV."""
        try:
            cache = KVCache.allocate(**_ANY_SHAPE, device=None if device == "cpu" else device)
            ours = Executor(cache, self._settings, serves=False, pulls=True)
        except (PdkvError, RuntimeError) as error:
            fix = "mend this host's faults, or name a free NPU with --devices"
            yield Finding("FAIL", "link", f"this host cannot start the library: {error}", fix)
            return
        workers = Worker("pdkv-doctor")
        workers.start()
        with contextlib.closing(ours):
            for rank in ranks:
                check = f"rank {rank.layout.rank} link"
                status, message = self._link(ours, workers, rank)
                if status is Status.SUCCESS:
                    label = " (simulated)" if device == "cpu" else ""
                    yield Finding("ok", check, message + label)
                else:
                    fix = _LINK_FIXES["sim" if device == "cpu" else "npu"]
                    if status is Status.CACHE_INCOMPATIBLE:
                        fix = "give both sides the same backend_options"
                    yield Finding("FAIL", check, f"{status}: {message}", fix)
                    break
        workers.close()

    def _link(self, ours: Executor, workers: Worker, rank: RankInfo) -> Outcome:
        """Link, read and unlink as a decode agent does, so that the rank keeps nothing of us."""
        policy = self._settings.policy
        patience = policy._link_seconds + self._timeout
        running = futures.Future[JobResult]()
        library = ours.library

        def run(call: Callable[[], JobResult]) -> JobResult:
            """Run a blocking call on the worker, and keep knocking so that the gate stays open."""
            nonlocal running
            result = futures.Future[JobResult]()
            running = result
            workers.submit(lambda: result.set_result(call()))
            deadline = time.monotonic() + patience
            while (left := deadline - time.monotonic()) > 0:
                if futures.wait([result], min(left, messages.ADMISSION_SECONDS / 3)).done:
                    return result.result()
                self._client.ask([rank.address], Knock())
            return JobResult(Outcome(Status.TIMEOUT, f"the library is silent after {patience:g} s"))

        def measure() -> JobResult:
            assert library.staging
            try:
                return JobResult(OK, library.staging.measure(rank.cluster, self._timeout))
            except Exception as error:
                return JobResult(outcome_of_error(error))

        try:
            check_transfer_backends(library.transfer_backend, [rank])
        except IncompatibleError as error:
            return Outcome(Status.CACHE_INCOMPATIBLE, str(error))
        attach = Attach(rank.cluster, ours.cluster, _GENERATION, silence=3 * patience)
        (attached,) = self._client.ask([rank.address], attach)
        outcome = messages.outcome_of(attached, messages.Attached)
        if not outcome.ok:
            return outcome
        try:
            started = time.perf_counter()
            linked = run(lambda: ours.run(LinkClusters([rank], policy._link_seconds)))
            outcome = linked.value[0] if linked.outcome.ok else linked.outcome
            if not outcome.ok:
                return outcome
            found = f"linked in {(time.perf_counter() - started) * 1000:.1f} ms"
            if not (rank.staging_bytes and library.staging):
                return Outcome(Status.SUCCESS, f"{found}; with no staging there is nothing to read")
            measured = run(measure)
            if not measured.outcome.ok:
                status, message = measured.outcome
                return Outcome(status, f"{found}, but a read failed: {message}")
            if not measured.value.curve:
                return Outcome(Status.SUCCESS, f"{found} and read, too slowly to time small reads")
            lost = loss(measured.value.curve, _TYPICAL_READ) * 1e6
            found += f" and read; each read of {_TYPICAL_READ >> 10} KiB loses {lost:.1f} µs"
            return Outcome(Status.SUCCESS, found)
        finally:
            if running.done():  # otherwise the unlink would wait behind the stuck call
                self._client.ask([rank.address], Knock())
                run(lambda: ours.run(UnlinkClusters([rank.cluster])))
            self._client.ask([rank.address], Detach(rank.cluster, ours.cluster, _GENERATION))


def _unreached(check: str, address: Address, error: OSError, settings: str) -> Finding:
    if isinstance(error, ConnectionRefusedError):
        fix = f"start the engine; check {settings}, and that no firewall rejects the port"
        return Finding("FAIL", check, f"nothing listens at {address}", fix)
    fix = f"check the route to {address.host}, {settings}, and the firewall for port {address.port}"
    return Finding("FAIL", check, f"{address} cannot be reached: {error}", fix)


def _describe(rank: RankInfo) -> str:
    layout = rank.layout
    layers = len({tensor.layer for tensor in layout.tensors})
    dtypes = "/".join(sorted({tensor.dtype for tensor in layout.tensors}))
    model = "" if layout.model is None else f", model {layout.model!r}"
    return (
        f"{layers} layers, {layout.num_heads} heads, {dtypes}, {layout.tilings[0].order}, "
        f"{layout.num_blocks} blocks of {layout.block_size} tokens{model}"
    )
