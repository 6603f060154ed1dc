"""Makes a cache's copier, and the thread that it runs on.

The copies themselves are native and never take the GIL: plain memory copies for a cache on a CPU,
and tensor operators for one on an NPU. PDKV_SIM_COPIER=torch runs the second kind on a CPU too.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future
from functools import partial
from typing import Any

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Selection
from pdkv.core.effects import DigestTokens
from pdkv.errors import PdkvError
from pdkv.plan.cost import HOST_COPY
from pdkv.pump.device_thread import DeviceThread
from pdkv.pump.places import host_copier
from pdkv.pump.trial import Trial, check_conversions
from pdkv.pump.workspace import Workspace, own_stream
from pdkv.settings.parse import parse_choice
from pdkv.status import Status
from pdkv.wire.messages import Digested

_CLOSING_SECONDS = 2.0  # `close` waits so long for a running copy, and then leaves it behind


def uses_operators(cache: KVCache) -> bool:
    chosen = os.environ.get("PDKV_SIM_COPIER", "").strip() or "native"
    asked = parse_choice("PDKV_SIM_COPIER", chosen, ["native", "torch"]) == "torch"
    return asked or cache.device != "cpu"


class Copier:
    """Copies between a cache and `staging`, which is flat bytes on the cache's device.

    Any thread may call it, and the copies run in order on the copier's own thread. A copy that may
    be tried again raises MemoryError. After an OSError, every later copy fails too.
    """

    native: _native.Copier

    def __init__(self, cache: KVCache, staging: Any) -> None:
        self.cost = HOST_COPY
        self.digest_fault = ""  # why this device cannot compute digests, if it cannot
        started: Future[None] = Future()
        operators = uses_operators(cache)
        run = partial(self._run, cache, staging, operators, started)
        self._thread = DeviceThread("pdkv-copier", cache.device, run)
        self._thread.start()
        if error := started.exception():
            self._thread.join()  # so that it has let go of the memory
            raise error

    def _run(self, cache: KVCache, staging: Any, operators: bool, started: Future[None]) -> None:
        """Set up the native copier, and lend it this thread until `close`.

        Native code holds only addresses. This frame keeps `cache` and `staging` alive for as long
        as a copy may touch them.
        """
        with contextlib.ExitStack() as stack:
            try:
                if operators:
                    workspace = Workspace(cache, stack.enter_context(own_stream(cache.device)))
                    trial = Trial(workspace, cache)
                    self.digest_fault = trial.digest_fault()
                    trial.check_copies()
                    self.cost = trial.cost()
                    del trial  # which frees its memory on the device
                    check_conversions(workspace, cache)
                    self.native = workspace.copier(cache, staging)
                else:
                    self.native = host_copier(cache, staging)
                self.native.use_thread()
            except BaseException as error:
                started.set_exception(error)
                return
            started.set_result(None)
            self.native.serve()

    def copy(self, selection: Selection, offset: int, *, gather: bool) -> None:
        """Gather to `offset` of the staging area, or scatter from it. The pump bypasses this."""
        self.native.copy(selection, offset, gather=gather)

    def zero(self, selections: Iterable[Selection]) -> None:
        self.native.zero(selections)

    def digest(self, selection: Selection) -> bytes:
        self.check_digests()
        return self.native.digest(selection)

    def fetch(self, selections: Iterable[Selection]) -> list[bytes]:
        return self.native.fetch(selections)

    def check_digests(self) -> None:
        if self.digest_fault:
            raise PdkvError(self.digest_fault, status=Status.FEATURE_NOT_ENABLED)

    def close(self) -> None:
        self.native.close()
        self._thread.join(_CLOSING_SECONDS)

    @property
    def running(self) -> bool:
        """After `close`, this means that a copy has been left behind, and keeps the memory."""
        return self._thread.is_alive()


def digest_of(copier: Copier | _native.Copier, job: DigestTokens) -> Digested:
    """A digest that the device computes; or, for a link's sample, a hash of the fetched bytes."""
    if not job.on_host:
        return Digested(b"".join(map(copier.digest, job.selections)))
    fetched = copier.fetch(job.selections)
    shortest = min(map(len, fetched))
    uniform = len({each[:shortest] for each in fetched}) == 1
    return Digested(hashlib.sha256(b"".join(fetched)).digest(), uniform)
