"""Simulator instances with one cache each, in this process or in a child."""

import itertools
import os
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from pdkv import Status, _native, sim
from tests.remote import Remote

SMALL = (4, 8, 1024)  # tensors, blocks, bytes in a block
LARGE = (6, 100, 40_008)  # enough for a second thread on every transport, at odd alignments
_cluster_ids = itertools.count(2**63 + os.getpid() * 10_000)


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(1, 255, shape, np.uint8)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def options(**attributes):
    config = sim.LLMConfig()
    defaults = {"device_id": 0, "local_comm_res": "", "sync_kv_timeout": 60_000}
    for name, value in (defaults | attributes).items():
        setattr(config, name, value)
    return config.generate_options()


def describe(tensors, shape):
    return sim.CacheDesc(tensors, list(shape), sim.DataType.DT_UINT8, sim.Placement.HOST)


def cluster_info(cluster, port=None, host="127.0.0.1"):
    info = sim.LLMClusterInfo()
    info.remote_cluster_id = cluster
    if port is not None:
        info.append_local_ip_info("127.0.0.1", 0)
        info.append_remote_ip_info(host, port)
    return info


@contextmanager
def fails_with(status, match=None):
    with pytest.raises(sim.LLMException, match=match) as caught:
        yield
    assert Status(caught.value.status_code.value) is status


class Node:
    """A source listens and holds noise. A reader holds zeros."""

    def __init__(self, source=False, shape=SMALL, shared=True, seed=0, at=None, **attributes):
        listens = source or "transfer_backend" in attributes
        self.cluster, self.port = at or (next(_cluster_ids), free_port() if listens else None)
        self.address = self.cluster, self.port
        if listens:
            attributes.setdefault("listen_ip_info", f"127.0.0.1:{self.port}")
        self.datadist = sim.LLMDataDist(sim.LLMRole.MIX, self.cluster)
        self.datadist.init(options(**attributes))
        self.manager = self.datadist.cache_manager
        self._kept = []
        self.bytes, self.cache = self.register(shape, shared=shared)
        if source:
            self.bytes[:] = noise(shape, seed)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.datadist.finalize()

    def register(self, shape, model=0, shared=True, accessible=True):
        size = int(np.prod(shape))
        array = _native.allocate_shared(size, False) if shared else np.zeros(size, np.uint8)
        self._kept.append(array := array.reshape(shape))
        what = describe(shape[0], shape[1:]), [tensor.ctypes.data for tensor in array]
        key = sim.BlocksCacheKey(self.cluster, model)
        return array, self.manager.register_blocks_cache(*what, key, accessible)

    def link(self, *peers, timeout=60_000, host="127.0.0.1"):
        infos = [cluster_info(peer.cluster, peer.port, host) for peer in peers]
        return [Status(code.value) for code in self.datadist.link_clusters(infos, timeout)[1]]

    def link_to(self, cluster, port):
        """As `link`, for a caller in another process."""
        return self.link(SimpleNamespace(cluster=cluster, port=port))

    def unlink(self, peer, force=True):
        info = cluster_info(peer.cluster, None if force else peer.port)
        return Status(self.datadist.unlink_clusters([info], 60_000, force=force)[0].value)

    def pull(self, peer, src=range(8), dst=range(8), model=0, **keywords):
        key = sim.BlocksCacheKey(peer.cluster, model)
        self.manager.pull_blocks(key, self.cache, list(src), list(dst), **keywords)

    @property
    def info(self):
        return next(each for each in sim.instances() if each.cluster_id == self.cluster)


class RemoteNode(Remote):
    """A source in a process of its own."""

    def __init__(self, shape=SMALL, shared=True, **attributes):
        super().__init__(Node, True, shape, shared, **attributes)
        self.bytes = noise(shape)
        self.cluster, self.port = self.address
