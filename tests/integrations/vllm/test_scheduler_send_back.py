"""A decode engine that must not prefill, when KV is lost. The tests play the proxy's part."""

import logging
import time
import uuid
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import vllm
from transformers import AutoTokenizer
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine import EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor
from vllm.v1.outputs import LogprobsLists

import pdkv
from pdkv.integrations.vllm import endings, offers, send_back, versions
from pdkv.sim import Fault, inject
from scripts import vllm_servers as servers
from tests.integrations.vllm.modelless import TOKENS, request, serve
from tests.integrations.vllm.pair import BLOCK
from tests.integrations.vllm.test_scheduler_ascend import OTHER, RECOMPUTE_SCHEDULER
from tests.integrations.vllm.test_scheduler_groups import CACHES

pytestmark = pytest.mark.timeout(600)

BACK, FAILED, ANSWERED = "sent back", "failed", "answered"
NO_STATS = "collect_stats" if vllm.__version_tuple__[:2] >= (0, 35) else "log_stats"


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(send_back, "_PAUSE", 0.0)


@pytest.fixture
def strict(engine):
    return lambda **more: engine(
        "consumer", on_failure="fail", additional=RECOMPUTE_SCHEDULER, **more
    )


@pytest.fixture
def decode(strict):
    return strict()


def new_id(index=0):
    """As vLLM's API server makes them, for a completion through vllm-ascend's proxy."""
    return f"cmpl-{uuid.uuid4()}-{index}-0123abcd"


def lost(prompt, tokens=TOKENS, **more):
    """A ticket whose offer is gone."""
    ticket = prompt.ticket(tokens, **more)
    prompt.scheduler.connector.reset_cache()
    prompt.drain()
    return ticket


def ends(decode, *requests):
    """How their clients see them end. No prefill is started, and no block is left."""
    before = decode.computed
    decode.add(*requests)
    decode.drain()
    assert decode.computed - before <= len(requests)
    seen = {
        (FinishReason.STOP, "recomputed"): BACK,
        (FinishReason.ERROR, None): FAILED,
        (FinishReason.LENGTH, None): ANSWERED,
    }
    outputs = [decode.last_outputs[each.request_id] for each in requests]
    return [seen[each.finish_reason, each.stop_reason] for each in outputs]


def end(decode, ticket, tokens=TOKENS, **more):
    return ends(decode, request(tokens, ticket, **{"request_id": new_id()} | more))[0]


@pytest.mark.parametrize("loss", ["revoked", "died", "restarted", "used", "pulled elsewhere"])
def test_a_request_whose_kv_is_gone_is_served_by_another_prefill(engine, strict, caplog, loss):
    listen = f"{servers.HOST}:{servers.free_port()}"
    prompt, decode = engine("producer", listen=listen), strict(tp=3, prefix_caching=False)
    ticket = lost(prompt) if loss == "revoked" else prompt.ticket(TOKENS)
    if loss in ("died", "restarted"):
        prompt.__exit__()
        prompt = engine("producer", **{"listen": listen} if loss == "restarted" else {})
    elif loss != "revoked":
        serve(prompt, decode if loss == "used" else strict(), request(TOKENS, ticket))
    assert end(decode, ticket) == BACK
    assert end(decode, prompt.ticket(TOKENS)) == ANSWERED
    assert caplog.text.count("goes back to be prefilled again") == 1
    assert (decode.count("repeated_prefills"), decode.count("recomputed_tokens")) == (1, 0)


def test_after_its_engine_s_death_a_request_waits_with_no_blocks(prompt, decode, monkeypatch):
    monkeypatch.setattr(send_back, "_PAUSE", 1000.0)
    assert end(decode, lost(prompt, OTHER), OTHER) == BACK, "that engine is well"
    waiting = request(TOKENS, prompt.ticket(TOKENS))
    prompt.__exit__()
    decode.add(waiting)
    decode.run_until(lambda: waiting.request_id in decode.loads_ended)
    for _ in range(20):
        decode.step()
    assert not waiting.is_finished() and decode.scheduler.kv_cache_manager.usage == 0
    later = SimpleNamespace(monotonic=lambda: time.monotonic() + 1000)
    monkeypatch.setattr(endings, "time", later)
    decode.drain()
    assert decode.last_outputs[waiting.request_id].stop_reason == "recomputed"
    assert decode.computed == 0


@pytest.mark.parametrize("when", ["waiting", "loading"])
def test_a_request_goes_back_after_a_reset_of_this_engine(prompt, decode, when):
    waiting = request(TOKENS, prompt.ticket(TOKENS))
    with inject(Fault("pull", pause=True)) as faults:
        decode.add(waiting)
        decode.run_until(lambda: when == "waiting" or sum(faults.fired))
        decode.scheduler.connector.reset_cache()
    decode.drain()
    assert decode.last_outputs[waiting.request_id].stop_reason == "recomputed"
    assert end(decode, prompt.ticket(TOKENS)) == ANSWERED and not decode.count("skipped_tokens")


