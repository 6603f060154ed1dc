"""Two real servers swap roles behind a router that stays up, and give one server's tokens."""

import contextlib
import json
import subprocess
import sys
import urllib.error
import urllib.request

import psutil
import pytest

from scripts import sglang_servers as servers
from scripts.vllm_servers import PATIENCE
from tests.engines import eventually
from tests.integrations.sglang.test_parallel_servers import ATTENTION_DP
from tests.integrations.sglang.test_servers import Fleet, ask, failed, prompt

pytestmark = pytest.mark.timeout(1800)

SWITCHES = ["--enable-pd-role-switch"]


def ask_to_switch(server, role):
    try:
        return server.post("/pd_role_switch", {"new_role": role, "decode_cuda_graph_memory_gb": 0})
    except urllib.error.HTTPError as error:
        return json.load(error)


def switch(server, role):
    """A server is idle only some time after its last answer."""
    while not (answer := ask_to_switch(server, role))["success"]:
        assert "not idle" in answer["message"], answer


def workers(router):
    with router.open("/workers") as response:
        return json.load(response)["workers"]


def swap(fleet):
    """As an operator would: take both out of the router, switch them, and put them back."""
    router = fleet.router
    without_a_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for worker in workers(router):
        removal = urllib.request.Request(f"{router.url}/workers/{worker['id']}", method="DELETE")
        without_a_proxy.open(removal).close()
    eventually(lambda: not workers(router), PATIENCE)
    fleet.prefill, fleet.decode = fleet.decode, fleet.prefill
    for role, server in (("prefill", fleet.prefill), ("decode", fleet.decode)):
        switch(server, role)
        worker = {"url": server.url, "worker_type": role, "bootstrap_port": server.ports[1]}
        router.post("/workers", worker)
    servers.wait_until_routing(router)


def run_pdkv(fleet, server, *command):
    address = f"{servers.HOST}:{server.ports[1]}"
    command = [sys.executable, "-m", "pdkv", *command, address]
    return subprocess.run(command, env=fleet.environment, capture_output=True, check=False).stdout


def status_of(fleet, server):
    (engine,) = json.loads(run_pdkv(fleet, server, "status", "--json"))["engines"]
    return engine


def held_by(server):
    """The threads and the descriptors of its schedulers."""
    children = psutil.Process(server.process.pid).children(recursive=True)
    schedulers = [each for each in children if "sglang::scheduler" in " ".join(each.cmdline())]
    assert schedulers
    threads = sum(each.num_threads() for each in schedulers)
    return threads, sum(each.num_fds() for each in schedulers)


class TestUnequalTp:
    @pytest.fixture(scope="class")
    @classmethod
    def fleet(cls, tmp_path_factory):
        model = servers.make_model(tmp_path_factory.mktemp("llama"))
        prefill = {"tp": 2, "arguments": SWITCHES}
        with contextlib.ExitStack() as stack:
            directory = tmp_path_factory.mktemp("pair")
            yield Fleet(directory, stack, model, prefill=prefill, decode={"arguments": SWITCHES})

    def test_they_swap_and_swap_back(self, fleet):
        fleet.check()
        for _ in range(2):
            swap(fleet)
            pulled = fleet.decode.metrics().get("pdkv_pulls_total", 0)
            offered = fleet.prefill.metrics().get("pdkv_offers_total", 0)
            fleet.check()
            fleet.wait_until_empty()
            assert fleet.decode.metrics()["pdkv_pulls_total"] == pulled + 5
            assert fleet.prefill.metrics()["pdkv_offers_total"] == offered + 5
            for role, server in (("prompt", fleet.prefill), ("decode", fleet.decode)):
                server.open("/health_generate").close()
                assert status_of(fleet, server)["stats"]["role"] == role

    def test_the_first_prefill_server_decodes_more_than_its_pool_holds(self, fleet):
        swap(fleet)
        for seed in range(4):
            ask(fleet.router, prompt(seed, 2500))
        fleet.check()
        swap(fleet)

    def test_a_busy_server_refuses_and_serves_on(self, fleet):
        with fleet.in_mid_prefill(21) as answers:
            for server, role in ((fleet.prefill, "decode"), (fleet.decode, "prefill")):
                answer = ask_to_switch(server, role)
                assert "not idle" in answer["message"] and answer["safe_to_restore"]
            fleet.prefill.open("/abort_request", {"rid": fleet.slow}).close()
            assert all(failed(each.result()) for each in answers)
        fleet.check()

    def test_an_operator_s_drain_outlasts_a_switch(self, fleet):
        server = fleet.prefill
        run_pdkv(fleet, server, "drain")
        swap(fleet)
        assert status_of(fleet, server)["reason"] == "draining"
        run_pdkv(fleet, server, "drain", "--undo")
        assert not status_of(fleet, server)["reason"]
        swap(fleet)

    def test_many_switches_leave_no_thread_or_descriptor(self, fleet):
        def swap_twice():
            for _ in range(2):
                swap(fleet)
                fleet.check(2)

        swap_twice()
        before = {server: held_by(server) for server in (fleet.prefill, fleet.decode)}
        rounds = 8
        for _ in range(rounds):
            swap_twice()
        # Each of up to three agents may keep a few more threads after a burst, but not one a round.
        for server, (threads, descriptors) in before.items():
            eventually(lambda: held_by(server)[0] < threads + rounds, PATIENCE)  # noqa: B023
            eventually(lambda: held_by(server)[1] <= descriptors, PATIENCE)  # noqa: B023


def test_data_parallel_attention_and_whole_replicas(tmp_path):
    model = servers.make_model(tmp_path / "model", "qwen3")
    prefill = {"arguments": [*SWITCHES, *ATTENTION_DP]}
    decode = {"arguments": [*SWITCHES, "--dp-size", 2]}
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, model, prefill=prefill, decode=decode)
        fleet.check()
        for _ in range(2):
            swap(fleet)
            fleet.check()
        fleet.wait_until_empty()


def test_a_model_with_windows(tmp_path):
    fields = {"sliding_window": 40, "num_hidden_layers": 4, "query_pre_attn_scalar": 32}
    fields["hidden_act"] = "gelu_pytorch_tanh"
    model = servers.make_model(tmp_path / "model", "gemma2", tie_word_embeddings=True, **fields)
    either = {"arguments": SWITCHES}
    with contextlib.ExitStack() as stack:
        fleet = Fleet(tmp_path, stack, model, prefill=either, decode=either)
        for _ in range(2):
            swap(fleet)
            fleet.check()
            fleet.check()
            fleet.wait_until_empty()
