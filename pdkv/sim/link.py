"""One end's record of a link that it can pull over, and the reads that it makes there.

Moving the bytes is the route's job. This file adds the ways in which the library's reads go wrong:
a link that is dead after a timeout, a peer that has unlinked without saying so, injected faults,
and *late bytes*, which land after their call has failed.
"""

import ctypes
import errno
import math
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple, NoReturn

from pdkv import _native
from pdkv.sim.codes import LLMException, status_of
from pdkv.sim.config import TRANSPORTS
from pdkv.sim.faults import Strike
from pdkv.sim.profiles import Profile
from pdkv.sim.table import Entry
from pdkv.status import Status

_CODES = {errno.ETIMEDOUT: Status.TIMEOUT, errno.EFAULT: Status.SUSPECT_REMOTE_ERROR}
_JUNK = 0xFF  # a NaN in the usual floating-point types
# Late bytes land this many seconds after an abort. The library's hixl backend waits only 100 ms for
# them, so those that a busy machine has delayed past the second figure are dropped.
_LANDS_AFTER = 0.02
_DROPPED_AFTER = 0.05
# Calls through PyDLL keep the GIL, which could take 5 ms to get back.
_libc = ctypes.PyDLL(None, use_errno=True)


class PeerCache(NamedTuple):
    """One of the peer's caches, as it was at linking."""

    entry: Entry
    tensors: _native.Tensors
    route: _native.Route | None  # None if the peer did not make it remote_accessible


class Ends(NamedTuple):
    """The two caches of a call, checked against each other."""

    route: _native.Route
    source: PeerCache
    src_tensors: tuple[int, int]  # the first that is read, and how many
    destination: _native.Tensors
    dst_tensors: tuple[int, int]
    dst_stride: int
    dst_address: int  # of the first tensor that is written
    most_reads: int  # that fit one call in this release


class Refusal(NamedTuple):
    """The answer to every further call on a link."""

    status: Status
    message: str


class _LateBytes(NamedTuple):
    route: _native.Route
    plan: _native.Plan
    begin: int  # the first of the plan's bytes that has not landed
    timeout: float


