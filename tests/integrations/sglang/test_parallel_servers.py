"""Real servers with data, context and pipeline parallelism give the tokens of one plain server."""

import contextlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from scripts import sglang_servers as servers
from tests.integrations.sglang.test_servers import PROMPTS, Fleet, failed

pytestmark = pytest.mark.timeout(1800)

ROOMS = count(1000)
TOKEN_BYTES = 3 * 2 * 4 * 32 * 4  # layers, K and V, heads, values, and float32
CHECKSUM = ["--disaggregation-enable-kv-checksum"]
ATTENTION_DP = ["--tp-size", 2, "--attn-dp-size", 2, "--enable-dp-lm-head"]
ATTENTION_DP += ["--chunked-prefill-size", 128]  # which its engines share
CONTEXT = ["--tp-size", 2, "--attn-cp-size", 2, "--enable-prefill-cp", "--cp-strategy", "zigzag"]
ROUND_ROBIN = ["--load-balance-method", "round_robin"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Both servers start with data-parallel attention. Later tests replace one or the other."""
    model = servers.make_model(tmp_path_factory.mktemp("qwen3"), "qwen3", num_hidden_layers=3)
    prefill = {"arguments": [*ATTENTION_DP, *ROUND_ROBIN, *CHECKSUM]}
    decode = {"arguments": [*ATTENTION_DP, *CHECKSUM]}
    with contextlib.ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("pair"), stack, model, prefill=prefill, decode=decode)


def replace(fleet, **arguments):
    """Start servers with other arguments in the place of the present ones."""
    for mode, given in arguments.items():
        old = getattr(fleet, mode)
        old.kill()
        setattr(fleet, mode, fleet.start(mode, ports=old.ports, arguments=given))
    for mode in arguments:
        getattr(fleet, mode).wait_until_ready()


def check_requests_and_aborts(fleet, *to_flush):
    fleet.check()
    fleet.check()  # from the prefix cache
    for told in ("prefill", "decode"):
        with fleet.in_mid_prefill(next(ROOMS)) as (there, here):
            getattr(fleet, told).open("/abort_request", {"rid": fleet.slow}).close()
            assert failed(here.result())
            fleet.prefill.open("/abort_request", {"rid": fleet.slow}).close()
            assert failed(there.result())
    fleet.wait_until_empty(*to_flush)
    fleet.check()


def update_weights(server, model):
    """A pipeline holds a batch for a moment after it has answered, and would refuse a flush."""
    server.post("/update_weights_from_disk", {"model_path": str(model), "flush_cache": False})


def engine_of_a_request(fleet, room, **routing):
    """Ask both servers as a router does, check the tokens, and say which engine computed them."""
    meeting = {"bootstrap_host": servers.HOST, "bootstrap_port": fleet.prefill.ports[1]}
    body = servers.request(PROMPTS[2], 12, bootstrap_room=room, **meeting)
    with ThreadPoolExecutor(1) as threads:
        there = threads.submit(servers.generate, fleet.prefill, body | routing)
        assert servers.generate(fleet.decode, body).get("output_ids") == fleet.expected[2][0]
    return there.result()["meta_info"]["dp_rank"]


def test_data_parallel_attention_on_both_sides(fleet):
    check_requests_and_aborts(fleet)
    assert {engine_of_a_request(fleet, room) for room in (2, 4)} == {0, 1}
    for engine in (1, 1, 0):
        assert engine_of_a_request(fleet, 6, routed_dp_rank=engine) == engine


def test_the_flag_for_checksums_has_every_token_compared(fleet):
    addresses = re.findall(r"for this decode engine at (\S+)", fleet.decode.log.read_text())
    command = [sys.executable, "-m", "pdkv", "status", "--json", *addresses]

    def verified_bytes():
        engines = json.loads(subprocess.check_output(command, env=fleet.environment))["engines"]
        return sum(each["stats"]["verified_bytes"] for each in engines)

    before = verified_bytes()
    fleet.check()
    assert verified_bytes() - before == sum(map(len, PROMPTS)) * TOKEN_BYTES


def test_whole_replicas_that_follow_the_room_and_prefill_optimistically(fleet):
    replace(fleet, prefill=["--dp-size", 2, "--optimistic-prefill-attempts", 2])
    fleet.check()
    assert [engine_of_a_request(fleet, room) for room in (2, 3)] == [0, 1]
    assert engine_of_a_request(fleet, 4, routed_dp_rank=1) == 1
    fleet.wait_until_empty()


def test_context_parallelism_in_a_pipeline_over_two_nodes(fleet):
    """Both nodes are on this machine. At the end, the second stage's dies."""
    nodes = ["--nnodes", 2, "--dist-init-addr", f"{servers.HOST}:{servers.free_port()}"]
    arguments = [*CONTEXT, "--pp-size", 2, *nodes]
    with servers.server(
        fleet.model,
        fleet.directory / "second-node.log",
        "prefill",
        arguments=[*arguments, "--node-rank", 1],
        env=fleet.environment,
    ) as second_node:
        replace(fleet, prefill=arguments)
        check_requests_and_aborts(fleet)
        with fleet.in_mid_prefill(next(ROOMS)) as (_, here):
            second_node.kill()
            assert failed(here.result())
            fleet.prefill.kill()
    fleet.decode.open("/flush_cache?timeout=100", {}).close()


def test_pipelines_of_unequal_depth_and_an_update_of_their_weights(fleet, tmp_path):
    replace(fleet, prefill=["--pp-size", 3], decode=["--pp-size", 2])
    # SGLang's own loop deadlocks if a decode server with a pipeline is told to flush its cache.
    check_requests_and_aborts(fleet, fleet.prefill)
    other = servers.make_model(tmp_path, "qwen3", num_hidden_layers=3, seed=1)
    update_weights(fleet.prefill, other)
    assert failed(servers.generate(fleet.router, servers.request(PROMPTS[2], 4)))
    update_weights(fleet.prefill, fleet.model)
    fleet.check()
