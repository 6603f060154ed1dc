"""Readers, shared prefixes, and what can be done with a ticket short of pulling it."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import Event, eventually, holds, make_cache
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt

IDS = list(range(100, 100 + TOKENS))


@pytest.fixture(params=[Decode, pdkv.TicketHolder])
def holder(request, keep):
    return keep(request.param())


def test_a_ticket_survives_json_and_names_no_block(decode, prompt):
    text = json.dumps(prompt.put(tokens=IDS).to_dict())
    fields = json.loads(text, parse_int=float)  # as a router in JavaScript or Go would
    assert len(text) < 400 and not any(isinstance(value, list) for value in fields.values())
    assert decode.load(fields | {"added_by_a_router": 1}, tokens=IDS).ok
    assert prompt.released(30) == [pdkv.Released("req", BLOCKS, "pulled")]


def test_an_offer_is_released_after_its_last_reader(keep, decode, prompt):
    ticket = prompt.put(readers=3)
    assert decode.load(ticket).ok and keep(Decode()).load(ticket).ok
    assert prompt.released() == []
    assert decode.load(ticket).ok
    assert prompt.ends() == {"req": "pulled"}
    assert decode.load(ticket).status is Status.REQUEST_ALREADY_COMPLETED


def test_a_reader_too_many_is_rejected_and_harms_nobody(keep, decode, prompt):
    ticket = prompt.put()
    decode.stall(ticket, request_id="first")
    for name in "second", "first":
        result = keep(Decode()).load(ticket, request_id=name)
        assert result.status is Status.REPEAT_REQUEST and result.recompute == range(TOKENS)
    assert prompt.released() == []
    assert decode.resume().ok


def test_one_reader_cannot_take_two_seats(decode, prompt):
    ticket = prompt.put(readers=2)
    assert decode.load(ticket, request_id="a").ok
    assert decode.load(ticket, request_id="a").status is Status.REQUEST_ALREADY_COMPLETED
    assert decode.load(ticket, request_id="b").ok


def test_of_many_racing_readers_exactly_the_allowed_number_win(keep, prompt):
    decodes = [keep(Decode()) for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        for _ in range(5):
            ticket = prompt.put(readers=2)
            results = list(threads.map(Decode.load, decodes, [ticket] * 6))
            assert sorted(result.loaded_tokens for result in results) == [0] * 4 + [TOKENS] * 2
            assert prompt.ends() == {"req": "pulled"}


def test_offers_may_share_blocks(decode, prompt):
    long, short = prompt.put(), prompt.offer("short", BLOCKS[:2], 7)
    assert decode.load(short).loaded_tokens == 7 and prompt.ends() == {"short": "pulled"}
    assert decode.load(long).ok


def test_a_shared_prefix_outlives_its_lease_and_its_readers_until_revoked(keep, decode):
    prompt = keep(Prompt(lease=0.5))
    ticket = prompt.put(readers=None)
    assert all(decode.load(ticket, request_id="same").ok for _ in range(3))
    decode.discard(ticket)
    prompt.put("witness", ELSEWHERE)
    assert prompt.ends() == {"witness": "expired"}
    assert decode.load(ticket).ok
    prompt.revoke("req")
    assert prompt.ends() == {"req": "revoked"}
    assert decode.load(ticket).status is Status.PREFIX_NOT_EXIST


def test_the_same_prefix_is_reused_and_another_is_rejected(decode, prompt):
    ticket = prompt.put(readers=None, tokens=IDS)
    assert prompt.offer("req", BLOCKS, TOKENS, readers=None, tokens=IDS) == ticket
    for blocks, count, ids in (INTO, TOKENS, IDS), (BLOCKS, 29, IDS), (BLOCKS, TOKENS, IDS[::-1]):
        with pytest.raises(pdkv.InvalidArgumentError, match="'req'") as caught:
            prompt.offer("req", blocks, count, readers=None, tokens=ids)
        assert caught.value.status is Status.PREFIX_ALREADY_EXIST
    assert decode.load(ticket, tokens=IDS).ok


@pytest.mark.parametrize("readers", [2, None])
def test_revoked_blocks_stay_pinned_for_the_reader_that_has_them(keep, decode, prompt, readers):
    ticket = prompt.put(readers=readers)
    decode.stall(ticket)
    prompt.revoke("req")
    prompt.revoke("req")
    assert keep(Decode()).load(ticket).recompute == range(TOKENS)
    assert prompt.released() == []
    assert decode.resume().ok
    assert prompt.ends() == {"req": "revoked"}


def test_a_revoked_offer_is_not_renewed_for_its_reader(keep, decode):
    prompt = keep(Prompt(lease=1))
    decode.link([prompt.address])
    decode.stall(prompt.put())
    prompt.revoke("req")
    assert prompt.ends() == {"req": "revoked"}
    prompt.prefill("next", BLOCKS, TOKENS)
    assert decode.resume().status is Status.KV_CACHE_NOT_EXIST


def test_revoking_what_is_not_on_offer_does_nothing(prompt):
    prompt.put()
    prompt.revoke("other")
    assert prompt.released() == [] and prompt.stats()["offers_open"] == 1


def test_check_asks_nobody(holder, prompt):
    ticket = prompt.put(tokens=IDS, context=b"lora-1")
    prompt.close()
    assert holder.check(ticket.to_dict()) == ticket
    assert holder.check(ticket, tokens=np.array([*IDS, 7], np.int32), context=b"lora-1") == ticket
    assert holder.check(ticket, tokens=IDS, context=b"lora-2") is None
    assert holder.check(ticket, tokens=IDS[:-1], context=b"lora-1") is None


def outlives_a_lease(prompt):
    prompt.put("witness", ELSEWHERE)
    return prompt.ends() == {"witness": "expired"}


def test_a_hold_ends_at_a_long_maximum(keep, holder):
    prompt = keep(Prompt(lease=1.5, policy={"max_hold": 2}))
    holder.hold(prompt.put())
    assert outlives_a_lease(prompt)
    assert prompt.ends() == {"req": "expired"}
    eventually(lambda: not holder.stats()["holds"])


def test_a_hold_ends_with_its_holder(keep, holder):
    prompt = keep(Prompt(lease=1.5))
    holder.hold(prompt.put())
    assert outlives_a_lease(prompt)
    holder.close()
    assert prompt.ends() == {"req": "expired"}


def test_holding_and_discarding_twice_gives_up_one_seat(keep, holder, prompt):
    ticket = prompt.put(readers=2)
    for call in holder.hold, holder.hold, holder.discard, holder.discard:
        call(ticket)
    holder.discard(ticket)
    eventually(lambda: prompt.stats()["late_messages"])
    assert not holder.stats()["holds"] and prompt.released() == []
    assert keep(Decode()).load(ticket).ok
    assert prompt.ends() == {"req": "pulled"}


def test_a_discard_never_ends_a_running_pull(keep, decode, prompt):
    ticket = prompt.put()
    decode.stall(ticket)
    decode.discard(ticket)
    keep(pdkv.TicketHolder()).discard(ticket)
    eventually(lambda: prompt.stats()["late_messages"])
    assert prompt.released() == []
    assert decode.resume().ok


def test_a_discard_does_not_end_a_pull_that_is_still_linking(decode, prompt):
    ticket = prompt.put()
    with inject(Fault("link", pause=True)) as faults:
        pull = decode.pull(ticket, into=INTO)
        faults.wait_paused()
        decode.discard(ticket)
    assert decode.sound(pull).ok


def test_a_discard_just_before_close_still_arrives(holder, prompt):
    holder.discard(prompt.put())
    holder.close()
    assert prompt.ends() == {"req": "discarded"}


def test_an_offer_that_is_never_ready_can_be_revoked_under_its_reader(decode, prompt):
    pull = decode.pull(prompt.put(ready=Event()), into=INTO)
    eventually(lambda: prompt.stats()["claims_open"])
    prompt.revoke("req")
    assert prompt.ends() == {"req": "revoked"}
    result = decode.sound(pull)
    assert result.status is Status.KV_CACHE_NOT_EXIST and not result.nbytes


def test_an_offer_that_is_slow_to_be_ready_is_waited_for_and_blames_nobody(keep, prompt):
    decode, ready = keep(Decode(policy={"call_timeout": 1, "max_attempts": 2})), Event()
    decode.link([prompt.address])
    pull = decode.pull(prompt.put(ready=ready), into=INTO, timeout=60)
    assert prompt.released(3) == []
    ready.set()
    assert decode.sound(pull).ok


class BrokenEvent:
    def query(self):
        raise RuntimeError("the stream has failed")


def test_an_event_that_fails_lets_nothing_be_read_or_written(decode, prompt):
    assert not decode.load(prompt.put(ready=BrokenEvent())).nbytes
    assert prompt.ends() == {"req": "revoked"}
    result = decode.load(prompt.put(), after=BrokenEvent())
    assert not result.nbytes and "the stream has failed" in result.message
    assert prompt.ends().keys() == {"req"}


def test_many_threads_offer_and_pull_at_once(decode, prompt):
    def client(lane):
        blocks = list(range(4 * lane, 4 * lane + 4))
        for turn in range(25):
            request = f"{lane}-{turn}"
            assert decode.pull(prompt.put(request, blocks, 15), into=blocks[::-1]).result().ok
            assert holds(decode.cache, request, blocks[::-1], range(15))

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(client, range(8)))
    assert len(prompt.ends(200)) == 200 and decode.stats()["loaded_tokens"] == 200 * 15


def test_threads_that_wait_for_releases_get_each_once_and_keep_their_timeouts(keep):
    prompt = keep(pdkv.PromptAgent(make_cache()))

    def collect():
        found = []
        while not finished.is_set():
            found += prompt.released(0.001)
        return found

    finished, names = Event(), [f"req-{number}" for number in range(300)]
    with ThreadPoolExecutor() as threads:
        waiting = [threads.submit(collect) for _ in range(3)]
        for name in names:
            prompt.offer(name, BLOCKS, TOKENS)
            prompt.revoke(name)
        finished.set()
        ended = [each for thread in waiting for each in thread.result(PATIENCE)]
    assert sorted(each.request_id for each in ended + prompt.released()) == sorted(names)


def test_any_number_of_waiting_events_share_one_thread(prompt, decode):
    class Slow(Event):
        def query(self):
            callers.add(threading.get_ident())
            time.sleep(0.0001)
            return self.is_set()

    callers, before, events = set(), threading.active_count(), [Slow() for _ in range(256)]
    tickets = [prompt.put(f"r{n}", [0], 4, ready=event) for n, event in enumerate(events)]
    events[-1].set()
    assert decode.load(tickets[-1], "r255", into=[0]).ok
    assert len(callers) <= 4 and threading.active_count() <= before + 8
