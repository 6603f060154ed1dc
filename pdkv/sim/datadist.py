"""The library's LLMDataDist: starting and ending an instance, and linking lists of clusters.

This file checks arguments and runs each list in parallel. backends.py links a single cluster.
"""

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
# A backend's link or unlink: (peer, info, timeout in seconds, strike).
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
        instance = self._instance
        self._instance = None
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
        """On the default backend, `force` removes only this end's record, and needs no network."""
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
    """Like the library's exit handler, this is registered on import and waits for running calls."""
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
    """Links or unlinks all the clusters at once. The first runs on the caller's thread."""
    code = codes.status_codes()
    if not clusters:
        return code(Status.PARAM_INVALID), []
    if len(clusters) > MAX_CLUSTERS_PER_CALL:
        return code(Status.CLUSTER_NUM_EXCEED_LIMIT), []
    statuses: list[int] = [Status.FAILED] * len(clusters)

    # Faults are matched in the order of the list, so that skip= can pick an entry.
    strikes = [_strike(instance, call, info) for info in clusters]

    def take(index: int) -> None:
        info = clusters[index]
        try:
            step(info.remote_cluster_id or 0, info, timeout / 1000, strikes[index])
            statuses[index] = Status.SUCCESS
        except LLMException as error:
            statuses[index] = codes.status_of(error)
            # The caller gets only a status, so log the reason if it is one that a user must mend.
            refused = isinstance(error.__cause__, PermissionError)
            no_transport = statuses[index] == Status.FEATURE_NOT_ENABLED and strikes[index] is None
            level = logging.WARNING if refused or no_transport else logging.DEBUG
            log.log(level, "%s failed: %s", call, error)

    with instance.running():
        threads = []
        for index in range(1, len(clusters)):
            thread = threading.Thread(target=take, args=[index], daemon=True)
            thread.start()
            threads.append(thread)
        take(0)
        for thread in threads:
            thread.join()
    failures = [status for status in statuses if status != Status.SUCCESS]
    overall = failures[-1] if failures else Status.SUCCESS
    return code(overall), [code(status) for status in statuses]


def _strike(instance: Instance, call: str, info: LLMClusterInfo) -> Strike | None:
    """The fault for one entry of a list. An unlink may give no port, so its link's is used."""
    peer = info.remote_cluster_id or 0
    link = instance.links.get(peer)
    port = None
    if info.remote_ip_info_list:
        _, port = info.remote_ip_info_list[0]
    elif link:
        port = link.port
    return instance.faults.strike(call, peer, port)
