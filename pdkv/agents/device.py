"""One device's side of the core's jobs: the library, the copies and the caller's own hooks."""

import secrets
import time
from typing import Any

from pdkv.agents.settings import Settings
from pdkv.backend.datadist import DataDist, outcome_of
from pdkv.cache.copier import copier_for
from pdkv.cache.kv_cache import KVCache
from pdkv.config import invalid
from pdkv.control.keys import derive
from pdkv.control.messages import FEATURES, RankInfo
from pdkv.core import actions
from pdkv.core.actions import Job, JobResult
from pdkv.core.cost import DEVICE_COPY, HOST_COPY
from pdkv.core.puller import PullerConfig
from pdkv.core.staging import SLOTS
from pdkv.errors import InvalidArgumentError
from pdkv.status import OK, Outcome, Status

_SLOT_ALIGNMENT = 64


class Device:
    """Lives from a start or a wake to a sleep or a close, under a cluster id of its own."""

    def __init__(self, cache: KVCache, settings: Settings, *, serves: bool) -> None:
        if not isinstance(cache, KVCache):
            raise invalid("cache", type(cache), "a pdkv.KVCache")
        self._slot_bytes = settings.staging_bytes // SLOTS // _SLOT_ALIGNMENT * _SLOT_ALIGNMENT
        if not cache._layout.registered and not self._slot_bytes:
            raise InvalidArgumentError(
                f"the library cannot register this cache ({cache._layout.unregistrable}), so it "
                f"must be staged, but staging_bytes is {settings.staging_bytes}"
            )
        self._cache = cache
        self._settings = settings
        self._cluster = 1 + secrets.randbits(62)
        self._copier = copier_for(cache)  # first, so that its failure leaves no library open
        self._library = DataDist(
            cache,
            backend=settings.backend,
            options=settings.backend_options,
            cluster=self._cluster,
            serves=serves,
            bind=settings.listen.host,
            advertise=settings.host,
            ports=settings.ports,
            timeout=settings.policy.call_timeout,
            link_keys=[derive(secret).link for secret in settings.secret],
            slots=(SLOTS, self._slot_bytes),
        )

    def rank_info(self, address: str) -> RankInfo:
        return RankInfo(
            address,
            f"{self._settings.host}:{self._library.port}",
            self._cluster,
            self._cache._layout,
            self._slot_bytes,
            self._library.staging_id,
            FEATURES,
        )

    def puller_config(self) -> PullerConfig:
        return PullerConfig(
            self._cluster,
            self._cache._layout,
            self._slot_bytes,
            self._settings.path,
            self._settings.read_cost,
            HOST_COPY if self._cache.device == "cpu" else DEVICE_COPY,
        )

    def run(self, job: Job) -> JobResult:
        started = time.perf_counter()
        try:
            value = self._run(job)
        except BaseException as error:  # the core must hear of the end of every job
            outcome = outcome_of(error)
            if isinstance(job, actions.Copy | actions.Zero):
                outcome = Outcome(Status.COPY_CACHE_FAILED, outcome.message)
            elif isinstance(job, actions.QueryEvent):
                outcome = Outcome(Status.PARAM_INVALID, f"the event failed: {outcome.message}")
            return JobResult(outcome)
        return JobResult(OK, value, time.perf_counter() - started)

    def _run(self, job: Job) -> Any:
        library = self._library
        match job:
            case actions.ReadBlocks():
                library.blocks.read(job.cluster, job.calls, job.pairs)
            case actions.ReadSlot():
                library.read_slot(
                    job.cluster, job.staging_id, job.src_slot, job.dst_slot, job.nbytes
                )
            case actions.Copy():
                start = job.slot * self._slot_bytes
                slot = library.staging[start : start + self._slot_bytes]
                self._copier.copy(job.selection, slot, gather=job.gather)
            case actions.Zero():
                self._copier.zero(job.blocks)
            case actions.LinkClusters():
                return library.link(job.ranks)
            case actions.UnlinkClusters():
                return library.unlink(job.clusters)
            case actions.Measure():
                return library.measure(job.cluster)
            case actions.TakeBlocks():
                return job.pool._take(job.count, job.reclaim)
            case actions.FreeBlocks():
                job.pool.free(job.blocks)
            case actions.QueryEvent():
                return bool(job.event.query())
        return None

    def close(self) -> None:
        self._library.close()
