"""Engines of several devices."""

import pytest

import pdkv
from pdkv import Status
from pdkv.sim import Fault, inject
from tests.engines import Event, eventually
from tests.remote import Remote
from tests.sides import (
    BLOCKS,
    INTO,
    PATIENCE,
    TOKENS,
    WAVE,
    Decode,
    Desk,
    Prompt,
    RankSide,
    health,
    shard,
)

WATCHFUL = {"heartbeat": 0.1}
UNAWARE = {"heartbeat": 1000}


@pytest.fixture
def ranks(keep):
    return [keep(RankSide(shard(rank, 2))) for rank in range(2)]


@pytest.fixture
def desk(keep, ranks):
    return keep(Desk.over(ranks[::-1], policy=WATCHFUL))


@pytest.fixture
def engine(keep):
    return lambda: [keep(Decode(shard(rank, 2))) for rank in range(2)]


def test_an_offer_is_released_when_every_rank_has_reported(desk, ranks, engine):
    first, second = engine()
    ticket = desk.put()
    assert first.load(ticket, request_id="reader").ok and desk.released() == []
    assert second.load(ticket, request_id="reader").ok and desk.ends() == {"req": "pulled"}
    assert first.links == second.links == [desk.address]
    assert [rank.linked_clusters() for rank in ranks] == [{first.cluster}, {second.cluster}]


def test_an_offer_is_not_released_while_a_rank_has_yet_to_confirm(keep):
    """Or an engine that has drained could close its ranks, and cost a reader its last wave."""
    rank = keep(Remote(RankSide))
    desk, decode = keep(Desk.over([rank])), keep(Decode(policy={"wave_blocks": 8}))
    decode.link([desk.address])
    with inject(Fault("pull", landed=1.0, pause=True)) as faults:
        pull = decode.pull(desk.put(), into=INTO)
        faults.wait_paused(PATIENCE)
        rank.freeze()
    assert desk.released(0.5) == []
    rank.thaw()
    assert decode.sound(pull).ok and desk.ends() == {"req": "pulled"}


def test_a_rank_that_fails_does_not_take_the_offer_from_its_sibling(desk, engine):
    first, second = engine()
    ticket = desk.put()
    assert not first.load(ticket, request_id="reader", tokens=range(TOKENS)).ok
    first.link([desk.address])  # its greeting follows its release on the same connection
    assert second.load(ticket, request_id="reader").ok and desk.ends() == {"req": "pulled"}


def test_an_offer_expires_if_one_rank_never_comes(keep, ranks, engine):
    desk, (first, _) = keep(Desk.over(ranks, lease=2)), engine()
    first.link([desk.address])
    assert first.load(desk.put(), request_id="reader").ok
    assert desk.ends() == {"req": "expired"}


def test_of_two_competing_engines_one_gets_the_offer_on_every_rank(desk, engine):
    a, b, ticket = engine(), engine(), desk.put()
    assert a[0].load(ticket, request_id="a").ok
    for loser in b[::-1]:
        assert loser.load(ticket, request_id="b").status is Status.REPEAT_REQUEST
    assert desk.released() == []
    assert a[1].load(ticket, request_id="a").ok and desk.ends() == {"req": "pulled"}


def test_a_second_engine_with_the_same_request_id_cannot_end_the_first_one_s_read(desk, engine):
    a, b, ticket = engine(), engine(), desk.put()
    a[0].stall(ticket, request_id="same")
    assert b[0].load(ticket, request_id="same").status is Status.REPEAT_REQUEST
    assert b[1].load(ticket, request_id="same").ok and desk.released() == []
    assert a[0].resume().ok and desk.ends() == {"req": "pulled"}


def test_readers_of_different_sizes_share_an_offer(desk, engine, decode):
    (first, second), ticket = engine(), desk.put(readers=2)
    assert first.load(ticket, request_id="pair").ok and decode.load(ticket).ok
    assert desk.released() == []
    assert second.load(ticket, request_id="pair").ok and desk.ends() == {"req": "pulled"}


def test_a_failed_link_to_one_rank_undoes_the_link_to_the_other(desk, ranks, decode):
    with inject(Fault("link", Status.LINK_FAILED, peer=ranks[1].cluster)):
        assert decode.link([desk.address], atomic=False) == {desk.address: Status.LINK_FAILED}
    assert not any(each.linked_clusters() for each in (decode, *ranks))


