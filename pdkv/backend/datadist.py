"""One instance of LLM-DataDist, in its one-sided mode, over one registered cache."""

import functools
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pdkv.backend import library as loading
from pdkv.backend.blocks import RegisteredBlocks
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.memory import allocate_bytes, memory_of
from pdkv.control.messages import RankInfo
from pdkv.control.ports import free_ports
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.status import OK, Outcome, Status

T = TypeVar("T")

_LEAST_LINK_MS = 200
_PROBE_ID, _PROBE_PAGE, _PROBE_PAGES = 1 << 20, 4096, 512
_PROBE_RUNS = (1, 4, 8, 16, 32, 64, 128, _PROBE_PAGES)  # pages in each read
_PROBE_REPEATS = 3


def outcome_of(error: BaseException) -> Outcome:
    """What an exception from the library means. One that carries success is still a failure."""
    code = getattr(error, "status_code", None)
    status = Status(int(code)) if isinstance(code, int) else Status.UNKNOWN_ERROR
    if status is Status.SUCCESS:
        status = Status.UNKNOWN_ERROR
    return Outcome(status, f"{type(error).__name__}: {error}")


class DataDist:
    """Its calls block, and raise what the library raises. The core decides when to make them."""

    def __init__(
        self,
        cache: KVCache,
        *,
        backend: Any,
        options: Mapping[str, Any],
        cluster: int,
        serves: bool,
        bind: str,
        advertise: str,
        ports: range | None,
        timeout: float,
        link_keys: Sequence[bytes],
        slots: tuple[int, int],
    ) -> None:
        self._library = library = loading.load(backend, cache.device)
        if getattr(library.LLMDataDist, "llm_engine_instance", None) is not None:
            raise InvalidArgumentError(
                "LLM-DataDist allows one instance in a process, and this process has one; close "
                "the other agent first, or give each agent a process"
            )
        self._cluster = cluster
        self._blocks_key = functools.lru_cache(1024)(library.BlocksCacheKey)
        self._local_ip = advertise
        self._timeout_ms = min(math.ceil(timeout * 1000), 2**31 - 1)
        self._lock = threading.Lock()
        self._running = 0
        self._closed = False
        self._registered: list[Any] = []
        self._cache = cache  # registration holds no reference to the memory
        self.port = 0
        self.staging_id = 0
        self.staging: Any = None

        device_id = loading.select_device(cache.device)
        role = library.LLMRole.PROMPT if serves else library.LLMRole.DECODER
        listens = serves or loading.listens_at_both_ends(options)
        for tries, self.port in enumerate(free_ports(bind, ports) if listens else [0]):
            generated = loading.options_for(
                library,
                options,
                device_id=device_id,
                listen=f"{bind}:{self.port}" if listens else None,
                timeout_ms=self._timeout_ms,
                link_keys=link_keys,
            )
            self._engine = library.LLMDataDist(role, cluster)
            try:
                self._engine.init(generated)
                break
            except PdkvError:
                raise
            except Exception as error:
                # A port that was taken since we looked is plain FAILED, like much else.
                if not (listens and tries < 2 and outcome_of(error).status is Status.FAILED):
                    raise _failure("start", error) from error
        try:
            self._register(cache, slots)
        except Exception as error:
            self.close()
            raise _failure("register the cache", error) from error

    def _register(self, cache: KVCache, slots: tuple[int, int]) -> None:
        """Everything, before any link: a peer copies our table once and never again."""
        library = self._library
        self._manager = self._engine.cache_manager
        on_npu = cache.device != "cpu"
        placement = library.Placement.DEVICE if on_npu else library.Placement.HOST

        def describe(tensors: int, shape: Sequence[int]) -> Any:
            # Bytes describe any dtype, fp8 included. Registration marks a desc, so each is new.
            return library.CacheDesc(tensors, list(shape), library.DataType.DT_UINT8, placement)

        def register_blocks(model_id: int, addresses: list[int], *shape: int) -> Any:
            key = library.BlocksCacheKey(self._cluster, model_id)
            desc = describe(len(addresses), shape)
            self._registered.append(
                self._manager.register_blocks_cache(desc, addresses, key, remote_accessible=True)
            )
            return self._registered[-1]

        self.blocks = RegisteredBlocks(
            cache,
            functools.partial(self._call, register_blocks),
            functools.partial(self._call, self._manager.pull_blocks),
            self._blocks_key,
        )
        if slots[1]:
            device = cache.device if on_npu else None
            self.staging = allocate_bytes(slots[0] * slots[1], device, populate=False)
            self._probe_memory = allocate_bytes(_PROBE_PAGES * _PROBE_PAGE, device, populate=False)
            staging, probe = (
                memory_of("", at).address for at in (self.staging, self._probe_memory)
            )
            self._slots = self._manager.register_cache(
                describe(1, slots), [staging], remote_accessible=True
            )
            self._registered.append(self._slots)
            self.staging_id = self._slots.cache_id
            self._probe = register_blocks(_PROBE_ID, [probe], _PROBE_PAGES, _PROBE_PAGE)

    def _call(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        with self._lock:
            if self._closed:
                raise RuntimeError("the library has been finalized")
            self._running += 1
        try:
            return function(*args, **keywords)
        finally:
            with self._lock:
                self._running -= 1
                last = self._closed and not self._running
            if last:
                self._finalize()

    def link(self, ranks: Sequence[RankInfo]) -> list[Outcome]:
        clusters = []
        for rank in ranks:
            host, _, port = rank.data_address.partition(":")
            cluster = self._cluster_info(rank.cluster)
            cluster.append_local_ip_info(self._local_ip, 0)
            cluster.append_remote_ip_info(host, int(port))
            clusters.append(cluster)
        returned = self._call(self._engine.link_clusters, clusters, self._link_ms)
        return _each(returned, [f"link_clusters to data port {r.data_address}" for r in ranks])

    def unlink(self, clusters: Sequence[int]) -> list[Outcome]:
        if self._closed:  # finalizing removes every link
            return [OK] * len(clusters)
        infos = [self._cluster_info(cluster) for cluster in clusters]
        returned = self._call(self._engine.unlink_clusters, infos, self._link_ms, force=True)
        return _each(returned, ["unlink_clusters"] * len(clusters))

    @property
    def _link_ms(self) -> int:
        return max(self._timeout_ms, _LEAST_LINK_MS)

    def _cluster_info(self, cluster: int) -> Any:
        info = self._library.LLMClusterInfo()
        info.remote_cluster_id = cluster
        return info

    def read_slot(self, cluster: int, staging_id: int, src: int, dst: int, nbytes: int) -> None:
        key = self._library.CacheKeyByIdAndIndex(cluster, staging_id, src)
        self._call(self._manager.pull_cache, key, self._slots, dst, nbytes, tensor_num_per_layer=1)

    def measure(self, cluster: int) -> tuple[tuple[int, float], ...]:
        """Time the same 2 MiB in reads of several sizes, against one read of all of it."""
        key, pull = self._blocks_key(cluster, _PROBE_ID), self._manager.pull_blocks
        pages = list(range(_PROBE_PAGES))
        best = dict.fromkeys(_PROBE_RUNS, math.inf)
        for run in _PROBE_RUNS * _PROBE_REPEATS:
            # Runs in falling order, which the library cannot merge.
            src = [page for at in pages[::run][::-1] for page in pages[at : at + run]]
            started = time.perf_counter()
            # The library ignores `label`.
            self._call(pull, key, self._probe, src, pages, tensor_num_per_layer=1, label="probe")
            best[run] = min(best[run], time.perf_counter() - started)
        return tuple(
            (run * _PROBE_PAGE, max(0.0, seconds - best[_PROBE_PAGES]) * run / _PROBE_PAGES)
            for run, seconds in best.items()
        )

    def close(self) -> None:
        """Finalize now; or, since that waits for running calls, when the last of them returns."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if self._running:
                self._engine.finalize = lambda: None  # or the library's exit handler would hang
                return
        self._finalize()

    def _finalize(self) -> None:
        try:
            for registered in self._registered:
                self._manager.unregister_cache(registered.cache_id)
        finally:
            type(self._engine).finalize(self._engine)


def _failure(doing: str, error: Exception) -> PdkvError:
    status, message = outcome_of(error)
    return PdkvError(
        f"the transfer library could not {doing} ({status}: {message}); `pdkv doctor` checks "
        "this host",
        status=status,
    )


def _each(returned: tuple[Any, Sequence[Any]], calls: Sequence[str]) -> list[Outcome]:
    """The overall status is only the last failure, but the list of them may be empty."""
    overall, codes = returned
    if len(codes) != len(calls):
        codes = [int(overall) or Status.UNKNOWN_ERROR] * len(calls)
    return [
        Outcome(Status(int(code)), f"{call} failed") if int(code) else OK
        for code, call in zip(codes, calls, strict=True)
    ]
