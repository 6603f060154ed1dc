"""Ways in which the blocks of P/D systems have never come back, or come back twice."""

import itertools
import operator
import threading

import msgspec
import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from pdkv.wire.messages import Claim, Confirm, Hello, Release
from tests.agents.relay import Relay
from tests.engines import Event, eventually
from tests.remote import Remote
from tests.sides import BLOCKS, INTO, PATIENCE, TOKENS, Decode, Desk, Prompt, RankSide, shard


def is_last_confirmation(request):
    return isinstance(request, Confirm) and request.release


@pytest.mark.parametrize("kind", [Decode, pdkv.TicketHolder])
def test_whoever_has_the_ticket_can_release_it_unread(keep, kind):
    prompt = keep(Prompt(lease=1000))
    ticket = prompt.put()
    keep(kind()).discard(ticket.to_dict())
    assert prompt.ends() == {"req": "discarded"} and not prompt.linked_clusters()
    assert keep(Decode()).load(ticket).status is Status.REQUEST_ALREADY_COMPLETED


def test_an_offer_whose_holder_dies_expires_and_is_counted(keep):
    prompt, holder = keep(Prompt(lease=1)), keep(Remote(pdkv.TicketHolder))
    assert holder.address
    holder.hold(prompt.put())
    eventually(lambda: holder.stats()["holds"])
    holder.kill()
    assert prompt.ends() == {"req": "expired"} and prompt.stats()["released"] == {"expired": 1}


def test_a_thousand_aborts_each_end_once_and_leave_both_pools_free(keep):
    prompt, decode = keep(Prompt(lease=1000)), keep(Decode())
    theirs, ours, reports, loaded = pdkv.BlockPool(32), pdkv.BlockPool(32), [], set()
    for turn in range(100):
        moment = ("before", "during", "after")[turn % 3]
        tickets = [prompt.offer(f"r{n}", theirs.allocate(3), 12) for n in range(10)]
        with inject(Fault("pull", pause=True, times=int(moment == "during"))) as faults:
            gate = Event() if moment == "before" else None
            pulls = [decode.pull(ticket, into=ours, after=gate) for ticket in tickets]
            if moment == "during":
                faults.wait_paused(PATIENCE)
            for pull in pulls:
                pull.add_done_callback(reports.append)
                if moment == "after":
                    pull.result()
                pull.cancel()
        for pull in pulls:
            loaded.add(pull.result().loaded_tokens)
            ours.free(pull.result().blocks)
        while theirs.available < 32:
            theirs.free([block for each in prompt.released(PATIENCE) for block in each.blocks])
    decode.close()
    assert len(reports) == len(set(reports)) == 1000 and {0, 12} <= loaded
    assert theirs.available == ours.available == 32


@pytest.mark.parametrize("unanswered", [Hello, Claim, Confirm])
def test_an_abort_ends_a_load_that_the_prompt_side_never_answers(keep, unanswered):
    prompt, pool = keep(Prompt(lease=1000)), pdkv.BlockPool(8)
    relay, decode = keep(Relay(prompt.address)), keep(Decode(policy={"call_timeout": 1000}))
    relay.withhold(unanswered)
    pull = decode.pull(relay.divert(prompt.put()), into=pool, timeout=1000)
    late = relay.next_kept()
    pull.cancel()
    assert pull.result().recompute == range(TOKENS) and pool.available == 8
    assert prompt.ends().keys() == {"req"}
    relay.deliver(late)
    assert not prompt.stats()["claims_open"]


@pytest.mark.parametrize("into", [[], INTO, pdkv.BlockPool(1)], ids=["none", "all", "pool"])
def test_a_full_prefix_hit_copies_nothing_and_releases_at_once(keep, into):
    prompt, decode = keep(Prompt(lease=1000)), keep(Decode())
    result = decode.pull(prompt.put(num_tokens=32), into=into, skip_tokens=32).result()
    assert result.ok and result.loaded_tokens == 32 and not decode.library().calls
    assert prompt.ends().keys() == {"req"}


