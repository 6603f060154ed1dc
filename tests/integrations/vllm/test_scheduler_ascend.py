"""vllm-ascend's start-up, and its decode engines that must not prefill."""

import json
import logging
from unittest import mock

import pytest
from vllm.distributed.kv_transfer.kv_connector.v1 import multi_connector
from vllm.v1.request import RequestStatus

import pdkv
import pdkv.sim
from pdkv.integrations.vllm import options
from pdkv.sim import Fault, inject
from scripts import vllm_servers as servers
from tests.integrations.vllm.modelless import TOKENS, Engine, request, serve
from tests.integrations.vllm.pair import BLOCK, SETTINGS
from tests.integrations.vllm.siblings import PoolWithHandshake, beside

pytestmark = pytest.mark.timeout(600)

RECOMPUTE_SCHEDULER = {"recompute_scheduler_enable": True}
OTHER = range(5000, 5200)


@pytest.fixture
def strict(engine):
    """Starts a decode engine that must not prefill, and that sends no request back."""
    return lambda **more: engine(
        "consumer", on_failure="fail", additional=RECOMPUTE_SCHEDULER, send_back=False, **more
    )


def fails(decode, failing):
    before = decode.computed
    decode.add(failing)
    decode.run_until(failing.is_finished)
    return (failing.status, decode.computed) == (RequestStatus.FINISHED_ERROR, before)


def test_no_prefill_is_started_for_any_request_that_cannot_be_loaded(prompt, strict):
    decode, ticket = strict(tp=3), prompt.ticket(TOKENS)
    for unloadable in (
        request(TOKENS),
        request(TOKENS, ticket | {"pdkv": "junk"}),
        request(OTHER, ticket),
        request(TOKENS, ticket, cache_salt="a"),
        request(TOKENS, ticket, sampling={"prompt_logprobs": 1}),
        request(TOKENS, prompt.ticket(TOKENS[:100])),
    ):
        assert fails(decode, unloadable)
    serve(prompt, decode, request(TOKENS, ticket), request([5]))
    assert (decode.computed, decode.count("pulls[SUCCESS]")) == (2, 1)
    assert fails(decode, request(TOKENS, ticket)), "it is spent, and its last block is not cached"
    decode.drain()


def test_a_request_that_fails_leaves_the_prefix_that_it_shares_alone(prompt, strict):
    decode = strict()
    running = decode.add(request(TOKENS[:70], prompt.ticket(TOKENS[:70]), max_tokens=100))
    decode.run_until(lambda: running.num_output_tokens)
    assert fails(decode, request(TOKENS))
    serve(prompt, decode, request(TOKENS[: 2 * BLOCK + 1]))  # a full hit needs no ticket
    assert running.status == RequestStatus.FINISHED_LENGTH_CAPPED


def test_a_preempted_request_fails_where_it_would_be_prefilled(prompt, strict):
    decode = strict(num_blocks=15, prefix_caching=False)
    requests = [request(each, prompt.ticket(each), max_tokens=200) for each in (TOKENS, OTHER)]
    with inject(Fault("pull", pause=True)) as faults:
        decode.add(*requests)
        decode.run_until(lambda: sum(faults.fired))
    decode.drain()
    ends = {each.status for each in requests}
    assert ends == {RequestStatus.FINISHED_ERROR, RequestStatus.FINISHED_LENGTH_CAPPED}
    assert decode.computed == 2


def test_a_load_from_before_a_reset_fails_its_request(prompt, strict):
    decode = strict()
    with inject(Fault("pull", pause=True)) as faults:
        loading = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: sum(faults.fired))
        decode.scheduler.connector.reset_cache()
    decode.drain()
    assert (loading.status, decode.computed) == (RequestStatus.FINISHED_ERROR, 0)


def test_a_pull_outlasts_the_usual_deadline_and_fails_only_at_the_long_one(prompt, strict):
    decode = strict(policy=SETTINGS["policy"] | {"pull_timeout": 0.001})
    with inject(Fault("pull", delay=0.02)):
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    decode = strict(policy=SETTINGS["policy"] | {"pull_timeout": 0.001, "max_hold": 0.002})
    with inject(Fault("pull", delay=0.02)):
        assert fails(decode, request(TOKENS, prompt.ticket(TOKENS)))


def test_the_recompute_policy_defeats_it_and_is_warned_of(engine, prompt, caplog):
    decode = engine("consumer", local_prefill=False)
    assert '"recompute" defeats that' in caplog.text
    serve(prompt, decode, request(TOKENS, {"do_remote_prefill": True}))
    assert decode.computed == 200


