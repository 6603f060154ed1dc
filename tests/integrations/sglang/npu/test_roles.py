"""Servers that switch between prefill and decode, on SGLang's own request in their event loops."""

import gc
import itertools
import json
import shlex
import threading
import weakref
from dataclasses import replace

import psutil
import pytest
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler_components.request_list import ListKind

import pdkv
from pdkv import sim
from tests.engines import eventually
from tests.integrations.sglang.npu import models, processes
from tests.integrations.sglang.npu.pair import Pair, RequestFailedError, prompt_of
from tests.integrations.sglang.npu.recipes import side
from tests.integrations.sglang.npu.test_transfers import metric

FEW = "--max-running-requests 4 --chunked-prefill-size 256"
SWITCHES = side(FEW, "--enable-pd-role-switch")
TP2 = side(SWITCHES, "--tp 2")
DECODE_CACHE = "--disaggregation-decode-enable-radix-cache"
PATIENT = "PDKV_POLICY=" + shlex.quote(json.dumps({"call_timeout": 100, "pull_timeout": 100}))
ONE_READ_STALLS = sim.Fault("pull", pause=True, times=1)

seeds = itertools.count()


def move(pair, length=301):
    """A new prompt for each decode engine, since a pool still has the KV of its earlier roles."""
    pair.move(*(prompt_of(length, next(seeds)) for _ in range(pair.decode.engines)))


def there_and_back(pair):
    move(pair)
    for _ in range(2):
        pair.swap()
        move(pair)
        assert (role_of(pair.prefill), role_of(pair.decode)) == ("prompt", "decode")


def agents_of(server):
    """Those of its first rank."""
    return server.ranks[0].manager.agents


def role_of(server):
    return agents_of(server).engine.stats()["role"]


def health_of(server):
    try:
        agents_of(server).engine.check_health()
    except pdkv.AgentUnhealthyError as error:
        return error.reason
    return "ready"


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--tp 4", ""),
        ("--tp 2 --attn-dp-size 2 --chunked-prefill-size 512", "--dp-size 2 --tp 2"),
    ],
)
def test_two_servers_swap_roles_and_back(serve, first, second):
    there_and_back(serve(models.LLAMA, side(SWITCHES, first), side(SWITCHES, second)))


@pytest.mark.parametrize(
    "model",
    [
        "QWEN3_NEXT",
        "DEEPSEEK_V4",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("DEEPSEEK_V3_2", "MIMO_V2_FLASH", "QWEN4", "MINIMAX_M3")
        ),
    ],
)
def test_the_first_role_s_description_of_a_cache_serves_the_other(serve, model):
    there_and_back(serve(getattr(models, model), TP2, SWITCHES))


def test_a_prefill_server_s_prefix_cache_does_not_fill_its_pool_while_it_decodes(serve):
    pair = serve(models.LLAMA, SWITCHES, SWITCHES)
    [rank] = pair.prefill.ranks

    def cached_tokens():
        with rank.visit():
            return rank.scheduler.tree_cache.evictable_size()

    pair.swap()
    for _ in range(4):  # more than the pool holds
        move(pair, 700)
        assert cached_tokens() == 0
    pair.swap()
    move(pair)
    assert cached_tokens() == 256


def test_a_prefix_cache_that_is_asked_for_in_decoding_serves_both_roles(serve):
    command = side(SWITCHES, DECODE_CACHE)
    pair = serve(models.LLAMA, command, command)
    for _ in range(2):
        pair.swap()
        prompt = prompt_of(301, next(seeds))
        pair.move(prompt)
        for rank in pair.prefill.ranks + pair.decode.ranks:
            with rank.visit():
                assert rank.scheduler.tree_cache.evictable_size() == 256


def test_a_prefix_cache_for_decoding_is_refused_beside_state(start):
    with pytest.raises(pdkv.InvalidArgumentError, match=f"leave out {DECODE_CACHE} or"):
        start("prefill", models.QWEN3_NEXT, side(SWITCHES, DECODE_CACHE))


