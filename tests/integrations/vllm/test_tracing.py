"""Real engines with --otlp-traces-endpoint. The decode engine has three ranks."""

import pytest

from scripts import vllm_servers as servers
from tests.integrations.collector import EXPORT_SOON, Collector, new_trace
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.pair import Pair, text

pytestmark = pytest.mark.timeout(1800)

DELAY = 2.0


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def pair(collector, tmp_path_factory):
    logs = tmp_path_factory.mktemp("engines")
    pair = Pair(servers.SMOLLM2, logs, environment=EXPORT_SOON | {"PDKV_ALLOW_DIAL": servers.HOST})
    tracing = f"--otlp-traces-endpoint {collector.address}"
    try:
        pair.start(prompt=tracing, decode=f"{tracing} --tensor-parallel-size 3")
        yield pair
    finally:
        pair.close()


def whole_trace(collector, trace):
    """Wait for all of a request's spans, and give its pulls by rank."""
    collector.named("llm_request", 2, trace=trace)
    (offer,) = collector.named("pdkv.offer", trace=trace)
    pulls = sorted(collector.named("pdkv.pull", 3, trace=trace), key=lambda x: x.facts["pdkv.rank"])
    assert [each.facts["pdkv.rank"] for each in pulls] == [0, 1, 2]
    assert {each.facts["pdkv.offer"] for each in pulls} == {offer.facts["pdkv.offer"]}
    assert {each.facts["pdkv.peer"] for each in pulls} == {offer.facts["pdkv.address"]}
    ids = [each.id for each in collector.spans if each.trace == trace]
    assert len(ids) == len(set(ids))  # vLLM seeds `random` alike in every worker
    return pulls


def test_a_slow_request_is_followed_through_the_router_to_its_slow_rank_and_phase(pair, collector):
    pair.routed(pair.body(text("links", 20)))
    trace, headers = new_trace()
    with pair.faults(f"pull:delay={DELAY},times=1", rank=1):
        pair.router.post("/v1/completions", pair.body(text("slow", 100)), headers)
    pulls = whole_trace(collector, trace)
    parents = {each.parent for each in [*pulls, *collector.named("llm_request", 2, trace=trace)]}
    assert parents == {headers["traceparent"].split("-")[2]}
    slowest = max(pulls, key=lambda each: each.seconds)
    assert (slowest.facts["pdkv.rank"], slowest.facts["pdkv.slowest_phase"]) == (1, "read")
    assert max(each.seconds for each in collector.named("pdkv.pull.read", under=slowest)) >= DELAY


def test_a_request_with_no_headers_gets_one_trace_over_both_engines(pair, collector):
    ticketed = pair.ticketed(pair.body(text("plain", 40)))
    pair.decoded(ticketed)
    trace = ticketed["kv_transfer_params"]["pdkv_trace"]["traceparent"].split("-")[1]
    root = collector.parent(whole_trace(collector, trace)[0])
    assert (root.name, root.parent) == ("pdkv.request", "")


@pytest.mark.parametrize("given", [7, {"traceparent": 7}, {"traceparent": "one\r\nTwo: three"}])
def test_a_trace_that_is_malformed_harms_no_request(pair, given):
    ticketed = pair.ticketed(pair.body(text(str(given), 40)))
    ticketed["kv_transfer_params"]["pdkv_trace"] = given
    with pair.counting() as grown:
        assert pair.decoded(ticketed)
    assert grown["loaded_tokens"]


def test_a_decode_engine_that_is_called_first_passes_the_trace_on(pair, collector):
    trace, headers = new_trace()
    body = pair.body(text("decode first", 100))

    def prefill(name, post):  # as vllm-ascend's proxy, it passes no trace headers on
        short = body | {"max_tokens": 1, "kv_transfer_params": post}
        pair.prompt.post("/v1/completions", short, {"X-Request-Id": name})

    with Proxy() as proxy:
        named = headers | {"X-Request-Id": proxy.expect(prefill)}
        pair.decode.post("/v1/completions", body | {"kv_transfer_params": proxy.parameters}, named)
    assert [each["traceparent"] for each in proxy.headers] == [headers["traceparent"]]
    for pull in whole_trace(collector, trace):
        assert collector.named("pdkv.pull.prefill", under=pull)
