"""Pulls that are large for their staging area, so that several of their reads are in flight."""

import gc
import itertools
import time

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.sim.transfers import CacheManager
from tests.engines import UNTOUCHED, eventually, filled_with, holds
from tests.sides import ELSEWHERE, INTO, PATIENCE, Decode, Prompt, shard

SHAPE = {"num_blocks": 256, "layers": 4}  # blocks of 1 KiB
STAGING = 16 << 10
LONG, TO, TOKENS = list(range(255, 55, -1)), list(range(40, 240)), 799
PATIENT = {"wave_blocks": None, "call_timeout": PATIENCE, "pull_timeout": 100}
# Waves that aim at no time at all stay at their least size, so there are many.
SMALL_WAVES = PATIENT | {"wave_seconds": 1e-6, "backoff": 0.001}
each_path = pytest.mark.parametrize("path", ["direct", "staged"])


@pytest.fixture
def prompt(keep):
    return keep(Prompt(SHAPE, staging_bytes=STAGING))


@pytest.fixture
def decode(keep, path):
    return keep(Decode(SHAPE, staging_bytes=STAGING, path=path, policy=SMALL_WAVES))


def calls_in_flight(decode):
    return sum(not work.copy for work in decode._puller.pumping.native.running())


@each_path
def test_a_second_call_waits_at_the_library_and_the_pull_waits_for_it(keep, prompt, path):
    # With this area, the least wave is one block. The first wave takes many staged calls.
    decode = keep(Decode(SHAPE, staging_bytes=128 << 10, path=path, policy=SMALL_WAVES))
    with inject(Fault("pull", skip=1 if path == "direct" else 30, times=1, pause=True)) as faults:
        pull = decode.pull(prompt.put("req", LONG, TOKENS), into=TO)
        faults.wait_paused(PATIENCE)
        eventually(lambda: calls_in_flight(decode) == 2)
        pull.cancel()
        eventually(decode.has_stopped_a_pull)
        assert not pull.done()
    assert 0 < decode.sound(pull, into=TO).loaded_tokens < TOKENS
    decode.wipe()
    decode.close()
    assert filled_with(decode.cache, TO, UNTOUCHED)


