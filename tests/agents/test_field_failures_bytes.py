"""Ways in which P/D systems have answered from the wrong KV, with no error."""

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Hold
from tests.agents.relay import Relay
from tests.engines import UNTOUCHED, Event, eventually, filled_with, holds
from tests.remote import Remote
from tests.sides import (
    BLOCKS,
    ELSEWHERE,
    INTO,
    PATIENCE,
    TOKENS,
    WAVE,
    Decode,
    Desk,
    Prompt,
    RankSide,
    shard,
)

HOUR = 3600


def test_a_late_pull_does_not_read_the_request_that_has_the_blocks_now(keep):
    prompt, decode = keep(Prompt(lease=0.2)), keep(Decode())
    ticket = prompt.put()
    assert prompt.ends() == {"req": "expired"}
    prompt.put("next")
    result = decode.load(ticket)
    assert result.status is Status.KV_CACHE_NOT_EXIST and "expired" in result.message
    assert result.recompute == range(TOKENS)


def test_nothing_counts_that_was_read_after_the_lease_lapsed(keep):
    prompt, decode = keep(Prompt(lease=1.5)), keep(Decode())
    relay = keep(Relay(prompt.address))
    relay.withhold(Hold)
    decode.link([relay.address])
    decode.stall(relay.divert(prompt.put()))
    assert prompt.ends() == {"req": "expired"}
    prompt.put("next")
    result = decode.resume()
    assert result.status is Status.KV_CACHE_NOT_EXIST and WAVE <= result.loaded_tokens <= 2 * WAVE


@pytest.mark.parametrize("waits_in", ["the scheduler", "a pull"])
def test_the_lease_is_renewed_while_a_request_waits(keep, waits_in):
    prompt, decode, turn = keep(Prompt(lease=2)), keep(Decode()), Event()
    holder, ticket = keep(pdkv.TicketHolder()), prompt.put()
    if waits_in == "a pull":
        pull = decode.pull(ticket, into=INTO, after=turn, timeout=PATIENCE)
    else:
        holder.hold(ticket)
    for _ in range(2):
        prompt.put("witness", ELSEWHERE)
        assert prompt.ends() == {"witness": "expired"}
    turn.set()
    assert (decode.sound(pull) if waits_in == "a pull" else decode.load(ticket)).ok


def test_a_ticket_that_a_proxy_sends_twice_is_refused_the_second_time(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    ticket = prompt.put()
    assert decode.load(ticket).ok and prompt.ends() == {"req": "pulled"}
    prompt.prefill("next", BLOCKS, TOKENS)
    prompt.offer("req", BLOCKS, TOKENS)
    for reader in decode, keep(Decode()):
        result = reader.load(ticket)
        assert result.status is Status.REQUEST_ALREADY_COMPLETED and not result.nbytes
    assert prompt.released() == []


@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, None), (None, 1)])
def test_a_request_id_that_is_on_offer_is_refused_and_the_first_is_unharmed(keep, first, second):
    prompt = keep(Prompt())
    ticket = prompt.put(readers=first)
    with pytest.raises(pdkv.InvalidArgumentError, match="'req'") as caught:
        prompt.offer("req", ELSEWHERE, TOKENS, readers=second)
    assert caught.value.status is Status.REPEAT_REQUEST
    assert keep(Decode()).load(ticket).ok


@pytest.mark.parametrize("skew", [HOUR, -HOUR])
def test_clocks_that_differ_by_an_hour_change_no_lease(keep, skew):
    ahead = keep(Remote(RankSide, shard(0, 2), clock_offset=skew))
    decode = keep(Remote(Decode, clock_offset=-skew))
    desk = keep(Desk.over([ahead, keep(RankSide(shard(1, 2)))], lease=1.5))
    decode.link([desk.address])
    ticket = desk.put()
    decode.hold(ticket)
    desk.put("witness", ELSEWHERE)
    assert desk.released(0.5) == []
    assert desk.ends() == {"witness": "expired"}
    result = decode.load(ticket)
    assert result.ok and not result.attempts