@pytest.mark.parametrize("cache", ["plain", "no prefix cache", "window+full", "state"])
def test_what_was_confirmed_is_not_pulled_again_if_it_can_be_cached(engine, strict, cache):
    def options():
        return {"prefix_caching": False} if "no " in cache else CACHES.get(cache, dict)()

    prompt, decode = engine("producer", **options()), strict(**options())
    with inject(Fault("pull", pdkv.Status.FAILED, skip=2, landed=0.5)):
        assert end(decode, prompt.ticket(TOKENS)) == BACK
    decode.step()  # 0.23 collects a load's counts in the step after it
    confirmed = decode.count("loaded_tokens")
    assert confirmed >= 2 * BLOCK or cache != "plain"
    assert end(decode, prompt.ticket(TOKENS)) == ANSWERED
    assert decode.count("skipped_tokens") == (confirmed if cache == "plain" else 0)


def test_the_rounds_are_counted_by_the_prompt_until_it_is_answered(prompt, strict, caplog):
    decode = strict(prefix_caching=False)
    for _ in range(2):
        assert [end(decode, lost(prompt)) for _ in range(5)] == [BACK] * 3 + [FAILED] * 2
        assert end(decode, lost(prompt, OTHER), OTHER) == BACK
        assert end(decode, lost(prompt, cache_salt="a"), cache_salt="a") == BACK
        assert end(decode, prompt.ticket(TOKENS)) == ANSWERED
    assert caplog.text.count("has been prefilled again 3 times") == 4


def test_requests_with_one_prompt_that_fail_together_take_one_round(engine, strict):
    prompt, decode = engine("producer"), strict()
    for expected in (BACK, BACK, BACK, FAILED):
        requests = [request(TOKENS, lost(prompt)) for _ in range(6)]
        assert ends(decode, *requests) == [expected] * 6


@pytest.mark.parametrize("limit", ["_REMEMBERED", "_REMEMBERED_SECONDS"])
def test_old_rounds_are_forgotten(prompt, decode, monkeypatch, limit):
    assert [end(decode, lost(prompt)) for _ in range(4)] == [BACK] * 3 + [FAILED]
    monkeypatch.setattr(send_back, limit, 1 if limit == "_REMEMBERED" else 0)
    assert end(decode, lost(prompt, OTHER), OTHER) == BACK
    assert end(decode, lost(prompt)) == BACK


@pytest.mark.parametrize("spread", [False, True])
def test_samples_go_back_together_or_not_at_all(prompt, strict, monkeypatch, spread):
    monkeypatch.setattr(offers, "_LINGER", 0.01)
    decode, parent = strict(), new_id()
    decode.scheduler.connector._sides.loads._shortfalls._send_back._samples_are_spread = spread
    ticket = lost(prompt, request_id=f"0_{new_id()}")
    *first, late = (request(TOKENS, ticket, request_id=f"{at}_{parent}") for at in range(4))
    assert ends(decode, *first) + ends(decode, late) == [FAILED if spread else BACK] * 4
    tokens = [len(decode.last_outputs[each.request_id].new_token_ids) for each in (*first, late)]
    assert sum(tokens) == (0 if spread else 1)


def test_where_it_has_to_fail_one_line_names_the_cause(engine, prompt, decode, caplog):
    other_weights = engine("producer", weights="v2").ticket(TOKENS)
    other_cache = engine("producer", **CACHES["window+full"]()).ticket(TOKENS)
    noisy = {"include_stop_str_in_output": True, "skip_special_tokens": False}
    routed = "cmpl-___prefill_addr_127.0.0.1:1___decode_addr_127.0.0.1:2_0a-0-0123abcd"
    cases = [
        ("it has no ticket", None, {}),
        ("beam search", None, {"request_id": "cmpl-a-0-b-beam-0-0123abcd"}),
        ("the prompt's logprobs", None, {"sampling": {"prompt_logprobs": 1}}),
        ("list of prompts", prompt.ticket(OTHER), {"request_id": new_id(1)}),
        ("no list of prompts back", lost(prompt), {"request_id": new_id(1)}),
        ("mix up its samples", lost(prompt), {"request_id": f"1_{new_id()}"}),
        ("takes no request back", lost(prompt), {"request_id": routed}),
        ("include_stop_str_in_output", lost(prompt), {"sampling": noisy}),
        ("it has no max_tokens", lost(prompt), {"max_tokens": 512 - len(TOKENS)}),
        ("malformed", lost(prompt) | {"pdkv": "junk"}, {}),
        ("'weights' differs", other_weights, {}),
        ("CACHE_INCOMPATIBLE", other_cache, {}),
        ("CACHE_INCOMPATIBLE", other_cache, {}),  # the proxy's retry
        ("covers only 99 of its 200 tokens", prompt.ticket(TOKENS[:100]), {}),
    ]
    caplog.set_level(logging.INFO, "pdkv")
    for cause, ticket, more in cases:
        caplog.clear()
        assert end(decode, ticket, **more) == FAILED, cause
        (line,) = (each for each in caplog.messages if "fails" in each)
        assert cause in line and "recomput" not in caplog.text.lower()
    assert not decode.count("recomputed_tokens")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"local_prefill": False}, FAILED),
        ({"local_prefill": False, "send_back": True}, BACK),
        ({"additional": RECOMPUTE_SCHEDULER, "send_back": False}, FAILED),
    ],
)
def test_only_a_proxy_that_is_known_to_take_requests_back_gets_one(
    engine, prompt, options, expected
):
    assert end(engine("consumer", on_failure="fail", **options), lost(prompt)) == expected


