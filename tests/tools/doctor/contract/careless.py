"""The simulator with a defect, to show that a check can fail: it drops a pull's last block."""

from pdkv.sim import *  # noqa: F403
from pdkv.sim.transfers import CacheManager

_pull_blocks = CacheManager.pull_blocks
CacheManager.pull_blocks = lambda self, key, cache, src, dst, **keywords: _pull_blocks(
    self, key, cache, src[:-1], dst[:-1], **keywords
)
