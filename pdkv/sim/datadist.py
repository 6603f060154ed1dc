"""LLMDataDist: an instance's life, and linking."""

import atexit
import logging
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from pdkv.sim import codes
from pdkv.sim.backends import DefaultBackend, HixlBackend, backend_for
from pdkv.sim.codes import INT32, LLMException, check_int, check_type, invalid
from pdkv.sim.config import LLMClusterInfo, LLMRole, Settings
from pdkv.sim.faults import Strike
from pdkv.sim.instance import Instance
from pdkv.sim.transfers import CacheManager
from pdkv.status import Status

MAX_CLUSTERS_PER_CALL = 16

log = logging.getLogger("pdkv.sim")

_Statuses = tuple[Any, list[Any]]  # members of the release's LLMStatusCode
_Step = Callable[[int, LLMClusterInfo, float, Strike | None], None]


class LLMDataDist:
    """Unlike the library's, any number of these can be live in one process."""

    def __init__(self, role: LLMRole, cluster_id: int) -> None:
        check_type("role", role, LLMRole)
        check_int("cluster_id", cluster_id, codes.UINT64)
        self._cluster_id = cluster_id
        self._instance: DefaultBackend | HixlBackend | None = None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            codes.not_simulated("LLMDataDist", name)

    @property
    def cluster_id(self) -> int:
        return self._cluster_id

    @property
    def cache_manager(self) -> CacheManager:
        return CacheManager(self._live())

    def init(self, options: dict[str, str]) -> None:
        if self._instance is None:
            settings = Settings.read(options)
            backend = backend_for(settings)
            self._instance = backend(self._cluster_id, settings)
            _to_finalize.add(self)

    def finalize(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            _to_finalize.discard(self)
            instance.close()

    def link_clusters(self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000) -> _Statuses:
        """Returns the last failure and each cluster's status. Nothing is rolled back."""
        instance = self._live()
        _check_clusters(clusters, timeout)
        if instance.settings.needs_local_ip and not all(c.local_ip_info_list for c in clusters):
            raise invalid('with local_comm_res="", each cluster needs append_local_ip_info')
        instance.link_calls.append(len(clusters))
        return _for_each(instance, "link", instance.link, clusters, timeout)

    def unlink_clusters(
        self, clusters: Sequence[LLMClusterInfo], timeout: int = 3000, force: bool = False
    ) -> _Statuses:
        """By force, on the default backend, it needs no network and the peer keeps its half."""
        instance = self._live()
        _check_clusters(clusters, timeout)
        check_type("force", force, bool)
        step = partial(instance.unlink, force=force)
        return _for_each(instance, "unlink", step, clusters, timeout)

    def _live(self) -> DefaultBackend | HixlBackend:
        if self._instance is None:
            raise RuntimeError("this LLMDataDist is not initialised: call init first")
        return self._instance


_to_finalize: set[LLMDataDist] = set()
os.register_at_fork(after_in_child=_to_finalize.clear)


@atexit.register
def _finalize_at_exit() -> None:
    """As in the library, it is registered on import and waits for running calls."""
    for datadist in _to_finalize.copy():
        datadist.finalize()


def _check_clusters(clusters: Sequence[LLMClusterInfo], timeout: int) -> None:
    check_type("clusters", clusters, list, tuple)
    for info in clusters:
        check_type("an entry of clusters", info, LLMClusterInfo)
        check_type("remote_cluster_id", info.remote_cluster_id, int)
    check_int("timeout", timeout, INT32)
    if timeout <= 0:
        raise invalid(f"timeout is {timeout} ms, but must be positive")


def _for_each(
    instance: Instance, call: str, step: _Step, clusters: Sequence[LLMClusterInfo], timeout: int
) -> _Statuses:
    """Takes a step for all the clusters at once."""
    code = codes.status_codes()
    if not clusters:
        return code(Status.PARAM_INVALID), []
    if len(clusters) > MAX_CLUSTERS_PER_CALL:
        return code(Status.CLUSTER_NUM_EXCEED_LIMIT), []
    statuses: list[int] = [Status.FAILED] * len(clusters)

    def take(index: int, peer: int, strike: Strike | None) -> None:
        try:
            step(peer, clusters[index], timeout / 1000, strike)
            statuses[index] = Status.SUCCESS
        except LLMException as error:
            statuses[index] = codes.status_of(error)
            # A status has no room for the reason, which matters when the set-up is at fault.
            refused = isinstance(error.__cause__, PermissionError)
            loud = refused or (strike is None and statuses[index] == Status.FEATURE_NOT_ENABLED)
            log.log(logging.WARNING if loud else logging.DEBUG, "%s failed: %s", call, error)

    # Faults are matched in the order of the list, so that skip= can pick an entry.
    work = []
    for index, info in enumerate(clusters):
        peer = info.remote_cluster_id or 0
        known = instance.links.get(peer)
        ports = [port for _, port in info.remote_ip_info_list] + [known.port if known else None]
        work.append((index, peer, instance.faults.strike(call, peer, ports[0])))
    with instance.running():
        others = [threading.Thread(target=take, args=args, daemon=True) for args in work[1:]]
        for thread in others:
            thread.start()
        take(*work[0])
        for thread in others:
            thread.join()
    overall = next((status for status in reversed(statuses) if status), Status.SUCCESS)
    return code(overall), [code(status) for status in statuses]
