"""Real servers and their router, all with --enable-trace. The decode server has two ranks."""

import pytest

from scripts import sglang_servers as servers
from tests.integrations.collector import EXPORT_SOON, Collector
from tests.integrations.sglang import plugin

pytestmark = pytest.mark.timeout(1800)

DELAY = 2.0


@pytest.mark.parametrize("in_the_background", ["0", "1"], ids=["plain", "async"])
def test_a_slow_request_is_followed_from_the_router_to_its_slow_phase(
    keep, tmp_path, in_the_background
):
    collector, model = keep(Collector()), servers.make_model(tmp_path / "model")
    tracing = ["--enable-trace", "--otlp-traces-endpoint", collector.address]
    shared = plugin.install(tmp_path) | EXPORT_SOON | {"SGLANG_TRACE_ASYNC": in_the_background}
    slow = shared | {"PDKV_SIM_FAULTS": f"pull:delay={DELAY}"}
    prefill, decode = (
        keep(servers.server(model, tmp_path / mode, mode, tp=tp, arguments=tracing, env=env))
        for mode, tp, env in [("prefill", 1, shared), ("decode", 2, slow)]
    )
    prefill.wait_until_ready()
    decode.wait_until_ready()
    router = keep(servers.router(prefill, decode, tmp_path / "router", arguments=tracing))
    request = servers.request(list(range(3, 203)), 4)
    assert servers.wait_until_routing(router).post("/generate", request)["output_ids"]

    (offer,) = collector.named("pdkv.offer")
    pulls = collector.named("pdkv.pull", 2, trace=offer.trace)
    assert {each.facts["pdkv.rank"] for each in pulls} == {0, 1}
    assert collector.parent(offer).name.startswith("prefill Req")
    for pull in pulls:
        on_the_server = collector.parent(pull)
        assert on_the_server.name.startswith("decode Req")
        assert collector.parent(on_the_server).name == "http_request"  # the router's
        assert pull.facts["pdkv.offer"] == offer.facts["pdkv.offer"]
        assert max(x.seconds for x in collector.named("pdkv.pull.read", under=pull)) >= DELAY