@pytest.mark.parametrize(
    ("shapes", "status", "words"),
    [
        ([shard(0, 2), shard(0, 2)], Status.CACHE_KEY_ALREADY_EXIST, "rank 0"),
        ([shard(0, 2)], Status.PARAM_INVALID, "world_size of 2"),
        ([shard(0, 2), shard(1, 3)], Status.PARAM_INVALID, "world_size of 3"),
        ([shard(0, 2), shard(1, 2, block_size=8)], Status.CACHE_INCOMPATIBLE, "block_size"),
        ([shard(0, 2, model="a"), shard(1, 2, model="b")], Status.CACHE_INCOMPATIBLE, "model"),
    ],
)
def test_ranks_that_do_not_make_one_engine_are_refused(keep, shapes, status, words):
    with pytest.raises(pdkv.InvalidArgumentError, match=words) as caught:
        Desk.over([keep(RankSide(shape)) for shape in shapes])
    assert caught.value.status is status


def test_for_ranks_names_an_address_that_is_not_a_rank(ranks, prompt, decode, vacant):
    for kind in pdkv.PromptAgent, pdkv.TicketHolder:
        with pytest.raises(pdkv.LinkError, match=vacant):
            kind.for_ranks([ranks[0].address, vacant])
    for stranger in prompt, decode, ranks[0]:
        with pytest.raises(pdkv.InvalidArgumentError, match=stranger.address):
            Desk.over([ranks[0], stranger])


def test_a_shard_needs_the_calls_that_are_meant_for_it(desk, ranks, engine, decode):
    with pytest.raises(pdkv.InvalidArgumentError, match="PromptRank"):
        Prompt(shard(0, 2))
    with pytest.raises(pdkv.InvalidArgumentError, match="ready"):
        desk.put(ready=Event())
    with pytest.raises(pdkv.InvalidArgumentError, match="request_id"):
        engine()[0].pull(desk.put(), into=INTO)
    assert decode.link([ranks[0].address], atomic=False) == {ranks[0].address: Status.LINK_FAILED}


def test_an_offer_must_fit_the_smallest_rank(keep):
    desk = keep(Desk.over([keep(RankSide(shard(0, 2))), keep(RankSide(shard(1, 2, num_blocks=8)))]))
    with pytest.raises(pdkv.InvalidArgumentError, match="block 8"):
        desk.offer("req", [8], 4)


def test_a_lost_rank_revokes_every_offer_until_one_takes_its_place(keep, ranks, decode):
    doomed = keep(Remote(RankSide, shard(1, 2)))
    desk = keep(Desk.over([ranks[0], doomed], policy=WATCHFUL | {"call_timeout": 0.5}))
    assert decode.load(desk.put("first"), "first").ok and desk.ends()
    old = desk.put()
    doomed.kill()
    assert desk.ends() == {"req": "revoked"}
    with pytest.raises(pdkv.AgentUnhealthyError, match=doomed.address) as caught:
        desk.offer("refused", BLOCKS, TOKENS)
    assert caught.value.reason == "rank_missing"
    assert decode.load(old).recompute == range(TOKENS)

    desk.devices[1] = keep(RankSide(shard(1, 2), listen=doomed.address))
    eventually(lambda: not health(desk))
    assert decode.load(desk.put("new"), "new").ok
    assert decode.load(old).status is Status.KV_CACHE_NOT_EXIST


@pytest.mark.parametrize("path", ["direct", "staged"])
def test_the_desk_s_word_is_not_enough_once_a_rank_has_died(keep, ranks, path):
    doomed = keep(Remote(RankSide, shard(1, 2)))
    desk = keep(Desk.over([ranks[0], doomed], policy=UNAWARE))
    decode = keep(Decode(shard(1, 2), path=path))
    decode.stall(desk.put(), reused=True, request_id="reader")
    doomed.kill()
    keep(RankSide(shard(1, 2), listen=doomed.address))
    assert WAVE <= decode.resume().loaded_tokens <= 2 * WAVE


def test_a_rank_that_slept_behind_the_desk_s_back_is_not_believed(keep, ranks):
    desk, decode = keep(Desk.over(ranks, policy=UNAWARE)), keep(Decode(shard(1, 2)))
    decode.stall(desk.put(), reused=True, request_id="reader")
    ranks[1].sleep()
    ranks[1].prefill("released memory", BLOCKS, TOKENS)
    ranks[1].wake()
    assert WAVE <= decode.resume().loaded_tokens <= 2 * WAVE


def test_an_engine_sleeps_and_wakes_as_a_whole(desk, ranks, decode):
    assert decode.load(desk.put("first"), "first").ok
    for agent in desk, *ranks:
        agent.sleep()
    for agent in *ranks, desk:
        agent.wake()
    assert decode.load(desk.put()).ok and len(decode.linked_clusters()) == 2


def test_a_desk_restarts_over_live_ranks(keep, desk, ranks, decode):
    assert decode.load(desk.put("first"), "first").ok
    old = desk.put()
    desk.close()
    again = keep(Desk.over(ranks, listen=desk.address))
    new = again.put("new")
    assert decode.load(old).status is Status.KV_CACHE_NOT_EXIST
    assert decode.load(new, "new").ok