def test_an_idle_engine_frees_blocks_with_no_call_from_its_step_loop(keep, caplog):
    prompt = keep(Prompt(lease=1))
    prompt.put("abandoned")
    assert keep(Decode()).load(prompt.offer("req", BLOCKS, TOKENS), "abandoned").ok
    eventually(lambda: "expired" in caplog.text)
    ended = {each.request_id: each.reason for each in prompt.released()}
    assert ended == {"req": "pulled", "abandoned": "expired"}


def test_each_engine_knows_a_request_by_its_own_id(keep):
    desk = keep(Desk.over([keep(RankSide(shard(rank, 2))) for rank in range(2)]))
    ticket = desk.put("r1-aaaa")
    desk.put("r1-bbbb", INTO)
    for rank in range(2):
        assert keep(Decode(shard(rank, 2))).load(ticket, "r1-aaaa", request_id="r1-bbbb").ok
    assert desk.ends() == {"r1-aaaa": "pulled"} and desk.stats()["offers_open"] == 1


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["expiry", "abort", "release"])), ids="-".join
)
def test_expiry_abort_and_release_in_any_order_release_once(keep, order):
    prompt, decode = keep(Prompt(lease=0.5)), keep(Decode())
    relay = keep(Relay(prompt.address))
    relay.withhold(Release)
    decode.pull(relay.divert(prompt.put()), into=[])
    release = relay.next_kept()

    def expire():
        prompt.put("witness", INTO)
        eventually(lambda: not prompt.stats()["offers_open"])

    events = {
        "expiry": expire,
        "abort": lambda: prompt.revoke("req"),
        "release": lambda: (relay.deliver(release), relay.deliver(release)),
    }
    for event in order:
        events[event]()
    assert sorted(each.request_id for each in prompt.released()) == ["req", "witness"]
    assert prompt.stats()["late_messages"] in (1, 2)
    prompt.check_health()


def test_every_message_and_reply_may_come_twice(keep):
    prompt, decode = keep(Prompt()), keep(Decode())
    relay = keep(Relay(prompt.address))
    relay.copies = relay.reply_copies = lambda _: 2
    ticket = relay.divert(prompt.put(readers=2))
    assert decode.load(ticket).ok and prompt.released() == []
    assert decode.load(ticket).ok and prompt.ends() == {"req": "pulled"}


def test_a_pull_whose_last_answer_is_lost_still_counts_after_the_blocks_are_reused(keep):
    prompt, decode = keep(Prompt()), keep(Decode(policy={"call_timeout": 0.5}))
    relay, lost = keep(Relay(prompt.address)), threading.Event()
    # Only a desk that is its own rank is asked to confirm and release in one message.
    addresses = (msgspec.msgpack.encode(each.address) for each in (prompt, relay))
    relay.rewrite = operator.methodcaller("replace", *addresses)

    def lose_it_once(request):
        lose = is_last_confirmation(request) and not lost.is_set()
        if lose:
            lost.set()
        return int(not lose)

    relay.reply_copies = lose_it_once
    pull = decode.pull(relay.divert(prompt.put()), into=INTO)
    assert prompt.ends() == {"req": "pulled"}
    prompt.put("next")
    assert decode.sound(pull).ok and lost.is_set()


def test_a_confirmation_that_arrives_after_the_expiry_is_refused(keep):
    prompt, decode = keep(Prompt(lease=1)), keep(Decode(policy={"call_timeout": PATIENCE}))
    relay = keep(Relay(prompt.address))
    decode.link([relay.address])
    relay.copies = lambda request: isinstance(request, Claim)
    pull = decode.pull(relay.divert(prompt.put()), into=INTO, timeout=PATIENCE)
    late = relay.next_kept(Confirm)
    assert prompt.ends() == {"req": "expired"}
    relay.withhold()
    relay.deliver(late)
    result = decode.sound(pull)
    assert result.status is Status.KV_CACHE_NOT_EXIST and "expired" in result.message
    assert result.nbytes and result.recompute == range(TOKENS)
