"""One pair of real engines, with SmolLM2-135M. The last test kills the prompt engine."""

import http.client
import itertools
import json
import subprocess
import sys
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts import vllm_servers as servers
from tests.integrations.vllm.pair import BLOCK, Pair, eventually, text, texts, together

pytestmark = pytest.mark.timeout(1800)

TOKEN_BYTES = 30 * 2 * 3 * 64 * 4  # layers, K and V, heads, values, float32


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    pair = Pair(servers.SMOLLM2, tmp_path_factory.mktemp("engines"))
    try:
        pair.start(prompt="", decode="--num-gpu-blocks-override 48")
        yield pair
    finally:
        pair.close()


@pytest.fixture
def pair(engines):
    engines.forget(engines.decode)
    return engines


@pytest.fixture(scope="module")
def mixed(engines):
    """32 requests, what a single engine answers, and how many tokens each has to pull."""
    lengths = [1, 9, *range(24, 32), *range(56, 62), *range(66, 130, 5), 170, 240, 400]
    bodies = [engines.body(text(seed, words)) for seed, words in enumerate(lengths)]
    answers = engines.alone(bodies)
    wanted = [answer["usage"]["prompt_tokens"] - 1 for answer in answers]
    assert len(bodies) == 32 and {BLOCK - 1, 0, 1} <= {count % BLOCK for count in wanted}
    return bodies, [texts(answer) for answer in answers], wanted


def test_32_prompts_are_pulled_and_give_a_single_engines_output(pair, mixed):
    bodies, expected, wanted = mixed
    with pair.counting() as grown:
        assert together(pair.routed, bodies) == expected
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(wanted), 0)
    assert grown["pulled_bytes"] >= sum(wanted) * TOKEN_BYTES
    assert grown["pull_duration_seconds_count"] == grown["offers_released:pulled"] == 32


def test_faults_in_a_third_of_the_pulls_change_no_output(pair, mixed):
    bodies, expected, wanted = mixed
    kinds = itertools.cycle(["FAILED,landed=0.5", "TIMEOUT,landed=0.5,late", "FAILED", "LINK_BUSY"])
    answers = []
    with pair.counting() as grown:
        for at in range(0, 32, 3):
            with pair.faults(f"pull:{next(kinds)},times=1"):
                answers += together(pair.routed, bodies[at : at + 3])
    assert answers == expected
    assert grown["loaded_tokens"] and grown["recomputed_tokens"]
    assert grown["loaded_tokens"] + grown["recomputed_tokens"] == sum(wanted)


@pytest.mark.parametrize("waves", [1, 3])
def test_a_pull_that_breaks_off_costs_only_the_tail(pair, mixed, waves):
    body, expected, wanted = (column[-2] for column in mixed)
    with pair.counting() as grown, pair.faults(f"pull:FAILED,skip={waves},landed=0.5"):
        assert pair.routed(body) == expected
    assert waves * BLOCK <= grown["loaded_tokens"] < wanted
    assert grown["recomputed_tokens"] == wanted - grown["loaded_tokens"]


def test_the_decode_engine_answers_from_the_bytes_that_it_pulled(pair, mixed):
    """The control: spoiling the prompt engine's cache behind its back must change the output."""
    body, expected, _ = (column[-4] for column in mixed)
    ticketed = pair.ticketed(body)
    pair.prompt.post("/collective_rpc", {"method": "zero_cache"})
    answer = pair.decoded(ticketed)
    pair.forget(pair.prompt)
    assert answer != expected


def test_a_local_prefix_hit_is_not_pulled_again(pair):
    short, long = (pair.body(list(range(100, 100 + count))) for count in (2 * BLOCK + 1, 150))
    expected = [texts(answer) for answer in pair.alone([short, long])]
    pair.decoded(pair.ticketed(short))
    with pair.counting() as grown:
        assert [pair.decoded(pair.ticketed(body)) for body in (short, long)] == expected
    assert (grown["skipped_tokens"], grown["loaded_tokens"]) == (2 * BLOCK, 149 - 2 * BLOCK)
    assert grown["offers_released:discarded"] == grown["offers_released:pulled"] == 1


