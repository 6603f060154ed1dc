"""One device's side of the core's jobs: the library, the copies and the caller's own hooks."""

import contextlib
import secrets
from typing import Any

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import allocate_bytes
from pdkv.core import effects
from pdkv.core.effects import Job, JobResult
from pdkv.core.pulls.puller import PullerConfig
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.pump.copier import Copier, digest_of
from pdkv.pump.datadist import DataDist, outcome_of_error
from pdkv.pump.library import select_device
from pdkv.settings.parse import invalid
from pdkv.settings.settings import Settings
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import RankInfo


class Executor:
    """Lives from a start or a wake to a sleep or a close, under a cluster id of its own."""

    reader_pump: _native.ReaderPump | None = None

    def __init__(self, cache: KVCache, settings: Settings, *, serves: bool) -> None:
        if not isinstance(cache, KVCache):
            raise invalid("cache", type(cache), "a pdkv.KVCache")
        self._staging = staging = AreaSize.of(settings.staging_bytes)
        if not cache._layout.planes and not staging.nbytes:
            raise InvalidArgumentError(
                f"the library cannot register this cache ({cache._layout.unregistrable}), so it "
                f"must be staged, but staging_bytes is {settings.staging_bytes}"
            )
        self._cache = cache
        self._settings = settings
        self.cluster = 1 + secrets.randbits(62)
        select_device(cache.device)  # or this new thread would open device 0
        device = None if cache.device == "cpu" else cache.device
        memory = allocate_bytes(staging.nbytes, device, populate=False)
        with contextlib.ExitStack() as stack:
            # The copier comes first, so that its failure leaves no library open.
            self._copier = stack.enter_context(contextlib.closing(Copier(cache, memory)))
            if settings.verify != "off" and not serves:
                self._copier.check_digests()
            self.library = DataDist(cache, settings, self.cluster, memory, serves=serves)
            stack.callback(self.library.close)
            self._resources = stack.pop_all()

    def rank_pump(self, sockets: _native.Sockets) -> _native.RankPump:
        pump = _native.RankPump(self._copier.native, self.cluster, self._staging)
        self._resources.callback(pump.close)
        pump.attach(sockets)
        return pump

    def rank_info(self, address: str) -> RankInfo:
        return RankInfo(
            address,
            f"{self._settings.host}:{self.library.port}",
            self.cluster,
            self._cache._layout,
            self.library.engine,
            self._staging.nbytes,
            self._staging.cell_bytes,
        )

    def puller_config(self, sockets: _native.Sockets) -> PullerConfig:
        settings = self._settings
        self.reader_pump = pump = _native.ReaderPump(
            self._copier.native,
            self.cluster,
            self._staging,
            settings.policy.call_timeout,
            self.library.most_active_links,
        )
        self._resources.callback(pump.close)
        pump.attach(sockets)
        return PullerConfig(
            cluster=self.cluster,
            layout=self._cache._layout,
            staging=self._staging,
            pump=pump,
            path=settings.path,
            read_cost=settings.read_cost,
            copy_cost=self._copier.cost,
            engine=self.library.engine,
            verify=settings.verify,
        )

    def run(self, job: Job) -> JobResult:
        """The core must hear of the end of every job, so this never raises."""
        try:
            return JobResult(OK, self._run(job))
        except BaseException as error:
            status, message = outcome_of_error(error)
            if isinstance(job, effects.Zero | effects.DigestTokens):
                status = _status_of_copy(error)
            return JobResult(Outcome(status, message))

    def _run(self, job: Job) -> Any:
        library = self.library
        match job:
            case effects.Zero():
                self._copier.zero(job.selections)
            case effects.LinkClusters():
                return library.link(job.ranks, job.timeout)
            case effects.UnlinkClusters():
                return library.unlink(job.clusters)
            case effects.TakeBlocks():
                return job.pool._take(job.count, job.reclaim)
            case effects.FreeBlocks():
                job.pool.free(job.blocks)
            case effects.DigestTokens():
                return digest_of(self._copier, job)
        return None

    def close(self) -> None:
        self._resources.close()


def _status_of_copy(error: BaseException) -> Status:
    if isinstance(error, PdkvError):
        return error.status
    if isinstance(error, MemoryError):
        return Status.DEVICE_OUT_OF_MEMORY
    return Status.COPY_CACHE_FAILED


def query_events(job: effects.QueryEvents) -> JobResult:
    """It needs no library, so a desk over ranks can run it too."""
    return JobResult(OK, [_query(event) for event in job.events])


def _query(event: Any) -> Outcome | None:
    try:
        return OK if event.query() else None
    except BaseException as error:
        return Outcome(Status.PARAM_INVALID, f"the event failed: {type(error).__name__}: {error}")
