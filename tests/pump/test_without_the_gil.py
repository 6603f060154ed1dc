"""An engine's thread may keep the GIL, and copies and a rank's serving go on regardless.

A function of ctypes.PyDLL does not let go of the GIL. Nor does the test's own thread between two
such calls, since the switch interval is longer than the test.
"""

import contextlib
import ctypes
import select
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

from pdkv.pump.workspace import StreamWait
from tests import ROOT
from tests.cache.forms import make
from tests.engines import eventually
from tests.pump.copiers import OnDevice, OnHost, whole_blocks
from tests.sides import BLOCKS, PATIENCE, TOKENS, RankSide

libc = ctypes.PyDLL(None)


@contextlib.contextmanager
def no_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


class Tokens:
    """A C semaphore. As a stream's wait, it takes one token each time and needs no Python."""

    def __init__(self):
        self._semaphore = (ctypes.c_int64 * 8)()
        assert libc.sem_init(self._semaphore, 0, 0) == 0
        take = ctypes.cast(libc.sem_wait, ctypes.c_void_p).value
        self.wait = StreamWait(take, ctypes.addressof(self._semaphore))

    def give(self, count):
        for _ in range(count):
            libc.sem_post(self._semaphore)

    def left(self):
        value = ctypes.c_int()
        libc.sem_getvalue(self._semaphore, ctypes.byref(value))
        return value.value


@pytest.mark.parametrize("job", ["gather", "scatter", "zero", "digest"])
@pytest.mark.parametrize("form", ["MLA", "by head"])
def test_a_whole_job_runs_while_another_thread_holds_the_gil(form, job):
    (cache, actual), (twin, expected) = (make(form, 30, shared=False) for _ in range(2))
    selection, tokens = whole_blocks(cache, [4, 1, 3]), Tokens()
    nbytes = selection.nbytes(cache._layout)
    copier, reference = OnDevice(cache, 2 * nbytes, wait=tokens.wait), OnHost(twin, 2 * nbytes)
    copier.native.use_thread()
    answers = []

    def serve():
        with torch.inference_mode():
            copier.native.serve()

    def call():
        answers.append("asked")
        if job == "zero":
            answers.append(copier.native.zero([selection]))
        elif job == "digest":
            answers.append(copier.native.digest(selection))
        else:
            answers.append(copier.native.copy(selection, 0, gather=job == "gather"))

    server, caller = threading.Thread(target=serve), threading.Thread(target=call)
    ahead = threading.Thread(target=copier.gather, args=(selection, nbytes))
    with no_switching():
        try:
            server.start()
            ahead.start()  # this gather waits for a token, so the job cannot start yet
            eventually(lambda: copier.staging[nbytes:].all())
            caller.start()
            eventually(lambda: answers)
            tokens.give(2)  # the job takes the second after its last operator
            deadline = time.monotonic() + PATIENCE
            while tokens.left() and time.monotonic() < deadline:
                libc.usleep(1000)
            left, answered = tokens.left(), len(answers) > 1
        finally:
            tokens.give(1000)
            copier.native.close()
    for thread in (ahead, caller, server):
        thread.join()
    assert not left and not answered

    reference.gather(selection, nbytes)
    assert answers[1] == getattr(reference, job)(selection)
    assert np.array_equal(copier.staging, reference.staging)
    assert actual.snapshot().equal(expected.snapshot())


# No heartbeat and no timer needs the rank's Python while the test runs.
QUIET = {"heartbeat": 600, "call_timeout": PATIENCE, "pull_timeout": PATIENCE}

READER = f"""
import sys
from tests.sides import BLOCKS, TOKENS, Decode, Desk

desk = Desk.for_ranks([sys.argv[1]], policy={QUIET})
decode = Decode(path="staged", staging_bytes=2048, policy={QUIET} | {{"wave_blocks": 8}})
with desk, decode:
    ticket = desk.offer("req", BLOCKS, TOKENS, readers=2)
    for reader in ("first", "second"):
        result = decode.load(ticket, request_id=reader)
        print(result.status, result.reads, len(result.attempts), flush=True)
        sys.stdin.read(1)
"""


class PollFd(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


@pytest.mark.parametrize("copier", ["native", "torch"])
def test_a_rank_serves_a_whole_staged_pull_while_its_engine_holds_the_gil(
    keep, monkeypatch, copier
):
    with monkeypatch.context() as patch:
        patch.setenv("PDKV_SIM_COPIER", copier)
        rank = keep(RankSide(staging_bytes=2048, switch_interval=0, policy=QUIET))
    rank.prefill("req", BLOCKS, TOKENS)
    command = [sys.executable, "-c", READER, rank.address]
    with subprocess.Popen(
        command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as reader:
        assert reader.stdout.readline().startswith("SUCCESS")  # it has linked
        answer = PollFd(reader.stdout.fileno(), select.POLLIN)
        with no_switching():
            time.sleep(0.05)  # the rank's threads go back to their wait
            libc.write(reader.stdin.fileno(), b"!", 1)
            answered = libc.poll(ctypes.byref(answer), 1, PATIENCE * 1000)
        status, reads, attempts = reader.stdout.readline().split()
    assert answered == 1 and (status, attempts) == ("SUCCESS", "0")
    assert int(reads) >= 8  # twice the rank's staging area, so gathers followed credits