def test_peers_that_never_switch_find_a_server_in_each_role(start):
    either = start("prefill", models.LLAMA, TP2)
    as_prefill = Pair(either, start("decode", models.LLAMA, FEW))
    as_decode = Pair(start("prefill", models.LLAMA, FEW), either)
    for _ in range(2):
        move(as_prefill)
        either.switch("decode")
        move(as_decode)
        either.switch("prefill")
    for server in (either, as_prefill.decode, as_decode.prefill):
        assert health_of(server) == "ready"
    assert agents_of(as_prefill.decode).engine.stats()["pulls"] == {"SUCCESS": 2}


def test_many_switches_leave_nothing_behind(serve):
    pair = serve(models.LLAMA, TP2, SWITCHES)
    process = psutil.Process()

    def held():
        listening = [each for each in process.net_connections() if each.status == "LISTEN"]
        return {
            "ports": sorted(each.laddr.port for each in listening),
            "instances": [(each.cluster_id, len(each.links)) for each in sim.instances()],
        }

    def count_threads():
        """Without those of the agents' loops, which come and go with the load."""
        of_loops = ("pdkv-prompt", "pdkv-decode", "pdkv-both")
        return process.num_threads() - sum(each.name in of_loops for each in threading.enumerate())

    there_and_back(pair)
    before = held()
    threads, descriptors = count_threads(), process.num_fds()
    old_buffers = []
    for _ in range(10):
        with pair.decode.ranks[0].visit():
            buffers = pair.decode.ranks[0].scheduler.disagg_metadata_buffers
            old_buffers.append(weakref.ref(buffers.output_ids))
        pair.swap()
        move(pair, 9)
    del buffers
    eventually(lambda: held() == before)
    eventually(lambda: count_threads() <= threads)
    eventually(lambda: process.num_fds() <= descriptors)
    gc.collect()
    assert not any(each() is not None for each in old_buffers)


def test_the_loss_of_an_earlier_role_s_peer_is_not_the_new_role_s_trouble(start):
    gone_before, gone_after = (start("prefill", models.LLAMA, FEW) for _ in range(2))
    either = start("decode", models.LLAMA, TP2)
    move(Pair(gone_before, either))
    agents_of(gone_before).close()
    eventually(lambda: health_of(either) == "no_peer_reachable")
    either.switch("prefill")
    eventually(lambda: health_of(either) == "ready")

    either.switch("decode")
    move(Pair(gone_after, either))
    either.switch("prefill")
    eventually(lambda: agents_of(gone_after).engine.stats()["links"] == 0)


def test_a_switch_while_the_cache_s_memory_is_released(serve):
    pair = serve(models.LLAMA, TP2, SWITCHES)
    servers = (pair.prefill, pair.decode)
    move(pair)
    for server in servers:
        (answer,) = server.control(io_struct.ReleaseMemoryOccupationReqInput(tags=["kv_cache"]))
        assert answer.success
    pair.swap()
    assert [health_of(server) for server in servers] == ["sleeping", "sleeping"]
    assert not sim.instances()
    for server in servers:
        server.control(io_struct.ResumeMemoryOccupationReqInput(tags=["kv_cache"]))
    there_and_back(pair)


def test_the_weights_are_followed_through_switches(serve, tmp_path):
    pair = serve(models.LLAMA, TP2, SWITCHES)
    replace(models.LLAMA, weight=2.0).save(tmp_path / "new")
    update = io_struct.UpdateWeightFromDiskReqInput(
        model_path=str(tmp_path / "new"), load_format="auto"
    )
    assert pair.prefill.control(update)[0].success
    pair.swap()
    with pytest.raises(RequestFailedError, match="'weights' differs"):
        move(pair)
    pair.prefill.abort_all()
    pair.settle()
    assert pair.prefill.control(update)[0].success
    there_and_back(pair)


def check_refusal(server, role):
    (answer,) = server.control(io_struct.PdRoleSwitchReqInput(new_role=role))
    assert "not idle" in answer.message and answer.safe_to_restore


def test_a_server_with_a_request_refuses_to_switch_and_serves_on(serve):
    pair = serve(models.LLAMA, TP2, SWITCHES)
    pair.prefill.submit(0, "waits", prompt_of(9), 10**6, pair.prefill.port)
    check_refusal(pair.prefill, "decode")
    pair.prefill.abort_all()
    there_and_back(pair)


