"""Several engines behind one address, and what a rank reports to its engine's agent."""

from types import SimpleNamespace

import pytest

import pdkv
from pdkv import InvalidArgumentError, Status
from pdkv.settings import limits
from tests.agents.test_names import PROMPT, asked_for, room
from tests.engines import eventually
from tests.sides import INTO, Desk, Prompt, RankSide


@pytest.fixture
def behind(keep, prompt):
    engine = keep(Prompt())
    engine.list_at(prompt.address)
    return engine


@pytest.mark.parametrize("early", [False, True])
def test_an_offer_is_found_at_its_engine_s_front(prompt, behind, decode, early):
    if early:
        pull = decode.pull(room(prompt), into=INTO, tokens=PROMPT)
        asked_for(prompt)
    behind.put(name="room", tokens=PROMPT, attachment=b"more")
    pull = pull if early else decode.pull(room(prompt), into=INTO, tokens=PROMPT)
    assert decode.sound(pull).attachment == b"more"
    assert behind.ends() == {"req": "pulled"}
    asked_for(prompt, 0)


def test_a_discard_finds_it_there_too(prompt, behind, decode):
    behind.put(name="room", tokens=PROMPT)
    decode.discard(room(prompt), tokens=PROMPT)
    assert behind.ends() == {"req": "discarded"}


def test_it_is_still_found_after_both_have_slept(prompt, behind, decode):
    behind.sleep()
    behind.wake()
    behind.put(name="room", tokens=PROMPT)
    prompt.sleep()
    prompt.wake()
    assert decode.load(room(prompt), tokens=PROMPT).ok


def test_an_engine_that_has_gone_fails_only_its_own_readers(prompt, behind, decode):
    behind.put(name="room", tokens=PROMPT)
    eventually(lambda: prompt._node.desk.book.directory._listed)
    behind.close()
    assert decode.load(room(prompt), tokens=PROMPT).status is Status.KV_CACHE_NOT_EXIST
    prompt.put(name="other", tokens=PROMPT)
    assert decode.load(room(prompt, "other"), tokens=PROMPT).ok


def test_a_front_must_be_another_agent_s_address(prompt):
    with pytest.raises(InvalidArgumentError, match="this agent itself"):
        prompt.list_at(prompt.address)
    with pytest.raises(InvalidArgumentError, match="front"):
        prompt.list_at("no port")


@pytest.fixture
def ranks(keep):
    return [keep(RankSide({"shard": pdkv.Shard(rank=n, world_size=2)})) for n in range(2)]


def test_a_report_leaves_when_its_event_has_passed(keep, ranks):
    desk, written, arrived = keep(Desk.over(ranks)), [], []
    ranks[1].report(b"later", ready=SimpleNamespace(query=lambda: bool(written)))
    ranks[1].report(b"now")
    eventually(lambda: arrived.extend(desk.reports()) or arrived)
    assert set(arrived) == {b"now"}
    written.append(True)
    while b"later" not in (arrived := desk.reports(timeout=30)):
        assert set(arrived) == {b"now"}
    desk.close()
    with pytest.raises(pdkv.AgentDeadError):
        while desk.reports(timeout=3600):
            pass


def test_a_report_waits_for_room_at_the_agent(keep, ranks, monkeypatch):
    monkeypatch.setattr(limits, "REPORTS", 1)
    desk = keep(Desk.over(ranks))
    ranks[0].report(b"first")
    eventually(lambda: desk._node.reports.arrived)
    ranks[1].report(b"second")
    eventually(lambda: ranks[1]._node.reports.on_their_way)
    with pytest.raises(pdkv.AgentUnhealthyError, match="1 reports wait"):
        ranks[1].report(b"third")
    assert desk.reports() == [b"first"]
    eventually(lambda: desk.reports() == [b"second"])


def test_a_report_needs_bytes_and_somebody_to_take_them(ranks):
    with pytest.raises(InvalidArgumentError, match="data"):
        ranks[0].report("text")
    with pytest.raises(InvalidArgumentError, match="nobody to report to"):
        ranks[0].report(b"")
