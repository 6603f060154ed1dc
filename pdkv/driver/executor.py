"""Opens a device, and runs the core's jobs on it: the library's calls, copies, and pools' hooks."""

import contextlib
import secrets
import threading
import traceback
from typing import Any, NamedTuple

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import allocate_bytes, torch_for
from pdkv.core import effects
from pdkv.core.effects import Job, JobResult
from pdkv.core.pulls.puller import PullerConfig
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.pump.copier import Copier, digest_of
from pdkv.pump.datadist import DataDist, outcome_of_error
from pdkv.pump.device_thread import DeviceThread
from pdkv.pump.library import select_device
from pdkv.settings.parse import parse_address
from pdkv.settings.settings import Settings
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.messages import RankInfo


class _Side(NamedTuple):
    """What one direction has to itself, so that serving and pulling never wait for each other."""

    staging: Any
    copier: Copier


def _open_side(cache: KVCache, area: AreaSize, stack: contextlib.ExitStack) -> _Side:
    device = None if cache.device == "cpu" else cache.device
    staging = allocate_bytes(area.nbytes, device, populate=False)
    copier = Copier(cache, staging)
    stack.callback(copier.close)
    return _Side(staging, copier)


class Executor:
    """A device while it is open: from a start or a wake to a sleep or a close.

    It has the library's instance, under a new cluster id, and runs the core's jobs on it.

    Engines turn the garbage collector off, so memory must never wait for it. Only three things
    refer to memory, and `close` makes each let go: the executor, the library until it is finalized,
    and a copier until its thread ends. Everything else has addresses.
    """

    reader_pump: _native.ReaderPump | None = None
    stuck = False  # a call or a copy has outlasted `close`, and keeps the memory until it returns

    def __init__(self, cache: KVCache, settings: Settings, *, serves: bool, pulls: bool) -> None:
        self._area = AreaSize.of(settings.staging_bytes)
        if not cache._layout.planes and not self._area.nbytes:
            raise InvalidArgumentError(
                f"the library cannot register this cache ({cache._layout.unregistrable}), so it "
                f"must be staged, but staging_bytes is {settings.staging_bytes}"
            )
        self.device = cache.device
        self._layout = cache._layout
        self._settings = settings
        self.cluster = 1 + secrets.randbits(62)
        select_device(cache.device)  # or this new thread would open device 0
        with contextlib.ExitStack() as stack:
            # The copiers come first, so that a failure of theirs leaves no library open.
            self._serving = _open_side(cache, self._area, stack) if serves else None
            self._pulling = _open_side(cache, self._area, stack) if pulls else None
            if self._pulling and settings.verify != "off":
                self._pulling.copier.check_digests()
            self.library = DataDist(
                cache,
                settings,
                self.cluster,
                outgoing=self._serving.staging if self._serving else None,
                incoming=self._pulling.staging if self._pulling else None,
            )
            stack.callback(self.library.close)
            self._resources = stack.pop_all()

    def _copier(self, *, serving: bool) -> Copier:
        side = self._serving if serving else self._pulling
        assert side
        return side.copier

    def rank_pump(self, sockets: _native.Sockets) -> _native.RankPump:
        pump = _native.RankPump(self._copier(serving=True).native, self.cluster, self._area)
        self._resources.callback(pump.close)
        pump.attach(sockets)
        return pump

    def rank_info(self, address: str) -> RankInfo:
        return RankInfo(
            address=address,
            data_address=f"{self._settings.host}:{self.library.port}",
            cluster=self.cluster,
            layout=self._layout,
            transfer_backend=self.library.transfer_backend,
            staging_bytes=self._area.nbytes,
            cell_bytes=self._area.cell_bytes,
            pulls=self._pulling is not None,
        )

    def puller_config(self, sockets: _native.Sockets) -> PullerConfig:
        settings = self._settings
        copier = self._copier(serving=False)
        self.reader_pump = pump = _native.ReaderPump(
            copier.native,
            self.cluster,
            self._area,
            settings.policy.call_timeout,
            self.library.most_active_links,
        )
        self._resources.callback(pump.close)
        pump.attach(sockets)
        return PullerConfig(
            cluster=self.cluster,
            layout=self._layout,
            staging=self._area,
            pump=pump,
            path=settings.path,
            read_cost=settings.read_cost,
            copy_cost=copier.cost,
            transfer_backend=self.library.transfer_backend,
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
                self._copier(serving=False).zero(job.selections)
            case effects.LinkClusters():
                return library.link(job.ranks, job.timeout)
            case effects.UnlinkClusters():
                return library.unlink(job.clusters)
            case effects.TakeBlocks():
                return job.pool._take(job.count, job.reclaim)
            case effects.FreeBlocks():
                job.pool.free(job.blocks)
            case effects.DigestTokens():
                return digest_of(self._copier(serving=job.serving), job)
        return None

    def close(self) -> None:
        self._resources.close()
        copying = any(side.copier.running for side in (self._serving, self._pulling) if side)
        self.stuck |= copying or not self.library.finalized
        self._serving = None
        self._pulling = None


def clear_locals(error: BaseException | None) -> None:
    """A traceback keeps its frames' variables, and so the memory that a failed start had taken."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__cause__ or error.__context__


def return_to_device(device: str, patience: float) -> None:
    """Make torch hand the memory of freed tensors back to the device.

    Its allocator would keep that for later tensors on the same stream, where neither another
    process nor the library could use it.

    `empty_cache` waits for the whole device, with the GIL held, and the device may be stuck in the
    engine's own work. So a thread that can be left behind first waits without the GIL. If that
    takes more than `patience` seconds, the memory stays with torch.
    """
    if device == "cpu" or not threading.main_thread().is_alive():  # the process is exiting
        return
    idle = threading.Event()

    def wait_for_device() -> None:
        with contextlib.suppress(Exception):  # a device that has failed raises its failure again
            torch_for(device).npu.synchronize(device)
            idle.set()

    with contextlib.suppress(Exception):  # the same; or the system has refused the thread
        thread = DeviceThread("pdkv-free", device, wait_for_device)
        thread.start()
        thread.join(patience)
        if idle.is_set():
            torch_for(device).npu.empty_cache()


def _status_of_copy(error: BaseException) -> Status:
    if isinstance(error, PdkvError):
        return error.status
    if isinstance(error, MemoryError):
        return Status.DEVICE_OUT_OF_MEMORY
    return Status.COPY_CACHE_FAILED


def query_events(job: effects.QueryEvents) -> JobResult:
    """It needs no library, so a desk over ranks can run it too."""
    return JobResult(OK, [_query(event) for event in job.events])


def resolve(job: effects.Resolve, settings: Settings) -> JobResult:
    """It needs no library either. `allow_dial` has admitted the name, but not its address."""
    try:
        address = str(parse_address("its host", job.name))
    except Exception as error:
        return JobResult(Outcome(Status.LINK_FAILED, str(error)))
    try:
        settings._check_reach(address)
    except InvalidArgumentError as error:
        return JobResult(Outcome(Status.PARAM_INVALID, str(error)))
    return JobResult(OK, address)


def _query(event: Any) -> Outcome | None:
    try:
        return OK if event.query() else None
    except BaseException as error:
        return Outcome(Status.PARAM_INVALID, f"the event failed: {type(error).__name__}: {error}")
