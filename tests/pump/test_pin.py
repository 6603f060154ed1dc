"""The link call that keeps a hixl library's buffer. As a module, the simulator counts as real."""

import threading

import pytest

import pdkv
import pdkv.sim
from pdkv.pump import pin
from tests.engines import eventually, holds, make_cache, prefill

HIXL = {"transfer_backend": "hixl"}


@pytest.fixture
def calls(monkeypatch):
    """How many link calls are running, after each that has started or ended."""
    history, lock, link = [0], threading.Lock(), pdkv.sim.LLMDataDist.link_clusters

    def note(change):
        with lock:
            history.append(history[-1] + change)

    def counted(*arguments):
        note(1)
        try:
            return link(*arguments)
        finally:
            note(-1)

    monkeypatch.setattr(pdkv.sim.LLMDataDist, "link_clusters", counted)
    return history


def test_a_call_waits_for_as_long_as_the_agent_is_awake(keep, calls):
    source, cache = make_cache(), make_cache()
    prefill(source, "req", [3], 4)
    prompt = keep(pdkv.PromptAgent(source, backend=pdkv.sim, backend_options=HIXL))
    with pdkv.Agent(cache, backend=pdkv.sim, backend_options=HIXL) as agent:
        assert agent.pull(prompt.offer("req", [3], 4), into=[1]).result().ok
        assert holds(cache, "req", [1], range(4))
        agent.unlink([prompt.address])
        assert calls == [0, 1, 2, 1]
        agent.sleep()
        assert calls[-1] == 0 and len(pdkv.sim.instances()) == 1
        agent.wake()
        assert calls[-1] == 1
    assert calls[-1] == 0 and len(pdkv.sim.instances()) == 1
    assert not [thread for thread in threading.enumerate() if thread.name == "pdkv-pin"]


def test_its_successor_starts_before_it_ends(monkeypatch, calls):
    monkeypatch.setattr(pin, "_RENEWAL", 0.01)
    with pdkv.Agent(make_cache(), backend=pdkv.sim, backend_options=HIXL):
        eventually(lambda: len(calls) > 10)
        assert set(calls[1:]) == {1, 2}
    assert calls[-1] == 0


@pytest.mark.parametrize(
    ("kind", "options"),
    [(pdkv.Agent, {}), (pdkv.PromptAgent, HIXL), (pdkv.DecodeAgent, HIXL)],
)
def test_no_other_agent_needs_one(calls, kind, options):
    with kind(make_cache(), backend=pdkv.sim, backend_options=options):
        assert calls == [0]


def test_a_pool_of_channels_is_refused_since_every_link_would_wait():
    options = HIXL | {"global_resource_config": {"channel_pool.max_channel": "8"}}
    with pytest.raises(pdkv.InvalidArgumentError, match="channel_pool"):
        pdkv.Agent(make_cache(), backend=pdkv.sim, backend_options=options)
    assert not pdkv.sim.instances()
