"""NIXL over UCX, used as vLLM's connector uses it: a READ between prepared descriptor lists."""

import importlib.util
import threading
import time

import numpy as np

from .base import PULL_TIMEOUT, End, PeerPair

_ENV = {"UCX_NET_DEVICES": "lo", "NIXL_LOG_LEVEL": "ERROR"}


def obstacle():
    """Why it cannot run here, if it cannot."""
    return None if importlib.util.find_spec("nixl_cu12") else "it is not installed"


def same_host(stack, workload, threads=0):
    """Cross-memory attach needs nothing of the source, so neither end has a spinning thread."""
    env = _ENV | {"UCX_TLS": "sm,self,tcp"}
    return PeerPair(stack, Nixl, workload, env, progress=False, threads=threads)


def tcp(stack, workload, segment):
    env = _ENV | {"UCX_TLS": "tcp", "UCX_TCP_TX_SEG_SIZE": segment, "UCX_TCP_RX_SEG_SIZE": segment}
    return PeerPair(stack, Nixl, workload, env, progress=True, threads=0)


class Nixl(End):
    def __init__(self, workload, is_source, progress, threads):
        from nixl_cu12._api import nixl_agent, nixl_agent_config

        super().__init__(workload, is_source)
        config = nixl_agent_config(enable_prog_thread=progress and is_source, backends=[])
        self._agent = agent = nixl_agent("source" if is_source else "reader", config)
        options = {"num_threads": str(threads)} if threads and not is_source else {}
        agent.create_backend("UCX", options)
        agent.register_memory([(t.ctypes.data, t.nbytes, 0, "") for t in self.tensors], "DRAM")
        if is_source and not progress:
            threading.Thread(target=self._answer_connections, daemon=True).start()

    def _answer_connections(self):
        while True:
            self._agent.get_new_notifs()
            time.sleep(0.005)

    def describe(self):
        return self._agent.get_agent_metadata(), self.kv.addresses

    def connect(self, description):
        metadata, addresses = description
        blocks = self.side.num_blocks
        self._lists = []
        owners = "NIXL_INIT_AGENT", self._agent.add_remote_agent(metadata)
        for owner, starts in zip(owners, (self.kv.addresses, addresses), strict=True):
            # A row is (address, length, device, stride, count): a descriptor for each block.
            strided = np.zeros((len(starts), 5), np.uint64)
            strided[:, 0] = starts
            strided[:, 1] = strided[:, 3] = self.kv.page_bytes
            strided[:, 4] = blocks
            self._lists.append(self._agent.prep_xfer_dlist(owner, strided, "DRAM"))
        self._starts = np.arange(0, len(addresses) * blocks, blocks, dtype=np.int32)

    def pull(self, src, dst):
        agent = self._agent
        here, there = self._lists
        to, of = (np.add.outer(self._starts, np.array(ids, np.int32)).ravel() for ids in (dst, src))
        request = agent.make_prepped_xfer("READ", here, to, there, of)
        give_up = time.monotonic() + PULL_TIMEOUT
        state = agent.transfer(request)
        while state == "PROC" and time.monotonic() < give_up:
            state = agent.check_xfer_state(request)
        if state != "DONE":
            raise RuntimeError(f"NIXL's read was left in the state {state}")
        request.release()
