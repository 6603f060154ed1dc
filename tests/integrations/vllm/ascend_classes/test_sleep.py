"""Sleep mode in vllm-ascend's own workers and allocator.

Only the driver's two calls are stand-ins. They make the cache's pages fatal to touch, and then give
them back full of garbage. The weights stay where they are, since these workers have none.
"""

import contextlib

import pytest
import torch
from vllm_ascend.device_allocator import camem

from tests.integrations.vllm.ascend_classes.engine import RECOMPUTE, move
from tests.integrations.vllm.unmapping import Unmapped

pytestmark = pytest.mark.timeout(900)

MODEL = "Qwen3-32B"
TOKENS = range(300)


class Driver:
    def __init__(self):
        self.tensors = {}  # by address
        self.unmapped = {}

    def unmap(self, handle):
        self.unmapped[handle[2]] = Unmapped([self.tensors[handle[2]]])

    def map(self, handle):
        self.unmapped.pop(handle[2]).map()


@pytest.fixture
def driver(monkeypatch, ascend):
    driver = Driver()
    monkeypatch.setenv("PYTORCH_NPU_ALLOC_CONF", "")  # earlier engines have set it
    monkeypatch.setattr(camem, "unmap_and_release", driver.unmap)
    monkeypatch.setattr(camem, "create_and_map", driver.map)
    monkeypatch.setattr(camem.CaMemAllocator, "instance", camem.CaMemAllocator())
    monkeypatch.setattr(torch.npu, "mem_get_info", lambda *_: (1 << 36, 1 << 36))
    yield driver
    for each in driver.unmapped.values():
        each.map()


def give_an_allocator(rank, driver):
    """One of its own, as it has in its own process, which knows of its cache's allocations."""
    allocator = camem.CaMemAllocator()
    for layer in rank.tensors:
        for tensor in rank.members(layer):
            storage = tensor.untyped_storage()
            handle = (0, storage.nbytes(), storage.data_ptr(), 0)
            allocator.pointer_to_data[storage.data_ptr()] = camem.AllocationData(handle, "kv_cache")
            driver.tensors[storage.data_ptr()] = tensor
    running = rank.running

    @contextlib.contextmanager
    def running_with_it():
        with running(), pytest.MonkeyPatch.context() as patch:
            patch.setattr(camem.CaMemAllocator, "instance", allocator)
            yield

    rank.running = running_with_it


def test_engines_that_have_slept_and_woken_move_every_byte_again(ascend, driver):
    options = {"enable_sleep_mode": True, "additional": {"weight_nz_mode": 0}}
    prompt = ascend("producer", MODEL, tp=2, **options)
    decode = ascend(
        "consumer", MODEL, **options | {"additional": options["additional"] | RECOMPUTE}
    )
    for rank in (*prompt.ranks, *decode.ranks):
        give_an_allocator(rank, driver)
    move(prompt, decode, TOKENS)

    decode.add(range(1000, 1300), prompt.ticket(range(1000, 1300)))
    prompt.ticket(range(2000, 2300))
    decode.step()
    for side in (decode, prompt):
        with side.process:
            side.core.sleep(level=1)
        assert side.scheduler.kv_cache_manager.usage == 0
    assert driver.unmapped.keys() == driver.tensors.keys()

    for side in (prompt, decode):
        with side.process:
            side.core.wake_up(["weights"])
            side.core.wake_up(["kv_cache"])
        side.drain()
    assert not driver.unmapped
    move(prompt, decode, TOKENS)
