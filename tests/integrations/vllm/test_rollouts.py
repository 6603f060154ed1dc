"""docs/rollouts.md, followed with real engines behind vllm-router, under load."""

import random

import pytest

from scripts import vllm_servers as servers
from tests.deploy import manual
from tests.integrations.vllm import tiny_models
from tests.integrations.vllm.pair import SETTINGS, ids

pytestmark = [pytest.mark.timeout(1800), manual.needs_curl_and_jq]

COMMANDS = manual.commands_for("vllm-router")
KV_ROLES = {"prefill": "producer", "decode": "consumer"}
PROMPTS = [random.Random(seed).choices(range(3, 500), k=100) for seed in range(16)]


def start_engine(model, role, log):
    control = f"{servers.HOST}:{servers.free_port()}"
    engine = servers.engine(
        KV_ROLES[role],
        servers.free_port(),
        log,
        model=model,
        # Every request then needs its pull, and fails without it.
        arguments=["--skip-tokenizer-init", "--no-enable-prefix-caching", "--shutdown-timeout=300"],
        kv_load_failure_policy="fail",
        kv_connector_extra_config=SETTINGS | {"listen": control},
    )
    engine.control = control
    return engine


def start_router(log):
    port = servers.free_port()
    _, *options = COMMANDS["first"].split()
    ports = ["--port", port, "--prometheus-port", servers.free_port()]
    return servers.Server(["vllm_router.launch_router", *options, *ports], port, log)


def stop_in_mid_answer(engine, body):
    with engine.open("/v1/completions", body | {"max_tokens": 900, "stream": True}) as stream:
        first = stream.readline()
        engine.process.terminate()
        assert b'"finish_reason":"length"' in first + stream.read()
    engine.process.wait(servers.PATIENCE)


def test_replacing_both_engines_fails_no_request_and_the_old_ones_get_no_more(keep, tmp_path):
    model = tiny_models.write("llama", tmp_path / "llama")
    old, new = (
        {role: keep(start_engine(model, role, tmp_path / f"{age}-{role}.log")) for role in KV_ROLES}
        for age in ("old", "new")
    )
    router = keep(start_router(tmp_path / "router.log"))
    for server in (*old.values(), *new.values(), router):
        server.wait_until_ready()
    options = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    bodies = [{"model": model, "prompt": prompt} | options for prompt in PROMPTS]
    expected = [ids(old["prefill"].post("/v1/completions", body)) for body in bodies]

    def ask(number):
        at = number % len(bodies)
        # The router would keep a prompt that it knows on the engines that had it before.
        body = bodies[at] | {"cache_salt": f"request {number}"}
        assert ids(router.post("/v1/completions", body)) == expected[at]

    for role, engine in old.items():
        manual.shell(COMMANDS["add"], router, engine, role)
    with manual.Load(ask) as load:
        load.wait_for_more()
        for role in KV_ROLES:
            manual.shell(COMMANDS["add"], router, new[role], role)
            load.wait_until(lambda role=role: manual.posts_to(new[role]))
            manual.shell(COMMANDS["remove"], router, old[role], role)
            manual.drain(old[role].control)
            load.check_that_it_avoids(old[role])
            stop_in_mid_answer(old[role], bodies[0])
        load.wait_for_more()
    counts = new["decode"].metrics()
    answers = counts["vllm:request_success_total"]
    assert counts["pdkv_loaded_tokens_total"] >= 99 * answers > 0