def test_both_servers_refuse_to_switch_in_mid_pull_and_the_kv_arrives(serve):
    pair = serve(models.LLAMA, side(PATIENT, TP2), side(PATIENT, SWITCHES))

    def ask_both():
        faults.wait_paused(processes.PATIENCE)
        check_refusal(pair.prefill, "decode")
        check_refusal(pair.decode, "prefill")
        faults.resume()

    with sim.inject(ONE_READ_STALLS) as faults:
        pair.move(prompt_of(301, next(seeds)), meanwhile=ask_both)


def test_a_read_that_outlasts_an_abort_and_a_switch_fails_and_holds_nothing_up(start):
    small = side(PATIENT, TP2, "--max-total-tokens 1536")  # so two prompts must share some pages
    either = start("prefill", models.LLAMA, small)
    before = Pair(either, start("decode", models.LLAMA, side(PATIENT, FEW)))
    after = Pair(start("prefill", models.LLAMA, FEW), either)

    def is_computed():
        with either.ranks[0].visit():
            return either.ranks[0].scheduler.request_lists()[ListKind.PD_SENDING]

    def decode_into_the_pages_that_are_being_read():
        faults.wait_paused(processes.PATIENCE)
        eventually(is_computed, processes.PATIENCE)
        either.abort_all()
        either.switch("decode")
        move(after, 1000)
        faults.resume()

    given_up = pytest.raises(RequestFailedError, match="has given its request up")
    with sim.inject(ONE_READ_STALLS) as faults, given_up:
        before.move(prompt_of(1000), meanwhile=decode_into_the_pages_that_are_being_read)
    either.switch("prefill")
    move(before)


@pytest.mark.usefixtures("metrics")
def test_a_refused_link_is_counted_once_whatever_roles_follow(start):
    either = start("decode", models.LLAMA, TP2)
    other = start("prefill", models.LLAMA, side(FEW, "--kv-cache-dtype fp8_e5m2"))
    with pytest.raises(RequestFailedError):
        move(Pair(other, either))
    devices = [rank.manager.agent for rank in either.ranks]
    for device in devices:
        device.unlink([f"127.0.0.1:{other.port}"])  # or it would try again and again
    of_ranks = sum(device.stats()["refused_links"]["other_model"] for device in devices)
    engine = agents_of(either).engine  # a prefill server counts by this, and not by the first rank
    eventually(lambda: engine.stats()["refused_links"] == {"other_model": of_ranks})
    counted = metric("refused_links_total", cause="other_model")

    # Refusals are added when a request fails.
    either.switch("prefill")
    either.submit(0, "offered", prompt_of(9), 10**6, either.port)
    either.abort_all()
    eventually(either.endings)
    either.switch("decode")
    either.submit(0, "awaited", prompt_of(9), 10**6, start("prefill", models.LLAMA, FEW).port)
    eventually(lambda: agents_of(either).device.stats()["pulling_tokens"])
    either.abort_all()
    eventually(either.endings)
    assert metric("refused_links_total", cause="other_model") == counted


def test_a_rank_whose_agent_is_dead_switches_with_the_others(start):
    server = start("decode", models.LLAMA, TP2)
    server.run()
    server.ranks[1].manager.agents.close()
    server.switch("prefill")
    eventually(lambda: health_of(server) == "rank_missing")


def test_a_decode_server_that_may_switch_listens_on_its_bootstrap_port(start):
    server = start("decode", models.LLAMA, SWITCHES)
    assert agents_of(server).engine.address == f"127.0.0.1:{server.port}"
    assert role_of(server) == "decode"
    with pytest.raises(pdkv.InvalidArgumentError, match="may switch to that, listens on"):
        start("decode", models.LLAMA, side("PDKV_LISTEN=127.0.0.1:26000", SWITCHES))


def test_a_model_that_would_free_a_prefill_s_weights_may_not_switch(start):
    command = side("SGLANG_NPU_USE_MLAPO=1", SWITCHES)
    with pytest.raises(pdkv.InvalidArgumentError, match="leave out SGLANG_NPU_USE_MLAPO or"):
        start("decode", models.DEEPSEEK_V3_2, command)
    start("decode", models.DEEPSEEK_R1, command)
