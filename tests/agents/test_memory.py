"""sleep() and close() give memory back at once, so the garbage collector is off in these tests.

Memory is counted where it lives: as the process's shared mappings, and as torch's storages.
"""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import pdkv
from pdkv import Status
from pdkv.plan.cost import Pace
from pdkv.pump.trial import Trial
from pdkv.sim import Fault, inject
from tests.engines import SHAPE, eventually
from tests.pump import stand_in_npu
from tests.sides import BACKENDS, BLOCKS, INTO, PATIENCE, TOKENS

pytestmark = pytest.mark.filterwarnings("ignore:.*not aligned to 2 MiB")

SMALL = {"staging_bytes": "1MiB"}


def shared_mappings():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return {line for line in lines if "memfd:" in line}


class Memory:
    """What has been allocated since the test began, and is not yet free."""

    def __init__(self, monkeypatch, kind):
        self.npu = stand_in_npu.install(monkeypatch) if kind == "npu" else None
        self._device = {"numpy": None, "torch": "cpu", "npu": stand_in_npu.DEVICE}[kind]
        self._before = shared_mappings()
        self._storages = []
        if kind == "torch":
            monkeypatch.setenv("PDKV_SIM_COPIER", "torch")
        for name in "zeros", "from_numpy":
            monkeypatch.setattr(torch, name, self._noting(getattr(torch, name)))

    def _noting(self, allocate):
        def call(*arguments, **options):
            tensor = allocate(*arguments, **options)
            self._storages.append(StorageWeakRef(tensor.untyped_storage()))
            return tensor

        return call

    def cache(self):
        return pdkv.KVCache.allocate(**SHAPE, device=self._device)

    def held(self):
        storages = {each.cdata for each in self._storages if not each.expired()}
        return (shared_mappings() - self._before) | storages


@pytest.fixture(params=["numpy", "torch", "npu"])
def memory(request, monkeypatch):
    gc.disable()
    yield Memory(monkeypatch, request.param)
    gc.enable()


def pull(prompt, decode, **terms):
    """A pull that has ended, for the caller to keep."""
    started = decode.pull(prompt.offer("req", BLOCKS, TOKENS), into=INTO, **terms)
    started.exception()
    prompt.abort("req")
    return started


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kinds", [(pdkv.PromptAgent, pdkv.DecodeAgent), (pdkv.Agent, pdkv.Agent)])
def test_sleep_frees_all_but_the_caches_and_close_frees_those_too(memory, backend, kinds):
    caches = [memory.cache() for _ in kinds]
    only_the_caches = memory.held()
    settings = SMALL | {"backend_options": BACKENDS[backend], "path": "staged", "verify": "all"}
    agents = [kind(caches.pop(), **settings) for kind in kinds]
    pulls = []
    for _ in range(2):
        with inject(Fault("pull", Status.TIMEOUT, times=1)):
            pulls.append(pull(*agents))
        assert pulls[-1].result().ok and memory.held() > only_the_caches
        for agent in agents:
            agent.sleep()
        assert memory.held() == only_the_caches
        for agent in agents:
            agent.wake()
    pulls.append(pull(*agents))
    for agent in agents:
        agent.close()
    assert not memory.held()


@pytest.mark.parametrize("memory", ["npu"], indirect=True)
@pytest.mark.parametrize("verb", ["sleep", "close"])
def test_torch_is_made_to_hand_back_what_was_freed(memory, keep, verb):
    cache = memory.cache()
    only_the_cache, held_then = memory.held(), []
    memory.npu.empty_cache = lambda: held_then.append(memory.held())
    getattr(keep(pdkv.Agent(cache, **SMALL)), verb)()
    assert held_then == [only_the_cache]


