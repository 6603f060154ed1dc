"""With no argument, pdkv waits for what its caller has queued on the device. No NPU is used."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest

import pdkv
from tests.engines import UNTOUCHED, Event, eventually, filled_with, holds
from tests.pump import stand_in_npu
from tests.pump.stand_in_npu import DEVICE, EngineStream
from tests.sides import BLOCKS, INTO, TOKENS, Decode, Desk, Prompt, RankSide

pytestmark = pytest.mark.filterwarnings("ignore:.*not aligned to 2 MiB")
SETTINGS = {"backend": "ascend", "staging_bytes": "1MiB"}


@pytest.fixture
def npu(monkeypatch):
    return stand_in_npu.install(monkeypatch)


@pytest.fixture
def prompt(keep, npu):
    return keep(Prompt(**SETTINGS))


@pytest.fixture(params=["direct", "staged"])
def decode(request, keep, npu):
    return keep(Decode(path=request.param, **SETTINGS))


def queue(npu, work):
    """On a new stream, which becomes this thread's current one."""
    stream = npu.current.stream = EngineStream()
    stream.queued.append(work)
    return stream


def assert_waits_for(stream, pull, decode):
    """An agent keeps asking whether the stream's work is done, and nothing moves meanwhile."""
    eventually(lambda: stream.asked >= 20 or pull.done())
    assert not pull.done()
    assert filled_with(decode.cache, range(decode.cache.num_blocks), UNTOUCHED)


@pytest.mark.parametrize("verb", ["offer", "extend"])
def test_nobody_reads_blocks_that_the_prefill_is_still_writing(npu, prompt, decode, verb):
    if verb == "extend":
        ticket = prompt.offer("req", [], TOKENS, written=0)
    prefill = queue(npu, lambda: prompt.prefill("req", BLOCKS, TOKENS))
    if verb == "extend":
        prompt.extend("req", BLOCKS, written=TOKENS)
    else:
        ticket = prompt.offer("req", BLOCKS, TOKENS)
    del npu.current.stream
    pull = decode.pull(ticket, into=INTO)
    assert_waits_for(prefill, pull, decode)
    prefill.run()
    assert decode.sound(pull).ok


def test_nor_over_ranks_if_the_caller_is_one_of_them(keep, npu, decode):
    rank = keep(RankSide(**SETTINGS))
    desk = keep(Desk.over([rank]))
    prefill = queue(npu, lambda: rank.prefill("req", BLOCKS, TOKENS))
    ticket = desk.offer("req", BLOCKS, TOKENS)
    del npu.current.stream
    pull = decode.pull(ticket, into=INTO)
    assert_waits_for(prefill, pull, decode)
    prefill.run()
    assert decode.sound(pull).ok and desk.ends() == {"req": "pulled"}
    desk.close()
    gc.collect()
    assert npu.opened == {DEVICE}


def test_a_pull_writes_after_the_last_owner_of_its_blocks(npu, prompt, decode):
    ticket = prompt.put()
    step = queue(npu, lambda: decode.prefill("the last owner", INTO, 32))
    pull = decode.pull(ticket, into=INTO)
    assert_waits_for(step, pull, decode)
    step.run()
    assert decode.sound(pull).ok


def test_so_does_one_that_takes_blocks_as_they_are_freed(npu, prompt, decode):
    pool = pdkv.BlockPool(8)
    blocks = pool.allocate(8)
    pull = decode.pull(prompt.put(), into=pool)
    eventually(lambda: prompt.claimed("req"))
    step = queue(npu, lambda: decode.prefill("the last owner", blocks, 32))
    pool.free(blocks)
    assert_waits_for(step, pull, decode)
    step.run()
    assert holds(decode.cache, "req", pull.result().blocks, range(TOKENS))


def test_a_pull_that_is_cancelled_meanwhile_gives_those_blocks_back(npu, prompt, decode):
    pool = pdkv.BlockPool(8)
    blocks = pool.allocate(8)
    pull = decode.pull(prompt.put(), into=pool)
    queue(npu, lambda: None)
    pool.free(blocks)
    eventually(lambda: pool.available == 0)
    pull.cancel()
    assert pull.result().blocks == [] and pool.available == 8
    assert filled_with(decode.cache, blocks, UNTOUCHED)


def test_work_that_is_queued_later_is_not_waited_for(npu, prompt, decode):
    stream = npu.current.stream = EngineStream()
    pull = decode.pull(prompt.put(), into=INTO)
    stream.queued.append(lambda: None)
    assert decode.sound(pull).ok


def test_an_event_of_the_callers_own_replaces_the_stream(npu, prompt, decode):
    queue(npu, lambda: None)
    (passed := Event()).set()
    assert decode.load(prompt.put(ready=passed), after=passed).ok
    assert decode.load(prompt.put("next", ready=True), "next", after=passed).ok


def test_a_new_thread_that_calls_does_not_open_device_0(npu, prompt, decode):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        ticket = first.submit(prompt.put).result()
        assert second.submit(decode.load, ticket).result().ok
    assert npu.opened == {DEVICE}
