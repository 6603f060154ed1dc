"""What the adapter says to the library, seen through a module that wraps the simulator."""

import importlib.util
import subprocess
import sys
import types

import pytest

import pdkv
import pdkv.sim
from pdkv import InvalidArgumentError, Status
from pdkv.pump import library
from tests.engines import make_cache
from tests.sides import Decode, Prompt


def library_with(**overrides):
    """The simulator, with these members of LLMDataDist replaced."""
    names = {name: getattr(pdkv.sim, name) for name in pdkv.sim.__all__}
    engine = type("LLMDataDist", (pdkv.sim.LLMDataDist,), overrides)
    return types.SimpleNamespace(**names | {"LLMDataDist": engine})


def options_sent(**settings):
    sent = {}

    def init(self, options):
        sent.update(options)
        pdkv.sim.LLMDataDist.init(self, options)

    pdkv.DecodeAgent(make_cache(), backend=library_with(init=init), **settings).close()
    return sent


def test_it_asks_for_the_one_sided_mode_with_our_timeout_and_no_port_for_a_puller():
    sent = options_sent(policy={"call_timeout": 1.5})
    assert (sent["llm.LocalCommRes"], sent["llm.SyncKvCacheWaitTime"]) == ("", "1500")
    assert "llm.listenIpInfo" not in sent


def test_the_librarys_own_options_pass_through():
    options = {"rdma_traffic_class": "132", "rdma_service_level": 4, "transfer_backend": "hixl"}
    sent = options_sent(backend_options=options | {"local_comm_res": {"version": "1.3"}})
    assert (sent["llm.RdmaTrafficClass"], sent["llm.RdmaServiceLevel"]) == ("132", "4")
    assert (sent["llm.TransferBackend"], sent["llm.LocalCommRes"]) == ("hixl", '{"version": "1.3"}')
    assert sent["llm.listenIpInfo"].startswith("127.0.0.1:")  # that backend needs one at both ends


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"rdma_trafic_class": 4}, "did you mean 'rdma_traffic_class'"),
        ({"rdma_traffic_class": 3}, "steps of 4"),
        ({"sync_kv_timeout": 5}, "call_timeout"),
        ({"transfer_backend": "rdma"}, "'hixl'"),
        ({"local_comm_res": '{"version": "1.3"}'}, "needs transfer_backend='hixl'"),
    ],
)
def test_an_option_that_the_library_would_swallow_is_refused(options, words):
    with pytest.raises(InvalidArgumentError, match=words):
        pdkv.DecodeAgent(make_cache(), backend_options=options)


@pytest.mark.skipif(importlib.util.find_spec("llm_datadist") is not None, reason="CANN is here")
def test_without_cann_it_says_what_is_missing_and_how_to_get_it():
    with pytest.raises(InvalidArgumentError, match=r"llm_datadist.*CANN toolkit.*set_env\.sh"):
        pdkv.PromptAgent(make_cache(), backend="ascend")
    with pytest.raises(InvalidArgumentError, match="llm_datadist"):
        library.load("auto", "npu:0")


def test_npu_tensors_never_go_to_the_simulator():
    with pytest.raises(InvalidArgumentError, match="only CPU memory"):
        library.load("sim", "npu:0")


def test_a_second_agent_in_a_process_that_allows_one_gets_a_clear_error():
    with pytest.raises(InvalidArgumentError, match="one instance in a process"):
        pdkv.DecodeAgent(make_cache(), backend=library_with(llm_engine_instance=object()))


def raising(error):
    def call(*_):
        raise error

    return call


@pytest.mark.parametrize(
    ("link_clusters", "status"),
    [
        (lambda *_: (Status.PARAM_INVALID, []), Status.PARAM_INVALID),
        (lambda *_: (0, []), Status.UNKNOWN_ERROR),
        (lambda *_: (0, [Status.LINK_FAILED]), Status.LINK_FAILED),
        (lambda *_: (207001, [207001]), Status.UNKNOWN_ERROR),
        (raising(pdkv.sim.LLMException("carries success")), Status.UNKNOWN_ERROR),
        (raising(RuntimeError("plain")), Status.UNKNOWN_ERROR),
    ],
)
def test_no_odd_answer_from_the_library_passes_for_success(keep, link_clusters, status):
    prompt = keep(pdkv.PromptAgent(make_cache()))
    decode = keep(pdkv.DecodeAgent(make_cache(), backend=library_with(link_clusters=link_clusters)))
    assert decode.link([prompt.address], atomic=False) == {prompt.address: status}


