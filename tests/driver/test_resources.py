"""The checks that keep a refusal from aborting or hanging the process. Each try is a fork."""

import os
import resource
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest
import zmq

from pdkv.driver.resources import check_room_for_zeromq
from pdkv.pump.device_thread import DeviceThread
from tests import ROOT

STARTED, REFUSED = 0, 1


def ending_of(attempt, *args):
    """STARTED, REFUSED, or minus the signal that ended the child which made the attempt."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    signal.alarm(30)
    try:
        attempt(*args)
    except (RuntimeError, MemoryError):
        os._exit(REFUSED)
    os._exit(STARTED)


def in_a_process(function):
    """pytest's own process has threads, and their cached stacks, which a fork would inherit."""
    program = f"from tests.driver.test_resources import *; {function.__name__}()"
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)


def start_zeromq(room):
    os.setuid(1 << 30 | os.getpid())  # root has no such limit, and this user no other process
    resource.setrlimit(resource.RLIMIT_NPROC, (1 + room, 1 + room))
    check_room_for_zeromq()
    with zmq.Context() as context:
        context.socket(zmq.ROUTER).close()


def start_zeromq_at_the_limit():
    assert ending_of(start_zeromq, 1) == REFUSED
    endings = Counter(ending_of(start_zeromq, 2) for _ in range(200))
    assert endings == {STARTED: 200}, endings


@pytest.mark.skipif(os.getuid() != 0, reason="the limit on threads needs a user of its own")
def test_zeromq_gets_the_very_threads_that_the_check_gave_back():
    in_a_process(start_zeromq_at_the_limit)


def start_a_thread(room):
    limit = psutil.Process().memory_info().vms + room
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    DeviceThread("pdkv-test", "cpu", lambda: None).start()


def start_threads_with_room_for_little_but_a_stack():
    for beyond_the_stack in range(0, 64 << 10, 4096):
        assert ending_of(start_a_thread, (8 << 20) + beyond_the_stack) == REFUSED
    assert ending_of(start_a_thread, 32 << 20) == STARTED


def test_a_thread_that_would_get_only_its_stack_is_refused_and_not_awaited():
    in_a_process(start_threads_with_room_for_little_but_a_stack)
