"""Drives the bare transfer library, with none of pdkv's agents in between.

The library allows one instance in a process, so each `Instance` lives in a child. Its methods
return the library's code as a `Status`, because the checks are about which code comes back.
"""

import importlib
import math
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from pdkv.cache.memory import allocate_bytes, memory_of
from pdkv.errors import PdkvError
from pdkv.pump.datadist import outcome_of_error, status_of
from pdkv.pump.library import listen_host, options_for, select_device, settings_for, uses_hixl
from pdkv.settings.parse import Address
from pdkv.status import Status
from pdkv.tools.doctor.subject import Place, Process, Subject
from pdkv.tools.rig.pattern import Bytes, read, write
from pdkv.wire.keys import derive
from pdkv.wire.ports import free_ports

_TIMEOUT_MS = 5000


def expect(what: str, got: object, allowed: Sequence[object] = (Status.SUCCESS,)) -> None:
    if got not in allowed:
        raise PdkvError(f"{what} gave {got}, not {' or '.join(map(str, allowed))}")


def noise(seed: int, *shape: int) -> Bytes:
    """The same bytes in every process, none of them zero."""
    noisy: Bytes = np.random.PCG64(seed).random_raw(math.prod(shape) // 8).view(np.uint8)
    noisy |= 1
    return noisy.reshape(shape)


class Instance:
    """One instance of the library, with its registered caches by the library's model id."""

    def __init__(self, place: Place) -> None:
        self._npu = place.npu
        # An engine opens its device before pdkv imports the library. So CANN never sees the
        # variable that the import sets, AUTO_USE_UC_MEMORY.
        self._device_id = select_device(place.device)
        self._settings = settings_for(place.device, place.settings)
        self._library = importlib.import_module(place.module)
        self._host = listen_host(self._settings)

    def hixl(self) -> bool:
        return uses_hixl(self._settings.backend_options)

    def free_address(self) -> Address:
        """An address that the other side may dial, and at which nothing listens yet."""
        return Address(self._settings.host, next(free_ports(self._host, self._settings.ports)))

    def start(self, cluster: int, port: int | None, wait_ms: int) -> Status:
        """Start as a prompt side that listens on `port`, or with None, as a reader."""
        library = self._library
        settings = self._settings
        self._cluster = cluster
        self._caches: dict[int, tuple[Any, list[Any]]] = {}
        role = library.LLMRole.PROMPT if port else library.LLMRole.DECODER
        if not port and self.hixl():  # on this backend a reader listens too
            port = self.free_address().port
        options = options_for(
            library,
            settings.backend_options,
            device_id=self._device_id,
            listen=f"{self._host}:{port}" if port else None,
            timeout_ms=wait_ms,
            link_keys=[derive(secret).link for secret in settings.secret],
        )
        self._datadist = library.LLMDataDist(role, cluster)
        return self._status(self._datadist.init, options)

    def finalize(self) -> None:
        self._datadist.finalize()

    def register(self, model: int, contents: Bytes) -> None:
        """Register new memory that holds `contents`, an array of [tensor, block, byte]."""
        tensors = []
        for content in contents.reshape(len(contents), -1):
            tensor = allocate_bytes(content.size, self._npu)
            write(tensor, content)
            tensors.append(tensor)
        self._register(model, tensors, contents.shape[1:])

    def _register(self, model: int, tensors: list[Any], shape: Sequence[int]) -> None:
        library = self._library
        placement = library.Placement.DEVICE if self._npu else library.Placement.HOST
        desc = library.CacheDesc(len(tensors), list(shape), library.DataType.DT_UINT8, placement)
        addresses = [memory_of("a tensor", tensor).address for tensor in tensors]
        manager = self._datadist.cache_manager
        key = library.BlocksCacheKey(self._cluster, model)
        cache = manager.register_blocks_cache(desc, addresses, key, remote_accessible=True)
        self._caches[model] = cache, tensors

    def alias(self, model: int, of: int, shape: Sequence[int]) -> None:
        """Register the memory of cache `of` again, under another shape."""
        self._register(model, self._caches[of][1], shape)

    def contents(self, model: int) -> Bytes:
        cache, tensors = self._caches[model]
        return np.stack(list(map(read, tensors))).reshape(-1, *cache.cache_desc.shape)

    def link(self, *peers: tuple[int, Address], wait_ms: int = 0) -> list[Status]:
        clusters = []
        for cluster, address in peers:
            info = self._info(cluster)
            info.append_local_ip_info(self._host, 0)
            info.append_remote_ip_info(socket.gethostbyname(address.host), address.port)
            clusters.append(info)
        wait_ms = wait_ms or math.ceil(1000 * self._settings.policy._link_seconds)
        _, codes = self._datadist.link_clusters(clusters, wait_ms)
        return [status_of(code) for code in codes]

    def unlink(self, cluster: int) -> Status:
        code, _ = self._datadist.unlink_clusters([self._info(cluster)], _TIMEOUT_MS, force=True)
        return status_of(code)

    def pull(
        self,
        cluster: int,
        src: list[int],
        dst: list[int],
        model: int = 0,
        into: int = 0,
        **keywords: Any,
    ) -> Status:
        """Pull from the peer's cache `model` into our cache `into`."""
        key = self._library.BlocksCacheKey(cluster, model)
        pull = self._datadist.cache_manager.pull_blocks
        return self._status(pull, key, self._caches[into][0], src, dst, **keywords)

    def status_codes(self) -> dict[str, int]:
        """The number of each of the library's return codes, by name."""
        # Before CANN 9.1 a code is not an int, so only its `value` can be relied on.
        return {name: code.value for name, code in self._library.LLMStatusCode.__members__.items()}

    def _info(self, cluster: int) -> Any:
        info = self._library.LLMClusterInfo()
        info.remote_cluster_id = cluster
        return info

    def _status(self, call: Callable[..., object], *args: Any, **keywords: Any) -> Status:
        try:
            call(*args, **keywords)
        except self._library.LLMException as error:
            return outcome_of_error(error).status
        return Status.SUCCESS


class InstanceProcess:
    """Forwards each method of an Instance to its process, which may be on the other host."""

    def __init__(self, process: Process[Any], kind: type[Instance]) -> None:
        self.cluster = secrets.randbits(63) | 1 << 63
        self.kill = process.kill
        self._process = process
        self._kind = kind

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._process.run, getattr(self._kind, name))

    def begin(self, port: int | None, wait_ms: int = _TIMEOUT_MS) -> Status:
        return self._process.run(Instance.start, self.cluster, port, wait_ms)


@contextmanager
def sides(
    subject: Subject, kind: type[Instance] = Instance
) -> Iterator[tuple[InstanceProcess, InstanceProcess]]:
    with subject.start(kind) as (prompt, decode):
        yield InstanceProcess(prompt, kind), InstanceProcess(decode, kind)