def test_a_streamed_chat_is_pulled(pair):
    body = pair.body(None, messages=[{"role": "user", "content": text("chat", 40)}])
    del body["prompt"]
    (alone,) = pair.alone([body], "/v1/chat/completions")
    with (
        pair.counting() as grown,
        pair.router.open("/v1/chat/completions", body | {"stream": True}) as stream,
    ):
        events = [json.loads(line[6:]) for line in stream if line.startswith(b"data: {")]
    pieces = [event["choices"][0]["delta"].get("content") or "" for event in events]
    assert "".join(pieces) == alone["choices"][0]["message"]["content"]
    assert grown["loaded_tokens"] == alone["usage"]["prompt_tokens"] - 1


def test_requests_that_share_a_ticket_pull_it_once(pair, mixed):
    """Two samples, a list of prompts, and a proxy's retry."""
    bodies, expected, wanted = (column[16:19] for column in mixed)
    with pair.counting() as grown:
        samples = pair.ticketed(bodies[0]) | {"n": 2, "temperature": 1, "top_k": 1}
        assert pair.decoded(samples) == expected[0] * 2
        assert pair.decoded(samples) == expected[0] * 2
        listed = pair.ticketed(bodies[1]) | {"prompt": [bodies[2]["prompt"], bodies[1]["prompt"]]}
        assert pair.decoded(listed) == expected[2] + expected[1]
    assert (grown["pulls"], grown["unusable_tickets"]) == (2, 1)
    assert (grown["loaded_tokens"], grown["recomputed_tokens"]) == (sum(wanted[:2]), 0)


def test_a_ticket_survives_a_proxy_that_reads_numbers_as_floats(pair, mixed):
    body, expected, wanted = (column[10] for column in mixed)
    with pair.counting() as grown:
        ticketed = pair.ticketed(body)
        relayed = json.loads(json.dumps(ticketed["kv_transfer_params"]), parse_int=float)
        assert pair.decoded(body | {"kv_transfer_params": relayed}) == expected
    assert grown["loaded_tokens"] == wanted


def test_a_ticket_that_is_malformed_or_for_another_salt_loads_nothing(pair, mixed):
    body, expected, _ = (column[4] for column in mixed)
    with pair.counting() as grown:
        ticketed = pair.ticketed(body)
        good = ticketed["kv_transfer_params"]
        for bad in (None, 7, "text", [], good["pdkv"] | {"num_tokens": {}}):
            assert pair.decoded(body | {"kv_transfer_params": good | {"pdkv": bad}}) == expected
        assert pair.decoded(ticketed | {"cache_salt": "another tenant"}) == expected
        assert pair.decoded(ticketed) == expected  # none of them gave the offer back
    assert (grown["pulls"], grown["unusable_tickets"]) == (1, 6)


def test_samples_pull_one_offer_and_leave_none_to_expire(pair):
    with pair.counting() as grown:
        first, second = pair.routed(pair.body(text("samples", 40), n=2, temperature=1, top_k=1))
    assert first == second and grown["loaded_tokens"] and not grown["recomputed_tokens"]
    assert (grown["offers_released:pulled"], grown["offers_released:revoked"]) == (1, 1)


def test_an_engine_that_is_paused_for_new_weights_gives_tickets_back(pair):
    ticketed = pair.ticketed(pair.body(text("paused", 40)))
    with pair.counting() as grown, ThreadPoolExecutor(1) as client:
        pair.decode.post("/pause", {})
        try:
            answer = client.submit(pair.decoded, ticketed)
            pair.wait_until_idle()
        finally:
            pair.decode.post("/resume", {})
        assert answer.result()
    assert (grown["pulls"], grown["unusable_tickets"]) == (0, 1)


def test_a_rejected_request_gives_the_offer_back(pair):
    with pair.counting() as grown, pytest.raises(urllib.error.HTTPError, match="400"):
        pair.decoded(pair.ticketed(pair.body(text("rejected", 40))) | {"max_tokens": 5000})
    assert grown["offers_released:discarded"] == 1


