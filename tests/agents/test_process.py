"""Forked children, and a system that refuses resources. Each case has a process of its own."""

import asyncio
import os
import resource
import subprocess
import sys
import threading

import psutil
import pytest

import pdkv
from tests import ROOT
from tests.agents.test_life import footprint, returns_to
from tests.engines import eventually, make_cache
from tests.sides import BLOCKS, ELSEWHERE, INTO, PATIENCE, TOKENS, Decode, Prompt


def in_a_process(function, *args):
    program = f"from tests.agents.test_process import *; {function.__name__}(*{args!r})"
    command = [sys.executable, "-c", program]
    ended = subprocess.run(command, cwd=ROOT, timeout=120, capture_output=True, text=True)
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr


def fork_in_the_middle_of_a_pull():
    interval = sys.getswitchinterval()
    prompt, decode = Prompt().__enter__(), Decode()
    ticket = prompt.put()
    decode.stall(ticket)
    pull = decode.stalled
    holding, forked = threading.Event(), threading.Event()
    prompt._loop.post(lambda: (holding.set(), forked.wait()))  # its lock is held at the fork
    holding.wait()
    assert sys.getswitchinterval() < interval
    if child := os.fork():
        forked.set()
        assert os.waitpid(child, 0)[1] == 0
        assert decode.resume().ok and prompt.ends() == {"req": "pulled"}
        with Decode() as other:
            assert other.load(prompt.put()).ok
        return
    assert sys.getswitchinterval() == pytest.approx(interval)
    common = "stats", "check_health", "drain", "sleep", "wake"
    for call, *args in (
        *((getattr(agent, name),) for agent in (prompt, decode) for name in common),
        (prompt.offer, "new", BLOCKS, TOKENS),
        (prompt.released, PATIENCE),
        (prompt.revoke, "req"),
        (lambda: decode.pull(ticket, into=ELSEWHERE),),
        (lambda: decode.links,),
        *((call, ticket) for call in (decode.check, decode.hold, decode.discard)),
        *((call, [prompt.address]) for call in (decode.link, decode.unlink)),
        *((call,) for call in (pull.result, pull.done, pull.cancel, pull.exception)),
        (pull.add_done_callback, print),
        (lambda: asyncio.run(asyncio.wait_for(pull, PATIENCE)),),
    ):
        with pytest.raises(pdkv.AgentDeadError, match="forked"):
            call(*args)
    prompt.close()
    decode.close()
    with Prompt() as own_prompt, Decode() as own_decode:
        assert own_decode.load(own_prompt.put()).ok


def test_a_forked_child_is_refused_and_harms_nothing():
    in_a_process(fork_in_the_middle_of_a_pull)


def start_under_rising_limits(name, word):
    """Raises the limit `name` step by step until a pull works. Each refusal must have `word`."""
    caches = make_cache(), make_cache()
    me = psutil.Process()
    limit = getattr(resource, name)
    unlimited = resource.getrlimit(limit)
    settings = {"staging_bytes": "8MiB", "secret": "s"}
    policy = {"max_attempts": 1, "call_timeout": 0.5, "pull_timeout": 0.5}

    def use():
        with (
            Prompt(cache=caches[0], policy=policy, **settings) as prompt,
            Decode(cache=caches[1], policy=policy, **settings) as decode,
        ):
            return decode.pull(prompt.offer("req", BLOCKS, TOKENS), into=BLOCKS).result().ok

    start = footprint()
    use()
    assert returns_to(start)
    if name == "RLIMIT_NPROC":
        os.setuid(1 << 30 | os.getpid())  # root has no such limit, and this user no other process
    used, step = {
        "RLIMIT_NOFILE": (me.num_fds(), 1),
        "RLIMIT_NPROC": (me.num_threads(), 1),
        "RLIMIT_AS": (me.memory_info().vms, 4 << 20),
        "RLIMIT_FSIZE": (0, 2 << 20),
    }[name]
    refusals = 0
    for room in range(200):
        resource.setrlimit(limit, (used + room * step, unlimited[1]))
        try:
            if use():
                break
        except pdkv.PdkvError as error:
            assert word in str(error), error
            refusals += 1
        finally:
            resource.setrlimit(limit, unlimited)
        assert returns_to(start)
    assert refusals and room < 199


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("RLIMIT_NOFILE", "refused file descriptors"),
        ("RLIMIT_NPROC", "refused a thread"),
        ("RLIMIT_AS", "ulimit -v"),
        ("RLIMIT_FSIZE", "refused shared memory"),
    ],
)
def test_a_refused_resource_is_named_and_leaves_nothing_behind(name, word):
    if name == "RLIMIT_NPROC" and os.getuid():
        pytest.skip("the limit counts all of a user's threads, so it needs a user of its own")
    in_a_process(start_under_rising_limits, name, word)


def test_an_agent_works_and_closes_while_its_caller_holds_a_log_handler_s_lock(keep, caplog):
    """A caller holds that lock if a signal handler interrupts the program's own logging."""
    prompt, decode = keep(Prompt()), keep(Decode())
    with caplog.handler.lock:
        assert not decode.load(prompt.put(), into=INTO[:2]).ok  # which is logged
        assert decode.load(prompt.put("next"), "next").ok
        decode.close()
    eventually(lambda: "SEQ_LEN_OVER_LIMIT" in caplog.text)
