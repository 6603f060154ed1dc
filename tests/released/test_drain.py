"""`pdkv drain` and engines of the last release, which cannot be told to drain."""

from tests.observe.tools import run
from tests.released.agents import Decode, Prompt
from tests.sides import BLOCKS, INTO, TOKENS

AT_ONCE = "--idle", "0", "--deadline", "0"


def test_an_old_engine_gives_the_remedy_and_can_be_waited_for(old, new):
    prompt = old(Prompt)
    code, output = run("drain", prompt.address)
    assert code == 1 and "it runs pdkv 0.1.0" in output and "--wait-only" in output
    prompt.check_health()

    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.ticket("req", BLOCKS, TOKENS)
    code, output = run("drain", "--wait-only", *AT_ONCE, prompt.address)
    assert code == 1 and "open offers: 1" in output
    assert new(Decode).load(ticket, "req", INTO) == ("SUCCESS", TOKENS)
    assert run("drain", "--wait-only", "--idle", "0", prompt.address)[0] == 0


def test_an_old_decode_engine_pulls_from_one_that_is_draining(old, new):
    prompt = new(Prompt)
    assert run("drain", *AT_ONCE, prompt.address)[0] == 0
    prompt.prefill("req", BLOCKS, TOKENS)
    ticket = prompt.ticket("req", BLOCKS, TOKENS)
    assert old(Decode).load(ticket, "req", INTO) == ("SUCCESS", TOKENS)
