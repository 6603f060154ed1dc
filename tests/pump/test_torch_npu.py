"""Agents on the stand-in for torch_npu, whose docstring lists the habits that they must survive."""

import gc
import threading
import time

import pytest

import pdkv
from pdkv import Action, Status
from pdkv.pump import workspace
from pdkv.sim import Fault, inject
from tests.engines import UNTOUCHED, eventually, filled_with, holds
from tests.pump import stand_in_npu
from tests.pump.stand_in_npu import DEVICE, LAUNCH_FAILED, OUT_OF_MEMORY, Upload
from tests.sides import INTO, WAVE, Decode, Prompt, decisions

pytestmark = pytest.mark.filterwarnings("ignore:.*not aligned to 2 MiB")

SETTINGS = {"backend": "ascend", "staging_bytes": "1MiB"}
PROMPT, DECODE = 0, 1  # their streams
GATHER, SCATTER, DIGEST = "index_select", "index_put_", "mul_"


@pytest.fixture
def npu(monkeypatch):
    return stand_in_npu.install(monkeypatch)


@pytest.fixture
def pair(keep, npu):
    def start(path="staged", **settings):
        return keep(Prompt(**SETTINGS)), keep(Decode(path=path, **SETTINGS | settings))

    return start


def cause_of_death(agent):
    def cause():
        try:
            agent.check_health()
        except pdkv.AgentDeadError as error:
            return error
        except pdkv.AgentUnhealthyError:
            pass
        return None

    return eventually(cause)


def assert_died_of(agent, cause):
    error = cause_of_death(agent)
    assert error.status is Status.COPY_CACHE_FAILED and cause in str(error)


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_no_thread_opens_device_0_to_destroy_an_event(npu, pair, path):
    prompt, decode = pair(path)
    for number in range(10):
        with inject(Fault("pull", pause=True)):  # until only the agents refer to the events
            ticket = prompt.put(f"r{number}", ready=npu.Event())
            pull = decode.pull(ticket, into=INTO, after=npu.Event())
        assert pull.result().ok
    prompt.ends(10)
    prompt.close()
    decode.close()
    gc.collect()
    assert len(npu.destroyed) == 20
    assert any(thread.startswith("pdkv-") for thread, _ in npu.destroyed)
    assert npu.opened == {DEVICE}


def test_every_thread_of_an_agent_has_set_its_device(npu, pair, monkeypatch):
    def noting(chosen):
        joined.add(threading.current_thread())
        set_device(chosen)

    before, joined, set_device = set(threading.enumerate()), set(), npu.set_device
    monkeypatch.setattr(npu, "set_device", noting)
    prompt, decode = pair()
    decode.stall(prompt.put())  # which makes the loop add a thread
    started = {each for each in set(threading.enumerate()) - before if "sim" not in each.name}
    assert {"pdkv-copier", "pdkv-decode", "pdkv-prompt"} <= {each.name for each in started}
    eventually(lambda: started <= joined)
    assert decode.resume().ok


def test_a_staged_pull_does_not_wait_for_the_engine_s_task_queue(npu, pair):
    prompt, decode = pair(verify="all")
    ordinary = npu.Stream(DEVICE)
    with npu.engine_backlog():
        waiting = threading.Thread(target=ordinary.synchronize)
        waiting.start()
        assert decode.load(prompt.put()).ok
        assert waiting.is_alive()
    waiting.join()
    assert not npu.streams[PROMPT].queued and not npu.streams[DECODE].queued


def test_indices_go_up_from_pinned_memory_without_blocking(npu, pair):
    prompt, decode = pair()
    npu.uploads.clear()
    assert decode.load(prompt.put()).ok
    assert npu.uploads == {Upload(pinned=True, non_blocking=True)}
    assert not any(stream.pending for stream in npu.streams)


def test_the_pinned_index_is_not_reused_before_the_device_has_read_it(keep, npu, monkeypatch):
    monkeypatch.setattr(workspace, "_INDEX_NUMBERS", 2048)
    shape = {"layout": "HND", "num_blocks": 400}  # 8 lines in each block of each tensor
    prompt = keep(Prompt(shape, **SETTINGS | {"staging_bytes": "16MiB"}))
    policy = {"wave_blocks": 400}
    decode = keep(
        Decode(shape, path="staged", policy=policy, **SETTINGS | {"staging_bytes": "16MiB"})
    )
    for stream in npu.streams:
        stream.launched.clear()
    ticket = prompt.put("req", range(399, -1, -1), 1600)
    result = decode.load(ticket, into=list(range(400)))
    assert result.ok
    for stream in npu.streams:
        assert stream.launched.count("aten::copy_") > result.reads  # several uploads in one copy


def test_no_read_lands_in_cells_that_a_slow_scatter_has_yet_to_read(keep, npu):
    small = SETTINGS | {"staging_bytes": 2048}  # which the pull fills twice
    prompt = keep(Prompt(**small))
    decode = keep(Decode(path="staged", policy={"wave_blocks": 8}, **small))
    npu.streams[DECODE].on_launch = lambda *_: time.sleep(0.005)
    result = decode.load(prompt.put())
    assert result.ok and not result.attempts and result.reads >= 8


