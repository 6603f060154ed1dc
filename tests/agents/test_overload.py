"""More pulls than a link can serve. Each call takes 20 ms here, and moves one block of a pull."""

import time

import numpy as np
import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.sim.transfers import CacheManager
from tests.engines import eventually, holds
from tests.sides import PATIENCE, Decode, Prompt

SHAPE = {"num_blocks": 256}  # blocks of 512 bytes
BLOCKS = 10
each_path = pytest.mark.parametrize("path", ["direct", "staged"])


@pytest.fixture
def decode(keep, path):
    return keep(Decode(SHAPE, path=path, staging_bytes=2048, policy={"wave_blocks": None}))


@pytest.fixture
def prompt(keep):
    return keep(Prompt(SHAPE, lease=2))


def burst(prompt, decode, count, **terms):
    places = [list(range(n * BLOCKS, (n + 1) * BLOCKS)) for n in range(count)]
    decode.link([prompt.address])
    tickets = [prompt.put(f"r{n}", blocks, 4 * BLOCKS) for n, blocks in enumerate(places)]
    return [decode.pull(t, into=into, **terms) for t, into in zip(tickets, places, strict=True)]


def slow_link():
    return inject(Fault("pull", delay=0.02))


@each_path
def test_patient_pulls_end_oldest_first_with_their_offers_held(prompt, decode):
    ended = []
    with slow_link():
        pulls = burst(prompt, decode, 15, timeout=600)
        for number, pull in enumerate(pulls):
            pull.add_done_callback(lambda _, number=number: ended.append(number))
        assert all(pull.result().ok and not pull.result().attempts for pull in pulls)
    assert pulls[-1].result().seconds > 2
    eventually(lambda: len(ended) == 15)
    # The first waves are cut before the link has been timed, and another pull may pass one.
    assert ended[2:] == list(range(2, 15))


@each_path
def test_a_burst_that_cannot_all_end_in_time_is_partly_served_and_partly_refused(prompt, decode):
    with slow_link():
        results = [pull.result() for pull in burst(prompt, decode, 25, timeout=3)]
    served = [n for n, result in enumerate(results) if result.ok]
    refused = [result for result in results if result.status is Status.LINK_BUSY]
    assert served[:2] == [0, 1] and len(refused) >= 5
    assert all(not result.nbytes and "overloaded" in result.message for result in refused)
    assert all(holds(decode.cache, f"r{n}", range(n * BLOCKS, 256), range(40)) for n in served)
    assert len(prompt.ends(25)) == 25 and not decode.stats()["open_breakers"]
    assert decode.load(prompt.put()).ok


@each_path
def test_a_small_pull_passes_large_ones(prompt, decode):
    with slow_link():
        large = burst(prompt, decode, 20, timeout=600)
        eventually(lambda: decode.stats()["pulls_running"])
        assert decode.pull(prompt.put("small", [250], 4), into=[250]).result().ok
        assert not large[-1].done()
        for pull in large:
            pull.cancel()


@pytest.mark.parametrize(("path", "stalls"), [("direct", 3), ("direct", 12), ("staged", 3)])
def test_stalls_at_the_start_get_no_pull_refused_that_has_time(prompt, decode, stalls):
    decode.link([prompt.address])
    with inject(Fault("pull", delay=0.25, times=stalls), Fault("pull", delay=0.004)):
        results = [pull.result() for pull in burst(prompt, decode, 20, timeout=20)]
    assert [result.message for result in results if not result.ok] == []


@pytest.mark.parametrize("path", ["direct"])
def test_the_lowest_priority_goes_first_and_passes_small_pulls_too(prompt, decode):
    ended = []
    ticket = prompt.put("shared", range(2 * BLOCKS), 8 * BLOCKS, readers=None)
    with slow_link():
        assert decode.pull(ticket, into=range(20), timeout=600).result().ok  # which times the link
    with inject(Fault("pull", times=1, pause=True), Fault("pull", delay=0.02)) as faults:
        pulls = [decode.pull(ticket, into=range(20), timeout=600, priority=-9)]
        faults.wait_paused(PATIENCE)
        for priority in 3, -1, 2, 0:
            into = range(20 * len(pulls), 20 * len(pulls) + 20)
            pulls.append(decode.pull(ticket, into=into, timeout=600, priority=priority))
            pulls[-1].add_done_callback(lambda _, priority=priority: ended.append(priority))
        pulls.append(decode.pull(prompt.put("small", [250], 4), into=[250], priority=1))
        pulls[-1].add_done_callback(lambda _: ended.append(1))
        eventually(lambda: prompt.stats()["claims_open"] == 6)
        faults.resume()
        assert all(pull.result().ok for pull in pulls)
    eventually(lambda: len(ended) == 5)
    assert ended == [-1, 0, 1, 2, 3]


