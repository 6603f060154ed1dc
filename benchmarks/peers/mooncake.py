"""Mooncake's transfer engine over TCP.

It listens on every interface whatever host it is given, so it runs only where loopback is the
only one.
"""

import ctypes
import importlib.util

import numpy as np

from .base import End, PeerPair
from .environment import is_isolated

_HOST = "127.0.0.1"
# Without both the pool and the long queue, a batch of thousands of segments fails.
ENVIRONMENT = {
    "MC_FORCE_TCP": "1",
    "MC_TCP_BIND_ADDRESS": _HOST,
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": "2",
}


def obstacle():
    """Why it cannot run here, if it cannot."""
    if importlib.util.find_spec("mooncake") is None:
        return "it is not installed"
    if not is_isolated():
        return "it listens on every interface, and this run has no network namespace of its own"
    try:
        ctypes.CDLL("libibverbs.so.1")
    except OSError:
        return "it needs libibverbs: apt-get install --no-install-recommends libibverbs1"
    return None


def tcp(stack, workload):
    return PeerPair(stack, Mooncake, workload, ENVIRONMENT)


class Mooncake(End):
    def __init__(self, workload, is_source):
        from mooncake.engine import TransferEngine

        super().__init__(workload, is_source)
        self._engine = engine = TransferEngine()
        sizes = [tensor.nbytes for tensor in self.tensors]
        _succeed("initialize", engine.initialize(_HOST, "P2PHANDSHAKE", "tcp", ""))
        _succeed("register", engine.batch_register_memory(self.kv.addresses, sizes))

    def describe(self):
        return f"{_HOST}:{self._engine.get_rpc_port()}", self.kv.addresses

    def connect(self, description):
        self._name, addresses = description
        self._here, self._there, self._pages = (
            np.array(each)[:, None] for each in (self.kv.addresses, addresses, self.kv.page_bytes)
        )
        self._lengths = self._pages.repeat(self.side.workload.pull_blocks).tolist()

    def pull(self, src, dst):
        to = (self._here + self._pages * dst).ravel().tolist()
        of = (self._there + self._pages * src).ravel().tolist()
        _succeed("read", self._engine.batch_transfer_sync_read(self._name, to, of, self._lengths))


def _succeed(step, code):
    if code != 0:
        raise RuntimeError(f"Mooncake's {step} returned {code}")