@pytest.mark.parametrize("memory", ["npu"], indirect=True)
def test_a_device_that_is_stuck_in_the_engines_work_does_not_hold_up_close(memory):
    agent = pdkv.Agent(memory.cache(), policy={"call_timeout": 0.2}, **SMALL)
    with memory.npu.engine_backlog():
        agent.close()
        assert not memory.held() and "empty_cache" not in memory.npu.calls


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_close_frees_a_rank_and_a_reader_whose_pulls_have_failed(memory, path):
    with (
        pdkv.PromptRank(memory.cache(), **SMALL) as rank,
        pdkv.PromptAgent.for_ranks([rank.address]) as prompt,
        pdkv.DecodeAgent(memory.cache(), path=path, policy={"max_attempts": 1}, **SMALL) as decode,
    ):
        pulls = []
        for call in "link", "pull":
            with inject(Fault(call, Status.FAILED)):
                pulls.append(pull(prompt, decode))
        assert not any(each.result().ok for each in pulls)
    assert not memory.held()


@pytest.mark.parametrize("call", ["init", "register"])
def test_the_error_of_a_failed_start_or_wake_keeps_no_memory(memory, call):
    cache = memory.cache()
    only_the_cache = memory.held()
    with inject(Fault(call, Status.FAILED)), pytest.raises(pdkv.PdkvError) as of_the_start:
        pdkv.Agent(cache, **SMALL)
    assert memory.held() == only_the_cache
    with pdkv.Agent(cache, **SMALL) as agent:
        agent.sleep()
        with inject(Fault(call, Status.FAILED)), pytest.raises(pdkv.PdkvError) as of_the_wake:
            agent.wake()
        assert memory.held() == only_the_cache
    assert of_the_start.value.status is of_the_wake.value.status is Status.FAILED


@pytest.mark.parametrize("memory", ["npu"], indirect=True)
def test_nor_does_the_error_of_a_copier_that_fails_its_trial(memory, monkeypatch):
    cache = memory.cache()
    only_the_cache = memory.held()
    monkeypatch.setattr(Trial, "cost", lambda _: {}["root cause"])
    with pytest.raises(KeyError) as caught:
        pdkv.DecodeAgent(cache, **SMALL)
    assert memory.held() == only_the_cache and "root cause" in str(caught.value)


def test_a_failed_start_lets_go_of_the_cache_once_its_error_is_handled(memory):
    with inject(Fault("register", Status.FAILED)):
        try:
            pdkv.Agent(memory.cache(), **SMALL)
        except pdkv.PdkvError:
            assert memory.held()
    assert not memory.held()


@pytest.mark.parametrize("cause", ["the library", "a bug"])
def test_close_frees_a_dead_agent(memory, monkeypatch, cause):
    if cause == "a bug":
        monkeypatch.setattr(Pace, "observe", lambda *_: {}["root cause"])
    settings = SMALL | {"path": "staged", "policy": {"actions": {"FAILED": "dead"}}}
    with (
        pdkv.PromptAgent(memory.cache(), **SMALL) as prompt,
        pdkv.DecodeAgent(memory.cache(), **settings) as decode,
    ):
        with inject(Fault("pull", Status.FAILED, skip=0 if cause == "the library" else 1000)):
            kept = pull(prompt, decode)
        with pytest.raises(pdkv.AgentDeadError):
            decode.check_health()
    assert kept.done() and not memory.held()


def test_memory_stays_while_a_read_may_write_to_it_and_no_longer(memory):
    settings = SMALL | {"path": "staged", "read_cost": 0, "policy": {"call_timeout": 0.1}}
    with pdkv.PromptAgent(memory.cache(), **SMALL) as prompt:
        of_the_prompt = memory.held()
        cache = memory.cache()
        alive = weakref.ref(cache)
        with inject(Fault("pull", pause=True)) as faults:
            with pdkv.DecodeAgent(cache, **settings) as decode:
                del cache
                stuck = decode.pull(prompt.offer("req", BLOCKS, TOKENS), into=INTO)
                faults.wait_paused(PATIENCE)
            assert isinstance(stuck.exception(), pdkv.AgentDeadError)
            assert alive() and len(memory.held() - of_the_prompt) >= 3  # staging and probe too
    eventually(lambda: not memory.held())
