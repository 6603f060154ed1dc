"""An engine that returns routed experts takes no load that skips tokens whose experts it owes."""

import importlib

import pytest
from vllm.v1.request import RequestStatus

from pdkv.integrations.vllm import versions
from tests.integrations.vllm.modelless import LAYERS, TOKENS, cache_group, request, state_group

pytestmark = [
    pytest.mark.timeout(600),
    pytest.mark.skipif(not versions.since(0, 35), reason="the capture has another constructor"),
]

ANSWERED, FAILED = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ERROR
CACHES = {
    "plain": lambda: None,
    "hybrid": lambda: [cache_group(LAYERS[:1]), state_group(LAYERS[1:], prefix_caching=True)],
}


@pytest.fixture(params=CACHES)
def pair(request, engine):
    """Starts both engines. The decode engine has vLLM's own capture, but no experts to return."""

    def start(**options):
        groups = CACHES[request.param]
        decode = engine("consumer", groups=groups(), on_failure="fail", **options)
        module = importlib.import_module("vllm.distributed.aux_output_connector.connector")
        name = f"{'Inline' if versions.since(0, 36) else ''}AuxOutputSchedulerConnector"
        capture = getattr(module, name)(decode.scheduler.kv_cache_manager, 80)
        capture.take_output = lambda *_: None
        decode.scheduler.aux_output_connector = capture
        return engine("producer", groups=groups()), decode

    return start


def ends(decode, asked):
    before = decode.computed
    decode.add(asked)
    decode.drain()
    return asked.status, decode.computed - before


def test_an_engine_that_must_not_prefill_loads_a_prompt_or_fails_it(pair, caplog):
    prompt, decode = pair(local_prefill=False)
    assert ends(decode, request(TOKENS)) == (FAILED, 0)
    assert ends(decode, request(TOKENS, prompt.ticket(TOKENS))) == (FAILED, 0)
    assert "routed_experts_prompt_start" in caplog.records[-1].message
    prompt.drain()

    from_the_last = {"routed_experts_prompt_start": len(TOKENS) - 1}
    asked = request(TOKENS, prompt.ticket(TOKENS), sampling=from_the_last)
    assert ends(decode, asked) == (ANSWERED, 1)


def test_any_other_engine_computes_the_prompt_and_says_why(pair, caplog):
    prompt, decode = pair()
    assert ends(decode, request(TOKENS, prompt.ticket(TOKENS))) == (ANSWERED, len(TOKENS))
    assert caplog.text.count("pulls nothing: it is to return the routed experts") == 1
    assert decode.count("unusable_tickets") == 1
    prompt.drain()
