import pytest
import torch

import pdkv
from tests.engines import SHAPE
from tests.pump import stand_in_npu


@pytest.fixture
def npu(monkeypatch):
    return stand_in_npu.install(monkeypatch)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("path", "copies"), [("direct", 0), ("staged", 2)])
def test_an_aligned_device_cache_moves_and_each_copy_waits_for_its_stream(keep, npu, path, copies):
    source, target = (pdkv.KVCache.allocate(**SHAPE, device="npu:1") for _ in range(2))
    assert [t.data_ptr() % (2 << 20) for layer in source.tensors for t in layer] == [0] * 4
    source.tensors[1][1].normal_()
    settings = {"backend": "ascend", "staging_bytes": "1MiB", "path": path}
    prompt, decode = (
        keep(pdkv.PromptAgent(source, **settings)),
        keep(pdkv.DecodeAgent(target, **settings)),
    )
    assert npu.current.device == "npu:1"
    npu.calls.clear()
    assert decode.pull(prompt.offer("r", [7, 3], 8), into=[0, 1]).result().ok
    assert torch.equal(target.tensors[1][1][:2], source.tensors[1][1][[7, 3]])
    used = [call for call in npu.calls if call.startswith("stream")]
    assert used == ["stream finished"] * (copies + 2)  # and each side's sample of the new link


def test_device_memory_that_is_not_aligned_is_warned_about(npu):
    unaligned = stand_in_npu.aligned(576)[64:]  # made an allocation of its own below
    cache = pdkv.KVCache([(torch.from_numpy(unaligned.numpy()).view(8, 4, 2, 8),)], block_size=4)
    with pytest.warns(UserWarning, match="not aligned to 2 MiB"):
        pdkv.PromptAgent(cache, staging_bytes=0).close()
