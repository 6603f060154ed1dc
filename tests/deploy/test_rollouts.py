"""The steps of docs/rollouts.md, followed under load."""

import pytest

from tests.deploy.engines import DecodeEngine, PromptEngine
from tests.deploy.router import Engine, Router
from tests.engines import eventually
from tests.observe.tools import run
from tests.released import install
from tests.remote import Remote

KINDS = {"prompt": PromptEngine, "decode": DecodeEngine}
PATIENT = {
    "lease": "2m",
    "policy": {"call_timeout": "10s", "pull_timeout": "1m"},
}  # for a busy host


@pytest.fixture
def start(keep, monkeypatch):
    monkeypatch.setenv("PDKV_SECRET", "the fleet's")

    def start(role, release="new", weights="v1"):
        terms = {"installed": install()} if release == "old" else {"weights": weights}
        engine = Engine(keep(Remote(KINDS[role], weights, **terms, **PATIENT)), release)
        assert run("status", "--timeout", "30", engine.address)[0] == 0
        return engine

    return start


def drain(engines, *options):
    wait_only = ["--wait-only"] if engines[0].release == "old" else []
    addresses = [engine.address for engine in engines]
    return run("drain", *addresses, *wait_only, "--timeout", "30", "--idle", "0.1", *options)


def retire(*engines):
    """Steps 2 to 4 of "Retiring an engine"."""
    eventually(lambda: not any(engine.running for engine in engines))
    code, output = drain(engines)
    assert code == 0, output
    for engine in engines:
        engine.stop()


def test_an_upgrade_from_the_last_release_fails_no_request(start):
    with Router(*([start(role, "old") for _ in range(2)] for role in KINDS)) as router:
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
    ways = {(prompt.release, decode.release) for prompt, decode in router.served}
    assert ways == {("old", "old"), ("old", "new"), ("new", "new")}


def test_new_weights_in_pools_of_their_own_fail_no_request(start):
    old, new = ({role: [start(role, weights=name)] for role in KINDS} for name in ("v1", "v2"))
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