def test_a_client_that_leaves_during_a_load_frees_blocks_only_after_the_load(pair):
    ticketed = pair.ticketed(pair.body(text("left", 100)))
    before = pair.decode_stats()
    with pair.counting() as grown:
        with pair.faults("pull:hang"):
            client = http.client.HTTPConnection(servers.HOST, pair.decode.port)
            headers = {"Content-Type": "application/json"}
            client.request("POST", "/v1/completions", json.dumps(ticketed), headers)
            eventually(pair.faults_fired)
            eventually(lambda: pair.decode.metrics()["vllm:num_requests_waiting"])
            client.close()
            eventually(lambda: not pair.decode.metrics()["vllm:num_requests_waiting"])
            assert pair.decode.metrics()["vllm:kv_cache_usage_perc"] > 0
        pair.wait_until_idle()
        pair.decoded(pair.body("Hello"))  # 0.23 collects a load's counts in the step after it
    assert grown["pulls"] == grown["offers_released"] == 1
    after = pair.decode_stats()
    for name in ("recomputed_tokens", "decisions", "refused_tickets"):
        assert after[name] == before[name]
    assert grown["recomputed_tokens"] == 0


def test_a_preempted_request_is_computed_and_not_pulled_again(pair):
    """Five prompts of 9 blocks fill the decode engine's 47, and then each needs a tenth."""
    bodies = [
        pair.body(list(range(first, first + 280)), max_tokens=24, ignore_eos=True)
        for first in range(1000, 6000, 1000)
    ]
    expected = [texts(answer) for answer in pair.alone(bodies)]
    with pair.counting() as grown:
        tickets = together(pair.ticketed, bodies)
        # The fault makes all five start to decode together.
        with ThreadPoolExecutor(5) as clients, pair.faults("pull:hang"):
            answers = clients.map(pair.decoded, tickets)
            eventually(lambda: pair.decode.metrics()["vllm:num_requests_waiting"] == 5)
            eventually(pair.faults_fired)
        assert list(answers) == expected
    assert grown["vllm:num_preemptions"] > 0
    assert (grown["pulls"], grown["loaded_tokens"]) == (5, 5 * 279)


def pdkv(*arguments):
    command = [sys.executable, "-m", "pdkv", *arguments, "--timeout", "60s"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_status_doctor_and_monitor_see_both_engines(pair, tmp_path):
    addresses = [pair.control_address(side) for side in ("prompt", "decode")]
    pair.routed(pair.body(text("watched", 40)))
    pair.wait_until_idle()
    loaded = pair.decode.metrics()["pdkv_loaded_tokens_total"]

    def stats():
        return [
            each["stats"] for each in json.loads(pdkv("status", "--json", *addresses))["engines"]
        ]

    eventually(lambda: stats()[1]["loaded_tokens"] == loaded)
    prompt, decode = stats()
    assert (prompt["role"], prompt["offers_open"], decode["role"]) == ("prompt", 0, "decode")
    for address in addresses:
        assert "Faults: 0" in pdkv("doctor", address)

    port = servers.free_port()
    command = ["pdkv", "monitor", "--port", port, "--timeout", "60s"]
    command += [f"--agent={address}" for address in addresses]
    with servers.Server(command, port, tmp_path / "monitor.log") as monitor:
        assert monitor.wait_until_ready().metrics()["pdkv_loaded_tokens_total"] == loaded
        with monitor.open("/v1/loads") as response:
            loads = json.load(response)["loads"]
    assert [each["disaggregation"]["mode"] for each in loads] == ["prefill", "decode"]


def test_a_prompt_engine_killed_after_answering_changes_no_output(pair, mixed):
    bodies, expected, wanted = (column[-16:-8] for column in mixed)
    tickets = together(pair.ticketed, bodies)
    # One pull is under way when the engine dies, and the others have yet to start.
    with pair.counting() as grown:
        with ThreadPoolExecutor(1) as client, pair.faults("pull:hang,skip=1,reused"):
            under_way = client.submit(pair.decoded, tickets[-1])
            eventually(pair.faults_fired)
            pair.prompt.kill()
        assert [*together(pair.decoded, tickets[:-1]), under_way.result()] == expected
    assert grown["loaded_tokens"] <= 2 * BLOCK
    assert grown["recomputed_tokens"] == sum(wanted) - grown["loaded_tokens"]