@each_path
def test_the_first_call_on_a_link_goes_alone(prompt, decode):
    with inject(Fault("pull", times=1, pause=True)) as faults:
        pull = decode.pull(prompt.put("req", LONG, TOKENS), into=TO)
        faults.wait_paused(PATIENCE)
        if decode._settings.path == "staged":  # but its next ranges are gathered meanwhile
            eventually(lambda: prompt.stats()["staging_bytes_used"] > STAGING // 8)
        assert calls_in_flight(decode) == 1
    assert decode.sound(pull, into=TO).ok


@each_path
@pytest.mark.parametrize("skip", [0, 1, 2, 7, 20])
@pytest.mark.parametrize(
    "status", [Status.TIMEOUT, Status.LINK_BUSY, Status.PARAM_INVALID], ids=str
)
def test_a_failure_among_calls_in_flight_leaves_a_sound_prefix(prompt, decode, status, skip):
    late = status is Status.TIMEOUT
    with inject(Fault("pull", status, skip=skip, times=1, landed=0.5, late=late)) as faults:
        result = decode.load(prompt.put("req", LONG, TOKENS), into=TO)
    assert faults.fired == [1] and result.ok == (status is not Status.PARAM_INVALID)
    eventually(lambda: not any(each.stats()["staging_bytes_used"] for each in (prompt, decode)))


@each_path
def test_a_pull_leaves_nothing_for_the_collector(prompt, decode):
    """Collections stop the engine's own thread."""
    assert decode.load(prompt.put("first", LONG, TOKENS), "first", TO).ok
    gc.collect()
    gc.disable()
    try:
        for request in "ab":
            assert decode.pull(prompt.offer(request, LONG, TOKENS), into=TO).result().ok
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        assert [each for each in gc.garbage if type(each).__module__.startswith("pdkv")] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def test_after_a_timeout_merged_calls_are_smaller_across_the_relink(keep, monkeypatch):
    def slow(manager, key, cache, src, dst, **more):
        sizes.append(len(src))
        if len(src) > 100:
            raise pdkv.sim.LLMException("too slow", status_code=Status.TIMEOUT)
        pull_blocks(manager, key, cache, src, dst, **more)
        time.sleep(len(src) * 0.004)

    sizes, pull_blocks = [], CacheManager.pull_blocks
    monkeypatch.setattr(CacheManager, "pull_blocks", slow)
    shape = {"num_blocks": 1200}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, policy={"pull_timeout": 100}))
    tickets = [prompt.put(f"r{n}", [n], 4) for n in range(1200)]
    with inject(Fault("pull", times=1, pause=True)):
        pulls = [decode.pull(ticket, into=[n]) for n, ticket in enumerate(tickets[:1])]
        eventually(lambda: sizes)
        pulls += [decode.pull(ticket, into=[n]) for n, ticket in enumerate(tickets) if n]
        eventually(lambda: prompt.stats()["claims_open"] == 1200)
    assert all(pull.result().ok for pull in pulls)
    too_large = [(size, after) for size, after in itertools.pairwise(sizes) if size > 100]
    assert too_large and all(after <= size // 2 for size, after in too_large)
    assert all(holds(decode.cache, f"r{n}", [n], range(4)) for n in range(0, 1200, 37))


def test_a_frozen_engine_of_four_ranks_keeps_no_other_from_staging(keep):
    shape = SHAPE | {"kv_heads": 4}
    prompt = keep(Prompt(shape, staging_bytes=STAGING))
    ranks = [keep(Decode(shard(n, 4, **shape), policy=PATIENT)) for n in range(4)]
    other = keep(Decode(shape, path="staged", policy=PATIENT))
    with inject(
        *(Fault("pull", local=each.cluster, skip=2, pause=True) for each in ranks)
    ) as faults:
        ticket = prompt.put("req", LONG, TOKENS)
        pulls = [rank.pull(ticket, into=TO, request_id="engine") for rank in ranks]
        faults.wait_paused(PATIENCE)
        eventually(lambda: prompt.stats()["staging_bytes_used"] > STAGING * 3 // 4)
        result = other.load(prompt.put("other", ELSEWHERE), "other", INTO)
        assert result.ok and not result.attempts
    assert all(rank.sound(pull, into=TO).ok for rank, pull in zip(ranks, pulls, strict=True))


def test_a_range_that_was_taken_back_does_not_count_and_is_read_again(keep, prompt):
    decode, other = (keep(Decode(SHAPE, path="staged", policy=PATIENT)) for _ in range(2))
    with inject(Fault("pull", local=decode.cluster, skip=8, times=1, pause=True)) as faults:
        pull = decode.pull(prompt.put("req", LONG, TOKENS), into=TO)
        faults.wait_paused(PATIENCE)
        eventually(lambda: prompt.stats()["staging_bytes_used"] > STAGING * 3 // 4)
        assert other.load(prompt.put("other", list(range(50)), 200), "other", TO[:50]).ok
    result = decode.sound(pull, into=TO)
    assert result.ok and "taken back" in result.attempts[0].message


def test_readers_on_slow_links_take_no_ranges_from_each_other(keep):
    prompt = keep(Prompt(SHAPE, staging_bytes=2048))
    decodes = [keep(Decode(SHAPE, path="staged", policy=PATIENT)) for _ in range(8)]
    ticket = prompt.put("req", [1, 2], 8, readers=8)
    with inject(Fault("pull", delay=0.15)):
        results = [pull.result() for pull in [each.pull(ticket, into=[0, 1]) for each in decodes]]
    # A process that is held up for a moment does look frozen.
    assert all(each.ok for each in results) and sum(len(each.attempts) for each in results) < 8


def test_a_reader_may_leave_with_its_ranges_while_others_wait(keep, prompt):
    first, *others = (keep(Decode(SHAPE, path="staged", policy=PATIENT)) for _ in range(3))
    with inject(Fault("pull", local=first.cluster, times=1, pause=True)) as faults:
        ticket = prompt.put("req", LONG, TOKENS, readers=3)
        pulls = [first.pull(ticket, into=TO)]
        faults.wait_paused(PATIENCE)
        pulls += [each.pull(ticket, into=TO) for each in others]
        prompt._node.rank.pump.forget(first.cluster)
    assert all(each.sound(p, into=TO).ok for each, p in zip([first, *others], pulls, strict=True))
    assert pulls[0].result().attempts  # its first wave was indeed cancelled


def test_reads_that_stall_on_many_links_leave_staging_for_a_healthy_one(keep):
    sizes = {"staging_bytes": 256 << 10}  # four of these pulls would fill it
    healthy, *sick = (keep(Prompt(SHAPE, **sizes)) for _ in range(17))
    shape = SHAPE | {"num_blocks": 64 * (len(sick) + 1)}
    decode = keep(Decode(shape, path="staged", policy=PATIENT, **sizes))
    blocks, pulls = LONG[:64], []
    with inject(*(Fault("pull", peer=each.cluster, pause=True) for each in sick)):
        for number, each in enumerate(sick, start=1):
            into = list(range(64 * number, 64 * number + 64))
            pulls.append(decode.pull(each.put("req", blocks, 256), into=into))
            eventually(lambda: calls_in_flight(decode) == len(pulls))
        result = decode.pull(healthy.put("well", blocks, 256), into=list(range(64))).result()
        assert result.ok and not result.attempts
        assert holds(decode.cache, "well", list(range(64)), range(256))
        assert not any(pull.done() for pull in pulls)
    assert all(pull.result().ok for pull in pulls)
