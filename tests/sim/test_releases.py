import pytest

from pdkv import Status, sim
from tests.sim.nodes import cluster_info, fails_with, options

OK = [Status.SUCCESS]


@pytest.fixture(params=["8.5", "9.0", "9.1", "9.2"])
def release(request, monkeypatch):
    monkeypatch.setenv("PDKV_SIM_RELEASE", request.param)
    return request.param


def test_codes_are_ints_only_from_9_1(release, node):
    reader = node()
    overall, [each] = reader.datadist.unlink_clusters([cluster_info(1)], force=True)
    with pytest.raises(sim.LLMException) as caught:
        reader.manager.pull_blocks(sim.BlocksCacheKey(1), reader.cache, [0], [0])
    assert overall is each is sim.LLMStatusCode.LLM_SUCCESS
    assert caught.value.status_code is sim.LLMStatusCode.LLM_NOT_YET_LINK
    assert caught.value.status_code.value == Status.NOT_YET_LINK
    assert isinstance(overall, int) == (release >= "9.1")


@pytest.mark.parametrize("tensors", [4, 1])
def test_a_call_holds_far_fewer_runs_before_9_1(release, node, tensors):
    source, reader = node(source=True, shape=(4, 1, 8)), node(shape=(4, 1, 8))
    assert reader.link(source) == OK
    most = (131064 - tensors) // 2 if release >= "9.1" else (7160 - 4) // 2
    layers = {"src_layer_range": range(tensors), "dst_layer_range": range(tensors)}
    reader.pull(source, [0] * most, [0] * most, tensor_num_per_layer=1, **layers)
    with fails_with(Status.PARAM_INVALID, "fit one call"):
        reader.pull(source, [0] * (most + 1), [0] * (most + 1), tensor_num_per_layer=1, **layers)
    assert reader.info.reads == most * tensors


def test_an_option_that_the_release_lacks_is_silently_lost(release):
    generated = options(transfer_backend="hixl", global_resource_config="{}")
    assert ("llm.TransferBackend" in generated) == (release >= "9.0")
    assert ("llm.GlobalResourceConfig" in generated) == (release >= "9.2")


def test_hixl_cs_links_from_9_1(release, node):
    terms = {"transfer_backend": "hixl", "local_comm_res": '{"version": "1.3"}'}
    statuses = node(**terms).link(node(source=True, **terms))
    assert statuses == [Status.SUCCESS if release >= "9.1" else Status.PARAM_INVALID]