@pytest.mark.parametrize("status", [Status.FAILED, Status.TIMEOUT, Status.LINK_BUSY], ids=str)
@pytest.mark.parametrize("calls_before", [2, 3], ids=["first page size", "second page size"])
def test_a_copy_that_fails_in_any_tensor_is_not_reported_as_finished(keep, status, calls_before):
    mla = {"kv_heads": 1, "head_dim": (32, 8)}
    prompt, decode = keep(Prompt(mla)), keep(Decode(mla, policy={"max_attempts": 1}))
    with inject(Fault("pull", status, skip=calls_before, landed=0.99)):
        result = decode.load(prompt.put())
    assert result.status is status and result.recompute == range(WAVE, TOKENS)
    assert filled_with(decode.cache, INTO[2:4], 0)


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_an_abort_does_not_free_blocks_under_a_running_copy(keep, path):
    prompt, decode = keep(Prompt()), keep(Decode(path=path))
    decode.stall(prompt.put())
    decode.stalled.cancel()
    eventually(decode.has_stopped_a_pull)
    assert not decode.stalled.done()
    assert not decode.resume().ok
    decode.prefill("next", INTO, 32)
    decode.close()
    assert holds(decode.cache, "next", INTO, range(32))


@pytest.mark.parametrize("slow_status", [None, Status.TIMEOUT], ids=str)
def test_a_pull_has_one_outcome_after_every_shard_has_stopped(keep, slow_status):
    failing, slow = ranks = [keep(RankSide(shard(rank, 2))) for rank in range(2)]
    desk, decode, outcomes = keep(Desk.over(ranks)), keep(Decode(policy={"max_attempts": 1})), []
    fails = Fault("pull", Status.FAILED, peer=failing.cluster, skip=1, pause=True)
    lags = Fault("pull", slow_status, peer=slow.cluster, skip=1, landed=0.5, pause=True)
    with inject(lags) as lagging:
        with inject(fails) as failure:
            pull = decode.pull(desk.put(), into=INTO)
            pull.add_done_callback(outcomes.append)
            lagging.wait_paused(PATIENCE)
            failure.wait_paused(PATIENCE)
        eventually(lambda: failing.cluster not in decode.linked_clusters())
        assert not pull.done() and desk.released() == []
    result = decode.sound(pull)
    assert result.status is Status.FAILED and result.recompute == range(WAVE, TOKENS)
    decode.close()
    assert outcomes == [pull] and desk.ends().keys() == {"req"}


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_blocks_are_read_only_after_the_kernel_that_fills_them(keep, path):
    prompt, decode, computed = keep(Prompt()), keep(Decode(path=path)), Event()
    pull = decode.pull(prompt.offer("req", BLOCKS, TOKENS, ready=computed), into=INTO)
    eventually(lambda: prompt.stats()["claims_open"])
    assert decode.load_beside(prompt.put("other", ELSEWHERE), "other").ok
    prompt.prefill("req", BLOCKS, TOKENS)
    computed.set()
    assert decode.sound(pull).ok


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_blocks_are_written_only_after_the_kernel_that_clears_them(keep, path):
    prompt, decode, cleared = keep(Prompt()), keep(Decode(path=path)), Event()
    pull = decode.pull(prompt.put(), into=INTO, after=cleared)
    assert decode.load_beside(prompt.put("other", ELSEWHERE), "other").ok
    assert filled_with(decode.cache, INTO, UNTOUCHED)
    cleared.set()
    assert decode.sound(pull).ok


def test_blocks_are_paired_by_position_and_surplus_ones_are_left_alone(keep):
    shape = {"num_blocks": 40, "block_size": 64}
    prompt, decode = keep(Prompt(shape)), keep(Decode(shape))
    ticket = prompt.put("req", list(range(39, 6, -1)), 2048)
    result = decode.load(ticket, into=list(range(33)), skip_tokens=31 * 64)
    assert result.ok and result.nbytes == decode.cache.block_bytes
    assert result.blocks == list(range(32)) and filled_with(decode.cache, [32], UNTOUCHED)
    assert len(prompt.released(PATIENCE)[0].blocks) == 33


def test_a_prompt_with_its_middle_cut_out_loads_nothing(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    question, reasoning, answer, follow_up = [1] * 10, [2] * 10, [3] * 10, [4] * 10
    ticket = prompt.put(tokens=question + reasoning + answer)
    result = decode.load(ticket, tokens=question + answer + follow_up)
    assert result.status is Status.KV_CACHE_NOT_EXIST and "other tokens" in result.message
    assert result.recompute == range(TOKENS) and prompt.ends().keys() == {"req"}