@pytest.mark.parametrize(
    ("options", "seconds"),
    [
        ({"on_failure": "recompute"}, None),
        ({}, 600),
        ({"policy": {"pull_timeout": 5}}, None),
        ({"local_prefill": False}, 600),
        ({"additional": RECOMPUTE_SCHEDULER}, 60),
    ],
)
def test_by_default_a_pull_outlasts_a_stall_if_its_failure_would_end_the_request(
    engine, options, seconds
):
    prompt = engine("producer", lease=pdkv.Settings.load().lease)
    decode = engine("consumer", **{"on_failure": "fail", "policy": {}} | options)
    agent = decode.workers[0]._worker.agent
    with mock.patch.object(agent, "pull", wraps=agent.pull) as pull:
        serve(prompt, decode, request(TOKENS, prompt.ticket(TOKENS)))
    assert pull.call_args.kwargs["timeout"] == seconds


def api_server(decode, tokenizer, *requests):
    """Gives the latest answer to each request, as vLLM's API server makes it of every step."""
    server, answers = OutputProcessor(tokenizer, **{NO_STATS: False}), {}
    for each in requests:
        asked = EngineCoreRequest(
            request_id=each.request_id,
            external_req_id=each.request_id,
            prompt_token_ids=list(each.prompt_token_ids),
            sampling_params=each.sampling_params,
            arrival_time=0.0,
            data_parallel_rank=None,
            **dict.fromkeys(("mm_features", "pooling_params", "lora_request", "cache_salt")),
        )
        server.add_request(asked, None)
    update_from_output = decode.scheduler.update_from_output

    def update_and_answer(plan, output):
        count = len(output.req_ids)
        ids = np.tile([7, 7, 8], (count, 1))
        output.logprobs = LogprobsLists(ids, np.full(ids.shape, -0.5), np.ones(count, int))
        batches = update_from_output(plan, output)
        for batch in batches.values():
            more = {"packed_logprobs": batch.packed_logprobs} if versions.since(0, 36) else {}
            for answer in server.process_outputs(batch.outputs, **more).request_outputs:
                (answers[answer.request_id],) = answer.outputs
        return batches

    decode.scheduler.update_from_output = update_and_answer
    return answers


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(servers.model_directory(servers.SMOLLM2))


def test_endings_leave_the_logprobs_of_a_running_request_alone(prompt, decode, tokenizer):
    def asking(tokens, ticket, **more):
        return request(tokens, ticket, request_id=new_id(), sampling={"logprobs": 2}, **more)

    failing, sent = asking(TOKENS, None), asking(TOKENS, lost(prompt))
    running = asking(OTHER, prompt.ticket(OTHER), max_tokens=300)
    answers = api_server(decode, tokenizer, running, failing, sent)
    decode.add(running)
    decode.run_until(lambda: running.num_output_tokens)
    decode.add(failing, sent)
    decode.run_until(lambda: failing.is_finished() and sent.is_finished())
    logprobs = [answers[each.request_id].cumulative_logprob for each in (running, failing, sent)]
    assert logprobs == [-0.5 * running.num_output_tokens, 0, 0]
    assert [len(answers[each.request_id].logprobs) for each in (failing, sent)] == [0, 1]


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.FINAL_ONLY])
def test_the_api_server_makes_one_token_and_no_text_of_the_ending(prompt, strict, tokenizer, kind):
    """The proxy appends the text to the prompt, and takes one token to have been spent."""
    samplings = [{}, {"logprobs": 0}, {"logprobs": 3}, {"ignore_eos": True, "stop": ["<"]}]
    for sampling in (*samplings, {"include_stop_str_in_output": True}):
        decode, name = strict(), new_id()
        sent = request(TOKENS, lost(prompt), request_id=name, sampling=sampling)
        sent.sampling_params.output_kind = kind
        sent.sampling_params.update_from_generation_config({}, tokenizer.eos_token_id)
        answers = api_server(decode, tokenizer, sent)
        assert ends(decode, sent) == [BACK]
        choice = answers[name]
        assert (choice.text, len(choice.token_ids), choice.stop_reason) == ("", 1, "recomputed")
        assert len(choice.logprobs or ()) == ("logprobs" in sampling)