@pytest.mark.parametrize(
    ("additional", "extra", "mla", "tokens", "cause"),
    [
        ({}, {}, False, 256, None),
        (RECOMPUTE_SCHEDULER, {}, False, 4096, "recompute_scheduler_enable"),
        ({"scheduler_config": RECOMPUTE_SCHEDULER}, {}, False, 4096, "recompute_scheduler_enable"),
        ({"recompute_scheduler_enable": "False"}, {}, False, 4096, None),
        (RECOMPUTE_SCHEDULER, {"local_prefill": True}, True, 256, None),
        ({}, {"local_prefill": "false"}, False, 4096, "local_prefill"),
        ({}, {"local_prefill": "auto"}, True, 1024, "MLAPO"),
        ({}, {}, True, 1025, None),
        ({"enable_mlapo": False}, {}, True, 256, None),
        ({"mlapo_keep_prefill_weights": True}, {}, True, 256, None),
    ],
)
def test_which_engines_must_not_prefill(additional, extra, mla, tokens, cause):
    config = mock.Mock(additional_config=additional)
    config.kv_transfer_config.kv_connector_extra_config = extra
    config.model_config.configure_mock(use_mla=mla, quantization="ascend")
    config.scheduler_config.max_num_batched_tokens = tokens
    found = options.why_no_prefill(config)
    assert cause in found if cause else found is None


def test_the_option_for_append_prefill_allows_no_prefill_in_a_release_that_ignores_it(monkeypatch):
    additional = RECOMPUTE_SCHEDULER | {"scheduler_config": {"decoder_append_prefill_enable": True}}
    config = mock.Mock(additional_config=additional)
    config.kv_transfer_config.kv_connector_extra_config = {}
    monkeypatch.setattr(options.versions, "release", lambda: (0, 23))
    assert options.why_no_prefill(config) == "recompute_scheduler_enable is set"


def test_a_wrong_override_is_refused():
    with pytest.raises(pdkv.InvalidArgumentError, match="local_prefill must be true, false or"):
        Engine("producer", local_prefill="never")


def test_the_keys_and_endpoint_files_of_vllm_ascend_are_used(engine, monkeypatch):
    endpoints = json.dumps({"version": "1.3", "net_instance_id": "a", "endpoint_list": []})
    monkeypatch.setenv("ASCEND_LOCAL_COMM_RES", endpoints)
    keys = {"ascend_local_comm_res_path": "endpoints", "use_ascend_direct": True}
    keys |= {side: {"dp_size": 1, "tp_size": 1} for side in ("prefill", "decode")}
    library = pdkv.sim.LLMDataDist
    with mock.patch.object(library, "init", autospec=True, side_effect=library.init) as init:
        prompt, decode = engine("producer", **keys), engine("consumer", **keys)
    given = [call.args[1] for call in init.call_args_list]
    used = [(each["llm.LocalCommRes"], each["llm.TransferBackend"]) for each in given]
    assert used == [(endpoints, "hixl")] * 2
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert decode.computed == 1


def test_a_variable_that_holds_no_endpoints_changes_no_backend(engine, prompt, monkeypatch):
    monkeypatch.setenv("ASCEND_LOCAL_COMM_RES", '{"version": "1.3"}')
    decode = engine("consumer")
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert decode.computed == 1


def test_a_second_handshake_keeps_the_port_and_the_offers(engine):
    prompt, decode = (
        engine(role, listen=f"{servers.HOST}:{servers.free_port()}")
        for role in ("producer", "consumer")
    )
    decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    for each in (prompt, decode):
        each.scheduler.connector.set_xfer_handshake_metadata_pp_aware(each.handshakes)
    serve(prompt, decode)
    assert decode.computed == 1


@pytest.mark.parametrize("pool_first", [False, True])
def test_as_a_child_of_multi_connector_it_follows_the_outer_policy(
    engine, strict, caplog, pool_first
):
    siblings = beside(pool_first=pool_first, role="kv_both")
    caplog.set_level(logging.WARNING, "pdkv")
    prompt, lenient = engine("producer", siblings=siblings), engine("consumer", siblings=siblings)
    assert "unless the outermost" not in caplog.text
    for decode in (lenient, strict(siblings=siblings)):
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
        assert (decode.computed, decode.count("loaded_tokens")) == (1, 199)
        assert fails(decode, request(OTHER)) == (decode is not lenient)


def test_another_child_s_handshake_is_never_taken_for_its_own(engine, decode):
    siblings = beside(PoolWithHandshake, pool_first=True, role="kv_both")
    if hasattr(multi_connector, "MultiKVConnectorHandshakeMetadata"):
        prompt = engine("producer", siblings=siblings)
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
        assert decode.computed == 1
    else:
        with pytest.raises(pdkv.InvalidArgumentError, match='the first of "connectors"'):
            Engine("producer", siblings=siblings)
