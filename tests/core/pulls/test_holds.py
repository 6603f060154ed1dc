"""A hold against a desk that falls silent, on a clock that the test turns."""

import pytest

import pdkv
from pdkv.core.effects import Send
from pdkv.core.pulls.lease import Holds
from pdkv.core.runtime import Runtime
from pdkv.wire.messages import DONE

LEASE = 30


def hold_through(frozen, thawed, max_hold=600):
    """When the offer would expire, and whether it is still held, after 200 seconds."""
    runtime = Runtime(0.0, pdkv.Policy(max_hold=max_hold), lambda: 0.5, lambda: "ab")
    holds, expiry, last = Holds(runtime), LEASE, None
    holds.hold(pdkv.Ticket(2, "127.0.0.1:1", "a", "b", 1, LEASE))
    for tick in range(2000):
        now = runtime.now = tick / 10
        runtime.run()
        last = next((each for each in runtime.outputs if isinstance(each, Send)), last)
        runtime.outputs.clear()
        if last and not frozen <= now < thawed and now < expiry:
            runtime.requests.on_reply(last.address, last.number, DONE)
            expiry, last = now + LEASE, None
    return expiry, len(holds)


@pytest.mark.parametrize(("frozen", "thawed"), [(6, 24.5), (6, 29.8), (0, 29), (11, 39.5)])
def test_a_hold_outlasts_any_silence_that_the_offer_does(frozen, thawed):
    expiry, held = hold_through(frozen, thawed)
    assert expiry > 200 and held


@pytest.mark.parametrize(("max_hold", "held"), [(100, 0), (300, 1)])
def test_it_waits_for_a_desk_that_may_be_paused_until_max_hold(max_hold, held):
    assert hold_through(6, 1000, max_hold) == (LEASE, held)
