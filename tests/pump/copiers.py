"""Both native copiers over a CPU's memory, working on the calling thread."""

import numpy as np
import torch

from pdkv.cache.layout import Selection
from pdkv.pump.places import host_copier
from pdkv.pump.workspace import LARGEST_VIEW, StreamWait, Workspace

NO_WAIT = StreamWait()


class _Copier:
    """`staging` is a NumPy array of zeroes."""

    def __init__(self, cache, staging_bytes):
        self.cache, self.staging = cache, np.zeros(max(4, staging_bytes), np.uint8)

    @torch.inference_mode()
    def gather(self, selection, offset=0):
        self.native.copy(selection, offset, gather=True)

    @torch.inference_mode()
    def scatter(self, selection, offset=0):
        self.native.copy(selection, offset, gather=False)

    @torch.inference_mode()
    def zero(self, selection):
        self.native.zero([selection])

    @torch.inference_mode()
    def digest(self, selection):
        return self.native.digest(selection)


class OnHost(_Copier):
    def __init__(self, cache, staging_bytes=0):
        super().__init__(cache, staging_bytes)
        self.native = host_copier(cache, self.staging)


class OnDevice(_Copier):
    @torch.inference_mode()
    def __init__(self, cache, staging_bytes=0, *, window=LARGEST_VIEW, wait=NO_WAIT):
        super().__init__(cache, staging_bytes)
        self.native = Workspace(cache, wait).copier(cache, self.staging, window)


def whole_tensors(cache):
    (cuts,) = cache._layout.whole_tensors.values()
    return cuts


def whole_blocks(cache, blocks):
    blocks = list(blocks)
    return Selection(whole_tensors(cache), blocks, 0, len(blocks) * cache._layout.tilings[0].rows)
