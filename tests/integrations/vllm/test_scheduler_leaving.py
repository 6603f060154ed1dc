"""A request that is given up is no failure, in vLLM's metrics, in the agents' or in the log."""

import logging

import pytest
from vllm.v1.request import RequestStatus

from pdkv import Status
from pdkv.sim import Fault, inject, instances
from tests.integrations.vllm.decode_first import Proxy
from tests.integrations.vllm.modelless import TOKENS, request, serve
from tests.integrations.vllm.modelless_client import Client
from tests.integrations.vllm.pair import eventually
from tests.integrations.vllm.test_scheduler_decode_first import chunked, reads

pytestmark = pytest.mark.timeout(600)

CANCELLED = Status.REQUEST_ALREADY_COMPLETED.name


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setenv("PDKV_SLOW_PULL", "600")
    lines = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("pdkv").addHandler(handler)
    yield lines
    logging.getLogger("pdkv").removeHandler(handler)


def ranks(engine):
    return [each._worker.agent for each in engine.workers]


def pulls_in_metrics(engine):
    engine.step()  # 0.23 collects a load's counts in the step after it
    counts = {status.name: engine.count(f"pulls[{status.name}]") for status in Status}
    return {name: count for name, count in counts.items() if count}


def assert_routine(prompt, decode):
    assert pulls_in_metrics(decode) == {CANCELLED: 1}
    assert decode.count("recomputed_tokens") == decode.count("unusable_tickets") == 0
    assert prompt.count("offers_released[expired]") == 0
    for stats in (rank.stats() for rank in ranks(decode)):
        assert (stats["pulls"], stats["recomputed_tokens"]) == ({CANCELLED: 1}, 0)
        assert stats["decisions"] == stats["refused_tickets"] == {}


@pytest.mark.parametrize("on_failure", ["recompute", "fail"])
def test_a_client_leaves_in_a_read(warnings, engine, prompt, on_failure):
    decode = engine("consumer", tp=3, on_failure=on_failure)
    warnings.clear()  # of its start
    with inject(Fault("pull", pause=True, landed=0.5)) as faults:
        leaving = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
        decode.run_until(lambda: sum(faults.fired) >= 3)
        decode.abort(leaving)
        decode.step()
        for rank in ranks(decode):
            rank.stats()  # it has heard of the cancel
    decode.drain()
    prompt.drain()
    assert_routine(prompt, decode)
    assert warnings == []


@pytest.mark.parametrize("first_told", ["prompt", "decode"])
def test_a_client_leaves_in_the_prefill(warnings, engine, keep, prompt, first_told):
    decode = engine("consumer", on_failure="fail")
    warnings.clear()  # of its start
    client = Client(keep(Proxy()), decode, TOKENS)
    prefill = client.relay(chunked(prompt))
    with reads() as read:
        prompt.step()
        decode.run_until(lambda: sum(read.fired))
    if first_told == "prompt":
        prompt.abort(prefill)
        decode.run_until(lambda: decode.loads_ended)
    decode.abort(*client.decoding)
    decode.drain()
    prompt.abort(prefill)
    prompt.drain()
    assert_routine(prompt, decode)
    assert warnings == []


def test_a_client_leaves_just_as_its_prefill_ends(warnings, prompt, decode):
    prompt.ticket(TOKENS, request_id="left")
    ticket = prompt.ticket(TOKENS)
    prompt.core.scheduler = prompt.scheduler
    prompt.core.abort_requests(["left"])
    serve(prompt, decode, request(TOKENS, ticket))  # the lease is ten minutes
    assert prompt.count("offers_released[discarded]") == 1
    assert decode.count("loaded_tokens") == len(TOKENS) - 1 and warnings == []


def test_a_failure_on_one_rank_shows_once_though_the_others_are_cancelled(warnings, engine, prompt):
    decode = engine("consumer", tp=3, on_failure="fail")
    *others, failing = (each.cluster_id for each in instances()[-3:])
    with inject(Fault("pull", Status.FAILED, local=failing)):
        with inject(*(Fault("pull", pause=True, local=each) for each in others)):
            failed = decode.add(request(TOKENS, prompt.ticket(TOKENS)))
            decode.run_until(lambda: decode.workers[0]._worker._step.cancelled)
            for rank in ranks(decode):
                rank.stats()
        decode.drain()
    assert failed.status == RequestStatus.FINISHED_ERROR
    assert pulls_in_metrics(decode) == {"FAILED": 1}
    whole_engine = decode.scheduler.connector._sides.agent
    eventually(lambda: whole_engine.stats()["pulls"] == {"FAILED": 1})
    assert whole_engine.stats()["recomputed_tokens"] == len(TOKENS) - 1
    assert sum("give up" in line for line in warnings) == 1