class Tether:
    """The handshake's connection, kept open by both ends of a link that carries pulls both ways.

    An end cuts it on destroying its half. It stands for the fabric, so only reads look at it.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection.dup()

    def is_cut(self) -> bool:
        byte = ctypes.byref(ctypes.c_char())
        flags = socket.MSG_PEEK | socket.MSG_DONTWAIT
        got = _libc.recv(self._connection.fileno(), byte, ctypes.c_size_t(1), flags)
        return bool(got >= 0 or ctypes.get_errno() != errno.EAGAIN)

    def cut(self) -> None:
        with suppress(OSError):  # closing alone goes unnoticed if a forked child shares the socket
            self._connection.shutdown(socket.SHUT_RDWR)
        self._connection.close()


class Link:
    """A record that this end can pull over. `busy` is held during a call, and to close the link."""

    def __init__(
        self,
        *,
        peer: int,
        address: tuple[str, int],
        caches: Sequence[PeerCache],
        routes: Mapping[str, _native.Route],
        last_cache_id: int,
        profile: Profile | None,
        hixl: bool,
        inbound: bool,
    ) -> None:
        self.peer = peer
        self.address = address  # of the peer's data port
        self.port = address[1]
        self.by_model = {cache.entry.model_id: cache for cache in caches}
        self.transport = max(routes, key=TRANSPORTS.index, default="none")  # the slowest in use
        self.last_cache_id = last_cache_id  # the link can use no local memory registered later
        self.profile = profile
        self.inbound = inbound  # whether it was the peer that dialled
        self.handshake = b""  # the name of a link that this end dialled, as in Request
        self.tether: Tether | None = None
        self.around_read: Callable[[], AbstractContextManager[None]] = nullcontext
        self.ends: dict[object, Ends] = {}  # of earlier calls, so that a repeat is quick
        self.busy = threading.Lock()
        self.refusal: Refusal | None = None
        self.has_table = False
        self.read_failed = False  # kept on hixl only
        self.closed = False
        self._hixl = hixl
        self._routes = list(routes.values())
        self._late: _LateBytes | None = None
        self._calls_since_cut = 0

    def refuse_calls(self, message: str = "the link was closed") -> None:
        """Destroys this half, once the running call has returned."""
        with self.busy:
            self.refusal = Refusal(Status.NOT_YET_LINK, message)
            if self.tether:
                self.tether.cut()
                self.tether = None

    def goes_unanswered(self) -> bool:
        """Whether the call that is starting must time out because the peer's half is gone.

        The library tells this end nothing, and the fabric may go on serving its reads or not. So
        that a caller can rely on neither, one more call is served. The caller holds `busy`.
        """
        if self.tether and self.tether.is_cut():
            self._calls_since_cut += 1
        return self._calls_since_cut > 1

    def abort(self, *, succeeds: bool) -> None:
        """Late bytes land just after an abort that succeeds, and any time after one that fails."""
        if self._late is None:
            self.close()
        elif succeeds:
            timer = threading.Timer(_LANDS_AFTER, self.close, [time.monotonic() + _DROPPED_AFTER])
            timer.daemon = True
            timer.start()

    def close(self, land_before: float = math.inf) -> None:
        """Lands any late bytes, unless that time has passed. Nothing is written afterwards."""
        self.refuse_calls()
        with self.busy:
            if time.monotonic() < land_before:
                self._land_late_bytes()
            self._late = None
            self.closed = True
            while self._routes:
                self._routes.pop().close()

    def read(
        self,
        route: _native.Route,
        plan: _native.Plan,
        timeout: float,
        modelled: float,
        strike: Strike | None,
    ) -> None:
        """Runs one call, which takes at least `modelled` seconds. The caller holds `busy`."""
        with self.around_read():
            try:
                if strike is None:
                    _read(route, plan, 0, plan.nbytes, timeout, modelled)
                else:
                    self._read_with_fault(route, plan, timeout, modelled, strike)
            except LLMException as error:
                status = status_of(error)
                if self._hixl and status is not Status.PARAM_INVALID:
                    # On hixl any failed read ends the link, and the device's codes become FAILED.
                    self.read_failed = True
                    self.refusal = Refusal(
                        Status.FAILED, "a call has failed on this link: link again"
                    )
                    injected = strike is not None and strike.fault.status is not None
                    if not injected and status is not Status.TIMEOUT:
                        raise LLMException(*error.args, status_code=Status.FAILED) from None
                elif status is Status.TIMEOUT:
                    self.refusal = Refusal(status, "a call has timed out on this link: link again")
                raise

    def time_out(self, route: _native.Route, plan: _native.Plan, timeout: float) -> NoReturn:
        """Runs a call that goes unanswered: half of its bytes land, and it waits out its time."""
        half = (plan.nbytes + 1) // 2
        _read(route, plan, 0, half, timeout, timeout)
        message = f"cluster {self.peer} no longer has its half of this link: link again"
        self.refusal = Refusal(Status.TIMEOUT, message)
        raise LLMException(message, status_code=Status.TIMEOUT)

    def _read_with_fault(
        self,
        route: _native.Route,
        plan: _native.Plan,
        timeout: float,
        modelled: float,
        strike: Strike,
    ) -> None:
        fault = strike.fault
        landed = int(plan.nbytes * fault.landed)

        def read_part(begin: int, end: int) -> None:
            try:
                if begin < end:
                    _read(route, plan, begin, end, timeout, modelled * (end - begin) / plan.nbytes)
            except LLMException as error:
                peer_is_dead = status_of(error) is not Status.TIMEOUT
                if not (fault.reused and peer_is_dead):
                    raise
                plan.fill(_JUNK)

        read_part(0, landed)
        strike.wait()
        if fault.late:
            self._late = _LateBytes(route, plan, landed, timeout)
            strike.on_resume(self._land_when_free)
        strike.fail()
        read_part(landed, plan.nbytes)

    def _land_when_free(self) -> None:
        with self.busy:
            self._land_late_bytes()

    def _land_late_bytes(self) -> None:
        late = self._late
        self._late = None
        if late is not None:
            with suppress(OSError):
                late.route.read(late.plan, late.begin, late.plan.nbytes, late.timeout, 0.0)


def _read(
    route: _native.Route, plan: _native.Plan, begin: int, end: int, timeout: float, modelled: float
) -> None:
    """Reads a range of the plan's bytes, or as many as the modelled link moves in the timeout."""
    try:
        if modelled <= timeout:
            route.read(plan, begin, end, timeout, modelled)
            return
        in_time = int((end - begin) * timeout / modelled)
        route.read(plan, begin, begin + in_time, timeout, timeout)
    except OSError as error:
        status = _CODES.get(error.errno or 0, Status.FAILED)
        raise LLMException(error.strerror, status_code=status) from None
    raise LLMException(
        f"the modelled link needs {modelled:.3f} s, but sync_kv_timeout allows {timeout:.3f} s",
        status_code=Status.TIMEOUT,
    )
