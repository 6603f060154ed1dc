"""One device's side of the core's jobs: the library, the copies and the caller's own hooks."""

import secrets
import time
from typing import Any

from pdkv.backend.datadist import DataDist, outcome_of_error
from pdkv.backend.library import select_device
from pdkv.cache.copier import copier_for
from pdkv.cache.digest import Digester
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Selection
from pdkv.cache.torch_copier import TorchCopier
from pdkv.control.messages import RankInfo
from pdkv.core.decode.puller import PullerConfig
from pdkv.core.planning.cost import HOST_COPY
from pdkv.core.planning.pages import AreaSize
from pdkv.core.runtime import effects
from pdkv.core.runtime.effects import Job, JobResult
from pdkv.driver.copy_cost import measure_copies
from pdkv.errors import InvalidArgumentError
from pdkv.parse import invalid
from pdkv.settings import Settings
from pdkv.status import OK, Outcome, Status

_COPIES = effects.Gather, effects.Zero, effects.DigestTokens


class Executor:
    """Lives from a start or a wake to a sleep or a close, under a cluster id of its own."""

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
        self._cluster = 1 + secrets.randbits(62)
        select_device(cache.device)  # or this new thread would open device 0
        self._copier = copier_for(cache)  # first, so that its failure leaves no library open
        # A prompt rank cannot know whether its readers verify, so it makes its own when asked.
        verifies = settings.verify != "off" and not serves
        self._digester = Digester(cache._layout, self._copier) if verifies else None
        self._copy_cost = HOST_COPY
        chooses = not serves and staging.nbytes and settings.path == "auto"
        if chooses and isinstance(self._copier, TorchCopier):
            self._copy_cost = measure_copies(cache, staging.part_bytes)
        self._library = DataDist(cache, settings, self._cluster, staging, serves=serves)

    def rank_info(self, address: str) -> RankInfo:
        return RankInfo(
            address,
            f"{self._settings.host}:{self._library.port}",
            self._cluster,
            self._cache._layout,
            self._library.engine,
            self._staging.nbytes,
            self._staging.page_bytes,
        )

    def puller_config(self) -> PullerConfig:
        return PullerConfig(
            self._cluster,
            self._cache._layout,
            self._staging,
            self._settings.path,
            self._settings.read_cost,
            self._copy_cost,
            self._library.engine,
            self._settings.verify,
        )

    def run(self, job: Job) -> JobResult:
        """The core must hear of the end of every job, so this never raises."""
        started, copying = time.monotonic(), isinstance(job, _COPIES)
        try:
            value = self._run(job)
            ended = time.monotonic()
            if isinstance(job, effects.ReadRange):
                copying = True
                self._copy(job.selection, job.here, gather=False)
        except BaseException as error:
            status, message = outcome_of_error(error)
            return JobResult(Outcome(Status.COPY_CACHE_FAILED if copying else status, message))
        return JobResult(OK, value, started, ended)

    def _copy(self, selection: Selection, offset: int, *, gather: bool) -> None:
        assert self._library.staging
        self._copier.copy(selection, self._library.staging.memory[offset:], gather=gather)

    def _run(self, job: Job) -> Any:
        library, staging = self._library, self._library.staging
        match job:
            case effects.ReadBlocks():
                library.blocks.read(job.cluster, job.calls, job.pairs)
            case effects.ReadRange():
                assert staging
                staging.read_pages(job.cluster, job.there, job.here, job.nbytes, job.unit)
            case effects.Gather():
                self._copy(job.selection, job.offset, gather=True)
            case effects.Zero():
                for selection in job.selections:
                    self._copier.zero(selection)
            case effects.LinkClusters():
                return library.link(job.ranks, job.timeout)
            case effects.UnlinkClusters():
                return library.unlink(job.clusters)
            case effects.Measure():
                assert staging
                return staging.measure(job.cluster, job.seconds)
            case effects.TakeBlocks():
                return job.pool._take(job.count, job.reclaim)
            case effects.FreeBlocks():
                job.pool.free(job.blocks)
            case effects.QueryEvents():
                return [_query(event) for event in job.events]
            case effects.DigestTokens():
                self._digester = self._digester or Digester(self._cache._layout, self._copier)
                return self._digester.digest(job.selection)
        return None

    def close(self) -> None:
        self._library.close()


def _query(event: Any) -> Outcome | None:
    try:
        return OK if event.query() else None
    except BaseException as error:
        return Outcome(Status.PARAM_INVALID, f"the event failed: {type(error).__name__}: {error}")
