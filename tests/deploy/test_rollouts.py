"""The steps of docs/rollouts.md, followed under load, with stand-ins for the engines and router."""

import os
import subprocess
import sys

import pytest

from tests.builds import install
from tests.deploy.engines import DecodeEngine, PromptEngine
from tests.deploy.router import Router, Upstream
from tests.engines import eventually
from tests.remote import Remote
from tests.tools.monitor.tools import run

KINDS = {"prompt": PromptEngine, "decode": DecodeEngine}
# Long timeouts, for a busy host.
PATIENT = {"lease": "2m", "policy": {"call_timeout": "10s", "pull_timeout": "1m"}}


@pytest.fixture
def start(keep, monkeypatch):
    monkeypatch.setenv("PDKV_SECRET", "the fleet's")

    def start(role, installed=None, weights="v1"):
        remote = Remote(KINDS[role], weights, weights=weights, installed=installed, **PATIENT)
        engine = Upstream(keep(remote), installed)
        assert run_for(engine, "status", "--timeout", "30", engine.address)[0] == 0
        return engine

    return start


def run_for(engine, *words):
    """A command of the engine's own release."""
    if not engine.installed:
        return run(*words)
    # -S skips the hook of this checkout's editable install, so pdkv is found in `cwd`.
    done = subprocess.run(
        [sys.executable, "-S", "-m", "pdkv", *words],
        cwd=engine.installed,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


def drain(engines, *options):
    addresses = [engine.address for engine in engines]
    return run_for(engines[0], "drain", *addresses, "--timeout", "30", "--idle", "0.1", *options)


def retire(*engines):
    """Steps 2 and 3 of "Retiring an engine". The first wait stands for a long `--idle`."""
    eventually(lambda: not any(engine.running for engine in engines))
    code, output = drain(engines)
    assert code == 0, output
    for engine in engines:
        engine.stop()


def test_replacing_engines_one_at_a_time_fails_no_request(start):
    with Router(*([start(role) for _ in range(2)] for role in KINDS)) as router:
        for role in ("decode", "prompt"):
            for old in router.pools[role][:]:
                new = start(role)
                with router.lock:
                    router.pools[role].append(new)
                router.wait_for_every_pair()
                with router.lock:
                    router.pools[role].remove(old)
                retire(old)
    assert router.failures == []
    assert len({engine for pair in router.served for engine in pair}) == 8


@pytest.mark.parametrize("change", ["weights", "protocol"])
def test_new_weights_or_a_new_protocol_in_pools_of_their_own_fail_no_request(start, change):
    before = {"weights": "v0"} if change == "weights" else {"installed": install()}
    old = {role: [start(role, **before)] for role in KINDS}
    new = {role: [start(role)] for role in KINDS}
    (prompt,), (decode,) = old.values()
    with Router(*old.values()) as router:
        router.wait_for_every_pair()
        with router.queueing(prompt):
            with router.lock:
                router.pools = new
            # Its own requests have ended, and still it may not stop.
            eventually(lambda: not prompt.running)
            code, output = drain([prompt], "--deadline", "0.1")
            assert code == 1 and "open offers" in output
        retire(prompt)
        retire(decode)
        router.wait_for_every_pair()
    assert router.failures == [] and len(router.served) == 2


def test_a_router_that_mixes_the_pools_loads_nothing(start):
    ticket = start("prompt", weights="v1").run("req")
    assert "weights" in start("decode", weights="v2").run("req", ticket)
