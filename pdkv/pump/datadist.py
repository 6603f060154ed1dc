"""The one adapter over `llm_datadist`, for Huawei's module and the simulator alike.

pdkv uses the library's one-sided mode, and of its reads only `pull_blocks`. That knows no tensors
or strides: it copies numbered units of one size between two sets of registered regions. So the
cache is registered as banks of bytes, and `RegisteredBlocks` turns blocks into such units.
"""

import functools
import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from pdkv import _native
from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Units
from pdkv.cache.memory import ALIGNMENT
from pdkv.errors import InvalidArgumentError, PdkvError
from pdkv.pump import library as loading
from pdkv.pump.gate import set_gate
from pdkv.pump.pin import BufferPin
from pdkv.pump.staging import RegisteredStaging
from pdkv.settings.settings import Settings
from pdkv.settings.staging_area import AreaSize
from pdkv.status import OK, Outcome, Status
from pdkv.wire.keys import derive
from pdkv.wire.messages import RankInfo
from pdkv.wire.ports import free_ports

# Before CANN 9.1 a request has room for this many entries: two for each run of blocks, and one for
# each tensor of the destination cache, whether it is read or not.
_ENTRIES_PER_CALL = 7160


class RegisteredBlocks:
    """The cache's banks as the library knows them, and direct reads from a peer's into them.

    `register(model id, addresses, units, bytes of a unit)` gives the library's handle of a bank,
    and may be called again during a read. `pull` is `pull_blocks`, and `key` is `BlocksCacheKey`.
    """

    def __init__(
        self,
        cache: KVCache,
        register: Callable[[int, list[int], int, int], Any],
        pull: Callable[..., object],
        key: Callable[[int, int], Any],
    ) -> None:
        self._register, self._pull, self._key = register, pull, key
        self._banks = cache._banks
        self._lock = threading.Lock()
        self._views: dict[tuple[int, int], Any] = {}
        for number, bank in enumerate(self._banks):  # so a bank's number is its model id
            self._view(number, bank.unit)
        stray = [at for bank in self._banks for at in bank.addresses if at % ALIGNMENT]
        if cache.device != "cpu" and stray:
            warnings.warn(
                f"{len(stray)} of the cache's addresses are not aligned to 2 MiB (the first is "
                f"{stray[0]:#x}), so links over HCCS may fail; KVCache.allocate aligns them",
                stacklevel=2,
            )

    def _view(self, bank: int, unit: int) -> Any:
        """A bank as blocks of `unit` bytes.

        The library finds the blocks of both sides by the destination's size, so only the reader
        needs such a view. The same addresses and sizes are no new memory to it, even once linked.
        """
        with self._lock:
            if (bank, unit) not in self._views:
                addresses, nbytes, _ = self._banks[bank]
                view = self._register(len(self._views), addresses, nbytes // unit, unit)
                self._views[bank, unit] = view
            return self._views[bank, unit]

    def read(
        self,
        cluster: int,
        region_pairs: Iterable[tuple[int, range, int, range, Units]],
        src_entries: list[int],
        dst_entries: list[int],
    ) -> None:
        blocks = src_entries, dst_entries
        for src_bank, src_regions, dst_bank, dst_regions, units in region_pairs:
            key, view = self._key(cluster, src_bank), self._view(dst_bank, units.nbytes)
            runs = (_ENTRIES_PER_CALL - len(self._banks[dst_bank].addresses)) // 2
            for src, dst in _ids(blocks, units, runs):
                self._pull(
                    key,
                    view,
                    src,
                    dst,
                    src_layer_range=src_regions,
                    dst_layer_range=dst_regions,
                    tensor_num_per_layer=1,
                )


def _ids(blocks: Sequence[Sequence[int]], units: Units, most: int) -> Iterator[list[Sequence[int]]]:
    """The source's and the destination's ids, for `most` pages at a time. A page is one run."""
    if units.per_page == 1 and units.starts == ((0, 0),) and not any(units.gaps):
        for at in range(0, len(blocks[0]), most):
            yield [side[at : at + most] for side in blocks]
        return
    # As [side, plane, block], so that neighbouring blocks of a plane still merge.
    strides = np.array(units.gaps)[:, None, None] + units.per_page
    firsts = np.array(units.starts).T[:, :, None] + np.array(blocks)[:, None] * strides
    firsts = firsts.reshape(2, -1, 1)
    for at in range(0, firsts.shape[1], most):
        yield (firsts[:, at : at + most] + np.arange(units.per_page)).reshape(2, -1).tolist()


T = TypeVar("T")

_LEAST_LINK_MS = 200
_PORT_TRIES = 3


def status_of(code: object) -> Status:
    """Before CANN 9.1 the library's codes are members of a plain Enum, and not integers."""
    value = getattr(code, "value", code)
    return Status(value) if isinstance(value, int) else Status.UNKNOWN_ERROR


def outcome_of_error(error: BaseException) -> Outcome:
    """What an exception from the library means. One that carries success is still a failure."""
    status = status_of(getattr(error, "status_code", None)) or Status.UNKNOWN_ERROR
    return Outcome(status, f"{type(error).__name__}: {error}")


class DataDist:
    """One instance of the library. Its calls block, and raise what the library raises.

    `outgoing` is the staging area that peers read, or None if this device serves nobody. `incoming`
    is the one that it reads into, or None if it does not pull.
    """

    def __init__(
        self, cache: KVCache, settings: Settings, cluster: int, *, outgoing: Any, incoming: Any
    ) -> None:
        self._library = library = loading.load(settings.backend, cache.device)
        if getattr(library.LLMDataDist, "llm_engine_instance", None) is not None:
            raise InvalidArgumentError(
                "LLM-DataDist allows one instance in a process, and this process has one; close "
                "the other agent first, or give each agent a process"
            )
        self._cluster = cluster
        self.blocks_key = functools.lru_cache(1024)(library.BlocksCacheKey)
        self._local_ip = settings.host
        self._timeout_ms = _milliseconds(settings.policy.call_timeout)
        self._lock = threading.Lock()
        self._running = 0
        self._closed = False
        self._on_host = cache.device == "cpu"
        self._kept: list[object] = [cache]
        self.finalized = False
        self.port = 0
        self.gate: _native.Gate | None = None
        self.staging: RegisteredStaging | None = None
        self.pin: BufferPin | None = None

        device_id = loading.select_device(cache.device)
        settings = loading.settings_for(cache.device, settings)
        serves = outgoing is not None
        listens = serves or loading.uses_hixl(settings.backend_options)
        host = loading.listen_host(settings) if listens else None
        options = self._init(settings, device_id, host, serves=serves)
        self.transfer_backend = loading.transfer_backend_of(options)
        self.most_active_links = loading.most_active_links(options)  # 0 if there is no bound
        try:
            # The gate comes first, since a link reaches only memory that was registered before it.
            simulated = loading.is_simulated(settings.backend, cache.device)
            if host:
                self.gate = set_gate(host, self.port, settings, simulated=simulated)
            if (
                serves
                and incoming is not None
                and self.transfer_backend != "default"
                and not simulated
            ):
                loading.check_links_do_not_queue(options)
                self.pin = BufferPin(self._dial_nobody, cache.device, settings.policy._link_seconds)
        except BaseException:
            self.close()
            raise
        try:  # all that peers read, before any link: they copy our table only once
            self._manager = self._instance.cache_manager
            self.blocks = RegisteredBlocks(cache, self.register, self.pull_blocks, self.blocks_key)
            if len(outgoing if serves else incoming):
                size = AreaSize.of(settings.staging_bytes)
                self.staging = RegisteredStaging(self, cache, size, outgoing, incoming)
        except Exception as error:
            self.close()
            raise _failure("register the cache", error) from error

    def _init(
        self, settings: Settings, device_id: int, host: str | None, *, serves: bool
    ) -> dict[str, str]:
        """Start the instance, on a free port of `host` if it listens. Gives the options used."""
        library = self._library
        # In the one-sided mode the role limits nothing: an instance that listens can also pull.
        role = library.LLMRole.PROMPT if serves else library.LLMRole.DECODER
        ports = free_ports(host, settings.ports, settings._first_engine) if host else [0]
        for tries, port in enumerate(ports, start=1):
            options = loading.options_for(
                library,
                settings.backend_options,
                device_id=device_id,
                listen=host and f"{host}:{port}",
                timeout_ms=self._timeout_ms,
                link_keys=[derive(secret).link for secret in settings.secret],
            )
            self._instance = library.LLMDataDist(role, self._cluster)
            try:
                self._instance.init(options)
            except PdkvError:
                raise
            except Exception as error:
                # A port that was taken since we looked is plain FAILED, like much else.
                maybe_taken = host and outcome_of_error(error).status is Status.FAILED
                if not maybe_taken or tries == _PORT_TRIES:
                    raise _failure("start", error) from error
            else:
                self.port = port
                break
        return options

    def _describe(self, tensors: int, shape: Sequence[int]) -> Any:
        """As bytes, which serve for any dtype. Registering changes a desc, so none is reused."""
        library = self._library
        place = library.Placement.HOST if self._on_host else library.Placement.DEVICE
        return library.CacheDesc(tensors, list(shape), library.DataType.DT_UINT8, place)

    def register(self, model_id: int | None, addresses: list[int], *shape: int) -> Any:
        """Register memory as numbered units. Peers can name it only if it has a model id."""
        key = None if model_id is None else self.blocks_key(self._cluster, model_id)
        desc = self._describe(len(addresses), shape)
        register = self._manager.register_blocks_cache
        return self._call(register, desc, addresses, key, remote_accessible=True)

    def keep(self, memory: Any) -> None:
        """Keep memory alive until the library, which knows only its address, is finalized."""
        self._kept.append(memory)

    def pull_blocks(self, *args: Any, **keywords: Any) -> None:
        self._call(self._manager.pull_blocks, *args, **keywords)

    def _call(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> T:
        """Calls are counted, so that the last to return after `close` can finalize."""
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

    def link(self, ranks: Sequence[RankInfo], timeout: float) -> list[Outcome]:
        clusters = []
        for rank in ranks:
            host, _, port = rank.data_address.partition(":")
            clusters.append(self._cluster_at(rank.cluster, host, int(port)))
        milliseconds = _milliseconds(timeout, _LEAST_LINK_MS)
        returned = self._call(self._instance.link_clusters, clusters, milliseconds)
        return _each(returned, [f"link_clusters to data port {r.data_address}" for r in ranks])

    def _dial_nobody(self, host: str, port: int, timeout: float) -> None:
        nobody = self._cluster_at(0, host, port)  # no agent has the cluster id 0
        self._call(self._instance.link_clusters, [nobody], _milliseconds(timeout))

    def _cluster_at(self, cluster: int, host: str, port: int) -> Any:
        info = self._cluster_info(cluster)
        info.append_local_ip_info(self._local_ip, 0)
        info.append_remote_ip_info(host, port)
        return info

    def unlink(self, clusters: Sequence[int]) -> list[Outcome]:
        if self._closed:  # finalizing removes every link
            return [OK] * len(clusters)
        infos = [self._cluster_info(cluster) for cluster in clusters]
        milliseconds = max(self._timeout_ms, _LEAST_LINK_MS)
        returned = self._call(self._instance.unlink_clusters, infos, milliseconds, force=True)
        return _each(returned, ["unlink_clusters"] * len(clusters))

    def _cluster_info(self, cluster: int) -> Any:
        info = self._library.LLMClusterInfo()
        info.remote_cluster_id = cluster
        return info

    def close(self) -> None:
        """Finalize now; or, since that waits for running calls, when the last of them returns.

        Nothing is unregistered first: the library refuses that while any peer is linked.
        """
        if self.pin:
            self.pin.close()
        with self._lock:
            if self._closed:
                return
            self._closed = True
            if self.gate:
                self.gate.let_go()
            if self._running:
                self._instance.finalize = lambda: None  # or the library's exit handler would hang
                return
        self._finalize()

    def _finalize(self) -> None:
        type(self._instance).finalize(self._instance)
        self._kept.clear()
        self.finalized = True


def _milliseconds(seconds: float, least: int = 1) -> int:
    return max(least, min(math.ceil(seconds * 1000), 2**31 - 1))


def _failure(doing: str, error: Exception) -> PdkvError:
    status, message = outcome_of_error(error)
    return PdkvError(
        f"the transfer library could not {doing} ({status}: {message}); `pdkv doctor` checks "
        "this host",
        status=status,
    )


def _each(returned: tuple[Any, Sequence[Any]], calls: Sequence[str]) -> list[Outcome]:
    """An outcome for each cluster. If the library gives no list, each has the overall status."""
    overall, codes = returned
    statuses = [status_of(code) for code in codes]
    if len(statuses) != len(calls):
        statuses = [status_of(overall) or Status.UNKNOWN_ERROR] * len(calls)
    return [
        Outcome(status, f"{call} failed") if status else OK
        for status, call in zip(statuses, calls, strict=True)
    ]
