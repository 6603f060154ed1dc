import pytest

from pdkv.tools.monitor.peers import troubles
from pdkv.wire.stats import PeerStats


def link(megabytes=100, failure="", failed=0, busy=0, **phases):
    """Ten pulls. The size and the phases are those of each that succeeded."""
    served = 10 - busy - failed
    totals = {name: seconds * served for name, seconds in ({"read": 0.01} | phases).items()}
    return PeerStats(
        linked=True,
        failure=failure,
        open=0,
        pulls=10,
        failed=failed + busy,
        busy=busy,
        bytes=int(megabytes * 1e6 * served),
        phases=totals,
    )


IDLE = PeerStats(linked=True, failure="", open=0, pulls=0, failed=0, busy=0, bytes=0, phases={})
CASES = {
    "as fast as the other": (link(), []),
    "a little slower": (link(read=0.03), []),
    "much slower": (link(read=0.1), ["slow"]),
    "much slower, though its pulls are larger": (link(1000, read=1), ["slow"]),
    "so slow that only its small pulls end in time": (link(1, read=10, failed=2), ["slow"]),
    "slower only because its pulls are small": (link(1, read=0.03), []),
    "waiting for the prefill": (link(prefill=5), []),
    "a short queue": (link(queue=0.015), []),
    "a long queue": (link(queue=1), ["overloaded"]),
    "refusing some": (link(busy=3), ["overloaded"]),
    "refusing all": (link(busy=10), ["overloaded"]),
    "overloaded because it is slow": (link(read=0.1, queue=1), ["slow", "overloaded"]),
    "one failure": (link(failed=1), []),
    "mostly failures": (link(failed=6), ["failing"]),
    "unreachable": (link(failure="LINK_FAILED"), ["failing"]),
    "idle": (IDLE, []),
}


@pytest.mark.parametrize("case", CASES)
def test_a_link_is_judged_beside_a_healthy_one(case):
    peer, expected = CASES[case]
    assert troubles([peer, link(), IDLE]) == [expected, [], []]


def test_a_link_alone_or_one_whose_pulls_take_no_time_is_not_called_slow():
    assert troubles([link(read=10)]) == [[]]
    assert troubles([link(1, read=0.01), link(1, read=0.0001)]) == [[], []]