@pytest.mark.parametrize("wave", [0, 2])
@pytest.mark.parametrize(
    ("side", "operator"),
    [(PROMPT, GATHER), (DECODE, SCATTER), (PROMPT, DIGEST), (DECODE, DIGEST)],
    ids=["gather", "scatter", "prompt's digest", "decode's digest"],
)
def test_an_agent_whose_launch_has_failed_dies_and_no_pull_succeeds(
    npu, pair, side, operator, wave
):
    prompt, decode = agents = pair(verify="all" if operator == DIGEST else "off")
    npu.streams[side].fail(operator, skip=wave)  # a wave is one operator here
    pull = decode.pull(prompt.put(), into=INTO)
    if side == DECODE:  # what it has written can no longer be zeroed
        assert isinstance(pull.exception(), pdkv.AgentDeadError)
    else:
        result = pull.result()
        assert not result.ok and result.loaded_tokens <= wave * WAVE
        assert holds(decode.cache, "req", INTO, range(result.loaded_tokens))
    assert_died_of(agents[side], LAUNCH_FAILED)
    assert agents[1 - side].stats()["state"] != "dead"


def test_an_agent_whose_zeroing_has_failed_dies(npu, pair):
    prompt, decode = pair("direct")
    npu.streams[DECODE].fail(SCATTER)
    with inject(Fault("pull", Status.FEATURE_NOT_ENABLED, skip=1, landed=0.5)):
        error = decode.pull(prompt.put(), into=INTO).exception()
    assert isinstance(error, pdkv.AgentDeadError)
    assert_died_of(decode, LAUNCH_FAILED)


@pytest.mark.parametrize("side", [PROMPT, DECODE], ids=["gather", "scatter"])
def test_an_agent_whose_stream_cannot_be_waited_for_dies(npu, pair, side):
    prompt, decode = agents = pair()
    npu.streams[side].wait_code = 507011
    pull = decode.pull(prompt.put(), into=INTO)
    assert pull.exception() if side == DECODE else pull.result().loaded_tokens == 0
    assert_died_of(agents[side], "507011")


@pytest.mark.parametrize(
    ("side", "operator"),
    [(PROMPT, GATHER), (DECODE, SCATTER), (PROMPT, DIGEST), (DECODE, DIGEST)],
    ids=["gather", "scatter", "prompt's digest", "decode's digest"],
)
def test_a_copy_that_runs_out_of_memory_is_tried_again(npu, pair, side, operator):
    prompt, decode = pair(verify="all" if operator == DIGEST else "off")
    npu.streams[side].fail(operator, OUT_OF_MEMORY, skip=2)
    result = decode.load(prompt.put())
    assert result.ok and decisions(result) == [(Status.DEVICE_OUT_OF_MEMORY, Action.INCREMENTAL)]
    for agent in prompt, decode:
        agent.check_health()
        eventually(lambda agent=agent: not agent.stats()["staging_bytes_used"])


def test_a_rank_that_stays_out_of_memory_leaves_the_prefix_before_it(npu, pair):
    prompt, decode = pair(policy={"backoff": 0.001})
    npu.streams[PROMPT].fail(GATHER, OUT_OF_MEMORY, skip=2, times=1000)
    result = decode.load(prompt.put())
    assert (result.status, result.loaded_tokens) == (Status.DEVICE_OUT_OF_MEMORY, 2 * WAVE)
    assert not decode.stats()["staging_bytes_used"]
    eventually(lambda: not prompt.stats()["staging_bytes_used"])


def test_zeroing_that_runs_out_of_memory_is_tried_again(npu, pair):
    prompt, decode = pair("direct")
    npu.streams[DECODE].fail(SCATTER, OUT_OF_MEMORY)
    with inject(Fault("pull", Status.FEATURE_NOT_ENABLED, skip=1, landed=0.5)):
        result = decode.load(prompt.put())
    assert result.loaded_tokens == WAVE and filled_with(decode.cache, INTO[2:4], 0)
    assert npu.streams[DECODE].failures == 1
    decode.check_health()


@pytest.mark.parametrize("side", [Prompt, Decode])
@pytest.mark.parametrize("operator", [GATHER, SCATTER])
def test_a_device_that_copies_wrong_bytes_is_refused_at_the_start(npu, side, operator):
    def one_line_off(name, arguments):
        if operator in name:
            arguments[0] = arguments[0].roll(1, 0)

    npu.on_launch = one_line_off
    before = len(pdkv.sim.instances())
    with pytest.raises(pdkv.PdkvError, match="wrong bytes") as caught:
        side(**SETTINGS)
    assert caught.value.status is Status.COPY_CACHE_FAILED
    assert len(pdkv.sim.instances()) == before


def test_a_device_that_multiplies_otherwise_is_refused_only_for_verify(keep, npu):
    def saturating(name, arguments):
        if DIGEST in name:
            arguments[1] = arguments[1].sign()

    npu.on_launch = saturating
    with pytest.raises(pdkv.PdkvError, match="int64"):
        Decode(verify="all", **SETTINGS)
    assert keep(Decode(path="staged", **SETTINGS)).load(keep(Prompt(**SETTINGS)).put()).ok


def test_proving_the_copier_leaves_the_cache_alone(npu, pair):
    for agent, stream in zip(pair(), npu.streams, strict=True):
        assert any(SCATTER in name for name in stream.launched)
        assert filled_with(agent.cache, range(agent.cache.num_blocks), UNTOUCHED)
