"""The simulator, except that a pull which timed out goes on writing after its link is gone."""

import ctypes
import threading
import time

from pdkv.sim import *  # noqa: F403
from pdkv.sim import LLMException, LLMStatusCode
from pdkv.sim.transfers import CacheManager


def _write_for_ever(address):
    while True:
        ctypes.memset(address, 1, 7)
        time.sleep(0.001)


def _pull_blocks(self, key, cache, *args, **keywords):
    threading.Thread(target=_write_for_ever, args=cache.tensor_addrs, daemon=True).start()
    raise LLMException("too slow", status_code=LLMStatusCode.LLM_TIMEOUT)


CacheManager.pull_blocks = _pull_blocks
