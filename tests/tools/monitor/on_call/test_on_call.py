"""The example alerts, as the person on call gets them. Routine raises none, and a fault one.

Each function of routine.py and faults.py is a scenario, with a fleet of its own. They spend most of
their time waiting, so several run side by side, and each test here waits for its own.
"""

import contextlib
import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.tools.monitor.on_call import faults, routine
from tests.tools.monitor.on_call.fleet import Fleet
from tests.tools.monitor.on_call.servers import OnCall

_SIDE_BY_SIDE = 9
_MINUTE = 1.0  # in seconds, on a machine that does nothing else

# The others run only under `scripts/test --all`.
_ALWAYS = {
    routine.a_drain_and_a_stop_between_two_scrapes,
    routine.many_clients_that_leave,
    routine.sleep_and_wake,
    faults.a_killed_prompt_engine,
    faults.a_lost_prompt_host,
    faults.a_pool_that_dies_on_two_hosts,
    faults.one_link_of_four_that_fails_every_read,
    faults.overload,
    faults.other_weights,
}


def scenarios(module):
    return [
        pytest.param(each, id=name, marks=() if each in _ALWAYS else pytest.mark.slow)
        for name, each in vars(module).items()
        if inspect.isfunction(each) and each.__module__ == module.__name__ and name[0] != "_"
    ]


def slowdown():
    """How many times longer work takes now than it would with a core to itself."""
    started, used = time.monotonic(), time.thread_time()
    while time.thread_time() - used < 0.2:
        pass
    return (time.monotonic() - started) / 0.2


def play(scenario, on_call):
    with (
        contextlib.ExitStack() as processes,
        contextlib.closing(Fleet(scenario.__name__, on_call, processes.enter_context)) as fleet,
    ):
        scenario(fleet)
        if scenario.__module__ == routine.__name__:
            fleet.stays_quiet()
    assert not on_call.broken_rules()


@pytest.fixture(scope="module")
def played(request, tmp_path_factory):
    """A future for each scenario that this run has selected."""
    selected = [
        item.callspec.params["scenario"]
        for item in request.session.items
        if item.path == request.path
    ]
    minute = _MINUTE * min(slowdown(), 4)
    with (
        pytest.MonkeyPatch.context() as patch,
        OnCall(tmp_path_factory.mktemp("on_call"), minute) as on_call,
    ):
        for name in [name for name in os.environ if name.startswith("PDKV_")]:
            patch.delenv(name)
        threads = ThreadPoolExecutor(_SIDE_BY_SIDE)
        yield {scenario: threads.submit(play, scenario, on_call) for scenario in selected}
        threads.shutdown(cancel_futures=True)


@pytest.mark.parametrize("scenario", scenarios(routine))
def test_routine_raises_nothing(played, scenario):
    played[scenario].result()


@pytest.mark.parametrize("scenario", scenarios(faults))
def test_a_fault_raises_one_alert(played, scenario):
    played[scenario].result()
