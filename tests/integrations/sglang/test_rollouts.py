"""docs/rollouts.md, followed with real servers behind SGLang's router, under load."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import sglang_servers as servers
from tests.deploy import manual

pytestmark = [pytest.mark.timeout(1800), manual.needs_curl_and_jq]

COMMANDS = manual.commands_for("SGLang's router")
ROLES = ("prefill", "decode")
PROMPTS = [random.Random(seed).choices(range(3, servers.VOCABULARY), k=40) for seed in range(16)]


def start_server(model, role, log):
    """Its control port is its bootstrap port, in either role."""
    ports = servers.free_port(), servers.free_port()
    control = f"{servers.HOST}:{ports[1]}"
    server = servers.server(model, log, role, ports=ports, env={"PDKV_LISTEN": control})
    server.control = control
    return server


def change(verb, router, server, role):
    command = COMMANDS[verb].replace("8998", str(server.ports[1]))
    manual.shell(COMMANDS["first"] + command, router, server, role)


def stop_in_mid_answer(decode, prefill):
    room = {"bootstrap_host": servers.HOST, "bootstrap_port": prefill.ports[1], "bootstrap_room": 1}
    body = servers.request(PROMPTS[0], 2000, **room)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(servers.generate, prefill, body)
        with decode.open("/generate", body | {"stream": True}) as stream:
            stream.readline()
            decode.process.terminate()
            *_, last = (line for line in stream if line.startswith(b"data: {"))
    assert json.loads(last.removeprefix(b"data:"))["meta_info"]["completion_tokens"] == 2000


def test_replacing_both_servers_fails_no_request_and_the_old_ones_get_no_more(keep, tmp_path):
    model = servers.make_model(tmp_path / "model")
    old, new = (
        {role: keep(start_server(model, role, tmp_path / f"{age}-{role}.log")) for role in ROLES}
        for age in ("old", "new")
    )
    for server in (*old.values(), *new.values()):
        server.wait_until_ready()
    # It has no retries, which would hide a failed request.
    router = keep(servers.router(old["prefill"], old["decode"], tmp_path / "router.log"))
    servers.wait_until_routing(router)
    bodies = [servers.request(prompt, 8) for prompt in PROMPTS]
    expected = [router.post("/generate", body)["output_ids"] for body in bodies]

    def ask(number):
        at = number % len(bodies)
        assert router.post("/generate", bodies[at])["output_ids"] == expected[at]

    with manual.Load(ask) as load:
        load.wait_for_more()
        for role in ROLES:
            change("add", router, new[role], role)
            load.wait_until(lambda role=role: manual.posts_to(new[role]))
            change("remove", router, old[role], role)
            manual.drain(old[role].control)
            load.check_that_it_avoids(old[role])
            if role == "decode":
                stop_in_mid_answer(old[role], new["prefill"])
            else:
                old[role].process.terminate()
            old[role].process.wait(servers.PATIENCE)
        load.wait_for_more()
    assert new["decode"].metrics()["pdkv_loaded_tokens_total"] > 0
