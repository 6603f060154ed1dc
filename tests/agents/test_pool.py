import queue
import threading

import pytest

import pdkv
from pdkv import Action, Status
from pdkv.sim import Fault, inject
from tests.engines import UNTOUCHED, eventually, filled_with, holds
from tests.sides import PATIENCE, TOKENS, WAVE, Decode, decisions


def kept(decode, pull, request="req"):
    result = pull.result()
    assert len(result.blocks) == -(-result.loaded_tokens // 4)
    assert holds(decode.cache, request, result.blocks, range(result.loaded_tokens))
    return result


def test_the_caller_owns_just_the_blocks_that_hold_loaded_tokens(decode, prompt):
    pool = pdkv.BlockPool(32)
    assert kept(decode, decode.pull(prompt.put(), into=pool)).ok and pool.available == 24
    with inject(Fault("pull", Status.FEATURE_NOT_ENABLED, skip=2, landed=0.5)):
        result = kept(decode, decode.pull(prompt.put(), into=pool))
    assert result.loaded_tokens == 2 * WAVE and pool.available == 20
    assert filled_with(decode.cache, pool.allocate(20), 0, UNTOUCHED)


@pytest.mark.parametrize("free", [0, 3])
def test_a_dry_pool_loads_what_it_can_and_names_the_rest(decode, prompt, free):
    pool = pdkv.BlockPool(10)
    theirs = pool.allocate(10 - free)
    decode.link([prompt.address])
    result = kept(decode, decode.pull(prompt.put(), into=pool, timeout=1))
    assert result.status is Status.NO_FREE_BLOCK and result.recompute == range(4 * free, TOKENS)
    assert decisions(result)[0] == (Status.NO_FREE_BLOCK, Action.RECLAIM)
    assert filled_with(decode.cache, theirs, UNTOUCHED)
    assert prompt.ends().keys() == {"req"} and not decode.stats()["open_breakers"]


def test_reclaim_is_told_how_many_blocks_are_short(decode, prompt):
    asked = []

    def reclaim(short):
        asked.append(short)
        pool.free(theirs[:short])

    pool = pdkv.BlockPool(10, reclaim=reclaim)
    theirs = pool.allocate(7)
    assert kept(decode, decode.pull(prompt.put(), into=pool)).ok
    assert asked == [5] and pool.available == 0


def test_a_pull_goes_on_as_blocks_come_free_one_by_one(decode, prompt):
    pool = pdkv.BlockPool(8)
    theirs = pool.allocate(8)[::-1]
    pull = decode.pull(prompt.put(), into=pool)
    for count, block in enumerate(theirs, start=1):
        pool.free([block])
        tokens = range(min(4 * count, TOKENS))
        eventually(lambda tokens=tokens: holds(decode.cache, "req", theirs, tokens))
    assert kept(decode, pull).ok


def test_pulls_that_each_want_most_of_a_pool_all_finish(decode, prompt):
    pool, ended = pdkv.BlockPool(11), queue.SimpleQueue()
    theirs = pool.allocate(11)
    for number in range(4):
        request, blocks = f"r{number}", list(range(8 * number, 8 * number + 8))
        pull = decode.pull(prompt.put(request, blocks), into=pool, timeout=PATIENCE)
        pull.add_done_callback(lambda pull, request=request: ended.put((pull, request)))
    eventually(lambda: prompt.stats()["claims_open"] == 4)
    for block in theirs:
        pool.free([block])
    for _ in range(4):
        result = kept(decode, *ended.get(timeout=2 * PATIENCE))
        assert result.ok
        pool.free(result.blocks)
    assert pool.available == 11


def test_a_pool_smaller_than_the_prompt_loads_what_fits(decode, prompt):
    result = kept(decode, decode.pull(prompt.put(), into=pdkv.BlockPool(5)))
    assert result.status is Status.SEQ_LEN_OVER_LIMIT and result.recompute == range(20, TOKENS)


def test_skipped_tokens_take_no_block_from_the_pool(decode, prompt):
    pool = pdkv.BlockPool(5)
    result = decode.pull(prompt.put(), into=pool, skip_tokens=13).result()
    assert result.ok and len(result.blocks) == 5
    assert holds(decode.cache, "req", [0] * 3 + result.blocks, range(12, TOKENS))


def test_a_refused_ticket_takes_no_block_and_evicts_nothing(decode, prompt):
    asked = []
    pool = pdkv.BlockPool(2, reclaim=asked.append)
    pool.allocate(1)
    ticket = prompt.put()
    prompt.revoke("req")
    for refused in ticket, {"junk": 1}:
        assert decode.pull(refused, into=pool).result().blocks == []
    assert pool.available == 1 and not asked


def test_a_reclaim_that_raises_costs_only_the_tail(decode, prompt):
    called = threading.Event()

    def reclaim(_):
        called.set()
        raise RuntimeError("nothing to evict")

    pool = pdkv.BlockPool(8, reclaim=reclaim)
    theirs = pool.allocate(4)
    pull = decode.pull(prompt.put(), into=pool)
    assert called.wait(PATIENCE)
    pool.free(theirs)
    assert kept(decode, pull).ok


def test_a_reclaim_that_blocks_holds_up_neither_the_end_nor_the_blocks(decode, prompt):
    entered, leave = threading.Event(), threading.Event()
    pool = pdkv.BlockPool(8, reclaim=lambda _: (entered.set(), leave.wait(PATIENCE)))
    theirs = pool.allocate(6)
    pull = decode.pull(prompt.put(), into=pool)
    assert entered.wait(PATIENCE)
    pull.cancel()
    pool.free(kept(decode, pull).blocks + theirs)
    leave.set()
    decode.close()
    eventually(lambda: pool.available == 8, seconds=5)


def test_a_policy_can_give_up_on_a_dry_pool_at_once(keep, prompt):
    asked = []
    decode = keep(Decode(policy={"actions": {Status.NO_FREE_BLOCK: Action.RECOMPUTE}}))
    pool = pdkv.BlockPool(8, reclaim=asked.append)
    pool.allocate(5)
    result = kept(decode, decode.pull(prompt.put(), into=pool, timeout=1000))
    assert decisions(result) == [(Status.NO_FREE_BLOCK, Action.RECOMPUTE)]
    assert result.loaded_tokens == 12 and not asked


def test_close_gives_back_what_waiting_pulls_had_taken(decode, prompt):
    pool = pdkv.BlockPool(8)
    pool.allocate(3)
    pulls = [decode.pull(prompt.put(readers=None), into=pool) for _ in range(3)]
    eventually(lambda: pool.available == 0)
    decode.close()
    assert pool.available + sum(len(kept(decode, pull).blocks) for pull in pulls) == 5
