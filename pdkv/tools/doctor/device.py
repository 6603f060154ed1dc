"""What pdkv relies on in one device's operators. Each check runs in a process of its own."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from pdkv.cache.kv_cache import KVCache
from pdkv.cache.layout import Selection
from pdkv.cache.memory import allocate_bytes, torch_for
from pdkv.pump.copier import Copier
from pdkv.pump.library import select_device
from pdkv.tools.doctor.findings import Answer
from pdkv.tools.doctor.library import noise
from pdkv.tools.doctor.subject import Place, Subject
from pdkv.tools.rig.pattern import Bytes, read, write

_LAYERS = 4
_SHAPE = 128, 2, 128, 1, 256  # blocks, K and V, tokens, heads, bytes
# The copier runs beside the engine until both have done at least this much.
_ROUNDS = 8
_ENGINE_STEPS = 32


class Device:
    """A cache as vllm-ascend lays it out: K and V share each page, so neither is contiguous.

    The odd blocks belong to a pull, and the even ones to the engine.
    """

    def __init__(self, place: Place) -> None:
        self._npu = place.npu
        select_device(place.device)
        self.expected: Bytes = noise(1, _LAYERS, *_SHAPE)
        self.layers = [self._holding(content) for content in self.expected]
        cache = KVCache([(each[:, 0], each[:, 1]) for each in self.layers], block_size=_SHAPE[2])
        (cuts,) = cache._layout.whole_tensors.values()
        self.blocks = np.random.default_rng().permutation(range(1, _SHAPE[0], 2)).tolist()
        self.selection = Selection(cuts, self.blocks, 0, len(self.blocks) * _SHAPE[2])
        self.staging = allocate_bytes(self.selection.nbytes(cache._layout), self._npu)
        self.copier = Copier(cache, self.staging)

    def _holding(self, content: Bytes) -> Any:
        tensor = allocate_bytes(content.size, self._npu).reshape(content.shape)
        write(tensor, content)
        return tensor

    def copy_round(self) -> float:
        """Gather the pull's blocks, zero them and scatter them back. Returns the copies' GB/s."""
        started = time.perf_counter()
        self.copier.copy(self.selection, 0, gather=True)
        seconds = time.perf_counter() - started
        self.copier.zero([self.selection])
        started = time.perf_counter()
        self.copier.copy(self.selection, 0, gather=False)
        return 2 * len(self.staging) / (seconds + time.perf_counter() - started) / 1e9

    def count_in(self, blocks: slice) -> None:
        """The engine's step, on the default stream: it adds one to every word of some blocks.

        If a copy ever overwrites a step, those words stay below the number of steps.
        """
        torch = torch_for(self._npu) if self._npu else None
        if torch:
            select_device(str(self._npu))
        for layer in self.layers:
            for block in range(_SHAPE[0])[blocks]:
                words = layer[block].view((torch or np).int32)
                words += 1
        if torch:
            torch.npu.synchronize(self._npu)

    def wrong_bytes(self, blocks: slice) -> int:
        held = np.stack([read(layer) for layer in self.layers])
        return int(np.count_nonzero(held[:, blocks] != self.expected[:, blocks]))


def the_copier_beside_a_writing_stream(device: Device) -> Answer:
    """Whether copies leave alone the blocks that the engine writes meanwhile.

    An operator that scatters by copying a whole tensor out and back would undo those writes.
    """
    engine_blocks = slice(0, None, 16)
    pull_blocks = slice(1, None, 2)
    written = 0
    device.expected[:, 0::2] = 0
    for layer, content in zip(device.layers, device.expected, strict=True):
        write(layer, content)
    alone = max(device.copy_round() for _ in range(_ROUNDS))
    stop = threading.Event()
    beside: list[float] = []

    def run_engine() -> None:
        nonlocal written
        while not stop.is_set():
            device.count_in(engine_blocks)
            written += 1

    with ThreadPoolExecutor(1) as threads:
        engine = threads.submit(run_engine)
        try:
            while not engine.done() and (len(beside) < _ROUNDS or written < _ENGINE_STEPS):
                beside.append(device.copy_round())
        finally:
            stop.set()
        engine.result()
    device.expected.view(np.int32)[:, engine_blocks] = written
    facts = {
        "engine_steps": written,
        "gb_s_alone": round(alone, 3),
        "gb_s_beside": round(float(np.median(beside)), 3),
        "bytes_undone": device.wrong_bytes(slice(0, None, 2)),
        "wrong_bytes": device.wrong_bytes(pull_blocks),
    }
    if undone := facts["bytes_undone"]:
        found = f"copies undid {undone:,} bytes that the engine wrote; pdkv is not safe here"
        return Answer("FAIL", found, facts)
    if wrong := facts["wrong_bytes"]:
        return Answer("FAIL", f"{wrong:,} bytes are wrong after a gather and a scatter", facts)
    speeds = f"{alone:.1f} GB/s alone, {facts['gb_s_beside']:.1f} beside it"
    return Answer("ok", f"no write was lost in {written} steps of the engine; {speeds}", facts)


def a_digest_sees_one_wrong_bit(device: Device) -> Answer:
    """A sound link never shows that `verify` can fail, so this spoils the bytes itself."""
    digester = device.copier
    random = np.random.default_rng()
    right = digester.digest(device.selection)
    missed = 0
    bits = range(32)  # the digest works on 32-bit words, so try each bit of one
    for bit in bits:
        layer = int(random.integers(_LAYERS))
        block = int(random.choice(device.blocks))
        spoilt = device.expected[layer, block].copy()
        words = spoilt.reshape(-1).view(np.uint32)
        words[random.integers(len(words))] ^= np.uint32(1 << bit)
        write(device.layers[layer][block], spoilt)
        if digester.digest(device.selection) == right:
            missed += 1
        write(device.layers[layer][block], device.expected[layer, block])
    facts = {"bits": len(bits), "missed": missed}
    if missed:
        return Answer("FAIL", f"it missed {missed} of {len(bits)}; do not rely on verify", facts)
    if digester.digest(device.selection) != right:
        return Answer("FAIL", "the same bytes gave two digests, so verify would fail pulls", facts)
    return Answer("ok", f"it saw each of {len(bits)}", facts)


CHECKS = the_copier_beside_a_writing_stream, a_digest_sees_one_wrong_bit


def run(check: Callable[[Device], Answer], subject: Subject) -> Answer:
    with subject.decode.start("decode", Device, subject.conditions) as device:
        return device.run(check)
