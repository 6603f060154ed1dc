"""Data, context and pipeline parallelism, with each rank moved by itself."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from pdkv.integrations.sglang.stages import Progress
from pdkv.integrations.sglang.transfer import ABORTED, Poll
from tests.engines import eventually
from tests.integrations.sglang.backend.ranks import (
    PAGE,
    TOKENS,
    Receiving,
    Sending,
    Server,
    complete,
)


@pytest.fixture
def server(keep):
    return lambda mode, **sizes: keep(Server(mode, **sizes))


def begin(prefill, decode, room=7, engine=0, **more):
    receiving = Receiving(decode, prefill, room)
    return Sending(prefill, room, engine, **more).admit(), receiving


def offered_tokens(sending):
    return sending.ranks[0]._growth.offered_tokens


def heard_from(sending, teams):
    """Wait until the first rank knows that these teams have written the whole prompt."""

    def finished():
        furthest = sending.ranks[0]._growth.furthest.copy()
        return {team for team, each in furthest.items() if each.written == TOKENS}

    eventually(lambda: finished() == set(teams))


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({"pp": 4}, {}),
        ({"pp": 2, "tp": 2}, {"tp": 2}),
        ({"cp": 4}, {"tp": 2}),
        ({"pp": 2, "cp": 2, "tp": 2}, {}),
        ({"pp": 2}, {"pp": 2}),
        ({"dp": 2, "pp": 2, "cp": 2}, {"dp": 2}),
    ],
    ids=str,
)
def test_every_layer_and_the_first_token_arrive(server, there, here):
    prefill, decode = server("prefill", **there), server("decode", **here)
    sending, receiving = begin(prefill, decode, engine=there.get("dp", 1) - 1)
    sending.compute([0, 1])
    eventually(lambda: receiving.holds(2 * PAGE))
    sending.compute([2, 3])
    complete(sending, receiving)
    assert not any(side.senders for side in prefill.sides)


@pytest.mark.parametrize("replicas", [False, True])
@pytest.mark.parametrize("reader_first", [False, True])
def test_a_room_is_found_in_whichever_engine_got_it(server, replicas, reader_first):
    prefill, decode = server("prefill", dp=3, replicas=replicas), server("decode", tp=2)
    for room, engine in [(1, 2), (2, 0), (3, 1), (1, 1), (1, 0)]:
        if reader_first:
            sending, receiving = begin(prefill, decode, room, engine)
        else:
            sending = Sending(prefill, room, engine)
            receiving = Receiving(decode, prefill, room)
            sending.admit()
        sending.compute()
        complete(sending, receiving)


@pytest.mark.parametrize(
    ("sizes", "late"),
    [
        ({"pp": 2, "cp": 2}, {"stage": 1}),
        ({"pp": 2, "cp": 2}, {"context_rank": 1}),
        ({"pp": 2}, {"stage": 0}),
        ({"pp": 2, "tp": 2, "drafts": True}, {"tensor_rank": 1}),
    ],
    ids=str,
)
def test_nothing_is_offered_until_the_slowest_team_has_written_it(server, sizes, late):
    prefill, decode = server("prefill", **sizes), server("decode")
    sending, receiving = begin(prefill, decode)
    slow = sending.of(**late)
    prompt = [each for each in sending.ranks if each not in slow]
    written = []
    sending.send([0, 1, 2, 3], slow, event=SimpleNamespace(query=lambda: bool(written)))
    sending.compute(ranks=prompt)
    heard_from(sending, [each.kv_mgr.rank.place.team for each in prompt])
    assert offered_tokens(sending) == 0
    sending.write([0, 1, 2, 3], slow)
    written.append(True)
    complete(sending, receiving)


@pytest.mark.parametrize("tp", [1, 2])
def test_the_first_rank_s_chunk_moves_once_its_event_has_passed(server, tp):
    prefill, decode = server("prefill", tp=tp), server("decode")
    sending, receiving = begin(prefill, decode)
    asked, written = [], []
    event = SimpleNamespace(query=lambda: asked.append(True) or bool(written))
    sending.send([0, 1, 2, 3], event=event)
    eventually(lambda: len(asked) > 3)
    sending.write([0, 1, 2, 3])
    written.append(True)
    complete(sending, receiving)


def test_a_report_that_comes_late_or_twice_changes_nothing(server):
    prefill, decode = server("prefill", pp=2), server("decode")
    first, receiving = begin(prefill, decode)
    first.compute()
    complete(first, receiving)
    sending, receiving = begin(prefill, decode, first_page=1)  # the same room, in other pages
    device = prefill.sides[1].device
    old = Progress("room 7", 0, team=1, weights="v1", written=TOKENS, tables=[[1, 3, 5, 7], [1]])
    device.report(old.encode())
    sending.compute(ranks=sending.of(stage=1))
    heard_from(sending, [1])
    sending.ranks[0]._growth.note_report(
        Progress("room 7", 1, 1, "v1", written=PAGE, tables=[[2], []])
    )
    sending.compute(ranks=sending.of(stage=0))
    complete(sending, receiving)


@pytest.mark.parametrize("stage", [0, 1])
def test_an_abort_on_any_stage_fails_both_servers(server, stage):
    prefill, decode = server("prefill", dp=2, pp=2), server("decode")
    sending, receiving = begin(prefill, decode, engine=1)
    sending.compute([0])
    sending.of(stage=stage)[0].abort()
    assert ABORTED in sending.failure()
    assert "has given its request up" in receiving.failure()
    assert not any(side.senders for side in prefill.sides)


def test_a_reader_that_comes_after_an_abort_does_not_wait(server):
    prefill, decode = server("prefill", dp=2), server("decode")
    Sending(prefill, 7, engine=1).ranks[0].abort()
    assert "has given its request up" in Receiving(decode, prefill, 7).failure()


def test_an_abort_on_the_decode_server_ends_the_offer_in_any_engine(server):
    prefill, decode = server("prefill", dp=2, pp=2), server("decode")
    sending, receiving = begin(prefill, decode, engine=1)
    receiving.ranks[0].abort()
    assert ABORTED in receiving.failure()
    assert "gave the request up" in sending.failure()


def test_a_stage_with_other_weights_fails_the_request(server):
    prefill, decode = server("prefill", pp=2), server("decode")
    prefill.sides[1].rank.weights.name = "v2"
    sending, receiving = begin(prefill, decode)
    sending.compute()
    assert "different weights" in sending.failure()
    assert "revoked" in receiving.failure()


def test_the_loss_of_a_stage_fails_only_its_own_engine_s_requests(server):
    prefill, decode = server("prefill", dp=2, pp=2), server("decode")
    sending, receiving = begin(prefill, decode, engine=1)
    sending.compute([0], sending.of(stage=0))
    prefill.engine(1, stage=1)[0].close()
    assert "took the offer back" in sending.failure()
    assert receiving.failure()
    sending, receiving = begin(prefill, decode, room=8)
    sending.compute()
    complete(sending, receiving)


def test_a_second_request_in_a_room_cannot_grow_the_first_one_s_offer(server):
    prefill, decode = server("prefill"), server("decode")
    sending, receiving = begin(prefill, decode)
    second = Sending(prefill, 7, first_page=1)
    second.ranks[0].init(4, 1)
    second.send([0, 1, 2, 3])
    assert "another request has this bootstrap_room" in second.failure()
    sending.compute()
    complete(sending, receiving)


def test_a_request_waits_for_the_later_stages_to_wake(server):
    prefill, decode = server("prefill", pp=2, tp=2), server("decode")

    def on_stage(stage, method):
        with ThreadPoolExecutor(2) as threads:
            list(threads.map(lambda side: getattr(side, method)(), prefill.engine(stage=stage)))

    for stage in (0, 1):
        on_stage(stage, "deregister_buffer_to_engine")
    on_stage(0, "register_buffer_to_engine")
    sending = Sending(prefill, 7)
    assert sending.poll() == Poll.BOOTSTRAPPING
    on_stage(1, "register_buffer_to_engine")
    eventually(lambda: sending.poll() and prefill.sides[0].senders)
    receiving = Receiving(decode, prefill, 7)
    sending.admit().compute()
    complete(sending, receiving)
