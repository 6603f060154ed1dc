"""A pull's arguments and its handle, and when its blocks are the caller's again."""

import asyncio
import queue
import threading

import pytest

import pdkv
from pdkv import Status
from pdkv.settings import limits
from pdkv.sim import Fault, inject
from tests.engines import UNTOUCHED, Event, byte_views, eventually, filled_with, holds
from tests.remote import Remote
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, WAVE, Decode, Prompt

IDS = list(range(100, 100 + TOKENS))
each_path = pytest.mark.parametrize("path", ["direct", "staged"])


@each_path
@pytest.mark.parametrize("skip", [0, 3, 4, 13, 28, 29])
def test_skipped_blocks_are_untouched_and_count_as_loaded(keep, prompt, path, skip):
    decode = keep(Decode(path=path))
    result = decode.load(prompt.put(), skip_tokens=skip)
    assert result.ok and result.loaded_tokens == TOKENS and result.blocks == INTO
    assert 0 < result.nbytes <= (8 - skip // 4) * decode.cache.block_bytes


def test_a_failed_pull_still_counts_the_skipped_blocks(decode, prompt):
    with inject(Fault("pull", Status.FEATURE_NOT_ENABLED, landed=0.5)):
        result = decode.load(prompt.put(), skip_tokens=13)
    assert result.recompute == range(12, TOKENS) and result.blocks == INTO[:3]


@each_path
@pytest.mark.parametrize("count", [0, 1, 5])
def test_too_few_blocks_load_what_fits(keep, prompt, path, count):
    result = keep(Decode(path=path)).load(prompt.put(), into=INTO[:count])
    assert result.status is Status.SEQ_LEN_OVER_LIMIT and "30 tokens need 8" in result.message
    assert result.recompute == range(4 * count, TOKENS) and prompt.ends().keys() == {"req"}


@pytest.mark.parametrize(
    ("offered", "asked", "loads"),
    [
        ({"tokens": IDS}, {"tokens": [*IDS, 5]}, True),
        ({"tokens": [*IDS, 4]}, {"tokens": [*IDS, 5]}, True),
        ({"tokens": IDS, "context": b"a"}, {"tokens": IDS, "context": b"a"}, True),
        ({"tokens": IDS, "context": b"a"}, {"tokens": IDS, "context": b"b"}, False),
        ({"tokens": IDS, "context": b"a"}, {"tokens": IDS}, False),
        ({"tokens": IDS}, {"tokens": IDS, "context": b"a"}, False),
        ({"tokens": IDS}, {"tokens": IDS[:-1]}, False),
        ({"context": b"a"}, {"context": b"b"}, False),
        ({}, {"tokens": IDS}, False),
    ],
)
def test_tokens_and_context_must_be_the_offer_s(decode, prompt, offered, asked, loads):
    result = decode.load(prompt.put(**offered), **asked)
    expected = (Status.SUCCESS, TOKENS) if loads else (Status.KV_CACHE_NOT_EXIST, 0)
    assert (result.status, result.loaded_tokens) == expected
    assert prompt.ends().keys() == {"req"}


def test_a_ticket_cannot_borrow_another_offer_s_digest_or_length(decode, prompt):
    for change in {"digest": ""}, {"num_tokens": 32}, {"num_tokens": limits.TOKENS}:
        ticket = prompt.put(context=b"another tenant").to_dict() | change
        assert not decode.load(ticket, context=b"").nbytes
        assert prompt.ends().keys() == {"req"}


def test_cancel_keeps_what_is_confirmed_and_spends_the_ticket(decode, prompt):
    ticket = prompt.put()
    decode.stall(ticket)
    decode.stalled.cancel()
    decode.stalled.cancel()
    eventually(decode.has_stopped_a_pull)
    result = decode.resume()
    assert result.status is Status.REQUEST_ALREADY_COMPLETED
    assert WAVE <= result.loaded_tokens <= 3 * WAVE and prompt.ends().keys() == {"req"}
    assert decode.load(ticket).status is Status.REQUEST_ALREADY_COMPLETED


def test_cancel_after_the_end_changes_nothing(decode, prompt):
    pull = decode.pull(prompt.put(), into=INTO)
    result = pull.result()
    pull.cancel()
    decode.close()
    pull.cancel()
    assert pull.done() and decode.sound(pull) == result and result.ok


def test_pulls_can_be_awaited_together(decode, prompt):
    async def main():
        pulls = [decode.pull(prompt.put(f"r{n}", [n], 4), into=[n]) for n in range(8)]
        return await asyncio.gather(*pulls), await pulls[0]

    results, again = asyncio.run(main())
    assert all(result.ok for result in results) and again == results[0]


def test_a_cancelled_await_raises_only_once_the_pull_has_ended(decode, prompt):
    async def main():
        task = asyncio.ensure_future(decode.stalled)
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.to_thread(eventually, decode.has_stopped_a_pull)
        task.cancel()
        await asyncio.sleep(0)
        assert not task.done()
        await asyncio.to_thread(decode.resume)
        with pytest.raises(asyncio.CancelledError):
            await task

    decode.stall(prompt.put())
    asyncio.run(main())
    assert decode.stalled.result().status is Status.REQUEST_ALREADY_COMPLETED


def test_each_callback_runs_once_whatever_the_others_do(decode, prompt):
    seen = queue.SimpleQueue()
    decode.stall(prompt.put())
    decode.stalled.add_done_callback(lambda _: 1 / 0)
    decode.stalled.add_done_callback(lambda pull: seen.put(pull.result().ok))
    assert seen.empty()
    decode.resume()
    assert seen.get(timeout=PATIENCE) is True
    decode.stalled.add_done_callback(seen.put)
    decode.close()
    assert seen.get_nowait() is decode.stalled and seen.empty()


def test_a_callback_may_pull_wait_and_close(decode, prompt):
    seen, ticket = queue.SimpleQueue(), prompt.put("next", ELSEWHERE)

    def callback(_):
        result = decode.pull(ticket, into=INTO).result()
        decode.close()
        seen.put(result)

    with inject(Fault("pull", pause=True, times=1)) as faults:
        decode.pull(prompt.put(), into=INTO).add_done_callback(callback)
        faults.wait_paused(PATIENCE)
    assert seen.get(timeout=PATIENCE).ok and holds(decode.cache, "next", INTO, range(TOKENS))


def test_a_slow_callback_delays_no_pull(decode, prompt):
    leave = threading.Event()
    decode.stall(prompt.put())
    decode.stalled.add_done_callback(lambda _: leave.wait())
    decode.resume()
    try:
        assert decode.load(prompt.put()).ok
    finally:
        leave.set()


def test_a_pull_that_waits_for_its_event_can_be_cancelled(decode, prompt):
    pull = decode.pull(prompt.put(), into=INTO, after=Event())
    eventually(lambda: prompt.stats()["claims_open"])
    pull.cancel()
    assert pull.result().recompute == range(TOKENS)
    assert filled_with(decode.cache, INTO, UNTOUCHED) and prompt.ends().keys() == {"req"}


@each_path
def test_bytes_that_land_after_a_timeout_land_before_the_pull_ends(keep, prompt, path):
    decode = keep(Decode(path=path, policy={"max_attempts": 1}))
    late = Fault("pull", Status.TIMEOUT, skip=2, times=1, landed=0.25, late=True)
    with inject(late, Fault("unlink", local=decode.cluster, pause=True)) as faults:
        pull = decode.pull(prompt.put(), into=INTO)
        faults.wait_paused(PATIENCE)
        pull.cancel()
        eventually(decode.has_stopped_a_pull)
        assert not pull.done()
        faults.resume()
        assert decode.sound(pull).recompute == range(2 * WAVE, TOKENS)
        decode.wipe()
    decode.close()
    assert filled_with(decode.cache, range(32), UNTOUCHED)


@pytest.mark.parametrize("failures", [1, None])
def test_late_bytes_that_the_first_unlink_does_not_stop_kill_the_agent(keep, prompt, failures):
    decode = keep(Decode(policy={"backoff": 0.001}))
    late = Fault("pull", Status.TIMEOUT, times=1, late=True)
    with inject(late, Fault("unlink", Status.UNLINK_FAILED, local=decode.cluster, times=failures)):
        pull = decode.pull(prompt.put(), into=INTO)
        with pytest.raises(pdkv.AgentDeadError, match="never be reused"):
            pull.result()


@each_path
def test_a_library_call_that_never_returns_kills_the_agent_and_keeps_the_blocks(keep, prompt, path):
    decode, pool = keep(Decode(path=path, policy={"call_timeout": 0.3})), pdkv.BlockPool(8)
    ended = threading.Event()
    with inject(Fault("pull", hang=True)):
        pull = decode.pull(prompt.put(), into=pool)
        pull.add_done_callback(lambda _: ended.set())
        with pytest.raises(pdkv.AgentDeadError, match="never be reused"):
            pull.result()
        assert ended.wait(PATIENCE) and pool.available == 0
        with pytest.raises(pdkv.AgentDeadError, match=f"{prompt.address} has not returned"):
            decode.pull({}, into=[])
        assert prompt.ends().keys() == {"req"}
        decode.close()


@each_path
@pytest.mark.parametrize("restarts", [False, True], ids=["gone", "restarted"])
def test_what_is_read_from_a_dead_peer_s_reused_memory_does_not_count(keep, path, restarts):
    prompt, decode = keep(Remote(Prompt)), keep(Decode(path=path, policy={"call_timeout": 10}))
    decode.stall(prompt.put(), reused=True, timeout=60)
    prompt.kill()
    if restarts:
        keep(Prompt(listen=prompt.address)).put("req", BLOCKS)
    result = decode.resume()
    assert not result.ok and WAVE <= result.loaded_tokens <= 2 * WAVE
    assert result.nbytes > result.loaded_tokens // 4 * decode.cache.block_bytes


@pytest.mark.parametrize("skip", [TOKENS, TOKENS + 1, TOKENS + 5])
@pytest.mark.parametrize("into", [INTO, [], pdkv.BlockPool(8)])
def test_a_pull_with_nothing_left_to_load_reads_nothing(prompt, decode, skip, into):
    decode.wipe()
    result = decode.pull(prompt.put(), into=into, skip_tokens=skip).result()
    assert (result.ok, result.loaded_tokens, result.nbytes) == (True, TOKENS, 0)
    assert result.blocks == (INTO if into is INTO else [])
    assert filled_with(decode.cache, range(decode.cache.num_blocks), UNTOUCHED)
    assert prompt.ends() == {"req": "discarded"} and not any(decode._writing.flags)


@each_path
@pytest.mark.parametrize("copier", ["native", "torch"])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_the_rows_after_the_last_token_are_zero(keep, monkeypatch, path, copier, layout):
    monkeypatch.setenv("PDKV_SIM_COPIER", copier)
    shape = {"block_size": 128, "layout": layout}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape, path=path))
    prompt.prefill("the block's last owner", [7], 128)
    assert decode.load(prompt.put(blocks=[7], num_tokens=5), into=[2]).ok
    assert not any(view[2, 5:].any() for *_, view in byte_views(decode.cache))


def test_a_large_pull_zeroes_its_last_block_while_it_reads_the_others(keep):
    shape, blocks = {"head_dim": 512}, list(range(20))
    prompt = keep(Prompt(shape))
    options = {"path": "direct", "staging_bytes": "2MiB", "policy": {"wave_blocks": None}}
    decode = keep(Decode(shape, **options))
    with inject(Fault("pull", skip=1, times=1, pause=True)) as faults:
        pull = decode.pull(prompt.put(blocks=blocks, num_tokens=78), into=blocks)
        faults.wait_paused(PATIENCE)
        eventually(lambda: not any(view[19, 2:].any() for *_, view in byte_views(decode.cache)))
        assert filled_with(decode.cache, blocks[:-1], UNTOUCHED)
    assert decode.sound(pull, into=blocks).ok