@pytest.mark.parametrize("path", ["direct"])
def test_under_overload_an_urgent_pull_is_served_and_another_is_refused(prompt, decode):
    with slow_link():
        others = burst(prompt, decode, 24, timeout=3)
        ticket = prompt.put("urgent", range(240, 250), 40)
        assert decode.pull(ticket, into=range(240, 250), timeout=3, priority=-1).result().ok
        assert others[-1].result().status is Status.LINK_BUSY


@pytest.mark.parametrize("path", ["direct"])
def test_time_in_our_own_queue_does_not_open_the_peer_s_breaker(prompt, decode):
    decode.link([prompt.address])
    with inject(Fault("pull", Status.TIMEOUT, times=1, pause=True)) as first:
        pulls = burst(prompt, decode, 8, timeout=2)
        first.wait_paused(PATIENCE)
        eventually(lambda: prompt.stats()["claims_open"] == 8)
        with inject(Fault("pull", pause=True)):
            first.resume()  # every pull now has a failure behind it, and waits again
            eventually(lambda: sum(pull.done() for pull in pulls) >= 6)
    assert all(pull.result().attempts for pull in pulls)
    assert not decode.stats()["open_breakers"]


@pytest.mark.parametrize("path", ["direct"])
def test_a_pool_that_is_slow_to_free_blocks_is_not_taken_for_a_slow_link(prompt, decode):
    pool = pdkv.BlockPool(200)
    taken = pool.allocate(200)
    tickets = [prompt.put(f"r{n}", range(100), 400) for n in range(2)]
    pulls = [decode.pull(ticket, into=pool, timeout=PATIENCE) for ticket in tickets]
    for _ in range(5):
        time.sleep(0.3)
        pool.free([taken.pop()])
    pool.free(taken)
    assert all(pull.result().ok for pull in pulls)


def hybrid_cache():
    """A state is 24 times as large as an attention block."""
    attention = np.zeros((512, 4, 1, 128), np.uint8)
    state = np.zeros((64, 24 * 512), np.uint8)
    groups = [pdkv.CacheGroup({"attention": attention}, block_size=4)]
    return pdkv.KVCache.of_groups([*groups, pdkv.CacheGroup({"state": state}, state=True)])


def test_after_many_short_prompts_with_a_large_state_a_long_one_is_not_refused(keep, monkeypatch):
    """The short ones take 1.3 s, and the long one 0.6 s. By its count of blocks it would be 8 s."""
    pull_blocks = CacheManager.pull_blocks

    def slowly(manager, key, cache, src_blocks, dst_blocks, **options):
        block_bytes = cache.cache_desc.size // cache.cache_desc.shape[0]
        time.sleep(len(dst_blocks) * block_bytes / 400_000)
        pull_blocks(manager, key, cache, src_blocks, dst_blocks, **options)

    prompt = keep(pdkv.PromptAgent(hybrid_cache()))
    decode = keep(pdkv.DecodeAgent(hybrid_cache(), path="direct", staging_bytes=16384))
    monkeypatch.setattr(CacheManager, "pull_blocks", slowly)
    prompts = [[[number], [number]] for number in range(40)] + [[list(range(40, 512)), [40]]]
    pulls = []
    for number, tables in enumerate(prompts):
        ticket = prompt.offer(f"r{number}", tables, 4 * len(tables[0]))
        pulls.append(decode.pull(ticket, into=tables, timeout=8))
    assert [pull.result().message for pull in pulls if not pull.result().ok] == []
