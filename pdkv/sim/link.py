"""The reader's half of a link: the peer's caches as they were at linking, and a call on them."""

import errno
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import NamedTuple

from pdkv import _native
from pdkv.sim.codes import LLMException, status_of
from pdkv.sim.config import TRANSPORTS
from pdkv.sim.faults import Strike
from pdkv.sim.profiles import Profile
from pdkv.sim.table import Entry
from pdkv.status import Status

_CODES = {errno.ETIMEDOUT: Status.TIMEOUT, errno.EFAULT: Status.SUSPECT_REMOTE_ERROR}
_JUNK = 0xFF  # a NaN in the usual floating-point types
# Late bytes land this long after an abort. The library's hixl backend allows them 100 ms, so if a
# busy machine keeps them much longer they are dropped.
_LANDS_AFTER, _DROPPED_AFTER = 0.02, 0.05


class Remote(NamedTuple):
    entry: Entry
    tensors: _native.Tensors
    route: _native.Route | None  # None if the peer did not make it remote_accessible


class Ends(NamedTuple):
    """The two caches of a call, checked against each other."""

    route: _native.Route
    # The source's tensors and which of them (first, count); then the same of the destination.
    tensors: tuple[_native.Tensors, tuple[int, int], _native.Tensors, tuple[int, int]]
    source: Entry
    dst_stride: int
    dst_address: int  # of the first tensor that is written
    most_reads: int  # that fit the release's request


class Link:
    """`busy` is held for the whole of a call, and to close the link."""

    def __init__(
        self,
        peer: int,
        address: tuple[str, int],
        caches: Sequence[Remote],
        routes: Mapping[str, _native.Route],
        bound: int,
        profile: Profile | None,
    ) -> None:
        self.peer, self.address, self.port = peer, address, address[1]
        self.profile = profile
        self.has_table = self.broken = self.closed = False
        self.fragile = False  # as on hixl, where any failed read ends the link
        self.reading: Callable[[], AbstractContextManager[None]] = nullcontext  # around each read
        self.bound = bound  # the last local cache that was registered before linking
        self.by_model = {c.entry.model_id: c for c in caches}
        self.transport = max(routes, key=TRANSPORTS.index, default="none")  # the slowest in use
        self.ends: dict[object, Ends] = {}  # of earlier calls, so that a repeat is quick
        self.busy = threading.Lock()
        self.refusal: tuple[Status, str] | None = None  # the answer to every further call
        self._routes = list(routes.values())
        self._late: tuple[_native.Route, _native.Plan, int, float] | None = None

    def refuse_calls(self) -> None:
        with self.busy:
            self.refusal = Status.NOT_YET_LINK, "the link was closed"

    def abort(self, *, succeeds: bool) -> None:
        """Late bytes land just after an abort that succeeds, and any time after one that fails."""
        if self._late is None:
            self.close()
        elif succeeds:
            timer = threading.Timer(_LANDS_AFTER, self.close, [time.monotonic() + _DROPPED_AFTER])
            timer.daemon = True
            timer.start()

    def close(self, land_before: float = math.inf) -> None:
        """Nothing is written after it returns."""
        self.refuse_calls()
        with self.busy:
            if time.monotonic() < land_before:
                self._land_late_bytes()
            self._late, self.closed = None, True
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
        """Runs one call, which takes at least `modelled` seconds."""
        with self.reading():
            self._read_or_break(route, plan, timeout, modelled, strike)

    def _read_or_break(
        self,
        route: _native.Route,
        plan: _native.Plan,
        timeout: float,
        modelled: float,
        strike: Strike | None,
    ) -> None:
        try:
            if strike is not None:
                self._read_with_fault(route, plan, timeout, modelled, strike)
            else:
                _read(route, plan, 0, plan.nbytes, timeout, modelled)
        except LLMException as error:
            if self.fragile and status_of(error) is not Status.PARAM_INVALID:
                self.broken = True
                self.refusal = Status.FAILED, "a call has failed on this link: link again"
                injected = strike is not None and strike.fault.status is not None
                if not injected and status_of(error) is not Status.TIMEOUT:
                    raise LLMException(*error.args, status_code=Status.FAILED) from None
            elif status_of(error) is Status.TIMEOUT:
                self.refusal = Status.TIMEOUT, "a call has timed out on this link: link again"
            raise

    def _read_with_fault(
        self,
        route: _native.Route,
        plan: _native.Plan,
        timeout: float,
        modelled: float,
        strike: Strike,
    ) -> None:
        fault = strike.fault
        cut = int(plan.nbytes * fault.landed)

        def part(begin: int, end: int) -> None:
            try:
                if begin < end:
                    _read(route, plan, begin, end, timeout, modelled * (end - begin) / plan.nbytes)
            except LLMException as error:
                if not fault.reused or status_of(error) is Status.TIMEOUT:  # silent is not dead
                    raise
                plan.fill(_JUNK)

        part(0, cut)
        strike.wait()
        if fault.late:
            self._late = route, plan, cut, timeout
            strike.on_resume(self._land_when_free)
        strike.fail()
        part(cut, plan.nbytes)

    def _land_when_free(self) -> None:
        with self.busy:
            self._land_late_bytes()

    def _land_late_bytes(self) -> None:
        if self._late is not None:
            (route, plan, cut, timeout), self._late = self._late, None
            with suppress(OSError):
                route.read(plan, cut, plan.nbytes, timeout, 0.0)


def _read(
    route: _native.Route, plan: _native.Plan, begin: int, end: int, timeout: float, modelled: float
) -> None:
    try:
        if modelled <= timeout:
            route.read(plan, begin, end, timeout, modelled)
            return
        route.read(plan, begin, begin + int((end - begin) * timeout / modelled), timeout, timeout)
    except OSError as error:
        status = _CODES.get(error.errno or 0, Status.FAILED)
        raise LLMException(error.strerror, status_code=status) from None
    raise LLMException(
        f"the modelled link needs {modelled:.3f} s, but sync_kv_timeout allows {timeout:.3f} s",
        status_code=Status.TIMEOUT,
    )
