import sys

import pytest

import pdkv
from tests.engines import Event, eventually
from tests.sides import INTO, Decode, Prompt


@pytest.fixture(autouse=True)
def usual():
    before = sys.getswitchinterval()
    sys.setswitchinterval(0.004)
    yield
    sys.setswitchinterval(before)


def interval_is(seconds):
    return sys.getswitchinterval() == pytest.approx(seconds, abs=2e-6)


def test_the_switch_interval_is_short_only_while_a_transfer_is_open(keep):
    prompt, decode = keep(Prompt(switch_interval="off")), keep(Decode(switch_interval="300us"))
    ticket, event = prompt.put(), Event()
    assert interval_is(0.004)
    pull = decode.pull(ticket, into=INTO, after=event)
    assert interval_is(0.0003)
    event.set()
    assert pull.result().ok
    eventually(lambda: interval_is(0.004))


def test_it_is_restored_when_the_last_agent_closes(keep):
    first, second = keep(Prompt()), keep(Prompt())
    for agent in first, second:
        agent.put()
        assert agent.stats()["offers_open"] == 1
    first.close()
    assert sys.getswitchinterval() < 0.001
    second.close()
    assert interval_is(0.004)


def test_an_interval_that_the_program_made_shorter_is_left_alone():
    with Prompt() as prompt, Decode() as decode:
        sys.setswitchinterval(0.00002)
        assert decode.load(prompt.put()).ok
    assert interval_is(0.00002)


@pytest.mark.parametrize("value", ["off", "0", 0, False])
def test_it_can_be_turned_off(value):
    assert pdkv.Settings.load(switch_interval=value).switch_interval == 0


def test_a_shared_prefix_that_nobody_reads_is_no_open_transfer(keep):
    prompt = keep(Prompt())
    prompt.put(readers=None)
    assert prompt.stats()["offers_open"] == 1
    eventually(lambda: interval_is(0.004))
