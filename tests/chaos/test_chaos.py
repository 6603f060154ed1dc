import pytest

from tests.chaos.record import CHECKS
from tests.chaos.run import Options, run


@pytest.mark.timeout(400)
@pytest.mark.parametrize("backend", ["default", "hixl"])
def test_no_fault_gives_a_wrong_byte_a_leak_or_a_hang(backend):
    faults = ["kill prompt", "kill rank", "kill decode", "freeze prompt", "freeze decode", "storm"]
    faults += ["kill agent", "freeze agent", "relink agent"]
    options = Options(
        pulls=2000, network="loopback", backend=backend, faults=faults, call_timeout=1, slack=10
    )
    record = run(options)
    assert not record.violations, record.report()
    assert record.waves["direct"] and record.waves["staged"] and record.contests and record.lies
    assert record.partial and record.releases["expired"] and record.after_kills()
    assert record.overlaps["followed"] and record.overlaps["followed a preemption"]
    assert record.both_ways_at_once(), record.report()
    assert record.loads_by_kind().keys() == {
        "decode from prompt",
        "decode from agent",
        "agent from prompt",
        "agent from agent",
    }


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_checks_find_planted_bugs():
    record = run(Options(pulls=800, network="loopback", faults=[], patience=3, plant=True))
    assert record.violations.keys() >= CHECKS.keys() - {"crash", "recovery"}, record.report()
