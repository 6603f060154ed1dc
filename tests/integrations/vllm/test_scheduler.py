"""The connector under vLLM's real scheduler, with real pulls and no model."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus

import pdkv
from pdkv.integrations.vllm.worker import Worker
from pdkv.sim import Fault, inject
from scripts import vllm_servers as servers
from tests.integrations.vllm.modelless import (
    LAYERS,
    TOKENS,
    Engine,
    cache_group,
    image,
    model_config,
    request,
    serve,
)
from tests.integrations.vllm.pair import BLOCK, SETTINGS, eventually

pytestmark = pytest.mark.timeout(600)

FAILED = pdkv.Status.FAILED


def paused(faults):
    return lambda: sum(faults.fired)


@pytest.mark.parametrize("length", [2, BLOCK, BLOCK + 1, BLOCK + 2, 200])
def test_the_decode_engine_computes_only_the_last_token(prompt, decode, length):
    tokens = TOKENS[:length]
    serve(prompt, decode, request(tokens, prompt.ticket(tokens)))
    assert (decode.computed, decode.count("loaded_tokens")) == (1, length - 1)
    assert prompt.count("offers_released[pulled]") == 1


def test_nothing_is_offered_for_one_token_an_abort_or_a_plain_request(prompt):
    assert prompt.ticket([5]) is None
    aborted = prompt.add(request(TOKENS, {"do_remote_decode": True}), request(TOKENS))
    prompt.step()
    prompt.abort(aborted)
    prompt.drain()
    assert prompt.count("offers") == 0


@pytest.mark.parametrize(
    ("there", "here"),
    [((3, 1), (3, 1)), ((3, 1), (1, 1)), ((1, 1), (6, 1)), ((6, 1), (3, 2)), ((1, 2), (3, 1))],
)
def test_each_rank_gets_its_own_heads_and_layers(engine, there, here):
    prompt = engine("producer", tp=there[0], pp=there[1])
    decode = engine("consumer", tp=here[0], pp=here[1])
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert (decode.computed, decode.count("loaded_tokens")) == (1, 199)


def test_a_shared_prefix_is_neither_pulled_nor_zeroed_by_a_failed_pull(prompt, decode):
    running = decode.add(request(TOKENS[:70], max_tokens=300))
    decode.step()
    with inject(Fault("pull", FAILED, landed=0.5)):
        failing = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(failing.is_finished)
    decode.abort(running)
    assert decode.count("skipped_tokens") == 2 * BLOCK
    assert decode.computed == 70 + 200 - 2 * BLOCK


def test_a_full_prefix_hit_gives_the_offer_back_unread(prompt, decode):
    tokens = TOKENS[: 2 * BLOCK + 1]
    serve(prompt, decode, request(tokens))
    serve(prompt, decode, request(tokens, prompt.ticket(tokens)))
    assert not decode.loads_ended and prompt.count("offers_released[discarded]") == 1


def test_a_longer_prompt_uses_the_offer_as_its_prefix(prompt, decode):
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS[:100])))
    assert decode.computed == 200 - 99


@pytest.mark.parametrize("lie", ["flip", "swap"])
def test_with_verify_a_link_that_lies_gives_the_model_no_wrong_kv(engine, prompt, lie):
    decode = engine("consumer", verify="all")
    with inject(Fault("pull", **{lie: True})) as faults:
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert any(faults.fired) and (decode.count("loaded_tokens"), decode.computed) == (0, 200)


def test_a_partial_pull_recomputes_only_the_tail(prompt, decode):
    with inject(Fault("pull", FAILED, skip=2, landed=0.5)):
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    loaded = decode.count("loaded_tokens")
    assert 2 * BLOCK <= loaded < 199
    assert decode.computed == 200 - loaded == decode.count("recomputed_tokens") + 1


@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_load_ends_once_and_only_after_its_slowest_rank(engine, on_failure):
    prompt, decode = engine("producer", tp=3), engine("consumer", tp=3, on_failure=on_failure)
    fast, slow = Fault("pull", FAILED, times=1), Fault("pull", FAILED, times=1, pause=True)
    with inject(fast, slow) as faults:
        loading = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.step()
        eventually(lambda: faults.fired == [1, 1])
        agents = [worker._worker.agent for worker in decode.workers]
        decode.run_until(lambda: any(each.stats()["pulls"].get("FAILED") for each in agents))
        for _ in range(20):
            decode.step()
        assert not decode.loads_ended and decode.scheduler.kv_cache_manager.usage > 0
    decode.drain()
    prompt.drain()
    decode.step()  # 0.23 collects a load's counts in the step after it
    assert decode.loads_ended == [loading.request_id]
    assert decode.count("pulls[FAILED]") == 1
    assert decode.count("recomputed_tokens") == (0 if on_failure == "fail" else 199)
    if on_failure == "fail":
        assert (loading.status, decode.computed) == (RequestStatus.FINISHED_ERROR, 0)
    else:
        assert (loading.status, decode.computed) == (RequestStatus.FINISHED_LENGTH_CAPPED, 200)


def test_an_abort_keeps_the_blocks_until_the_write_has_stopped(prompt, decode):
    with inject(Fault("pull", pause=True, landed=0.5)) as faults:
        aborted = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(paused(faults))
        decode.abort(aborted)
        other = decode.add(request(range(5000, 5200)))
        decode.run_until(other.is_finished)
        assert decode.scheduler.kv_cache_manager.usage > 0
    decode.drain()
    prompt.drain()
    decode.step()  # 0.23 collects a load's counts in the step after it
    assert decode.loads_ended == [aborted.request_id]
    assert decode.count("loaded_tokens") < 199 and not decode.count("recomputed_tokens")


@pytest.mark.parametrize(("scheduling", "given"), [("priority", -3), ("fcfs", 0)])
def test_a_pull_has_its_request_s_priority_if_the_scheduler_heeds_it(
    engine, prompt, scheduling, given
):
    decode = engine("consumer", scheduling=scheduling)
    agent = decode.workers[0]._worker.agent
    with mock.patch.object(agent, "pull", wraps=agent.pull) as pull:
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS), priority=-3))
    assert pull.call_args.kwargs["priority"] == given and decode.computed == 1


def test_a_load_waits_for_the_work_that_is_queued_on_the_device(prompt, decode, monkeypatch):
    event = mock.Mock(**{"query.return_value": False})
    monkeypatch.setattr(Worker, "event", lambda _: event)
    with inject(Fault("pull", delay=0.001)) as reads:
        decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: event.query.call_count > 5)
        assert reads.fired == [0]
    event.query.return_value = True
    decode.drain()
    assert decode.computed == 1


@pytest.mark.parametrize("drafts", [False, True])
def test_a_prompt_rank_waits_for_its_device_only_for_a_draft_at_a_prompt_s_end(
    prompt, monkeypatch, drafts
):
    event = mock.Mock()
    monkeypatch.setattr(Worker, "event", lambda _: event)
    monkeypatch.setattr(prompt.workers[0], "_vllm_config", mock.Mock(speculative_config=drafts))
    prompt.scheduler.max_num_scheduled_tokens = 2 * BLOCK
    plain = prompt.add(request(TOKENS[::-1]))
    prompt.run_until(plain.is_finished)
    prompt.add(request(TOKENS, {"do_remote_decode": True}, max_tokens=1))
    waits = []
    for _ in range(6):
        prompt.step()
        waits.append(event.synchronize.call_count)
    assert waits == [0, 0, 0, drafts, drafts, drafts] and prompt.count("offers") == 1


def test_a_load_starts_before_the_forward_pass_and_can_end_between_steps(prompt, decode):
    connector, (worker,) = decode.scheduler.connector, decode.workers
    loading = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    assert connector.may_load_async(loading) and worker.supports_transfer_polling
    assert not connector.may_load_async(decode.add(request([1, 2], {"do_remote_prefill": True})))
    step = decode.scheduler.schedule().kv_connector_metadata
    for _ in range(2):
        worker.bind_connector_metadata(step)
    worker.clear_connector_metadata()
    eventually(lambda: worker.get_finished(set())[1] == {loading.request_id})
    assert [each.tokens for each in worker.build_connector_worker_meta().loads] == [199]


def test_a_preempted_request_does_not_load_again(engine, prompt):
    decode = engine("consumer", num_blocks=15)
    prompts = TOKENS, range(5000, 5200)
    requests = [request(each, prompt.ticket(each), max_tokens=40) for each in prompts]
    with inject(Fault("pull", pause=True)) as faults:
        decode.add(*requests)
        decode.run_until(paused(faults))
    decode.run_until(lambda: all(each.is_finished() for each in requests))
    assert sum(each.num_preemptions for each in requests) > 0
    assert len(decode.loads_ended) == decode.count("pulls[SUCCESS]") == 2


def test_an_offer_is_held_while_its_request_queues(engine):
    prompt, decode = engine("producer", lease="3s"), engine("consumer", max_num_seqs=1)
    serve(prompt, decode, request(TOKENS[::-1], prompt.ticket(TOKENS[::-1])))
    ahead = decode.add(request([1, 2], max_tokens=100))
    decode.step()
    queued = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
    decode.step()
    prompt.ticket(range(5000, 5100))  # younger, and nobody holds it
    prompt.run_until(lambda: prompt.count("offers_released[expired]"))
    decode.abort(ahead)
    decode.drain()
    prompt.drain()
    assert queued.is_finished() and decode.count("loaded_tokens") == 2 * 199


def test_a_request_aborted_in_the_queue_gives_the_offer_back(prompt, decode):
    decode.abort(decode.add(request(TOKENS, prompt.ticket(TOKENS))))
    prompt.drain()
    assert prompt.count("offers_released[discarded]") == 1


def test_samples_and_retries_share_one_pull_even_where_failures_are_fatal(engine, prompt):
    decode, ticket = engine("consumer", on_failure="fail"), prompt.ticket(TOKENS)
    serve(prompt, decode, *(request(TOKENS, ticket) for _ in range(3)))
    serve(prompt, decode, request(TOKENS, ticket))
    assert len(decode.loads_ended) == 1 and decode.computed <= 1 + 3 * (200 % BLOCK)


@pytest.mark.parametrize("steps", [0, 1])
def test_the_stand_in_for_a_rejected_request_leaves_a_real_one_its_offer(prompt, decode, steps):
    ticket = prompt.ticket(TOKENS)
    with inject(Fault("link", pause=True)):
        decode.add(request(TOKENS, ticket))
        for _ in range(steps):
            decode.step()
        decode.abort(decode.add(request([0], ticket, abort_immediately=True)))
    decode.drain()
    assert (decode.computed, decode.count("unusable_tickets")) == (1, 0)


def adapter(name):
    return {"lora_request": LoRARequest(name, 1, model_config().model)}  # any files will do


@pytest.mark.parametrize(
    ("there", "here"),
    [
        ({"cache_salt": "a"}, {"cache_salt": "b"}),
        ({"cache_salt": "a"}, {}),
        (adapter("a"), adapter("b")),
        ({}, adapter("b")),
        (image("cat"), image("cat", identifier="hashed with another model's path")),
        ({}, {"sampling": {"prompt_logprobs": 1}}),
        ({}, {"prompt_embeds": torch.zeros(200, 4)}),
    ],
)
def test_kv_is_reused_only_in_the_same_context(prompt, decode, there, here):
    # The hooks are called directly, since this model has no adapters and no encoder.
    answered = request(TOKENS, {"do_remote_decode": True}, **there)
    prompt.scheduler.connector.on_new_request(answered)
    answered.status, answered.num_computed_tokens = RequestStatus.FINISHED_STOPPED, 200
    _, ticket = prompt.scheduler.connector.request_finished(answered, list(range(1, 8)))
    connector = decode.scheduler.connector
    for context, expected in ((there, (199, True)), (here, (0, False))):
        asking = request(TOKENS, ticket, **context)
        connector.on_new_request(asking)
        assert connector.get_num_new_matched_tokens(asking, 0) == expected


def test_no_malformed_ticket_raises_or_loads(prompt, decode):
    good = prompt.ticket(TOKENS)
    junk = [None, -1, 2**63, 1.5, float("nan"), "", "\ud800", "x" * 5000, [], {}, [[1]]]
    tickets = [*junk, *(good["pdkv"] | {"offer": each, "num_tokens": each} for each in junk)]
    tickets += [good["pdkv"] | {name: {"a": []}} for name in good["pdkv"]]
    decode.add(*(request(TOKENS, good | {"pdkv": ticket}) for ticket in tickets))
    decode.drain()
    assert not decode.loads_ended and decode.count("unusable_tickets") == len(tickets)
    for each in junk:  # vLLM itself takes only a mapping here, so these go straight to the hooks
        for connector in (prompt.scheduler.connector, decode.scheduler.connector):
            odd = request(TOKENS, each)
            connector.on_new_request(odd)
            assert connector.request_finished(odd, []) == (False, None)


def test_any_request_id_will_do(prompt, decode):
    name = "\ud800\n" * 2000
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS, request_id=name), request_id=name))
    assert decode.computed == 1


def test_a_ticket_from_before_a_restart_is_recomputed(engine, decode):
    listen = f"{servers.HOST}:{servers.free_port()}"
    with Engine("producer", listen=listen) as first:
        serve(first, decode, request(TOKENS[::-1], first.ticket(TOKENS[::-1])))
        stale = first.ticket(TOKENS)
    second, other = engine("producer", listen=listen), range(5000, 5200)
    serve(second, decode, request(TOKENS, stale), request(other, second.ticket(other)))
    assert (decode.count("loaded_tokens"), decode.count("recomputed_tokens")) == (2 * 199, 199)


def test_a_lost_prompt_rank_frees_the_offers_and_stops_new_ones(engine, decode):
    prompt = engine("producer", tp=3)
    ticket = prompt.ticket(TOKENS)
    prompt.workers[1].shutdown()
    prompt.drain()
    assert prompt.ticket(TOKENS) is None
    serve(prompt, decode, request(TOKENS, ticket))
    assert (decode.computed, prompt.count("offers_released[revoked]")) == (200, 1)


def test_a_decode_rank_whose_agent_has_ended_recomputes(engine):
    prompt, decode = engine("producer", lease="1s"), engine("consumer")
    decode.workers[0].shutdown()
    serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert (decode.computed, decode.count("pulls[ENGINE_FINALIZED]")) == (200, 1)


def test_a_write_that_cannot_be_stopped_stops_the_engine(engine, prompt):
    decode = engine("consumer", policy=SETTINGS["policy"] | {"call_timeout": 3})
    with inject(Fault("pull", hang=True)), pytest.raises(pdkv.AgentDeadError, match="never be"):
        decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.drain()
    assert not decode.loads_ended


def test_without_the_hybrid_manager_a_window_on_every_layer_moves_prompts_of_any_length(engine):
    options = {
        "groups": [cache_group(LAYERS, "SlidingWindow", sliding_window=100)],
        "hybrid_manager": False,
    }
    prompt, decode = engine("producer", **options), engine("consumer", **options)
    for tokens in (TOKENS[:99], TOKENS[::-1]):
        serve(prompt, decode, request(tokens, prompt.ticket(tokens)))
    assert (len(decode.loads_ended), decode.computed) == (2, 2)


def test_a_misspelt_setting_is_refused_with_the_right_name():
    with pytest.raises(pdkv.InvalidArgumentError, match="did you mean 'lease'"):
        Engine("producer", leese=5)


@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_only_the_fail_policy_is_warned_of(engine, caplog, on_failure):
    engine("consumer", on_failure=on_failure)
    assert ("unless the outermost" in caplog.text) == (on_failure == "fail")


def test_engine_i_of_a_pool_answers_i_ports_up(engine):
    port = servers.free_port()
    for role, index in (("producer", 0), ("consumer", 1)):
        engine(role, tp=3, index=index, listen=f"{servers.HOST}:{port}")
    command = [sys.executable, "-m", "pdkv", "status", "--json", "--timeout", "60s"]
    command += [f"{servers.HOST}:{port + index}" for index in (0, 1)]
    engines = json.loads(subprocess.check_output(command))["engines"]
    found = [(each["stats"]["role"], each["stats"]["ranks"]) for each in engines]
    assert found == [("prompt", 3), ("decode", 3)]