@pytest.mark.parametrize("call", ["init", "register"])
def test_a_library_that_cannot_start_stops_the_start_up_and_leaves_nothing(call):
    before = pdkv.sim.instances()
    with (
        pdkv.sim.inject(pdkv.sim.Fault(call, Status.FAILED)),
        pytest.raises(pdkv.PdkvError, match=r"could not (start|register).*FAILED.*pdkv doctor"),
    ):
        pdkv.PromptAgent(make_cache())
    assert pdkv.sim.instances() == before


STUCK_AT_EXIT = """
import atexit, pdkv, pdkv.sim
from tests.engines import make_cache
from tests.pump.test_datadist import library_with

def init(self, options):  # as Huawei's does
    pdkv.sim.LLMDataDist.init(self, options)
    atexit.register(lambda: self.finalize())

policy = {"call_timeout": 0.5, "max_attempts": 1}
prompt = pdkv.PromptAgent(make_cache())
decode = pdkv.DecodeAgent(make_cache(), backend=library_with(init=init), policy=policy)
stuck = pdkv.sim.inject(pdkv.sim.Fault("link", hang=True))
faults = stuck.__enter__()
while not faults.fired[0]:
    decode.link([prompt.address], atomic=False)
decode.close()
print("closed")
"""


def test_a_link_call_that_never_returns_hangs_neither_close_nor_exit():
    assert subprocess.check_output([sys.executable, "-c", STUCK_AT_EXIT], timeout=90) == b"closed\n"


@pytest.mark.parametrize("path", ["direct", "staged"])
@pytest.mark.parametrize("release", ["8.5", "9.0", "9.1", "9.2"])
def test_pulls_and_codes_pass_through_every_release(keep, monkeypatch, release, path):
    monkeypatch.setenv("PDKV_SIM_RELEASE", release)
    prompt, decode = keep(Prompt()), keep(Decode(path=path))
    faults = [pdkv.sim.Fault(call, Status.TIMEOUT, times=1) for call in ("link", "pull")]
    with pdkv.sim.inject(*faults):
        result = decode.load(prompt.put())
    assert result.ok and [attempt.status for attempt in result.attempts] == [Status.TIMEOUT] * 2


@pytest.mark.parametrize("option", ["transfer_backend", "llm.TransferBackend"])
def test_the_hixl_backend_is_refused_on_a_release_that_has_none(monkeypatch, option):
    monkeypatch.setenv("PDKV_SIM_RELEASE", "8.5")
    with pytest.raises(InvalidArgumentError, match=r"needs CANN 9\.0"):
        pdkv.DecodeAgent(make_cache(), backend_options={option: "hixl"})


def test_the_library_is_never_given_a_wildcard():
    settings = {"listen": "0.0.0.0:0", "advertise": "127.0.0.2", "secret": "s"}
    sent = options_sent(backend_options={"transfer_backend": "hixl"}, **settings)
    assert sent["llm.listenIpInfo"].startswith("127.0.0.2:")


def test_the_hixl_backend_must_listen_where_it_is_dialled():
    with pytest.raises(InvalidArgumentError, match=r"listens on, 127\.0\.0\.1, but advertise is"):
        options_sent(backend_options={"transfer_backend": "hixl"}, advertise="127.0.0.2")


@pytest.mark.parametrize("first", ["prompt", "decode"])
def test_an_agent_closes_cleanly_while_the_library_still_has_a_link(prompt_and_decode, first):
    prompt, decode = prompt_and_decode
    decode.link([prompt.address])
    with pdkv.sim.inject(pdkv.sim.Fault("unlink", Status.PARAM_INVALID)):
        for agent in (prompt, decode) if first == "prompt" else (decode, prompt):
            agent.close()
    assert not {prompt.cluster, decode.cluster} & {each.cluster_id for each in pdkv.sim.instances()}


@pytest.fixture
def prompt_and_decode(keep):
    return keep(Prompt()), keep(Decode())


EXIT_ORDER = """
import atexit, pdkv, pdkv.sim
from tests.engines import make_cache
from tests.pump.test_datadist import library_with

def init(self, options):  # Huawei's registers its handler later than an agent is first made, too
    atexit.register(lambda: print(agent.stats()["state"]))
    pdkv.sim.LLMDataDist.init(self, options)

agent = pdkv.PromptAgent(make_cache(), backend=library_with(init=init))
"""


def test_an_agent_is_closed_before_the_library_s_exit_handler_runs():
    assert subprocess.check_output([sys.executable, "-c", EXIT_ORDER], timeout=90) == b"dead\n"
